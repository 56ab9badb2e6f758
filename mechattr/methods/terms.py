"""The factors of a gradient method's scores, for one batch of examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.runtime.model import Trace
from mechattr.support.batches import Attempt, slices
from mechattr.support.numerics import widen


@dataclass(frozen=True)
class Steps:
    """The forward passes whose gradients are averaged: one, or the steps along a path."""

    trace: Callable[[slice], Trace]
    """Runs some of them, each as a variant of every example."""
    weights: Float[Tensor, "step"]
    at_once: int = 1

    @classmethod
    def one(cls, run: Trace) -> "Steps":
        return cls(lambda _: run, torch.ones(1))

    def batches(self) -> Iterator[Attempt]:
        return slices(len(self.weights), self.at_once, "path")


@dataclass(frozen=True)
class Terms:
    """A method's score is the sum over `steps` of weight · gradient, times the gap."""

    steps: Steps
    gaps: dict[str, Tensor]
    ends: Sequence[dict[str, Tensor]]
    """The input's activations, and then the baseline's unless those are zeros."""
    rise: Float[Tensor, "example target"] | None = None
    """f(input) - f(baseline), for the methods whose scores should add up to it."""
    is_slope_alone: bool = False

    @classmethod
    def slope_alone(cls, run: Trace) -> "Terms":
        gaps = dict.fromkeys(run.taps, torch.ones(()))
        return cls(Steps.one(run), gaps, [run.activations], is_slope_alone=True)

    @classmethod
    def times_input(cls, run: Trace) -> "Terms":
        gaps = {name: widen(x) for name, x in run.activations.items()}
        return cls(Steps.one(run), gaps, [gaps])

    @classmethod
    def between(cls, baseline: Trace, actual: Trace, steps: Steps) -> "Terms":
        before = baseline.activations
        gaps = {name: widen(x) - widen(before[name]) for name, x in actual.activations.items()}
        rise = (actual.values - baseline.values).detach().cpu()
        return cls(steps, gaps, [actual.activations, before], rise)
