"""RegressionMSR (Witter, Liu and Musco, arXiv 2506.11849): trees, with their error corrected."""

from collections.abc import Callable

import lightgbm
import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.interactions import trees
from mechattr.interactions.fourier import r_squared
from mechattr.interactions.surrogate import FOLDS, Masks, Values
from mechattr.support.seeds import stream


def draw_by_size(n: int, budget: int, seed: int) -> Bool[Tensor, "mask n"]:
    """The full and the empty mask, then independent ones whose size is uniform from 0 to n.

    Fair coins almost never reach the extreme sizes that Shapley values weigh. The first m players
    of these masks are again of uniform size, so they serve a target that sees only those.
    """
    rng = stream("sizes", seed)
    shares = torch.cat([torch.tensor([[1.0], [0.0]]), torch.rand(budget - 2, 1, generator=rng)])
    return torch.rand(budget, n, generator=rng) < shares


def correction(masks: Masks, errors: Values, rise: float) -> Float[np.ndarray, "n"]:
    """An unbiased estimate of the Shapley values of `errors`, from masks of uniform size.

    `rise` is the error at the full mask less that at the empty one.
    """
    n, sizes = masks.shape[1], masks.sum(axis=1, keepdims=True)
    inner = (sizes > 0) & (sizes < n)
    weights = np.where(masks, 1 / np.maximum(sizes, 1), -1 / np.maximum(n - sizes, 1)) * inner
    return rise / n + (n + 1) * errors @ weights / len(masks)


def regression_msr(
    masks: Masks, values: Values, boost: Callable[[Masks, Values], lightgbm.Booster]
) -> tuple[Float[np.ndarray, "n"], float]:
    """Shapley values, and the trees' held-out R². Each fold corrects trees fitted to the others."""
    fold = np.concatenate([[-1, -1], np.arange(len(masks) - 2) % FOLDS])
    estimates, predicted = [], np.zeros(len(masks))
    for k in range(FOLDS):
        held = fold == k
        booster = boost(masks[~held], values[~held])
        errors = values - booster.predict(masks.astype(np.float32), num_threads=1)
        predicted[held] = (values - errors)[held]
        rest = correction(masks[held], errors[held], errors[0] - errors[1])
        estimates.append(trees.shapley(booster) + rest)
    return np.mean(estimates, axis=0), r_squared(predicted[2:], values[2:])
