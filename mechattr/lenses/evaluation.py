"""How well states are read, as Patchscopes measures it (arXiv 2401.06102)."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mechattr.core.indices import Indices
from mechattr.core.sweeps import Sweep, pending, whole_logits
from mechattr.lenses.mapping import StateMap, align, mapped, matching_layer
from mechattr.lenses.reader import Patch, Reader
from mechattr.lenses.scope import ScopePrompt
from mechattr.lenses.states import (
    as_examples,
    layers_of,
    positions_of,
    spell,
    states_at,
)
from mechattr.runtime.model import Model
from mechattr.support.batches import progress, slices
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt


def next_token_agreement(
    model: Model,
    texts: Iterable[Prompt],
    prompt: ScopePrompt = None,
    *,
    layers: Indices = None,
    into: Model | None = None,
    mapping: StateMap | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Whether each layer's state, at a random position of each text, reads as the next token.

    It is read through `prompt`, such as `ma.Scope.token_identity()`, or with none by the lens. A
    row has `text`, `layer`, `precision` (1 if the reading is the model's own top token) and
    `surprisal` (-log of the model's probability of the reading). Across models, texts are compared.
    """
    examples, chosen, reading = as_examples(model, texts), layers_of(model, layers), into or model
    positions = [align(example, example, 1, seed)[0] for example in examples]
    if not all(positions):
        raise MechattrError(f"Text {positions.index([])} is too short: it needs two tokens.")
    last = reading.hooked.cfg.n_layers - 1
    ends = [last if prompt is None else matching_layer(model, reading, layer) for layer in chosen]
    recorded = states_at(model, examples, positions, chosen)
    patches = [
        Patch(end, mapped(mapping, state, layer, end, reading))
        for states in recorded
        for state, layer, end in zip(states, chosen, ends, strict=True)
    ]
    if prompt is None:
        ids = _by_lens(reading, torch.stack([patch.states for patch in patches]))
    else:
        ids = [one.targets[0] for one in Reader(reading, prompt, None, 1).read(patches)]
    rows, processor = [], model.processor
    pairs = zip(examples, positions, strict=True)
    sweeps = (pending(Sweep(example, read=whole_logits, at=at)) for example, at in pairs)
    for text, logits in enumerate(model.run_each(sweeps)):
        log_p = widen(logits[0, 0]).log_softmax(dim=0)
        for layer, id_ in zip(chosen, ids[text * len(chosen) :], strict=False):
            hit = id_ == int(log_p.argmax())
            if reading.processor is not processor:
                word = spell(reading, id_)
                hit = word == spell(model, int(log_p.argmax()))
                id_ = prompts.continuation(processor, prompts.bare([0]), word, "reading")[0]
            rows.append((text, layer, int(hit), -float(log_p[id_])))
    return pd.DataFrame(rows, columns=["text", "layer", "precision", "surprisal"])


def _by_lens(model: Model, states: torch.Tensor) -> list[int]:
    carrier, first = prompts.bare([0]), torch.tensor([0])
    ids: list[int] = []
    for attempt in slices(len(states), model.rows_at_once(1, 1), "states"):
        with attempt as rows:
            ids += model.unembed(carrier, states[rows], first).argmax(dim=-1).flatten().tolist()
    return ids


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
