"""The uncertainty of a mean over examples."""

import math
from typing import Any

import numpy as np
import scipy.stats

_RESAMPLES = 1000


def interval(values: Any, weights: Any = 1) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, resampling examples. One value has no interval."""
    sample, rng = np.asarray(values, dtype=float), np.random.default_rng(0)
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else math.nan, math.nan, math.nan
    weights = np.broadcast_to(weights, len(sample))

    def mean(rows: np.ndarray) -> float:
        return float(np.average(sample[rows], weights=weights[rows]))

    every, settings = np.arange(len(sample)), {"vectorized": False, "method": "percentile"}
    found = scipy.stats.bootstrap(
        [every], mean, n_resamples=_RESAMPLES, batch=1, random_state=rng, **settings
    )
    low, high = found.confidence_interval
    return mean(every), float(low), float(high)
