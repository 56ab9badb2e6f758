"""What a metric returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from mechattr.core.subject import UNKNOWN, Subject
from mechattr.support.display import Drawn
from mechattr.support.errors import MechattrError, warn

UNDEFINED = "is undefined here"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Score(Drawn):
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
    subject: Subject = UNKNOWN
    _view = "curves"

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            warn(f"{self.metric} {UNDEFINED}: {'; '.join(self.flags)}.")

    def __float__(self) -> float:
        return self.value

    def frame(self, curve: bool = False) -> pd.DataFrame:
        """A line for each target that was scored, or else one for the whole output.

        With `curve`, a line for each point of the curve, at that `share` of the text.
        """
        names = {"metric": self.metric, "method": self.method}
        if curve:
            if self.grid is None or self.curve is None:
                raise MechattrError(f"{self.metric} has no curve. Use frame().")
            return pd.DataFrame(names | {"share": self.grid.tolist(), "value": self.curve.tolist()})
        labels = dict(enumerate(self.subject.example.row_labels if self.subject.example else ()))
        steps: Mapping[Any, float] = self.steps or {None: self.value}
        return pd.DataFrame(
            names | {"row": step, "target": labels.get(step), "value": value}
            for step, value in steps.items()
        )

    def __repr__(self) -> str:
        flags = f", flags={self.flags}" if self.flags else ""
        return f"Score({self.metric} of {self.method} = {self.value:.4g}{flags})"
