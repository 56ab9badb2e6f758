"""A function of which players are present."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.subject import UNKNOWN, Subject
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen

Masks = Tensor | np.ndarray | Sequence[Sequence[int]]
"""[batch, player], with 1 or True where a player is kept."""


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
