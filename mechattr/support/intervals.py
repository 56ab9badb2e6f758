"""The uncertainty of a mean over examples."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy  # It loads `stats`, which takes a second, when that is first used.
import scipy.special

_RESAMPLES = 1000
_DRAWS_AT_ONCE = 2**16
_CELLS_AT_ONCE = 2**12


class Estimate(NamedTuple):
    """A value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        interval = "" if math.isnan(self.low) else f" [{self.low:z.2f}, {self.high:z.2f}]"
        return f"{self.value:z.2f}{interval}"


def wilson_interval(hits: np.ndarray) -> Estimate:
    """For a share. Resampling would give no width where every try is a hit."""
    found = scipy.stats.binomtest(int(hits.sum()), len(hits))
    return Estimate(float(found.statistic), *map(float, found.proportion_ci(method="wilson")))


def paired_shares(before: np.ndarray, after: np.ndarray, level: float) -> Estimate:
    """The rise in a share, on pairs of tries (Bonett and Price 2012)."""
    count, gained, lost = len(before) + 2, (after & ~before).sum() + 1, (before & ~after).sum() + 1
    middle = (gained - lost) / count
    spread = math.sqrt(((gained + lost) / count - middle**2) / count)
    margin = spread * scipy.special.ndtri((1 + level) / 2)
    ends = np.clip([middle - margin, middle + margin], -1, 1)
    return Estimate(float(after.mean() - before.mean()), *ends.tolist())


def interval(values: Any, weights: Any = 1) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, resampling examples. One value has no interval."""
    sample = np.asarray(values, dtype=float)
    weights = np.broadcast_to(weights, len(sample))
    return _bootstrap(len(sample), lambda rows, axis: np.average(sample[rows], axis, weights[rows]))


def median_interval(values: Any) -> tuple[float, float, float]:
    sample = np.asarray(values, dtype=float)
    return _bootstrap(len(sample), lambda rows, axis: np.median(sample[rows], axis))


def _bootstrap(count: int, statistic: Callable[..., Any]) -> tuple[float, float, float]:
    """`statistic(rows, axis)` on all the rows, and the ends of its interval."""
    every = np.arange(count)
    whole = float(statistic(every, -1)) if count else math.nan
    if count < 2:
        return whole, math.nan, math.nan
    found = scipy.stats.bootstrap(
        [every],
        statistic,
        n_resamples=_RESAMPLES,
        batch=math.ceil(_DRAWS_AT_ONCE / count),
        method="percentile",
        random_state=np.random.default_rng(0),
    )
    low, high = found.confidence_interval
    return whole, float(low), float(high)


def cell_intervals(each: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the 95% interval of the mean over the first axis, for every cell.

    Copies of an example have the same number in `groups`, and are resampled as one.
    """
    weights, cells = _resampled(groups.max() + 1)[:, groups], each.reshape(len(each), -1)
    weights /= weights.sum(axis=1, keepdims=True)
    pieces = np.array_split(cells, 1 + cells.shape[1] // _CELLS_AT_ONCE, axis=1)
    low, high = np.hstack([np.quantile(weights @ some, [0.025, 0.975], axis=0) for some in pieces])
    return low.reshape(each.shape[1:]), high.reshape(each.shape[1:])


def ratio_interval(
    above: np.ndarray, below: np.ndarray, groups: np.ndarray
) -> tuple[float, float, float]:
    """The ratio of two means over the same examples, and its 95% percentile interval.

    Copies of an example have the same number in `groups`, and are resampled as one.
    """
    ratio = float(above.mean() / below.mean())
    above, below = (np.bincount(groups, side) for side in (above, below))
    if len(above) < 2:
        return ratio, math.nan, math.nan
    weights = _resampled(len(above))
    numerators, denominators = weights @ above, weights @ below
    ratios = numerators[denominators != 0] / denominators[denominators != 0]
    low, high = np.quantile(ratios, [0.025, 0.975])
    return ratio, float(low), float(high)


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """A number from 0 for each key. Equal keys get the same."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys])


def _resampled(count: int) -> np.ndarray:
    """[resample, example] weights, which sum to 1 in each.

    One matrix product then resamples all the cells of a grid, where scipy would copy them all.
    """
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count


def student_margin(differences: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for their mean."""
    n = len(differences)
    if n < 2:
        return math.inf
    return float(scipy.stats.t.ppf(0.975, n - 1) * scipy.stats.sem(differences))
