"""A linear probe (Alain and Bengio, arXiv 1610.01644) whose weights are a direction."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from mechattr.core.site import Site
from mechattr.features.direction import Direction, vector_of_each
from mechattr.features.texts import as_prompts, in_one_layer
from mechattr.lenses.evaluation import logistic
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.intervals import interval, numbered
from mechattr.text.prompts import Prompt

_FOLDS = 5
_SHUFFLES = 5


@dataclass(frozen=True, repr=False)
class Probe:
    """A text whose coordinate along `direction` is above `threshold` gets the last of `labels`.

    `accuracy` is on held-out texts, and `low` and `high` are the ends of its 95% interval.
    `control` is the same with shuffled labels, and `chance` the share of the commoner label.
    """

    direction: Direction
    threshold: float
    labels: tuple[Any, Any]
    accuracy: float
    low: float
    high: float
    control: float
    chance: float

    def __repr__(self) -> str:
        return (
            f"Probe(held-out accuracy {self.accuracy:.2f} [{self.low:.2f}, {self.high:.2f}], "
            f"with shuffled labels {self.control:.2f}, chance {self.chance:.2f})"
        )

    def frame(self) -> pd.DataFrame:
        names = ("accuracy", "low", "high", "control", "chance", "threshold")
        return pd.DataFrame([{name: getattr(self, name) for name in names}])


def probe(
    model: Model, texts: Iterable[Prompt], labels: Sequence[Any], site: Site | str, *, seed: int = 0
) -> Probe:
    """Logistic regression of two labels on the site, which is read as in `Direction.from_means`.

    It is scored over five folds, and then fitted on all. Copies of a text count once.
    It warns if it does no better than chance or than the mean of five shuffles of the labels.
    """
    examples, site = as_prompts(model, texts), in_one_layer(site, "A probe")
    classes, y = _two_classes(labels, len(examples))
    groups = numbered(tuple(example.tokens.tolist()) for example in examples)
    if min(len(set(groups[y == label])) for label in (0, 1)) < _FOLDS:
        raise MechattrError(f"{_FOLDS} folds need {_FOLDS} different texts or more for each label.")
    first_copies = np.sort(np.unique(np.stack([groups, y]), axis=1, return_index=True)[1])
    examples, groups, y = [examples[i] for i in first_copies], groups[first_copies], y[first_copies]
    x = vector_of_each(model, examples, site).double().numpy()

    def held_out_hits(truth: np.ndarray) -> np.ndarray:
        folds = StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=seed)
        return cross_val_predict(logistic(), x, truth, groups=groups, cv=folds) == truth

    rng = np.random.default_rng(seed)
    control = float(np.mean([held_out_hits(rng.permutation(y)) for _ in range(_SHUFFLES)]))
    scaler, regression = logistic().fit(x, y)
    weights = regression.coef_[0] / scaler.scale_
    threshold = float(weights @ scaler.mean_ - regression.intercept_[0]) / np.linalg.norm(weights)
    direction = Direction(site, weights.astype(np.float32), name="probe")
    chance = float(max(y.mean(), 1 - y.mean()))
    found = Probe(
        direction, float(threshold), classes, *interval(held_out_hits(y)), control, chance
    )
    if found.low <= max(control, chance):
        warn(f"{found} cannot be told from chance, so its direction may mean nothing.")
    return found


def _two_classes(labels: Sequence[Any], count: int) -> tuple[tuple[Any, Any], np.ndarray]:
    given = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    if len(given) != count or given.isna().any():
        raise MechattrError(f"Give one label for each of the {count} texts, with none missing.")
    y, classes = pd.factorize(given, sort=True)
    if len(classes) != 2:
        raise MechattrError(
            f"A direction separates two labels, and there are {len(classes)}. Probe for one "
            "against the rest, as with [label == 'red' for label in labels]."
        )
    first, last = classes.tolist()
    return (first, last), y
