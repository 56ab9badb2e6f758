"""Logistic probes: the baseline that reads a state with a trained classifier."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mechattr.core.address import Indices
from mechattr.lenses.states import as_examples, layers_of, positions_of, states_at
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.text.prompts import Prompt


def linear_probe(
    model: Model,
    texts: Iterable[Prompt],
    labels: Sequence[Any],
    words: Sequence[str] | None = None,
    *,
    layers: Indices = None,
) -> dict[int, float]:
    """Each layer's 3-fold accuracy of a logistic probe, at each text's word or last token."""
    examples, chosen = as_examples(model, texts), layers_of(model, layers)
    wanted: Sequence[Any] = [None] * len(examples) if words is None else words
    if not len(examples) == len(labels) == len(wanted):
        raise MechattrError("Give one label for each text, and one word if any.")
    if len(counts := np.unique(labels, return_counts=True)[1]) < 2 or counts.min() < 3:
        raise MechattrError("Three folds need two labels or more, each with three texts or more.")
    positions = [positions_of(e, word, None) for e, word in zip(examples, wanted, strict=True)]
    states = torch.cat(states_at(model, examples, positions, chosen), dim=1).float().numpy()
    return {
        layer: float(cross_val_score(logistic(), x, np.asarray(labels), cv=3).mean())
        for layer, x in zip(chosen, progress("probing", states), strict=True)
    }


def logistic() -> Any:
    return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
