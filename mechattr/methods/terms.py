"""The factors of a gradient method's scores, for one batch of examples."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.runtime.gradients import Trace
from mechattr.support.numerics import widen

Backward = Callable[[Trace, Tensor], Any]
"""From a forward pass and the weight of each example's variants in it, to what is kept of it."""
Slopes = Callable[[Backward], Iterable[Any]]
"""Gives `backward` of each batch. It runs both passes, so it can halve a batch for either."""


@dataclass(frozen=True)
class OneSlope:
    run: Trace

    def __call__(self, backward: Backward) -> list[Any]:
        return [backward(self.run, torch.ones(1))]


@dataclass(frozen=True)
class Terms:
    """A method's score is the sum over `slopes` of weight · gradient, times the gap."""

    slopes: Slopes
    gaps: dict[str, Tensor]
    ends: Sequence[dict[str, Tensor]]
    """The input's activations, and then the baseline's unless those are zeros."""
    rise: Float[Tensor, "example target"] | None = None
    """f(input) - f(baseline), for the methods whose scores should add up to it."""
    is_slope_alone: bool = False

    @classmethod
    def slope_alone(cls, run: Trace) -> "Terms":
        gaps = dict.fromkeys(run.taps, torch.ones(()))
        return cls(OneSlope(run), gaps, [run.activations], is_slope_alone=True)

    @classmethod
    def times_input(cls, run: Trace) -> "Terms":
        gaps = {name: widen(x) for name, x in run.activations.items()}
        return cls(OneSlope(run), gaps, [gaps])

    @classmethod
    def between(cls, baseline: Trace, actual: Trace, slopes: Slopes) -> "Terms":
        before = baseline.activations
        gaps = {name: widen(x) - widen(before[name]) for name, x in actual.activations.items()}
        rise = (actual.values - baseline.values).detach().cpu()
        return cls(slopes, gaps, [actual.activations, before], rise)
