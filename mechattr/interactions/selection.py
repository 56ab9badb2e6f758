"""The set of a given size on which a spectrum is largest."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse
from jaxtyping import Bool
from torch import Tensor

from mechattr.interactions.fourier import Terms, evaluate, incidence
from mechattr.interactions.indices import mobius
from mechattr.support.errors import warn

_FEW_SETS = 20_000


class Selection(NamedTuple):
    names: tuple[str, ...]
    players: tuple[int, ...]
    mask: Bool[Tensor, "player"]
    """True for the players that stay."""
    value: float
    """The spectrum's prediction. `game(mask[None])` is the real value."""


def maximise(fourier: Terms, n: int, kept: int, seconds: float) -> Bool[np.ndarray, "n"]:
    if math.comb(n, kept) <= _FEW_SETS:
        masks = incidence(list(itertools.combinations(range(n), kept)), n).toarray() > 0
    else:
        found, proven = program(mobius(fourier), n, kept, seconds)
        if proven:
            return found[0]
        warn(
            f"The best set was not proven in {seconds:g} s, so this is the best one found. Raise "
            "`seconds`, or keep fewer terms with spectrum.largest(100)."
        )
        masks = np.array([*found, greedy(fourier, n, kept)])
    return masks[evaluate(fourier, masks).argmax()]


def program(terms: Terms, n: int, kept: int, seconds: float) -> tuple[list[np.ndarray], bool]:
    """A 0/1 program on Möbius terms, with x_i for a player and y_T for the product over a set.

    A gain needs only y_T ≤ x_i, and a loss only y_T ≥ Σ x_i - |T| + 1.
    """
    sets = [players for players in terms if len(players) > 1]
    gains = np.array([terms.get(players, 0.0) for players in [*zip(range(n)), *sets]])
    holds = incidence(sets, n).astype(float)
    y, losing = scipy.sparse.eye_array(len(sets), format="csr"), gains[n:] < 0
    term, player = holds[~losing].nonzero()
    x = scipy.sparse.eye_array(n, format="csr")
    rows = scipy.sparse.block_array([[-x[player], y[~losing][term]], [holds[losing], -y[losing]]])
    limits = np.concatenate([np.zeros(len(term)), holds[losing].sum(axis=1) - 1])
    is_player = np.arange(len(gains)) < n
    result = scipy.optimize.milp(
        -gains / (abs(gains).max() or 1),
        integrality=is_player,
        bounds=(0, 1),
        constraints=[(rows, -np.inf, limits), (is_player * 1.0, kept, kept)],
        options={"time_limit": seconds, "mip_rel_gap": 0},
    )
    return [] if result.x is None else [result.x[:n] > 0.5], result.success


def greedy(fourier: Terms, n: int, kept: int) -> Bool[np.ndarray, "n"]:
    """From the full set, remove the player whose absence gains the most, one at a time."""
    holds, mask = incidence(list(fourier), n), np.ones(n, bool)
    signed = np.array([(-1) ** len(players) * value for players, value in fourier.items()])
    for _ in range(n - kept):
        player = np.where(mask, signed @ holds, np.inf).argmin()
        signed[holds[:, [player]].nonzero()[0]] *= -1
        mask[player] = False
    return mask
