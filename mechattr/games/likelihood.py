"""The output's log-probabilities when parts of the prompt are absent."""

import torch
from jaxtyping import Bool
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.units import Units
from mechattr.games.baselines import Removal
from mechattr.games.memory import MaskMemory
from mechattr.games.tokens import TokenGame
from mechattr.runtime.model import Model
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


def likelihood(
    model: Model, example: Example, units: Units, playing: Bool[Tensor, "unit"], baseline: Removal
) -> MaskMemory:
    """From masks to the example's [batch, target] readouts, with each mask run only once."""
    game = TokenGame.of(model, example, units, playing, baseline)
    return MaskMemory(lambda masks: game(masks).double(), len(game.players))
