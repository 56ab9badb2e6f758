"""What several metrics need of an attribution."""

import math
import statistics
from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.checks import check
from mechattr.core.model import Model
from mechattr.core.units import group, words
from mechattr.support.errors import MechattrError


def require_attribution(attribution: Any) -> None:
    if not isinstance(attribution, Attribution):
        raise MechattrError(
            f"This metric scores an Attribution, not a {type(attribution).__name__}. Call the "
            "method first, or wrap your own scores in ma.Attribution(example, scores)."
        )


def require_method(model: Model, method: Any, example: Any) -> None:
    if not callable(method) or example is None:
        raise MechattrError(
            "This metric judges a method, not one attribution. Call metric(model, method, example)."
        )
    check(model, example)


def mean(values: Iterable[float]) -> float:
    """NaN for no values, which `Score` then reports as undefined."""
    listed = list(values)
    return statistics.fmean(listed) if listed else math.nan


def ranks(scores: Float[Tensor, "unit"], rng: torch.Generator) -> Int[Tensor, "unit"]:
    """0 for the highest score. Ties fall at random: by position would favour sparse methods."""
    shuffle = torch.randperm(len(scores), generator=rng)
    return shuffle[scores[shuffle].argsort(descending=True, stable=True)].argsort()


def by_word(attribution: Attribution) -> Attribution:
    """Columns pooled into words, unless they are already coarser than that."""
    units = group(attribution.example, words)
    finer = set(units.cuts) <= set(attribution.columns.cuts)
    return attribution.pooled(units, attribution.rows) if finer else attribution
