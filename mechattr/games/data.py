"""The game whose players are training examples."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sklearn.base
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.games.game import Game
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError

_LEAST_PROBABILITY = 1e-9


def data_game(
    learner: Any,
    inputs: Any,
    labels: Any,
    test_inputs: Any,
    test_labels: Any,
    names: Sequence[str] | None = None,
) -> "DataGame":
    """Each test point's margin, its own class's logit less the best other's, after training.

    `learner` is a scikit-learn classifier with `predict_proba`, which is cloned for each subset,
    or a function `(inputs, labels, test_inputs) -> [test, class]` logits, with the classes sorted.
    A function must fix its own randomness and accept any subset, the empty one included.
    """
    rows, test = (x if hasattr(x, "shape") else np.array(x) for x in (inputs, test_inputs))
    labels, test_labels = np.asarray(labels), np.asarray(test_labels)
    if (
        labels.shape != rows.shape[:1]
        or test_labels.shape != test.shape[:1]
        or not test_labels.size
    ):
        raise MechattrError("Give a label for each input, and test points as a list, even of one.")
    if names is not None and len(names) != len(labels):
        raise MechattrError(f"There are {len(names)} names for {len(labels)} training examples.")
    if len(classes := np.unique(labels)) < 2 or not np.isin(test_labels, classes).all():
        raise MechattrError("The training labels need two classes or more, and every test label.")
    if isinstance(learner, type) or not (callable(learner) or hasattr(learner, "predict_proba")):
        raise MechattrError(
            "The learner must be an object with `predict_proba`, such as LogisticRegression(), or "
            "a function (inputs, labels, test_inputs) that trains and gives [test, class] logits."
        )
    learner = learner if callable(learner) else _log_probabilities(learner, classes)
    own = test_labels[:, None] == classes

    def margins(masks: Bool[Tensor, "batch player"]) -> Float[np.ndarray, "batch test"]:
        found = []
        for mask in progress("training", masks.numpy()):
            logits = np.asarray(learner(rows[mask], labels[mask], test), dtype=float)
            if logits.shape != own.shape:
                raise MechattrError(
                    f"The learner gave {list(logits.shape)}, not [test, class] = {list(own.shape)}."
                )
            found.append(logits[own] - np.where(own, -np.inf, logits).max(axis=1))
        return np.array(found)

    game = DataGame(margins, len(labels) if names is None else names)
    game.same_class = test_labels[:, None] == labels
    return game


class DataGame(Game):
    same_class: Bool[np.ndarray, "test player"]
    """A row of it is `helpful` in `Spectrum.strongest`."""


def _log_probabilities(estimator: Any, classes: np.ndarray) -> Callable[..., np.ndarray]:
    """A class that is missing from the subset gets the least probability."""
    unseeded = [name for name, value in estimator.get_params().items() if value is None]
    seeds = {name: 0 for name in unseeded if name.endswith("random_state")}

    def learn(inputs: Any, labels: np.ndarray, test: Any) -> np.ndarray:
        found, present = np.zeros((test.shape[0], len(classes))), np.isin(classes, labels)
        found[:, present] = 1
        if present.sum() > 1:
            fitted = sklearn.base.clone(estimator).set_params(**seeds).fit(inputs, labels)
            found[:, present] = fitted.predict_proba(test)
        return np.log(found.clip(_LEAST_PROBABILITY))

    return learn
