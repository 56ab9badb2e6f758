"""The parity basis: f(S) = Σ_T F(T) (-1)^|S ∩ T|, where S is the set of players that are kept."""

import itertools
from collections.abc import Sequence

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float

Set = tuple[int, ...]
Terms = dict[Set, float]
"""A number for each of some sets of players, whose indices rise."""


def members(bits: int) -> Set:
    found = []
    while bits:
        found.append((bits & -bits).bit_length() - 1)
        bits &= bits - 1
    return tuple(found)


def incidence(sets: Sequence[Set], n: int) -> scipy.sparse.csr_array:
    """[set, player], 1 where the set holds the player."""
    players = np.fromiter(itertools.chain.from_iterable(sets), np.int64)
    starts = np.cumsum([0, *map(len, sets)])
    return scipy.sparse.csr_array(
        (np.ones(len(players), np.uint8), players, starts), (len(sets), n)
    )


def parities(
    masks: Bool[np.ndarray, "mask n"], sets: Sequence[Set]
) -> Float[np.ndarray, "mask set"]:
    return 1.0 - 2 * (masks @ incidence(sets, masks.shape[1]).T & 1)


def evaluate(terms: Terms, masks: Bool[np.ndarray, "mask n"]) -> Float[np.ndarray, "mask"]:
    sets, weights = list(terms), np.array(list(terms.values()))
    size = max(1, 2**22 // len(masks))
    blocks = (slice(first, first + size) for first in range(0, len(sets), size))
    return sum((parities(masks, sets[at]) @ weights[at] for at in blocks), np.zeros(len(masks)))


def walsh_hadamard(masks: Bool[np.ndarray, "mask n"], values: Float[np.ndarray, "mask"]) -> Terms:
    """The exact spectrum, from each of the 2^n masks once. Terms at rounding error are left out."""
    n = masks.shape[1]
    table = values[np.argsort(masks @ (1 << np.arange(n)))]
    for player in range(n):
        absent, kept = table.reshape(-1, 2, 1 << player).swapaxes(0, 1)
        table = np.stack([absent + kept, absent - kept], axis=1).ravel() / 2
    real = np.flatnonzero(abs(table) > 1e-15 * abs(values).max())
    return {(): 0.0} | {members(int(bits)): float(table[bits]) for bits in real}


def up_to(terms: Terms, order: int) -> Terms:
    return {players: value for players, value in terms.items() if len(players) <= order}


def largest(terms: Terms, count: int | None = None, energy: float | None = None) -> Terms:
    """The constant and the largest other terms: `count` in all, or enough for a share of energy."""
    sets = sorted(filter(None, terms), key=lambda players: -abs(terms[players]))
    if energy is not None and sets:
        held = np.cumsum([terms[players] ** 2 for players in sets])
        sets = sets[: np.searchsorted(held, energy * held[-1]) + 1]
    return {players: terms.get(players, 0.0) for players in [(), *sets][:count]}


def r_squared(predicted: Float[np.ndarray, "mask"], values: Float[np.ndarray, "mask"]) -> float:
    """NaN where the values are constant."""
    if not np.ptp(values):
        return float("nan")
    return float(1 - np.mean((predicted - values) ** 2) / values.var())
