"""Methods that are a game over pieces of the text, and an estimator."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pydantic
import torch

from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.core.results import Attribution
from mechattr.core.units import group, words
from mechattr.games.game import Game, Index, leave_one_out, require_game
from mechattr.games.shapley import kernel_shap, partition_shap
from mechattr.games.tokens import NEUTRAL, Removal, TokenGame, token_game
from mechattr.methods.base import method
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Settings

_Piece = str | pydantic.InstanceOf[range] | tuple[int, int]
Players = Callable[..., Any] | dict[str, _Piece] | tuple[str, ...] | None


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


@dataclass(frozen=True, kw_only=True)
class Occlusion(GameMethod):
    """f(all) - f(all but i) (Zeiler and Fergus, arXiv 1311.2901). n + 1 masks in all."""

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        game = self.game(model, example)
        return game.attribution(leave_one_out(game).T)


@dataclass(frozen=True, kw_only=True)
class KernelSHAP(GameMethod):
    """Shapley values by weighted regression (Lundberg and Lee, arXiv 1705.07874).

    At most `budget` masks (default 2n + 2048) serve all targets. The result is exact where 2^n
    fits, and always sums to f(all) - f(none). Unlike shap, it drops no player by an L1 step.
    """

    budget: Count | None = None
    seed: int = 0

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        game = self.game(model, example)
        budget = self._budget(game)
        values = kernel_shap(game, budget, stream("kernel", self.seed), game.seen)
        return game.attribution(values.float(), exact=2 ** len(game.players) <= budget)

    def shapley(self, game: Game) -> Index:
        """The Shapley values of any game, for the mean over its targets."""
        mean = Game(require_game(game).scalar, game.players)
        (values,) = kernel_shap(mean, self._budget(game), stream("kernel", self.seed)).tolist()
        return Index("shapley", game.players, {(i,): value for i, value in enumerate(values)})

    def _budget(self, game: Game) -> int:
        return self.budget or 2 * len(game.players) + 2048


@dataclass(frozen=True, kw_only=True)
class PartitionSHAP(GameMethod):
    """Owen values over a balanced tree of adjacent words, with `budget` masks for each target.

    They sum to f(all) - f(none) at any budget, and are exact from about n² passes.
    """

    budget: Count = 500

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        game = self.game(model, example)
        n, word_starts = len(game.players), set(group(example, words).cuts)
        cuts = {
            i for i, column in enumerate(game.columns) if game.units.cuts[column] in word_starts
        }
        scores = torch.zeros(len(example.targets), n)

        def value(masks: torch.Tensor, target: int) -> torch.Tensor:
            whole = torch.nn.functional.pad(masks, (0, n - masks.shape[1]), value=True)
            return game.values(whole, slice(target, target + 1))

        for target, seen in enumerate(progress("targets", game.seen)):
            if seen:
                own = Game(functools.partial(value, target=target), seen)
                scores[target, :seen] = partition_shap(own, self.budget, cuts)
        return game.attribution(scores)
