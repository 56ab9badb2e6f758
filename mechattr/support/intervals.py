"""The uncertainty of a mean over examples."""

import math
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


def cell_intervals(each: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ends of the 95% interval of the mean over the first axis, for every cell."""
    weights, cells = _resampled(len(each)), each.reshape(len(each), -1)
    pieces = np.array_split(cells, 1 + cells.shape[1] // _CELLS_AT_ONCE, axis=1)
    low, high = np.hstack([np.quantile(weights @ some, [0.025, 0.975], axis=0) for some in pieces])
    return low.reshape(each.shape[1:]), high.reshape(each.shape[1:])


def ratio_interval(above: np.ndarray, below: np.ndarray) -> tuple[float, float, float]:
    """The ratio of two means over the same examples, and its 95% percentile interval."""
    ratio = float(above.mean() / below.mean())
    if len(above) < 2:
        return ratio, math.nan, math.nan
    weights = _resampled(len(above))
    numerators, denominators = weights @ above, weights @ below
    ratios = numerators[denominators != 0] / denominators[denominators != 0]
    low, high = np.quantile(ratios, [0.025, 0.975])
    return ratio, float(low), float(high)


def _resampled(count: int) -> np.ndarray:
    """[resample, example] weights, which sum to 1 in each."""
    return np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLES) / count
