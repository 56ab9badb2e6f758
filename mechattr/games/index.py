"""Scores on a game's players and on sets of them, which keep the players' names."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.indices import is_mask
from mechattr.support.errors import MechattrError, unknown


class Interaction(NamedTuple):
    names: tuple[str, ...]
    score: float
    players: tuple[int, ...]
    kind: str = ""
    """From `Spectrum.strongest`: "synergy", "redundancy" or "mixed"."""


class Index:
    """Each player's score, in order, and then those of the larger sets that have one.

    `index["not", "bad"]` or `index[0, 1]` is the score of one set, and `np.asarray(index)` all.
    """

    def __init__(
        self, name: str, players: Sequence[str], terms: Mapping[tuple[int, ...], float]
    ) -> None:
        self.name, self.players, self._terms = name, list(players), terms
        larger = sorted((t for t in terms if len(t) > 1 and terms[t]), key=lambda t: (len(t), t))
        self.sets = [*((player,) for player in range(len(players))), *larger]
        self.labels = [" + ".join(players[player] for player in t) for t in self.sets]
        self.scores: Float[Tensor, "set"] = torch.tensor(
            [terms.get(t, 0.0) for t in self.sets], dtype=torch.float64
        )

    def __repr__(self) -> str:
        shown = [f"{' + '.join(one.names)}: {one.score:.3g}" for one in self.top(8)]
        return f"{self.name}({', '.join(shown + ['…'] * (len(self) > 8))})"

    def __len__(self) -> int:
        return len(self.sets)

    def __iter__(self) -> Iterator[Interaction]:
        for players, score in zip(self.sets, self.scores.tolist(), strict=True):
            yield Interaction(tuple(self.players[player] for player in players), score, players)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.scores.numpy(), dtype)

    def __getitem__(self, players: Any) -> float:
        return self._terms.get(resolve(self.players, players), 0.0)

    def frame(self) -> pd.DataFrame:
        """A line for each player, and for each larger set that has a score."""
        orders, scores = list(map(len, self.sets)), self.scores.numpy()
        return pd.DataFrame(
            {"names": self.labels, "players": self.sets, "order": orders, "score": scores}
        )

    def top(self, k: int | None = 10, order: int | None = None) -> list[Interaction]:
        """The `k` largest in absolute value, of any size or of exactly `order` players."""
        if k is not None and k < 1:
            raise MechattrError(f"k must be at least 1, or None for all, not {k}.")
        chosen = (one for one in self if order in (None, len(one.players)))
        return sorted(chosen, key=lambda one: -abs(one.score))[:k]


def resolve(names: Sequence[str], players: Any) -> tuple[int, ...]:
    """The rising indices of one player or several, each given by its name or its index."""

    def find(player: Any) -> int:
        if not isinstance(player, str):
            if not -len(names) <= operator.index(player) < len(names):
                raise MechattrError(f"There is no player {player}; they are 0 to {len(names) - 1}.")
            return int(player) % len(names)
        found = [index for index, name in enumerate(names) if name == player]
        if len(found) > 1:
            raise MechattrError(f"{player!r} names the players {found}. Give one of these indices.")
        if not found:
            raise unknown("player", player, names)
        return found[0]

    if is_mask(players):
        if len(players) != len(names):
            raise MechattrError(f"The mask has {len(players)} entries for {len(names)} players.")
        return tuple(index for index, is_chosen in enumerate(players) if is_chosen)
    return tuple(sorted(set(map(find, [players] if np.isscalar(players) else players))))
