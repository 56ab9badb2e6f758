"""Attention weights as explanations. Neither depends on the target."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution, method, on_all_positions
from mechattr.core.backend import Hook
from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.site import Site
from mechattr.support.numerics import widen
from mechattr.support.settings import Settings


@dataclass(frozen=True)
class Attention(Settings):
    """The pattern's row at the position read, averaged over heads, and layers or the last only."""

    last_layer: bool = False

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        site = Site("pattern", layers=-1 if self.last_layer else None)
        queries = torch.nn.functional.one_hot(example.read_positions, len(example.tokens)).float()
        return Attribution(example, mean_pattern(model, example, site, queries))


def mean_pattern(
    model: Model, example: Example, site: Site, queries: Float[Tensor, "target pos"]
) -> Float[Tensor, "target pos"]:
    """Weighted sums of the patterns' rows, averaged over heads and layers."""
    rows, used = [], queries.any(dim=0).nonzero()[:, 0]

    def keep(pattern: Tensor) -> None:
        mean = widen(pattern[0, :, used]).mean(dim=0)
        rows.append(queries[:, used].to(mean) @ mean)

    names = site.names(model.engine.backend).values()
    model.engine.clean(example, [Hook(name, keep, watches=True) for name in names])
    return on_all_positions(example, torch.stack([row.cpu() for row in rows]).mean(dim=0))


@dataclass(frozen=True)
class Rollout(Settings):
    """The row read of B_L ... B_1, where B_l is the mean of layer l's head-mean pattern and I.

    Abnar and Zuidema (arXiv 2005.00928). In a deep causal model it piles onto position 0.
    """

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        flow = torch.eye(len(model.engine.window(example)))

        def mix(pattern: Tensor) -> None:
            nonlocal flow
            mean = widen(pattern[0]).mean(dim=0)
            flow = (mean @ flow.to(mean) + flow.to(mean)) / 2

        names = Site("pattern").names(model.engine.backend).values()
        model.engine.clean(example, [Hook(name, mix, watches=True) for name in names])
        return Attribution(example, on_all_positions(example, flow[example.read_positions]))
