"""What a user adds to a prompt: named spans, a rationale, a counterfactual."""

import dataclasses
import difflib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence

from mechattr.core.example import Example, Piece, is_chat
from mechattr.core.units import group, words
from mechattr.support.errors import MechattrError
from mechattr.text import prompts
from mechattr.text.processor import Processor


def with_spans(example: Example, spans: Mapping[str, Piece] | None) -> Example:
    for name in spans or ():
        if name in ("prompt", "target"):
            raise MechattrError(f"Every example already has a span {name!r}. Choose another name.")
    located = {name: example.locate(where) for name, where in (spans or {}).items()}
    return dataclasses.replace(example, spans={**example.spans, **located})


def require_no_characters(prompt: prompts.Prompt, pieces: Iterable[Piece]) -> None:
    """Someone who gives ids has never seen the text that (start, end) would count in."""
    is_ids = not isinstance(prompt, str | Example | prompts.Pair) and not is_chat(prompt)
    if is_ids and any(not isinstance(piece, str | range) for piece in pieces):
        raise MechattrError(
            "The prompt is ids, and (start, end) would count characters of their decoded text. "
            "Give range(start, end) for token positions, or a piece of the text."
        )


def with_gold(example: Example, gold: str | range | Sequence[Piece]) -> Example:
    pieces: Sequence[Piece] = [gold] if isinstance(gold, str | range) else gold
    positions = {position for where in pieces for position in range(*example.locate(where))}
    return dataclasses.replace(example, gold=tuple(sorted({*example.gold, *positions})))


def with_counterfactual(
    processor: Processor, example: Example, counterfactual: prompts.Prompt
) -> Example:
    """Attach a prompt to patch from, carrying over the spans whose place in it is certain."""
    other = prompts.encode(processor, counterfactual)
    starts, stops = _matching_cuts(example, other) if example.spans else ({}, {})
    spans = {
        name: (starts[first], stops[stop])
        for name, (first, stop) in example.spans.items()
        if first in starts and stop in stops and starts[first] < stops[stop]
    }
    other = dataclasses.replace(other, spans={**spans, **other.spans}, counterfactual=None)
    return dataclasses.replace(example, counterfactual=other)


def _matching_cuts(example: Example, other: Example) -> tuple[dict[int, int], dict[int, int]]:
    """For each cut between tokens, where a span that starts or stops there does so in `other`."""
    own, theirs = example.tokens.tolist(), other.tokens.tolist()
    head = len(os.path.commonprefix([own, theirs]))
    tail = len(os.path.commonprefix([own[head:][::-1], theirs[head:][::-1]]))
    runs = [(0, 0, head), (len(own) - tail, len(theirs) - tail, tail)]
    in_place = {}
    if len(own) == len(theirs):
        middle = slice(head, len(own) - tail)
        matcher = difflib.SequenceMatcher(None, own[middle], theirs[middle], autojunk=False)
        shared = [
            (head + a, head + b, size) for a, b, size in matcher.get_matching_blocks() if size
        ]
        alike = sum(map(operator.eq, own[middle], theirs[middle]))
        if sum(size for *_, size in shared) > alike and sorted(own) != sorted(theirs):
            runs[1:1] = shared  # The words that both have lie at other positions.
        else:
            cut_words = set(group(example, words).cuts) - set(group(other, words).cuts)
            in_place = {cut: cut for cut in range(len(own) + 1) if cut not in cut_words}
    cuts = [(a + step, b + step) for a, b, size in runs for step in range(size + 1)]
    # Where tokens were inserted, a span starts after them and stops before them.
    return in_place | dict(cuts), in_place | dict(reversed(cuts))
