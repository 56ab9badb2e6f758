"""Explanations that know nothing, to compare the others with."""

from dataclasses import dataclass

import torch

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.methods.base import method
from mechattr.runtime.model import Model
from mechattr.support.seeds import stream
from mechattr.support.settings import Settings


@dataclass(frozen=True)
class Random(Settings):
    """An independent U(0, 1) for each token and target, drawn from `seed` and the example's ids."""

    seed: int = 0

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        rng = stream("random", self.seed, example.tokens.tolist())
        return Attribution(
            example, torch.rand(example.visible.shape, generator=rng) * example.visible
        )


@dataclass(frozen=True)
class Uniform(Settings):
    """The same score everywhere, which the π-Soft metrics turn into π for every token."""

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        return Attribution(example, example.visible)
