"""Comparators that fit every term up to some order."""

import itertools
from dataclasses import dataclass
from math import comb

import numpy as np
from sklearn.linear_model import LassoCV
from sklearn.model_selection import PredefinedSplit

from mechattr.interactions import fourier
from mechattr.interactions.fourier import Terms
from mechattr.interactions.surrogate import MOST_CELLS, Masks, Surrogate, Values, folds, ridge
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Count


@dataclass(frozen=True, kw_only=True)
class LASSO(Surrogate):
    """Linear in the mask, with the best of 100 L1 penalties over five folds (Tibshirani 1996)."""

    def terms_of(self, masks: Masks, values: Values) -> Terms:
        fitted = LassoCV(cv=PredefinedSplit(folds(masks))).fit(1.0 - 2 * masks, values)
        weights: Terms = {(int(i),): float(fitted.coef_[i]) for i in np.flatnonzero(fitted.coef_)}
        return {(): float(fitted.intercept_), **weights}

    def kept_of(self, whole: Terms) -> Terms:
        return fourier.up_to(whole, 1)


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
        return fourier.up_to(whole, self.order)
