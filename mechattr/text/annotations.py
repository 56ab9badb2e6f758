"""What a user adds to a prompt: named spans, a rationale, a counterfactual."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence

from mechattr.adapters.adapter import Adapter
from mechattr.core.example import Example, Piece
from mechattr.support.errors import MechattrError, QuestionWarning, warn
from mechattr.text import prompts
from mechattr.text.chats import is_chat


def with_spans(example: Example, spans: Mapping[str, Piece] | None) -> Example:
    for name in spans or ():
        if name in ("prompt", "target"):
            raise MechattrError(f"Every example already has a span {name!r}. Choose another name.")
    located = {name: example.locate(where) for name, where in (spans or {}).items()}
    return dataclasses.replace(example, spans={**example.spans, **located})


def warn_of_characters(prompt: prompts.Prompt, pieces: Iterable[Piece]) -> None:
    """Someone who gives ids has never seen the text that (start, end) would count in."""
    is_ids = not isinstance(prompt, str | Example | prompts.Pair) and not is_chat(prompt)
    if is_ids and any(not isinstance(piece, str | range) for piece in pieces):
        warn(
            "The prompt is ids, but (start, end) counts characters of their decoded text. For "
            "token positions, give range(start, end).",
            QuestionWarning,
        )


def with_gold(example: Example, gold: str | range | Sequence[Piece]) -> Example:
    pieces: Sequence[Piece] = [gold] if isinstance(gold, str | range) else gold
    positions = {position for where in pieces for position in range(*example.locate(where))}
    return dataclasses.replace(example, gold=tuple(sorted({*example.gold, *positions})))


def with_counterfactual(
    adapter: Adapter, example: Example, counterfactual: prompts.Prompt
) -> Example:
    """Attach a prompt to patch from, carrying over the spans whose place in it is certain."""
    other = prompts.encode(adapter, counterfactual)
    own, theirs = example.tokens.tolist(), other.tokens.tolist()
    shift = len(theirs) - len(own)
    head = len(os.path.commonprefix([own, theirs]))
    tail = len(own) - len(os.path.commonprefix([own[head:][::-1], theirs[head:][::-1]]))

    def move(cut: int) -> int | None:
        if cut <= head or not shift:
            return cut
        return cut + shift if cut >= tail else None

    spans = {}
    for name, (first, stop) in example.spans.items():
        # A span that starts just where tokens were inserted starts after them.
        begin, end = first + shift if first >= tail else move(first), move(stop)
        if begin is not None and end is not None and begin < end:
            spans[name] = (begin, end)
    other = dataclasses.replace(other, spans={**spans, **other.spans}, counterfactual=None)
    return dataclasses.replace(example, counterfactual=other)
