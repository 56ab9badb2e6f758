"""The uncertainty of a mean over examples."""

import math
from typing import Any

import numpy as np

_RESAMPLES = 1000


def interval(values: Any, weights: Any = 1) -> tuple[float, float, float]:
    """The mean and its 95% percentile interval, resampling examples. One value has no interval."""
    sample, rng = np.asarray(values, dtype=float), np.random.default_rng(0)
    if len(sample) < 2:
        return float(sample[0]) if len(sample) else math.nan, math.nan, math.nan
    weights = np.broadcast_to(weights, len(sample))
    draws = (rng.choice(len(sample), len(sample)) for _ in range(_RESAMPLES))
    means = [np.average(sample[drawn], weights=weights[drawn]) for drawn in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(np.average(sample, weights=weights)), float(low), float(high)
