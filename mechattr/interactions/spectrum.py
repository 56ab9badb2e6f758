"""A sparse stand-in for a game, and what can be read from it.

It is written in the parity basis: f(S) = Σ_T F(T) (-1)^|S ∩ T|, where S is the set of players that
are kept. Interaction indices are loops over the subsets of its terms, and the best set of a given
size is an integer program.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.sparse
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.results import UNKNOWN, Drawn, Subject
from mechattr.games.game import Index, Interaction, Masks, as_masks, resolve
from mechattr.interactions.samples import Samples
from mechattr.support.errors import MechattrError, unknown, warn

Goal = Literal["max", "min", "change"]


Set = tuple[int, ...]
Terms = dict[Set, float]
"""A number for each of some sets of players, whose indices rise."""


_MOST_SETS = 2**22


_FEW_SETS = 20_000


class Selection(NamedTuple):
    names: tuple[str, ...]
    players: tuple[int, ...]
    mask: Bool[Tensor, "player"]
    """True for the players that stay."""
    value: float
    """The spectrum's prediction. `game(mask[None])` is the real value."""


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(Drawn):
    """g(S) = Σ terms[T] (-1)^|S ∩ T|, where S is kept. So a helpful player's own term is negative.

    Read the indices, not the terms. They are exact for g, and as true of the game as `r2` says.
    """

    players: Sequence[str]
    terms: Mapping[tuple[int, ...], float]
    r2: float = float("nan")
    """On masks that were held out of the fit."""
    samples: Samples | None = None
    method: str = "custom"
    exact: bool = False

    def __post_init__(self) -> None:
        valid = all(
            all(a < b for a, b in itertools.pairwise((-1, *t, self._n))) for t in self.terms
        )
        if not valid or not np.isfinite(list(self.terms.values())).all():
            raise MechattrError("A term is a tuple of rising player indices, with a finite number.")

    def __repr__(self) -> str:
        fit = "exact" if self.exact else f"held-out R² {self.r2:.3f}"
        size = f"{self._n} players, {len(self.terms)} terms"
        return f"Spectrum({self.method}, {size}, {fit}, {self.calls} calls)"

    @property
    def _n(self) -> int:
        return len(self.players)

    @functools.cached_property
    def _terms(self) -> Terms:
        return {(): 0.0, **self.terms}

    @property
    def calls(self) -> int:
        """The masks that the game was asked for, those held out included."""
        return len(self.samples or ())

    @property
    def gap(self) -> float:
        """The game's f(all) - f(none), less the sum of the Shapley values."""
        known = self.samples
        ends = known and [known.values[(known.masks == bit).all(dim=1)] for bit in (True, False)]
        if not ends or not all(map(len, ends)):
            raise MechattrError("The gap needs samples that hold the full and the empty mask.")
        return float(ends[0].mean() - ends[1].mean() - self.shapley().scores.sum())

    @property
    def subject(self) -> Subject:
        return self.samples.subject if self.samples else UNKNOWN

    @property
    def _view(self) -> str:  # type: ignore[override]
        are_heads = all(re.fullmatch(r"\d+\.\d+", name) for name in self.players)
        return "heads" if are_heads else "arcs"

    def frame(self, order: int = 2) -> pd.DataFrame:
        """Each player's Shapley value, and the Shapley interactions of up to `order` players."""
        return self.shapley(order).frame()

    def predict(self, masks: Masks) -> Float[Tensor, "batch"]:
        """g at each of [batch, player] masks."""
        return torch.from_numpy(evaluate(self._terms, as_masks(masks, self._n).numpy()))

    def r2_on(self, samples: Samples) -> float:
        """R² on other samples of the game, without the full and the empty mask."""
        if samples.players != list(self.players):
            raise MechattrError("These samples have other players. Draw them from the same game.")
        inner = samples.inner()
        if np.isnan(r2 := r_squared(self.predict(inner.masks).numpy(), inner.values.numpy())):
            warn("The game is constant on these samples, so R² is undefined.")
        return r2

    def largest(self, k: int) -> "Spectrum":
        """The constant and the largest other terms, `k` in all. Its R² is unknown: use `r2_on`."""
        terms = largest(self._terms, _count("k", k, 1))
        return replace(self, terms=terms, r2=float("nan"), exact=False)

    def index(self, name: str, order: int) -> Index:
        """An index by its method's name, on sets of up to `order` players."""
        if name not in INDICES:
            raise unknown("index", name, INDICES)
        order = min(_count("order", order, 1), self._n)
        return Index(name, self.players, INDICES[name](self._terms, order))

    def shapley(self, order: int = 1) -> Index:
        """Shapley values, and above order 1 the Shapley interaction index."""
        return self.index("shapley", order)

    def banzhaf(self, order: int = 1) -> Index:
        """The mean effect of a player, or of a set beyond its parts, over all masks."""
        return self.index("banzhaf", order)

    def mobius(self, order: int | None = None) -> Index:
        """What each set adds beyond its subsets: g(S) is the sum over the subsets of S."""
        return self.index("mobius", self._n if order is None else order)

    def faith_shapley(self, order: int = 2) -> Index:
        return self.index("faith_shapley", order)

    def faith_banzhaf(self, order: int = 2) -> Index:
        return self.index("faith_banzhaf", order)

    def shapley_taylor(self, order: int = 2) -> Index:
        return self.index("shapley_taylor", order)

    def influence(self) -> Index:
        """The variance that each player takes part in."""
        return Index("influence", self.players, influence(self._terms))

    def strongest(
        self,
        order: int = 2,
        k: int | None = 10,
        *,
        index: str = "shapley",
        helpful: bool | None = None,
    ) -> list[Interaction]:
        """The `k` sets of exactly `order` players with the largest absolute scores.

        Players that all push one way are in "synergy" if together they push further than apart,
        and in "redundancy" if less far; other sets are "mixed". A player's way is the sign of its
        Shapley value, unless `helpful` gives True or False for each.
        """
        ups = np.asarray(self.shapley().scores >= 0 if helpful is None else helpful, dtype=bool)
        if ups.shape != (self._n,):
            raise MechattrError(f"`helpful` needs True or False for each of {self._n} players.")

        def kind(one: Interaction) -> str:
            if len(ways := set(ups[list(one.players)])) > 1:
                return "mixed"
            return "synergy" if ways.pop() == (one.score > 0) else "redundancy"

        found = self.index(index, order).top(k, order)
        return [one._replace(kind=kind(one)) if order > 1 else one for one in found]

    def energy(self, groups: Sequence[Hashable]) -> dict[str, float]:
        """Shares of the variance: "linear", and in interactions "within" or "across" groups."""
        if len(groups) != self._n:
            raise MechattrError(f"Give a group for each of the {self._n} players.")
        labels, shares = np.asarray(groups), dict.fromkeys(["linear", "within", "across"], 0.0)
        for players in filter(None, self.terms):
            inside = "within" if len(set(labels[list(players)])) == 1 else "across"
            shares["linear" if len(players) == 1 else inside] += self.terms[players] ** 2
        if not (total := sum(shares.values())):
            raise MechattrError("The spectrum is constant, so it has no energy to share out.")
        return {name: share / total for name, share in shares.items()}

    def hierarchy(self, k: int | None = None) -> dict[str, float]:
        """How far the `k` largest terms hold each other's subsets (arXiv 2505.17495).

        "direct" is the share of a term's subsets one smaller that are held, "staircase" whether a
        chain of them leads to the constant, and "strong" whether all are. Trees favour such terms,
        so only an exact or a SPEX spectrum says anything about the game.
        """
        held = set((self if k is None else self.largest(k))._terms)
        rates: dict[Set, tuple[float, bool, bool]] = {(): (1.0, True, True)}
        for players in sorted(held - {()}, key=len):
            below = [rates.get(t) for t in itertools.combinations(players, len(players) - 1)]
            rates[players] = (
                fmean(map(bool, below)),
                any(rate and rate[1] for rate in below),
                all(rate and rate[2] for rate in below),
            )
        means = map(fmean, zip(*rates.values(), strict=True))
        return dict(zip(["direct", "staircase", "strong"], means, strict=True))

    def best_to_remove(self, r: int, goal: Goal = "change", *, seconds: float = 20) -> Selection:
        """The `r` players whose removal changes g the most, or leaves it at its "max" or "min"."""
        return self._best(self._n - _count("r", r, 0, self._n), False, goal, seconds)

    def best_to_keep(self, r: int, goal: Goal = "max", *, seconds: float = 20) -> Selection:
        """The `r` players on which, with no others, g is the largest."""
        return self._best(_count("r", r, 0, self._n), True, goal, seconds)

    def _best(self, kept: int, names_kept: bool, goal: Goal, seconds: float) -> Selection:
        signs = {"max": [1], "min": [-1], "change": [1, -1]}
        if goal not in signs:
            raise unknown("goal", goal, signs)
        masks = [np.ones(self._n, bool)]
        for sign in signs[goal]:
            terms = {players: sign * value for players, value in self._terms.items()}
            masks.append(maximise(terms, self._n, kept, seconds))
        values = self.predict(np.array(masks))
        best = int((values[1:] - values[0]).abs().argmax()) + 1
        players = resolve(self.players, np.flatnonzero(masks[best] == names_kept))
        names = tuple(self.players[player] for player in players)
        return Selection(names, players, torch.from_numpy(masks[best]), float(values[best]))


def _count(name: str, value: Any, least: int, most: float = float("inf")) -> int:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        limit = f" to {most}" if most < float("inf") else ""
        raise MechattrError(f"{name} must be a whole number from {least}{limit}, not {value!r}.")
    return int(value)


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


def _spread(terms: Terms, order: int, weight: Callable[[int, int], float]) -> Terms:
    """For each T of up to `order` players, the sum over U ⊇ T of weight(|T|, |U|) terms[U]."""
    total: Terms = defaultdict(float)
    for players, value in terms.items():
        for size in range(min(order, len(players)) + 1):
            if share := weight(size, len(players)):
                for subset in itertools.combinations(players, size):
                    total[subset] += share * value
    return dict(total)


def mobius(fourier: Terms) -> Terms:
    """M, with f(S) = Σ M(T) over T ⊆ S. One player at a time, so no pair of sets is visited."""
    if (degree := max(map(len, fourier))) > _MOST_SETS.bit_length():
        raise MechattrError(
            f"A term of {degree} players has 2^{degree} Möbius values, too many to list. Use "
            "shapley(order) or banzhaf(order)."
        )
    total, holding = defaultdict(float, fourier), defaultdict(list)
    for players in fourier:
        for player in players:
            holding[player].append(players)
    for player in sorted(holding):
        for players in holding[player]:
            rest = tuple(other for other in players if other != player)
            if rest not in total:
                for other in rest:
                    holding[other].append(rest)
            total[rest] += total[players]
    return {players: (-2) ** len(players) * value for players, value in total.items()}


def banzhaf(fourier: Terms, order: int) -> Terms:
    return {t: (-2) ** len(t) * value for t, value in fourier.items() if len(t) <= order}


def shapley(fourier: Terms, order: int) -> Terms:
    """Grabisch and Roubens (1999); at order 1 the Shapley value."""
    return _spread(fourier, order, lambda t, u: 0 if (u - t) % 2 else (-2) ** t / (u - t + 1))


def faith_banzhaf(fourier: Terms, order: int) -> Terms:
    """Tsai, Yeh and Ravikumar, arXiv 2203.00870."""
    return mobius(up_to(fourier, order))


def faith_shapley(fourier: Terms, order: int) -> Terms:
    """Tsai, Yeh and Ravikumar, arXiv 2203.00870."""

    def weight(t: int, u: int) -> float:
        if u <= order:
            return float(t == u)
        share = comb(order, t) * comb(u - 1, order) / comb(u + order - 1, order + t)
        return (-1) ** (order - t) * t / (order + t) * share

    return _spread(mobius(fourier), order, weight)


def shapley_taylor(fourier: Terms, order: int) -> Terms:
    """Dhamdhere, Agarwal and Sundararajan, arXiv 1902.05622."""
    return _spread(
        mobius(fourier), order, lambda t, u: 1 / comb(u, order) if t == order else float(t == u)
    )


def influence(fourier: Terms) -> Terms:
    return _spread({t: value**2 for t, value in fourier.items()}, 1, lambda t, _: t)


INDICES: dict[str, Callable[[Terms, int], Terms]] = {
    "shapley": shapley,
    "banzhaf": banzhaf,
    "mobius": lambda fourier, order: up_to(mobius(fourier), order),
    "faith_shapley": faith_shapley,
    "faith_banzhaf": faith_banzhaf,
    "shapley_taylor": shapley_taylor,
}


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
