"""What a metric returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxtyping import Float
from torch import Tensor

from mechattr.support.errors import warn

UNDEFINED = "is undefined here"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Score:
    """A metric's verdict. `value` is NaN only where it is undefined, and that warns."""

    metric: str
    method: str
    value: float
    higher_is_better: bool | None = True
    """None for a figure that describes and does not rank."""
    steps: Mapping[int, float] = field(default_factory=dict)
    """The value at each target where it is defined; `value` is their mean."""
    draws: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """Where a step's value is an estimate, what each random draw gave. Intervals come from it."""
    undefined: int = 0
    """How many steps or comparisons were left out."""
    grid: Float[Tensor, "point"] | None = None
    """The x of `curve`: π, or the fraction of the text changed."""
    curve: Float[Tensor, "point"] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            warn(f"{self.metric} {UNDEFINED}: {'; '.join(self.flags)}.")

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        flags = f", flags={self.flags}" if self.flags else ""
        return f"Score({self.metric} of {self.method} = {self.value:.4g}{flags})"
