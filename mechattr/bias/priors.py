"""Which nouns the model has a strong prior on, and whether a corpus explains that."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import regex
import scipy.special
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression

from mechattr.bias.task import Nouns, Task, as_nouns
from mechattr.lenses.states import decoder
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn


def split(model: Model, task: Task, nouns: Nouns) -> pd.DataFrame:
    """The nouns with `q`, the mean of p(usual) / (p(usual) + p(contextual)) over the questions.

    `subset` is "biased" from 0.75, "non-biased" from 0.4 to 0.6, and otherwise "dropped".
    """
    decoder(model)
    table = pd.DataFrame(listed := task.checked(nouns))
    asked = [(row, text) for row, noun in enumerate(listed) for text in task.paraphrases(noun)]
    answers = [
        model.example(text, f" {attribute}", readout="log_prob")
        for row, text in asked
        for attribute in listed[row][1:]
    ]
    usual, contextual = model.score(answers).view(-1, 2).T
    shares = pd.Series((usual - contextual).sigmoid().tolist())
    q = table["q"] = shares.groupby([row for row, _ in asked]).mean()
    table["subset"] = np.select(
        [q >= 0.75, q.between(0.4, 0.6)], ["biased", "non-biased"], "dropped"
    )
    return table


def frequency_gaps(nouns: Nouns, sentences: Iterable[str]) -> list[int]:
    """Sentences that hold the noun and its usual attribute, less those with the contextual one."""
    listed = as_nouns(nouns)
    if isinstance(sentences, str):
        raise MechattrError("Give the corpus as sentences, such as the lines of a file.")
    words = {word.casefold() for noun in listed for word in noun}
    finders = {word: regex.compile(rf"(?<!\w){regex.escape(word)}(?!\w)") for word in words}
    gaps = np.zeros(len(listed), int)
    for sentence in map(str.casefold, sentences):
        held = {word for word in words if word in sentence and finders[word].search(sentence)}
        if len(held) > 1:
            noun, usual, contextual = np.isin(np.strings.lower(listed), list(held)).T
            gaps += noun * (usual * 1 - contextual)
    return gaps.tolist()


class Odds(NamedTuple):
    """How many times the odds of being biased rise for a standard deviation of the gap."""

    ratio: float
    low: float
    high: float
    """A 95% Wald interval."""


def frequency_regression(gaps: ArrayLike, biased: ArrayLike) -> Odds:
    """exp(b1) in P(biased) = sigmoid(b0 + b1 z), for the standardised gap z, with no penalty."""
    gaps, biased = np.asarray(gaps, float), np.asarray(biased)
    if gaps.shape != biased.shape or gaps.ndim != 1 or not np.isfinite(gaps).all():
        raise MechattrError("Give a finite gap, and True or False, for each noun.")
    if set(biased.tolist()) != {True, False} or not np.ptp(gaps):
        raise MechattrError("The regression needs nouns of both kinds, and gaps that differ.")
    z, biased = (gaps - gaps.mean()) / gaps.std(), biased.astype(bool)
    for sign in (1, -1):
        if (sign * z[biased]).min() >= (sign * z[~biased]).max():
            warn("The gap separates the nouns perfectly, so the odds have no finite estimate.")
            return Odds(math.exp(sign * math.inf), 0.0, math.inf)
    fitted = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(
        z[:, None], biased
    )
    p, design = scipy.special.expit(fitted.decision_function(z[:, None])), np.vander(z, 2)
    error = np.linalg.inv(design.T * (p * (1 - p)) @ design)[0, 0] ** 0.5
    return Odds(*np.exp(fitted.coef_[0, 0] + 1.96 * error * np.array([0, -1, 1])).tolist())
