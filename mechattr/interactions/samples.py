"""Masks with a game's value at each: the costly part, which is kept, extended and refitted."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from jaxtyping import Bool, Float, UInt8
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core import storage
from mechattr.core.results import UNKNOWN, Subject
from mechattr.games.game import Game, MaskMemory, Masks, as_masks, coalitions, require_game
from mechattr.games.tokens import TokenGame
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike
from mechattr.support.numbers import stream

FORMAT, VERSION = "mechattr.samples", 1
_MOST_BITS = 2**31


class _Stored(pydantic.BaseModel):
    players: Annotated[list[str], pydantic.Field(min_length=1)]
    target: int | None
    seed: int
    masks: list[str]
    values: list[pydantic.FiniteFloat]


class Samples:
    """`values[i]` is the game at `masks[i]`, which is True where a player is kept.

    `Samples.draw` makes them. Masks that were evaluated elsewhere can be passed in directly.
    """

    def __init__(
        self,
        players: int | Sequence[str],
        masks: Masks,
        values: Tensor | ArrayLike,
        *,
        target: int | None = None,
        seed: int = 0,
        subject: Subject = UNKNOWN,
    ) -> None:
        known = Game(lambda _: torch.as_tensor(np.asarray(values, dtype=float)), players)
        self.players, self.target, self.seed = known.players, target, seed
        self.subject = subject
        """It is not saved."""
        self.masks: Bool[Tensor, "mask player"] = as_masks(masks, len(self.players))
        self.values: Float[Tensor, "mask"] = known.scalar(self.masks)

    def __repr__(self) -> str:
        return f"Samples({len(self)} masks, {len(self.players)} players)"

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, rows: slice | Tensor) -> "Samples":
        """`samples[:256]` is what a budget of 256 would have drawn."""
        return self._with(self.masks[rows], self.values[rows])

    def _with(self, masks: Masks, values: Tensor | ArrayLike) -> "Samples":
        return Samples(
            self.players, masks, values, target=self.target, seed=self.seed, subject=self.subject
        )

    def inner(self) -> "Samples":
        """Without the full and the empty mask."""
        if not (mixed := self.masks.any(dim=1) & ~self.masks.all(dim=1)).any():
            raise MechattrError("Too few of the masks differ to fit or test on. Draw more.")
        return self[mixed]

    def merged(self) -> "Samples":
        """Each distinct mask once, with the mean of its values."""
        packed, group = np.unique(_packed(self.masks), axis=0, return_inverse=True)
        means = np.bincount(group, self.values.numpy()) / np.bincount(group)
        return self._with(_unpacked(packed, len(self.players)), means)

    @classmethod
    def draw(
        cls, game: Game, budget: int | None = None, *, seed: int = 0, target: int | None = None
    ) -> "Samples":
        """Evaluate `budget` distinct masks: the full one, the empty one, then fair coins.

        The default budget is 8 n log2(n). If all 2^n masks fit, they are all evaluated. The value
        is that of one `target`, or the mean over the game's targets.
        """
        masks = draw_masks(len(require_game(game).players), budget, seed)
        values, subject = game.scalar(masks, target), subject_of(game, target)
        return cls(game.players, masks, values, target=target, seed=seed, subject=subject)

    def extend(self, game: Game, budget: int) -> "Samples":
        """These and more, `budget` in all. One known mask is run again, to check the game."""
        if require_game(game).players != self.players:
            raise MechattrError("These samples have other players. Extend them with their game.")
        then, now = float(self.values[0]), float(game.scalar(self.masks[:1], self.target))
        if abs(now - then) > 0.1 * self.values.std(correction=0) + 1e-4 * abs(then):
            raise MechattrError(
                f"The game gives {now:.4g} at a mask where these samples hold {then:.4g}. Use the "
                "model, baseline and readout that made them, with any randomness fixed."
            )
        self.subject = subject_of(game, self.target)
        memory = MaskMemory(lambda masks: game.scalar(masks, self.target), len(self.players))
        memory.values.update(zip(coalitions(self.masks), self.values, strict=True))
        drawn = coalitions(draw_masks(len(self.players), budget, self.seed))
        wanted = memory.unknown(drawn)[: max(0, budget - len(self))]
        if not wanted:
            return self
        new = memory.masks(wanted)
        return self._with(torch.cat([self.masks, new]), torch.cat([self.values, memory(new)]))

    def save(self, path: PathLike) -> None:
        """Write versioned JSON, which is refitted without the model."""
        listed = {"masks": [bytes(row).hex() for row in _packed(self.masks)]}
        fields = {name: getattr(self, name) for name in ("players", "target", "seed")}
        fields |= listed | {"values": self.values.tolist()}
        storage.save(path, {"format": FORMAT, "version": VERSION, **fields})

    @classmethod
    def load(cls, path: PathLike) -> "Samples":
        def build(data: Any) -> Samples:
            stored = _Stored.model_validate(data)
            packed = np.array([bytearray.fromhex(mask) for mask in stored.masks], dtype=np.uint8)
            if packed.shape[1:] != (-(-len(stored.players) // 8),):
                raise MechattrError("its masks do not fit its players")
            masks = _unpacked(packed, len(stored.players))
            return cls(stored.players, masks, stored.values, target=stored.target, seed=stored.seed)

        return storage.load(path, FORMAT, VERSION, build)


def subject_of(game: Game, target: int | None) -> Subject:
    subject = game.subject
    if target is None or not isinstance(game, TokenGame):
        return subject
    return dataclasses.replace(subject, target=target)


def usual_budget(n: int) -> int:
    return max(64, math.ceil(8 * n * math.log2(n)))


def draw_masks(n: int, budget: int | None, seed: int) -> Bool[Tensor, "mask player"]:
    """A larger budget begins with the masks of a smaller one."""
    count = min(usual_budget(n) if budget is None else budget, 2**n)
    if not isinstance(count, int) or count < 1:
        raise MechattrError(f"The budget is a number of masks, 1 or more, not {budget!r}.")
    if count * n > _MOST_BITS:
        raise MechattrError(
            f"{count} masks of {n} players are more than the {_MOST_BITS} bits that can be held. "
            f"Set the budget to {_MOST_BITS // n} or less, or group the players."
        )
    full, empty = _packed(torch.tensor([[True], [False]]).expand(2, n))
    rng, found = stream("masks", seed), dict.fromkeys([bytes(full), bytes(empty)])
    while len(found) < count:
        coins = torch.randint(256, (4096, len(full)), generator=rng, dtype=torch.uint8)
        found.update(dict.fromkeys(map(bytes, coins.numpy() & full)))
    packed = np.frombuffer(b"".join(found), np.uint8).reshape(len(found), -1)
    return _unpacked(packed[:count], n)


def _packed(masks: Bool[Tensor, "mask player"]) -> UInt8[np.ndarray, "mask byte"]:
    return np.packbits(masks.numpy(), axis=1)


def _unpacked(packed: UInt8[np.ndarray, "mask byte"], n: int) -> Bool[Tensor, "mask player"]:
    return torch.from_numpy(np.unpackbits(packed, axis=1, count=n).view(bool))
