"""The settings of a method that plays the token game."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.games.baselines import NEUTRAL, Removal
from mechattr.games.tokens import TokenGame, token_game
from mechattr.runtime.model import Model
from mechattr.support.settings import Settings

Players = Callable[..., Any] | dict[str, str | tuple[int, int]] | tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class GameMethod(Settings):
    """Players are tokens, or `units`: `ma.words`, `ma.sentences` or named spans.

    An absent one becomes `baseline`: by default a space in a decoder, and [MASK] in an encoder.
    "delete" closes the gap instead, which shifts positions. Losing almost any word near a
    decoder's target lowers its odds, so unless a readout or a foil is named, the target is read
    against its "rivals".
    """

    units: Players = None
    baseline: Removal = NEUTRAL
    readout: Readout | None = None

    def game(self, model: Model, example: Example) -> TokenGame:
        example = example.reading(self.readout)
        if example.readout_is_default and not (example.has_foil or example.is_classification):
            example = example.reading("rivals")
        return token_game(model, example, self.units, baseline=self.baseline, output=True)
