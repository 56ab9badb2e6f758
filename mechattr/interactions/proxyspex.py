"""ProxySPEX (Butler et al., arXiv 2505.17495).

Boosted trees are fitted to masks, and their spectrum and Shapley values are read off exactly.
RegressionMSR (Witter, Liu and Musco, arXiv 2506.11849) corrects those values for the trees' error.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import comb
from typing import Annotated, Any, Literal, Self, overload

import lightgbm
import numpy as np
import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.results import Attribution
from mechattr.games.game import Game, Index, require_game
from mechattr.games.tokens import NEUTRAL
from mechattr.interactions.fits import (
    FOLDS,
    MOST_CELLS,
    POOR_FIT,
    Masks,
    Surrogate,
    Values,
    folds,
    ridge,
)
from mechattr.interactions.samples import Samples, draw_masks, usual_budget
from mechattr.interactions.spectrum import Spectrum, Terms, largest, members, r_squared
from mechattr.methods.base import method
from mechattr.methods.perturbation import GameMethod
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, warn
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Share, describe

_Some = pydantic.Field(min_length=1)
_Depth = Annotated[int, pydantic.Field(ge=1, le=12)]  # A leaf expands into 2^depth terms.


Node = dict[str, Any]
_MOST_TREES, _PATIENCE, _LEAST_GAIN = 2000, 40, 1e-5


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
        terms = largest(spectrum(self._boost(masks, values)), count, self.energy)
        if not self.refit or len(terms) == 1 or len(terms) * len(masks) > MOST_CELLS:
            return terms
        # One penalty for all would let the small terms overfit; the trees say which are small.
        sizes = abs(np.array(list(terms.values())[1:]))
        return ridge(masks, values, list(terms)[1:], sizes / sizes.mean())

    def kept_of(self, whole: Terms) -> Terms:
        return largest(whole, self.terms, self.energy)

    def _boost(self, masks: Masks, values: Values) -> lightgbm.Booster:
        return boost(masks, values, self.depths, self.rates, self.sizes, self.folds)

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
            return draw_by_size(n, count, self.seed).unique(dim=0, return_inverse=True)
        return masks, torch.arange(count)

    def _shapley(
        self, masks: Tensor, values: Tensor, estimator: str
    ) -> tuple[Float[Tensor, "n"], float]:
        """The Shapley values, and the held-out R² of the fit that they were read from."""
        samples, n = Samples(masks.shape[1], masks, values), masks.shape[1]
        complete = len(masks) >= 2**n == len(samples.merged())
        if estimator == "spectrum" or complete or not values.diff().any():
            spectrum = self._fit(samples)
            return spectrum.shapley().scores, spectrum.r2
        scale = float(values.std())
        x, y = masks.numpy(), ((values - values.mean()) / scale).numpy()
        if estimator == "msr":
            found, r2 = regression_msr(x, y, self._boost)
        else:
            found, r2 = shapley(self._boost(x, y)), self._fit(samples).r2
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


def boost(
    masks: Masks,
    values: Values,
    depths: Sequence[int],
    rates: Sequence[float],
    sizes: Sequence[int] | None,
    tested_folds: int,
) -> lightgbm.Booster:
    """The trees with the least validation error. With no `sizes`, they grow until it levels off."""
    fixed = {
        "objective": "l2",
        "min_data_in_leaf": int(np.clip(len(masks) // 20, 2, 20)),
        "min_data_in_bin": 1,
        "feature_pre_filter": False,
        # One thread gives the same trees everywhere, and is the fastest on tables this small.
        "num_threads": 1,
        "force_row_wise": True,
        "verbose": -1,
    }
    data, fold = lightgbm.Dataset(masks.astype(np.float32), values, params=fixed), folds(masks)
    splits = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(tested_folds)]

    def trials() -> Iterator[tuple[float, int, dict[str, Any]]]:
        for depth, rate in itertools.product(depths, rates):
            settings = fixed | {"max_depth": depth, "learning_rate": rate}
            stop = lightgbm.early_stopping(_PATIENCE, verbose=False, min_delta=_LEAST_GAIN)
            most = max(sizes or [_MOST_TREES])
            found: Any = lightgbm.cv(
                settings, data, most, splits, callbacks=[] if sizes else [stop]
            )
            errors = found["valid l2-mean"]
            for size in sizes or [len(errors)]:
                # All the masks support more trees than four fifths of them did.
                yield errors[size - 1], size if sizes else size * 5 // 4, settings

    _, size, settings = min(trials(), key=lambda trial: trial[0])
    return lightgbm.train(settings, data, size)


def _roots(booster: lightgbm.Booster) -> list[Node]:
    """A left child has its player absent. Leaves include the learning rate and the mean."""
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]


def spectrum(booster: lightgbm.Booster) -> Terms:
    def of(node: Node) -> dict[int, float]:
        if "leaf_value" in node:
            return {0: node["leaf_value"]}
        absent, kept, terms = of(node["left_child"]), of(node["right_child"]), {}
        # No path splits twice on one player, so neither side holds it yet.
        for bits in absent.keys() | kept.keys():
            left, right = absent.get(bits, 0.0), kept.get(bits, 0.0)
            terms[bits] = (left + right) / 2
            terms[bits | 1 << node["split_feature"]] = (left - right) / 2
        return terms

    total: dict[int, float] = defaultdict(float)
    for root in _roots(booster):
        for bits, value in of(root).items():
            total[bits] += value
    return {members(bits): value for bits, value in total.items() if value or not bits}


def shapley(booster: lightgbm.Booster) -> Float[np.ndarray, "n"]:
    """The trees' Shapley values, leaf by leaf, so that no term is dropped."""
    total = [0.0] * booster.num_feature()

    def visit(node: Node, kept: list[int], absent: list[int]) -> None:
        if "leaf_value" not in node:
            visit(node["left_child"], kept, [*absent, node["split_feature"]])
            visit(node["right_child"], [*kept, node["split_feature"]], absent)
            return
        share = node["leaf_value"] / comb(len(kept) + len(absent), len(kept))
        for players, sign in ((kept, 1), (absent, -1)):
            for player in players:
                total[player] += sign * share / len(players)

    for root in _roots(booster):
        visit(root, [], [])
    return np.array(total)


def draw_by_size(n: int, budget: int, seed: int) -> Bool[Tensor, "mask n"]:
    """The full and the empty mask, then independent ones whose size is uniform from 0 to n.

    Fair coins almost never reach the extreme sizes that Shapley values weigh. The first m players
    of these masks are again of uniform size, so they serve a target that sees only those.
    """
    rng = stream("sizes", seed)
    shares = torch.cat([torch.tensor([[1.0], [0.0]]), torch.rand(budget - 2, 1, generator=rng)])
    return torch.rand(budget, n, generator=rng) < shares


def correction(masks: Masks, errors: Values, rise: float) -> Float[np.ndarray, "n"]:
    """An unbiased estimate of the Shapley values of `errors`, from masks of uniform size.

    `rise` is the error at the full mask less that at the empty one.
    """
    n, sizes = masks.shape[1], masks.sum(axis=1, keepdims=True)
    inner = (sizes > 0) & (sizes < n)
    weights = np.where(masks, 1 / np.maximum(sizes, 1), -1 / np.maximum(n - sizes, 1)) * inner
    return rise / n + (n + 1) * errors @ weights / len(masks)


def regression_msr(
    masks: Masks, values: Values, boost: Callable[[Masks, Values], lightgbm.Booster]
) -> tuple[Float[np.ndarray, "n"], float]:
    """Shapley values, and the trees' held-out R². Each fold corrects trees fitted to the others."""
    fold = np.concatenate([[-1, -1], np.arange(len(masks) - 2) % FOLDS])
    estimates, predicted = [], np.zeros(len(masks))
    for k in range(FOLDS):
        held = fold == k
        booster = boost(masks[~held], values[~held])
        errors = values - booster.predict(masks.astype(np.float32), num_threads=1)
        predicted[held] = (values - errors)[held]
        rest = correction(masks[held], errors[held], errors[0] - errors[1])
        estimates.append(shapley(booster) + rest)
    return np.mean(estimates, axis=0), r_squared(predicted[2:], values[2:])
