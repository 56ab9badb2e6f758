"""What a user adds to a prompt: a target and a foil, spans, a rationale, a counterfactual."""

import dataclasses
import difflib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence

from mechattr.core.example import NO_FOIL, Example, Piece, is_chat
from mechattr.core.readouts import DEFAULT_READOUT, AnyOf, Readout
from mechattr.core.units import group, words
from mechattr.data.cells import class_index
from mechattr.support.errors import MechattrError, QuestionWarning, warn
from mechattr.text import prompts
from mechattr.text.prompts import Processor

Answer = str | prompts.Ids | AnyOf
"""A target or a foil: text or ids, a class by name or number, or a set of them."""
_NAMES_SHOWN = 3


def with_answer(
    processor: Processor,
    prompt: Example,
    target: Answer,
    foil: Answer | None,
    readout: Readout | None = None,
) -> Example:
    """A decoder's example. The first member of a set stands for it in the text."""
    target_set = _token_set(processor, prompt, target, "target")
    ids = target_set[:1] or prompts.continuation(processor, prompt, target, "target")
    what = "The prompt with all but its last target"
    processor.check_fits(prompt.n_prompt + len(ids) - 1, what, prompt.n_prompt)
    example = prompts.with_target(processor, prompt, ids)
    if target_set:
        label = _token_set_label(processor, prompt, target_set)
        example = dataclasses.replace(example, target_set=target_set, target_labels=(label,))
    return _with_readout(_with_foil(processor, prompt, example, foil), readout)


def _with_readout(example: Example, named: Readout | None) -> Example:
    """The one that is named, or else one that the prompt brought, or else the usual one."""
    if named is None and example.readout == DEFAULT_READOUT:
        return dataclasses.replace(example, readout=example.usual_readout)
    return example.reading(named)


def _with_foil(
    processor: Processor, prompt: Example, example: Example, foil: Answer | None
) -> Example:
    """Token i of the foil is paired with token i of the target, whose last takes the rest."""
    if foil is None:
        return example
    if foil_set := _token_set(processor, prompt, foil, "foil"):
        foils: Sequence[int] = foil_set[:1]
        rivals = [_token_set_label(processor, prompt, foil_set)]
    else:
        foils = prompts.continuation(processor, prompt, foil, "foil")
        what = "The prompt with most of its foil"
        processor.check_fits(prompt.n_prompt + len(foils) - 1, what, prompt.n_prompt)
        pieces, last = prompts.labels_after(processor, prompt, foils), len(example.targets) - 1
        rivals = [_shown(piece) for piece in (*pieces[:last], "".join(pieces[last:])) if piece]
    labels = example.target_labels
    pairs = [f"{own} vs {rival}" for own, rival in zip(labels, rivals, strict=False)]
    example = dataclasses.replace(
        example,
        foils=(*foils, *[NO_FOIL] * len(labels))[: len(labels)],
        foil_set=foil_set,
        whole_foil=tuple(foils) if example.parts_from(foils) else (),
        target_labels=(*pairs, *labels[len(pairs) :]),
    )
    paired = zip(example.target_sets, example.foil_sets[: len(foils)], strict=False)
    if all(set(own) == set(rival) for own, rival in paired):
        raise MechattrError(
            "The target and the foil begin with the same tokens, so their contrast is zero. "
            "Move the shared part into the prompt."
        )
    return example


def _token_set(processor: Processor, prompt: Example, given: Answer, what: str) -> tuple[int, ...]:
    """The distinct ids of an `any_of`, and nothing for any other target or foil."""
    if not isinstance(given, AnyOf):
        return ()
    found = []
    for member in given.members:
        ids = prompts.continuation(processor, prompt, member, what)
        if len(ids) > 1:
            raise MechattrError(
                f"Each member of ma.any_of must be one token, but {member!r} is "
                f"{prompts.labels_after(processor, prompt, ids)}. Check its leading space, or give "
                "its first token."
            )
        found.append(ids[0])
    return _distinct(found, processor.cfg.d_vocab)


def _distinct(ids: Sequence[int], possible: int) -> tuple[int, ...]:
    distinct = tuple(dict.fromkeys(ids))
    if len(distinct) == possible:
        raise MechattrError("This set holds every answer, so it is certain. Leave some out.")
    return distinct


def _shown(label: str) -> str:
    return label.strip() or repr(label)


def _token_set_label(processor: Processor, prompt: Example, ids: Sequence[int]) -> str:
    labels = [prompts.labels_after(processor, prompt, [id_])[0] for id_ in ids[:_NAMES_SHOWN]]
    return _set_label(labels, len(ids))


def _set_label(labels: Sequence[str], size: int) -> str:
    names = ", ".join(map(_shown, labels[:_NAMES_SHOWN]))
    more = size - _NAMES_SHOWN
    return f"any of {names} and {more} more" if more > 0 else f"any of {names}"


def with_class(
    processor: Processor,
    prompt: Example,
    target: Answer,
    foil: Answer | None,
    readout: Readout | None = None,
) -> Example:
    own, name = _classes(processor, target)
    rivals, rival_name = ((NO_FOIL,), "") if foil is None else _classes(processor, foil)
    if set(own) == set(rivals):
        raise MechattrError(f"The target and the foil are both {name!r}. Change one.")
    example = dataclasses.replace(
        prompt,
        targets=own[:1],
        foils=rivals[:1],
        target_set=own if isinstance(target, AnyOf) else (),
        foil_set=rivals if isinstance(foil, AnyOf) else (),
        target_labels=(name if foil is None else f"{name} vs {rival_name}",),
        output=name,
    )
    return _with_readout(example, readout)


def _classes(processor: Processor, given: Answer) -> tuple[tuple[int, ...], str]:
    """The indices of a class or a set of them, and its name."""
    classes = processor.cfg.classes
    if not isinstance(given, AnyOf):
        index = class_index(classes, given)
        return (index,), classes[index]
    if processor.head != "softmax":
        raise MechattrError("This model's outputs are not rivals, so they do not add. Choose one.")
    indices = _distinct([class_index(classes, label) for label in given.members], len(classes))
    return indices, _set_label([classes[index] for index in indices], len(indices))


def warn_of_split_space(processor: Processor, example: Example, generated: bool) -> None:
    """Most tokenizers join a space to the next word, so a prompt that ends in one is unnatural."""
    can_split = getattr(processor.tokenizer, "is_fast", False) and not processor.has_encoder
    if not (can_split and example.prompt.endswith(" ")):
        return
    following = example.output
    # What a model writes after a stray space is odd too, and says nothing of what was meant.
    if generated and not following[:1].isdigit():
        following = "is"
    if prompts.splits_a_token(processor, example.prompt, following):
        warn(
            "The prompt ends in a space, which this tokenizer would join to the next word. The "
            "model has rarely seen them apart, so its answer will be odd or improbable. Remove the "
            "space from the prompt, and begin any target and foil with it.",
            QuestionWarning,
        )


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
