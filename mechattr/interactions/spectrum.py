"""A sparse stand-in for a game, and what can be read from it."""

import functools
import itertools
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.subject import UNKNOWN, Subject
from mechattr.games.game import Masks, as_masks
from mechattr.games.index import Index, Interaction, resolve
from mechattr.interactions import fourier, indices
from mechattr.interactions.samples import Samples
from mechattr.interactions.selection import Selection, maximise
from mechattr.support.display import Drawn
from mechattr.support.errors import MechattrError, unknown, warn

Goal = Literal["max", "min", "change"]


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
    def _terms(self) -> fourier.Terms:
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
        return torch.from_numpy(fourier.evaluate(self._terms, as_masks(masks, self._n).numpy()))

    def r2_on(self, samples: Samples) -> float:
        """R² on other samples of the game, without the full and the empty mask."""
        if samples.players != list(self.players):
            raise MechattrError("These samples have other players. Draw them from the same game.")
        inner = samples.inner()
        if np.isnan(
            r2 := fourier.r_squared(self.predict(inner.masks).numpy(), inner.values.numpy())
        ):
            warn("The game is constant on these samples, so R² is undefined.")
        return r2

    def largest(self, k: int) -> "Spectrum":
        """The constant and the largest other terms, `k` in all. Its R² is unknown: use `r2_on`."""
        terms = fourier.largest(self._terms, _count("k", k, 1))
        return replace(self, terms=terms, r2=float("nan"), exact=False)

    def index(self, name: str, order: int) -> Index:
        """An index by its method's name, on sets of up to `order` players."""
        if name not in indices.INDICES:
            raise unknown("index", name, indices.INDICES)
        order = min(_count("order", order, 1), self._n)
        return Index(name, self.players, indices.INDICES[name](self._terms, order))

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
        return Index("influence", self.players, indices.influence(self._terms))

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
        rates: dict[fourier.Set, tuple[float, bool, bool]] = {(): (1.0, True, True)}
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
