"""Estimators of a spectrum. They share the sampling, the exact case, and the held-out R².

LASSO and FBII fit every term up to some order. SPEX (Kang et al., arXiv 2502.13870) goes through
its authors' package.
"""

import contextlib
import functools
import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import comb
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from sklearn.linear_model import LassoCV, RidgeCV
from sklearn.model_selection import PredefinedSplit

from mechattr.games.game import Game, MaskMemory, require_game
from mechattr.interactions.samples import Samples, draw_masks, subject_of, usual_budget
from mechattr.interactions.spectrum import (
    Set,
    Spectrum,
    Terms,
    evaluate,
    parities,
    r_squared,
    up_to,
    walsh_hadamard,
)
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Count, Settings, describe

Masks = Bool[np.ndarray, "mask n"]
Values = Float[np.ndarray, "mask"]
FOLDS, LEAST_BUDGET, POOR_FIT = 5, 24, 0.6
MOST_CELLS = 2**27
"""Masks times terms in one regression."""


_GROUPS = {"num_subsample": 3, "num_repeat": 1}
_LEAST_BITS = 2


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
        """What it keeps of an exact spectrum. In this basis, the best fit only drops terms."""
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
            whole = walsh_hadamard(masks, values)
            terms = self.kept_of(whole)
            exact = terms == whole
            r2 = 1.0 if exact else r_squared(evaluate(terms, masks), values)
            return Spectrum(samples.players, terms, r2, samples, describe(self), exact)
        # The full and the empty mask are no fair draws, and are often far from the rest.
        inner = samples.inner()
        masks, values = inner.masks.numpy(), inner.values.numpy()
        held = folds(masks) == 0
        trial = self._terms(masks[~held], values[~held])
        r2 = r_squared(evaluate(trial, masks[held]), values[held])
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
    fitted.fit(parities(masks, sets) * scales, values)
    weights = (fitted.coef_ * scales).tolist()
    return {(): float(fitted.intercept_), **dict(zip(sets, weights, strict=True))}


@dataclass(frozen=True, kw_only=True)
class LASSO(Surrogate):
    """Linear in the mask, with the best of 100 L1 penalties over five folds (Tibshirani 1996)."""

    def terms_of(self, masks: Masks, values: Values) -> Terms:
        fitted = LassoCV(cv=PredefinedSplit(folds(masks))).fit(1.0 - 2 * masks, values)
        weights: Terms = {(int(i),): float(fitted.coef_[i]) for i in np.flatnonzero(fitted.coef_)}
        return {(): float(fitted.intercept_), **weights}

    def kept_of(self, whole: Terms) -> Terms:
        return up_to(whole, 1)


@dataclass(frozen=True, kw_only=True)
class FBII(Surrogate):
    """Faith-Banzhaf by ridge regression on all terms up to `order` (arXiv 2203.00870)."""

    order: Count = 2

    def check_size(self, n: int, count: int) -> None:
        super().check_size(n, count)
        columns = sum(comb(n, size) for size in range(1, min(self.order, n) + 1))
        if count < 2**n and columns * count > MOST_CELLS:
            raise MechattrError(
                f"FBII of order {self.order} on {n} players has {columns} terms, too many to fit "
                f"to {count} masks. Lower the order, or use ProxySPEX."
            )

    def terms_of(self, masks: Masks, values: Values) -> Terms:
        n = masks.shape[1]
        sizes = range(1, min(self.order, n) + 1)
        sets = [t for size in sizes for t in itertools.combinations(range(n), size)]
        # Each order is expected to hold half the variance of the one before. Under one penalty for
        # all, the many high-order terms would drown the rest.
        return ridge(masks, values, sets, np.sqrt([0.5 ** len(t) / comb(n, len(t)) for t in sets]))

    def kept_of(self, whole: Terms) -> Terms:
        return up_to(whole, self.order)


@dataclass(frozen=True, kw_only=True)
class SPEX(Settings):
    """Masks from a BCH code, and a decoder that peels off terms of up to about `degree` players.

    It finds terms with no lower-order part, which trees miss, but cannot reuse random masks. Its
    cost doubles in steps, so it takes the last step within `budget`: see the spectrum's `calls`.
    Of those, `held_out` random masks go to measuring R².
    """

    budget: Count = 4096
    degree: Count = 5
    held_out: Annotated[int, pydantic.Field(ge=8)] = 100
    target: int | None = None
    seed: Annotated[int, pydantic.Field(ge=0, lt=2**32)] = 0

    def __call__(self, game: Game) -> Spectrum:
        try:
            from sparse_transform.qsft import qsft
            from sparse_transform.qsft.signals.input_signal_subsampled import SubsampledSignal
            from sparse_transform.qsft.utils.query import get_bch_decoder
        except ImportError as error:
            raise MechattrError('SPEX needs an extra: pip install "mechattr[spex]".') from error
        n = len(require_game(game).players)
        if n <= 2 * self.degree:
            raise MechattrError(
                f"A code of degree {self.degree} needs more than {2 * self.degree} players. For "
                f"{n}, ProxySPEX(budget={2**n}) is exact."
            )
        query = _GROUPS | {
            "query_method": "complex",
            "subsampling_method": "qsft",
            "delays_method_source": "joint-coded",
            "delays_method_channel": "identity-siso",
            "t": self.degree,
        }
        cost = functools.partial(SubsampledSignal.get_number_of_samples, n, t=self.degree, q=2)
        step = cost(b=0, query_args=query)
        bits = min(n - 1, (max(0, self.budget - self.held_out - 2) // step).bit_length() - 1)
        if bits < _LEAST_BITS:
            least = (step << _LEAST_BITS) + self.held_out + 2
            raise MechattrError(f"On {n} players SPEX needs a budget of at least {least}.")
        memory = MaskMemory(lambda masks: game.scalar(masks, self.target), n)

        def values(queries: ArrayLike) -> np.ndarray:
            return memory(torch.tensor(np.asarray(queries, dtype=bool))).numpy()

        with _numpy_seeded(self.seed):
            found = qsft.transform(
                SubsampledSignal(func=values, n=n, q=2, query_args=query | {"b": bits}),
                b=bits,
                reconstruct_method_source="coded",
                reconstruct_method_channel="identity-siso",
                source_decoder=get_bch_decoder(n, self.degree, "soft"),
                regress="lasso",
                **_GROUPS,
            )
        terms = {tuple(np.flatnonzero(t).tolist()): float(np.real(x)) for t, x in found.items()}
        masks = draw_masks(n, self.held_out + 2, self.seed)
        test = Samples(game.players, masks, memory(masks))
        seen = memory.masks(memory.values)
        subject = subject_of(game, self.target)
        samples = Samples(game.players, seen, memory(seen), target=self.target, subject=subject)
        spectrum = Spectrum(game.players, terms, samples=samples, method=describe(self))
        spectrum = replace(spectrum, r2=spectrum.r2_on(test))
        if doubt := doubt_about(spectrum):
            warn(f"{spectrum.method}: {doubt}.")
        return spectrum


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """The package draws from NumPy's global state, which is put back afterwards."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
