"""From scores to the probability with which each token's embedding elements are kept."""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

Signed = Literal["abs", "positive", "raw"]
_FLOOR = 1e-12  # Exact zeros, common after a ReLU, would make a high π unreachable.
_REFERENCE_ALPHA = 128.0


def unsigned(scores: Float[Tensor, "*shape"], signed: Signed) -> Float[Tensor, "*shape"]:
    return {"abs": scores.abs(), "positive": scores.relu(), "raw": scores}[signed]


def min_max(scores: Float[Tensor, "pos"]) -> Float[Tensor, "pos"]:
    """Scaled to [0, 1], in float64. Constant scores become 0."""
    shifted = scores.double() - scores.min()
    return shifted / shifted.max() if shifted.any() else shifted


def at_retention(
    scaled: Float[Tensor, "pos"], grid: Float[Tensor, "point"], saturate: bool = False
) -> Float[Tensor, "point pos"]:
    """s^α for each π of the grid, with α found by bisection so that the mean is π.

    No α lowers the n1 scores that equal 1, so below n1 / n they share π between them; `saturate`
    keeps them whole, as the reference code does. Constant scores give π everywhere.
    """
    pi = grid.double()[:, None]
    if not scaled.any():
        return pi.expand(-1, len(scaled))
    s = scaled.double().clamp(min=_FLOOR)

    def mean(alpha: Tensor) -> Tensor:
        return s.pow(alpha).mean(dim=1, keepdim=True)

    low, high = torch.zeros_like(pi), torch.full_like(pi, _REFERENCE_ALPHA)
    for _ in range(20):
        high = high.where(mean(high) <= pi, 2 * high)
    for _ in range(60):
        middle = (low + high) / 2
        too_much = mean(middle) > pi
        low, high = middle.where(too_much, low), high.where(too_much, middle)
    alpha = high.where(pi < 1, 0)
    if saturate:
        return s.pow(alpha.where(pi >= (s == 1).double().mean(), _REFERENCE_ALPHA))
    return s.pow(alpha) * (pi / mean(alpha)).clamp(max=1)
