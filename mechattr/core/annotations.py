"""What a user adds to a prompt: named spans, a rationale, a counterfactual, a class."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mechattr.core import prompts
from mechattr.core.backend import Backend
from mechattr.core.errors import MechattrError, unknown
from mechattr.core.example import NO_FOIL, Example


def with_spans(example: Example, spans: Mapping[str, Any] | None) -> Example:
    for name in {"prompt", "target"} & set(spans or ()):
        raise MechattrError(f"Every example already has a span {name!r}. Choose another name.")
    located = {name: example.locate(where) for name, where in (spans or {}).items()}
    return dataclasses.replace(example, spans={**example.spans, **located})


def with_gold(example: Example, gold: Sequence[Any]) -> Example:
    pieces = [gold] if isinstance(gold, str) else gold
    positions = {position for where in pieces for position in range(*example.locate(where))}
    return dataclasses.replace(example, gold=tuple(sorted({*example.gold, *positions})))


def with_counterfactual(backend: Backend, example: Example, counterfactual: Any) -> Example:
    """Attach a prompt to patch from, carrying over the spans whose place in it is certain."""
    other = prompts.encode(backend, counterfactual)
    own, theirs = example.tokens.tolist(), other.tokens.tolist()
    shift = len(theirs) - len(own)
    head = len(os.path.commonprefix([own, theirs]))
    tail = len(own) - len(os.path.commonprefix([own[head:][::-1], theirs[head:][::-1]]))

    def move(cut: int) -> int | None:
        return cut if cut <= head or not shift else cut + shift if cut >= tail else None

    spans = {}
    for name, (first, stop) in example.spans.items():
        # A span that starts just where tokens were inserted starts after them.
        begin, end = first + shift if first >= tail else move(first), move(stop)
        if begin is not None and end is not None and begin < end:
            spans[name] = (begin, end)
    other = dataclasses.replace(other, spans={**spans, **other.spans}, counterfactual=None)
    return dataclasses.replace(example, counterfactual=other)


def with_class(backend: Backend, prompt: Example, target: Any, foil: Any) -> Example:
    classes = backend.cfg.classes

    def index(label: Any) -> int:
        label = label.item() if hasattr(label, "item") else label
        if isinstance(label, str) and label.isdecimal() and label not in classes:
            label = int(label)
        if isinstance(label, int) and 0 <= label < len(classes):
            return label
        names = classes if label in classes else [name.casefold() for name in classes]
        name = label if label in classes else str(label).strip().casefold()
        if name not in names:
            raise unknown("class", label, classes)
        return names.index(name)

    own, rival = index(target), NO_FOIL if foil is None else index(foil)
    if own == rival:
        raise MechattrError(f"The target and the foil are both {classes[own]!r}. Change one.")
    label = classes[own] if foil is None else f"{classes[own]} vs {classes[rival]}"
    return dataclasses.replace(
        prompt, targets=(own,), foils=(rival,), target_labels=(label,), output=classes[own]
    )
