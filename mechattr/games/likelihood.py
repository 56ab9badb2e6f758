"""The output's log-probabilities when parts of the prompt are absent."""

from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.units import Units
from mechattr.games.tokens import TokenGame
from mechattr.support.errors import MechattrError


def source_units(example: Example, units: Units, context: str | None) -> Bool[Tensor, "unit"]:
    """The units of the user's text that touch `context`: a span's name, or a piece of the prompt.

    By default that is the span named "context", or with no such span all of the user's text.
    """
    inside = example.user_text
    if context is not None or "context" in example.spans:
        name = "context" if context is None else context
        first, stop = example.spans.get(name) or example.locate(name)
        positions = torch.arange(len(inside))
        inside = inside & (first <= positions) & (positions < stop)
    if not inside.any():
        raise MechattrError("The context is not in the user's text. Choose a part of the prompt.")
    return units.any(inside)


class Likelihood:
    """The example's readout at each mask, which is run only once. The caller holds it."""

    def __init__(
        self, model: Model, example: Example, units: Units, playing: Tensor, baseline: Any
    ) -> None:
        self.game = TokenGame(model, example, units, playing, baseline)
        self.known: dict[tuple[bool, ...], Tensor] = {}

    def __call__(self, masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch target"]:
        keys = list(map(tuple, masks.tolist()))
        if new := [key for key in dict.fromkeys(keys) if key not in self.known]:
            self.known.update(zip(new, self.game(torch.tensor(new)).double(), strict=True))
        return torch.stack([self.known[key] for key in keys])
