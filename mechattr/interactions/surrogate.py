"""What the estimators of a spectrum share: sampling, the exact case, and held-out R²."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from sklearn.linear_model import RidgeCV

from mechattr.games.game import Game, require_game
from mechattr.interactions import fourier
from mechattr.interactions.fourier import Set, Terms
from mechattr.interactions.samples import Samples, usual_budget
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Count, Settings, describe

Masks = Bool[np.ndarray, "mask n"]
Values = Float[np.ndarray, "mask"]
FOLDS, LEAST_BUDGET, POOR_FIT = 5, 24, 0.6
MOST_CELLS = 2**27
"""Masks times terms in one regression."""


@dataclass(frozen=True, kw_only=True)
class Surrogate(Settings):
    """Called on a game, it spends at most `budget` calls: by default 8 n log2(n), and 64 or more.

    Called on `Samples`, it spends none. The value is one `target`'s, or the mean over them all.
    """

    budget: Count | None = None
    target: int | None = None
    seed: int = 0

    def terms_of(self, masks: Masks, values: Values) -> Terms:
        raise NotImplementedError

    def kept_of(self, whole: Terms) -> Terms:
        """Of the exact spectrum. The basis is orthogonal, so the best fit only drops terms."""
        raise NotImplementedError

    def check_size(self, n: int, count: int) -> None:
        if count < min(LEAST_BUDGET, 2**n):
            raise MechattrError(
                f"A budget of {count} masks is too small to fit and test. Raise it to at least "
                f"{min(LEAST_BUDGET, 2**n)}; {min(usual_budget(n), 2**n)} is usual for {n} players."
            )

    def __call__(self, game: Game | Samples) -> Spectrum:
        if not isinstance(game, Samples):
            n = len(require_game(game).players)
            self.check_size(n, min(self.budget or usual_budget(n), 2**n))
            samples = Samples.draw(game, self.budget, seed=self.seed, target=self.target)
        elif self.target not in (None, game.target):
            raise MechattrError(f"These samples are not of target {self.target}. Draw them anew.")
        else:
            samples = game
        spectrum = self._fit(samples[: self.budget])
        if doubt := doubt_about(spectrum):
            warn(f"{spectrum.method}: {doubt}.")
        return spectrum

    def _fit(self, samples: Samples) -> Spectrum:
        """R² is that of a fit to four fifths of the masks on the rest; the terms use them all."""
        n = len(samples.players)
        self.check_size(n, len(samples))
        if len(samples) >= 2**n == len((merged := samples.merged()).masks):
            masks, values = merged.masks.numpy(), merged.values.numpy()
            whole = fourier.walsh_hadamard(masks, values)
            terms = self.kept_of(whole)
            exact = terms == whole
            r2 = 1.0 if exact else fourier.r_squared(fourier.evaluate(terms, masks), values)
            return Spectrum(samples.players, terms, r2, samples, describe(self), exact)
        # The full and the empty mask are no fair draws, and are often far from the rest.
        inner = samples.inner()
        masks, values = inner.masks.numpy(), inner.values.numpy()
        held = folds(masks) == 0
        trial = self._terms(masks[~held], values[~held])
        r2 = fourier.r_squared(fourier.evaluate(trial, masks[held]), values[held])
        return Spectrum(samples.players, self._terms(masks, values), r2, samples, describe(self))

    def _terms(self, masks: Masks, values: Values) -> Terms:
        """Fitted on standard scores, so that penalties and tolerances suit any scale."""
        if not np.ptp(values):
            return {(): float(values[0])}
        centre, scale = float(values.mean()), float(values.std())
        found = self.terms_of(masks, (values - centre) / scale)
        terms = {players: scale * value for players, value in found.items()}
        if () in terms:
            terms[()] += centre
        return terms


def doubt_about(spectrum: Spectrum) -> str:
    if math.isnan(spectrum.r2):
        return "the game is constant on the masks that test the fit, so R² is undefined"
    if spectrum.r2 < POOR_FIT:
        return (
            f"the fit is poor (held-out R² {spectrum.r2:.2f} from {spectrum.calls} calls), so its "
            "scores say little about the game. Raise the budget, or group the players"
        )
    return ""


def folds(masks: Masks) -> Int[np.ndarray, "mask"]:
    """A fold for each mask, which its repeats and its complement share."""
    keys = [zlib.crc32(row) for row in np.packbits(masks ^ masks[:, :1], axis=1)]
    distinct, group = np.unique(keys, return_inverse=True)
    if len(distinct) < FOLDS:
        raise MechattrError("Too few of the masks differ to fit and test. Draw more.")
    return group % FOLDS


def ridge(masks: Masks, values: Values, sets: list[Set], scales: Any = 1.0) -> Terms:
    """The penalty is chosen by leave-one-out, spares the constant, and is less on a large scale."""
    if not sets:
        return {(): float(values.mean())}
    # On a tall table its default repeats a matrix product for every penalty.
    fitted = RidgeCV(np.logspace(-6, 6, 37), gcv_mode="svd" if len(masks) > 2 * len(sets) else None)
    fitted.fit(fourier.parities(masks, sets) * scales, values)
    weights = (fitted.coef_ * scales).tolist()
    return {(): float(fitted.intercept_), **dict(zip(sets, weights, strict=True))}
