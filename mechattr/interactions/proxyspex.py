"""ProxySPEX (Butler et al., arXiv 2505.17495)."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, overload

import lightgbm
import numpy as np
import pydantic
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.games.baselines import NEUTRAL
from mechattr.games.game import Game, require_game
from mechattr.games.index import Index
from mechattr.games.method import GameMethod
from mechattr.interactions import fourier, msr, trees
from mechattr.interactions.fourier import Terms
from mechattr.interactions.samples import Samples, draw_masks, usual_budget
from mechattr.interactions.spectrum import Spectrum
from mechattr.interactions.surrogate import (
    FOLDS,
    MOST_CELLS,
    POOR_FIT,
    Masks,
    Surrogate,
    Values,
    ridge,
)
from mechattr.methods.base import method
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Count, Share, describe

_Some = pydantic.Field(min_length=1)
_Depth = Annotated[int, pydantic.Field(ge=1, le=12)]  # A leaf expands into 2^depth terms.


@dataclass(frozen=True, kw_only=True)
class ProxySPEX(Surrogate, GameMethod):
    """Boosted trees on random masks, read as a sparse Fourier spectrum; exact where 2^n fits.

    `(game)` or `(samples)` gives a `Spectrum`. `(model, example)` gives its Shapley values as an
    attribution, with a fit for each target; `units`, `baseline` and `readout` apply only there.
    """

    terms: Count | None = None
    """How many to keep, the constant included. By default 8 n and at least 200, or all if exact."""
    energy: Share | None = None
    """Keep no more terms than hold this share of the variance."""
    refit: bool = True
    """Fit the kept terms again by ridge regression, unless that takes more than 2^27 cells."""
    depths: Annotated[tuple[_Depth, ...], _Some] = (3, 5)
    rates: Annotated[tuple[Share, ...], _Some] = (0.1,)
    sizes: Annotated[tuple[Count, ...], _Some] | None = None
    """Numbers of trees to choose from. By default, early stopping chooses."""
    folds: Annotated[int, pydantic.Field(ge=1, le=FOLDS)] = 1
    """How many of the five folds validate that choice."""
    estimator: Literal["auto", "spectrum", "trees", "msr"] = "auto"
    """For `shapley` and attributions: from the kept terms, from the trees, or by RegressionMSR.
    "auto" is RegressionMSR from 4 n log2 n masks up, and the kept terms below that."""

    @classmethod
    def published(cls) -> Self:
        """The paper's grid, with 12 for its unlimited depth. It takes minutes."""
        grid: Any = {"depths": (3, 5, 12), "rates": (0.01, 0.1), "sizes": (500, 1000, 5000)}
        return cls(terms=200, folds=FOLDS, estimator="spectrum", **grid)

    @overload
    def __call__(self, game: Game | Samples) -> Spectrum: ...
    @overload
    def __call__(self, game: Model, example: Example) -> Attribution: ...
    def __call__(self, game: Any, example: Any = None) -> Spectrum | Attribution:
        if isinstance(game, Model) or example is not None:
            return self._attribution(game, example)
        self._refuse_text_settings()
        return super().__call__(game)

    def shapley(self, game: Game) -> Index:
        """A game's Shapley values by the chosen `estimator`."""
        self._refuse_text_settings()
        masks, rows = self._masks(n := len(require_game(game).players))
        found = game.scalar(masks, self.target)[rows]
        values, r2 = self._shapley(masks[rows], found, self._estimator(n))
        if r2 < POOR_FIT:
            warn(f"{describe(self)}: the fit is poor (held-out R² {r2:.2f}). Raise the budget.")
        return Index("shapley", game.players, {(i,): x for i, x in enumerate(values.tolist())})

    def terms_of(self, masks: Masks, values: Values) -> Terms:
        count = self.terms or (None if self.energy else max(200, 8 * masks.shape[1]))
        terms = fourier.largest(trees.spectrum(self._boost(masks, values)), count, self.energy)
        if not self.refit or len(terms) == 1 or len(terms) * len(masks) > MOST_CELLS:
            return terms
        # One penalty for all would let the small terms overfit; the trees say which are small.
        sizes = abs(np.array(list(terms.values())[1:]))
        return ridge(masks, values, list(terms)[1:], sizes / sizes.mean())

    def kept_of(self, whole: Terms) -> Terms:
        return fourier.largest(whole, self.terms, self.energy)

    def _boost(self, masks: Masks, values: Values) -> lightgbm.Booster:
        return trees.boost(masks, values, self.depths, self.rates, self.sizes, self.folds)

    def _refuse_text_settings(self) -> None:
        if (self.units, self.baseline, self.readout) != (None, NEUTRAL, None):
            raise MechattrError(
                "A game has its own units, baseline and readout. Give them to ma.token_game and "
                "the example, not to ProxySPEX."
            )

    def _estimator(self, n: int) -> str:
        if self.estimator != "auto":
            return self.estimator
        return "msr" if 2 * (self.budget or usual_budget(n)) >= usual_budget(n) else "spectrum"

    def _masks(self, n: int) -> tuple[Tensor, Tensor]:
        """Distinct masks, and which of them each draw is."""
        count = min(self.budget or usual_budget(n), 2**n)
        self.check_size(n, count)
        masks = draw_masks(n, count, self.seed)
        if self._estimator(n) == "msr" and count < 2**n:
            return msr.draw_by_size(n, count, self.seed).unique(dim=0, return_inverse=True)
        return masks, torch.arange(count)

    def _shapley(
        self, masks: Tensor, values: Tensor, estimator: str
    ) -> tuple[Float[Tensor, "n"], float]:
        """With the held-out R² of what they were read from."""
        samples, n = Samples(masks.shape[1], masks, values), masks.shape[1]
        complete = len(masks) >= 2**n == len(samples.merged())
        if estimator == "spectrum" or complete or not values.diff().any():
            spectrum = self._fit(samples)
            return spectrum.shapley().scores, spectrum.r2
        scale = float(values.std())
        x, y = masks.numpy(), ((values - values.mean()) / scale).numpy()
        if estimator == "msr":
            found, r2 = msr.regression_msr(x, y, self._boost)
        else:
            found, r2 = trees.shapley(self._boost(x, y)), self._fit(samples).r2
        return torch.from_numpy(found * scale), r2

    @method
    def _attribution(self, model: Model, example: Example) -> Attribution:
        if self.target is not None:
            raise MechattrError("An attribution has a row for every target. Leave out `target`.")
        game = self.game(model, example)
        masks, rows = self._masks(n := len(game.players))
        values, scores, fits = game(masks).double()[rows], torch.zeros(len(game.seen), n), []
        for target, seen in enumerate(progress("fitting", game.seen)):
            if seen:
                own = masks[rows, :seen], values[:, target]
                scores[target, :seen], r2 = self._shapley(*own, self._estimator(n))
                fits += [] if math.isnan(r2) else [r2]
        result = game.attribution(scores, r2=min(fits, default=None))
        if poor := [r2 for r2 in fits if r2 < POOR_FIT]:
            result.flags += (
                f"the fit is poor on {len(poor)} of {len(scores)} targets (least held-out R² "
                f"{min(poor):.2f}); raise the budget, or set units=ma.words",
            )
        return result
