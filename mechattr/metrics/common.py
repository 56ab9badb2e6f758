"""What several metrics need of an attribution."""

import math
import statistics
from collections.abc import Iterable

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.units import group, words
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError


def require_attribution(attribution: object) -> None:
    if not isinstance(attribution, Attribution):
        raise MechattrError(
            f"This metric scores an Attribution, not a {type(attribution).__name__}. Call the "
            "method first, or wrap your own scores in ma.Attribution(example, scores)."
        )


def require_method(model: Model, method: object, example: Example | None) -> Example:
    if not callable(method) or example is None:
        raise MechattrError(
            "This metric judges a method, not one attribution. Call metric(model, method, example)."
        )
    check(model, example)
    return example


def mean(values: Iterable[float]) -> float:
    """NaN for no values, which `Score` then reports as undefined."""
    listed = list(values)
    return statistics.fmean(listed) if listed else math.nan


def ranks(scores: Float[Tensor, "unit"], rng: torch.Generator) -> Int[Tensor, "unit"]:
    """0 for the highest score. Ties fall at random: by position would favour sparse methods."""
    shuffle = torch.randperm(len(scores), generator=rng)
    return shuffle[scores[shuffle].argsort(descending=True, stable=True)].argsort()


def removal_masks(
    ranks: Int[Tensor, "unit"], counts: Int[Tensor, "point"], keeps_top: bool = False
) -> Bool[Tensor, "point unit"]:
    """What is kept at each point of a curve: all but that many of the top units, or only those."""
    is_top = ranks < counts[:, None]
    return is_top if keeps_top else ~is_top


def by_word(attribution: Attribution) -> Attribution:
    """Columns pooled into words, unless they are already coarser than that."""
    units = group(attribution.example, words)
    finer = set(units.cuts) <= set(attribution.columns.cuts)
    return attribution.pooled(units, attribution.rows) if finer else attribution
