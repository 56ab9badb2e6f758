"""A function of which players are present, scores on its players, and a memory of its values."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.address import is_mask
from mechattr.core.results import UNKNOWN, Subject
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import widen

Masks = Tensor | np.ndarray | Sequence[Sequence[int]]
"""[batch, player], with 1 or True where a player is kept."""


Coalition = int
"""A mask as a set of bits: bit i is set where player i is kept."""


class Game:
    """Masks [batch, player], True where a player is kept, to values [batch, target].

    `fn` gets a boolean tensor and may return [batch] for a single target. `players` is a count or
    names. `calls` counts the masks evaluated.
    """

    def __init__(self, fn: Callable[[Any], Any], players: int | Sequence[str]) -> None:
        names = range(players) if isinstance(players, int) else players
        self.fn, self.players, self.calls = fn, [str(name) for name in names], 0
        if not self.players:
            raise MechattrError("A game needs at least one player.")

    def __repr__(self) -> str:
        return f"Game({len(self.players)} players, {self.calls} calls)"

    @property
    def subject(self) -> Subject:
        return UNKNOWN

    def __call__(self, masks: Masks) -> Float[Tensor, "batch target"]:
        masks = as_masks(masks, len(self.players))
        values = widen(torch.as_tensor(self.fn(masks)).detach().cpu() * 1.0)
        if values.ndim not in (1, 2) or len(values) != len(masks):
            raise MechattrError(
                f"The game gave shape {list(values.shape)} for {len(masks)} masks. It must give "
                "[batch] or [batch, target]."
            )
        if not values.isfinite().all():
            row = int((~values.isfinite()).nonzero()[0, 0])
            raise MechattrError(
                f"The game is NaN or infinite at the mask {masks[row].int().tolist()}."
            )
        self.calls += len(masks)
        return values.reshape(len(masks), -1)

    def scalar(self, masks: Masks, target: int | None = None) -> Float[Tensor, "batch"]:
        """One number for each mask: that of `target`, or the mean over the targets."""
        values = self(masks).double()
        count = values.shape[1]
        if target is not None and not -count <= target < count:
            raise MechattrError(f"There is no target {target}; the game has 0 to {count - 1}.")
        return self._mean(values) if target is None else values[:, target]

    def _mean(self, values: Float[Tensor, "batch target"]) -> Float[Tensor, "batch"]:
        return values.mean(dim=1)


def require_game(game: object) -> Game:
    if not isinstance(game, Game):
        raise MechattrError(
            f"Expected a game, not a {type(game).__name__}. Make one with ma.token_game, "
            "ma.head_game, ma.data_game or ma.Game(fn, players)."
        )
    return game


def as_masks(masks: Masks, n: int) -> Bool[Tensor, "batch player"]:
    masks = torch.as_tensor(masks).cpu()
    if masks.shape[1:] != (n,) or not len(masks):
        raise MechattrError(f"Masks are {list(masks.shape)}; this game takes [batch, {n}].")
    if masks.dtype != torch.bool and not ((masks == 0) | (masks == 1)).all():
        raise MechattrError("Masks hold 1 or True for a kept player, and otherwise 0 or False.")
    return masks.bool()


def leave_one_out(game: Game) -> Float[Tensor, "player target"]:
    """f(all) - f(all but i), from n + 1 masks."""
    n = len(game.players)
    values = game(~torch.eye(n + 1, n, dtype=torch.bool))
    return values[-1] - values[:-1]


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


class MaskMemory:
    def __init__(self, evaluate: Callable[[Tensor], Tensor], n_players: int) -> None:
        self.evaluate, self.n_players = evaluate, n_players
        self.values: dict[Coalition, Tensor] = {}

    def __call__(self, masks: Bool[Tensor, "batch player"]) -> Tensor:
        wanted = coalitions(masks)
        self.learn(wanted)
        return torch.stack([self.values[coalition] for coalition in wanted])

    def unknown(self, wanted: Iterable[Coalition]) -> list[Coalition]:
        return [coalition for coalition in dict.fromkeys(wanted) if coalition not in self.values]

    def learn(self, wanted: Iterable[Coalition]) -> None:
        if new := self.unknown(wanted):
            self.values.update(zip(new, self.evaluate(self.masks(new)), strict=True))

    def masks(self, wanted: Iterable[Coalition]) -> Bool[Tensor, "batch player"]:
        width = (self.n_players + 7) // 8
        joined = b"".join(coalition.to_bytes(width, "little") for coalition in wanted)
        packed = np.frombuffer(joined, np.uint8).reshape(-1, width)
        bits = np.unpackbits(packed, axis=1, count=self.n_players, bitorder="little")
        return torch.from_numpy(bits.view(bool))


def coalitions(masks: Bool[Tensor, "batch player"]) -> list[Coalition]:
    packed = np.packbits(masks.numpy(), axis=1, bitorder="little")
    return [int.from_bytes(row.tobytes(), "little") for row in packed]
