"""The uncertainty of a mean over examples."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import scipy  # It loads `stats`, which takes a second, when that is first used.

_RESAMPLES = 1000
_DRAWS_AT_ONCE = 2**16
_CELLS_AT_ONCE = 2**12


def interval(values: Any, weights: Any = 1) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, resampling examples. One value has no interval."""
    sample, rng = np.asarray(values, dtype=float), np.random.default_rng(0)
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else math.nan, math.nan, math.nan
    weights = np.broadcast_to(weights, len(sample))

    def mean(rows: np.ndarray, axis: int = -1) -> np.ndarray:
        return np.average(sample[rows], axis, weights[rows])

    every, batch = np.arange(len(sample)), math.ceil(_DRAWS_AT_ONCE / len(sample))
    found = scipy.stats.bootstrap(
        [every], mean, n_resamples=_RESAMPLES, batch=batch, method="percentile", random_state=rng
    )
    low, high = found.confidence_interval
    return float(mean(every)), float(low), float(high)


def median_interval(values: Any) -> tuple[float, float, float]:
    """The median and its 95% percentile interval, resampling examples."""
    sample = np.asarray(values, dtype=float)
    if len(sample) < 2:
        return interval(sample)
    rng = np.random.default_rng(0)
    medians = [np.median(rng.choice(sample, len(sample))) for _ in range(_RESAMPLES)]
    low, high = np.quantile(medians, [0.025, 0.975])
    return float(np.median(sample)), float(low), float(high)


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
    """From 0, with equal keys alike."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys])


def _resampled(count: int) -> np.ndarray:
    """[resample, example] weights, which sum to 1 in each."""
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count
