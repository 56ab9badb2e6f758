"""Text, ids and chat messages to examples. Ids are kept end to end, and never re-tokenised."""

import dataclasses
import itertools
import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import torch

from mechattr.core.backend import Backend
from mechattr.core.example import NO_FOIL, Example, Span
from mechattr.core.indices import is_mask
from mechattr.support.errors import MechattrError

_MARK = "\ue000"  # A private-use character, which no template changes.
_PLAIN_WORD = re.compile(r"\s*[A-Za-z]+")  # Which no tokenizer normalises beyond its case.
_WORDS_COMPARED = 8


def encode(backend: Backend, prompt: Any) -> Example:
    """A prompt as an example that has no target yet."""
    if isinstance(prompt, Example):
        return _without_target(prompt)
    if is_chat(prompt):
        text, typed = _render_chat(_tokenizer(backend), prompt)
        ids, offsets = _tokenize(backend, text, add_special=False)
        template = [not any(max(a, c) < min(b, d) for c, d in typed) for a, b in offsets]
        return _prompt(backend, ids, text, offsets, template)
    if isinstance(prompt, str):
        if not prompt:
            raise MechattrError("The prompt is empty. Give some text to explain.")
        ids, offsets = _tokenize(backend, prompt, add_special=True)
        return _prompt(backend, ids, prompt, offsets, [False] * len(ids))
    ids = as_ids(backend, prompt, "prompt")
    backend.check_fits(len(ids), "The prompt")
    text, offsets = _decode(backend, [], ids, "")
    return _prompt(backend, ids, text, offsets, [False] * len(ids))


def bare(ids: Sequence[int]) -> Example:
    """Ids that are only run, not explained, and so need no text."""
    return Example(
        tokens=torch.tensor(ids),
        n_prompt=len(ids),
        text="",
        offsets=((0, 0),) * len(ids),
        labels=("",) * len(ids),
        special=torch.zeros(len(ids), dtype=torch.bool),
    )


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def as_ids(backend: Backend, value: Any, what: str) -> list[int]:
    ids = value.tolist() if hasattr(value, "tolist") else value
    ids = [ids] if isinstance(ids, int | bytes) else ids  # Bytes are not a list of ids.
    if isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list):
        ids = ids[0]  # The [1, pos] tensor that `to_tokens` returns.
    if is_mask(ids):
        raise MechattrError(f"The {what} is a boolean mask. Give token ids, as `mask.nonzero()`.")
    try:
        ids = [operator.index(id_) for id_ in ids]
    except TypeError:
        raise MechattrError(f"The {what} must be text or one sequence of token ids.") from None
    if not ids:
        raise MechattrError(f"The {what} is empty. Give at least one token.")
    for id_ in (min(ids), max(ids)):
        if not 0 <= id_ < backend.cfg.d_vocab:
            raise MechattrError(
                f"The {what} holds id {id_}; ids are 0 to {backend.cfg.d_vocab - 1}."
            )
    return ids


def continuation(backend: Backend, prompt: Example, text: Any, what: str) -> list[int]:
    """The ids that follow the prompt's own and spell `text`, adding nothing at the join."""
    if not isinstance(text, str):
        return as_ids(backend, text, what)
    # Alone, a SentencePiece tokenizer would put a space first; after an anchor it does not.
    for anchor in (prompt.text[-32:], "\n", ""):
        head, _ = _tokenize(backend, anchor, add_special=False)
        joined, _ = _tokenize(backend, anchor + text, add_special=False)
        if joined[: len(head)] == head:
            break
    return as_ids(backend, joined[len(head) :], what)


def splits_a_token(backend: Backend, prompt: str, following: str) -> bool:
    """Whether the two texts, tokenised as one, would have a token across their join."""
    head, _ = _tokenize(backend, prompt[-32:], add_special=False)
    joined, _ = _tokenize(backend, prompt[-32:] + following, add_special=False)
    return joined[: len(head)] != head


def with_target(backend: Backend, prompt: Example, ids: Sequence[int]) -> Example:
    """Append target tokens, with no foil."""
    before = prompt.tokens.tolist()
    text, offsets = _decode(backend, before, list(ids), prompt.text)
    labels = _labels(backend, ids, text, offsets)
    return dataclasses.replace(
        prompt,
        tokens=torch.tensor([*before, *ids]),
        text=text,
        offsets=(*prompt.offsets, *offsets),
        labels=(*prompt.labels, *labels),
        special=torch.cat([prompt.special, torch.tensor(_special(backend, ids))]),
        targets=tuple(ids),
        foils=(NO_FOIL,) * len(ids),
        target_labels=tuple(labels),
        output=text[len(prompt.text) :],
    )


def labels_after(backend: Backend, prompt: Example, ids: Sequence[int]) -> list[str]:
    """The text of each of `ids`, if they followed the prompt."""
    return _labels(backend, ids, *_decode(backend, prompt.tokens.tolist(), list(ids), ""))


def with_text(backend: Backend, example: Example, run: Span, text: str) -> Example:
    """The prompt alone, with a run of its tokens rewritten and the others untouched."""
    old, (first, stop) = _without_target(example), run
    start, end = old.offsets[first][0], old.offsets[stop - 1][1]
    ids, offsets = _tokenize(backend, text, add_special=False)
    shift = start + len(text) - end
    return _prompt(
        backend,
        [*old.tokens[:first].tolist(), *ids, *old.tokens[stop:].tolist()],
        old.text[:start] + text + old.text[end:],
        [
            *old.offsets[:first],
            *((a + start, b + start) for a, b in offsets),
            *((a + shift, b + shift) for a, b in old.offsets[stop:]),
        ],
        [*old.special[:first].tolist(), *[False] * len(ids), *old.special[stop:].tolist()],
    )


def _without_target(example: Example) -> Example:
    n = example.n_prompt
    return dataclasses.replace(
        example,
        tokens=example.tokens[:n],
        text=example.prompt,
        offsets=example.offsets[:n],
        labels=example.labels[:n],
        special=example.special[:n],
        spans={name: run for name, run in example.spans.items() if run[1] <= n},
        targets=(),
        foils=(),
        target_set=(),
        foil_set=(),
        whole_foil=(),
        cut_off=False,
        target_labels=(),
        output="",
    )


def _tokenizer(backend: Backend) -> Any:
    if not getattr(backend.tokenizer, "is_fast", False):
        raise MechattrError("This model has no tokenizer that gives offsets. Pass token ids.")
    return backend.tokenizer


def _tokenize(backend: Backend, text: str, add_special: bool) -> tuple[list[int], list[Span]]:
    tokenizer = _tokenizer(backend)
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise MechattrError("The text holds bytes that are not valid UTF-8. Save it as UTF-8.")
    # TransformerLens makes a decoder's tokenizer always add BOS; its config says whether to.
    wrap = add_special and backend.is_classifier
    found = tokenizer(text, add_special_tokens=wrap, return_offsets_mapping=True, verbose=False)
    ids, offsets = list(found["input_ids"]), list(found["offset_mapping"])
    bos = tokenizer.bos_token_id
    wants_bos = add_special and not wrap and backend.cfg.default_prepend_bos and bos is not None
    if wants_bos and ids[:1] != [bos]:
        ids, offsets = [bos, *ids], [(0, 0), *offsets]
    # Give the white space that a tokenizer skips to the next token, so that offsets tile the text.
    tiled, cursor = [], 0
    last = max((end for _, end in offsets), default=0)
    for start, end in offsets:
        end = len(text) if end == last and end else end
        tiled.append((min(start, cursor), end) if end else (cursor, cursor))
        cursor = max(cursor, end)
    return ids, tiled


def _decode(
    backend: Backend, before: list[int], ids: list[int], text: str
) -> tuple[str, list[Span]]:
    """`text` followed by the text of `ids`, and their offsets. Byte pieces share a character."""
    offsets: list[Span] = []
    whole, done = [*before, *ids], len(before)
    hidden = _special(backend, whole)
    for stop in range(done + 1, len(whole) + 1):
        # A few tokens of context tell the tokenizer whether a leading space is real.
        context = max(0, done - 4)
        old, new = (
            _spell(backend, whole[context:end], hidden[context:end]) for end in (done, stop)
        )
        if new.endswith("\ufffd") and stop < len(whole) and not hidden[stop] and stop - done < 8:
            continue
        piece = new[len(os.path.commonprefix([old, new])) :]
        offsets += [(len(text), len(text) + len(piece))] * (stop - done)
        text, done = text + piece, stop
    return text, offsets


def _spell(backend: Backend, ids: list[int], hidden: list[bool]) -> str:
    if backend.tokenizer is None:
        return "".join(f" {id_}" for id_ in ids)
    shown = [id_ for id_, hide in zip(ids, hidden, strict=True) if not hide]
    return backend.tokenizer.decode(shown, clean_up_tokenization_spaces=False)


def is_spelled_alike(backend: Backend, example: Example) -> bool:
    """Whether this tokenizer reads most of a few of the example's ids as their labels do."""
    if backend.tokenizer is None:
        return True
    pairs = zip(example.tokens.tolist(), example.labels, strict=True)
    words = ((id_, label.strip()) for id_, label in pairs if _PLAIN_WORD.fullmatch(label))
    alike = [
        backend.tokenizer.decode([id_]).strip().removeprefix("##").casefold() == word.casefold()
        for id_, word in itertools.islice(words, _WORDS_COMPARED)
        if id_ != backend.tokenizer.unk_token_id
    ]
    return 2 * sum(alike) >= len(alike)


def special_ids(backend: Backend) -> set[int]:
    tokenizer = backend.tokenizer
    if tokenizer is None:
        return set()
    added = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    # [UNK] stands for something that the user wrote.
    marks = (added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
    return (marks | {tokenizer.bos_token_id, tokenizer.eos_token_id}) - {None}


def _special(backend: Backend, ids: Sequence[int]) -> list[bool]:
    marks = special_ids(backend)
    return [id_ in marks for id_ in ids]


def _labels(backend: Backend, ids: Sequence[int], text: str, offsets: list[Span]) -> list[str]:
    return [
        text[start:end] or backend.tokenizer.convert_ids_to_tokens(id_) or f"<{id_}>"
        for id_, (start, end) in zip(ids, offsets, strict=True)
    ]


def _prompt(
    backend: Backend, ids: list[int], text: str, offsets: list[Span], template: list[bool]
) -> Example:
    backend.check_fits(len(ids), "The prompt")
    special = torch.tensor(_special(backend, ids), dtype=torch.bool) | torch.tensor(template).bool()
    if special.all():
        raise MechattrError(
            "The prompt is empty but for special tokens. Give some text to explain."
        )
    return Example(
        tokens=torch.tensor(ids),
        n_prompt=len(ids),
        text=text,
        offsets=tuple(offsets),
        labels=tuple(_labels(backend, ids, text, offsets)),
        special=special,
    )


def _render_chat(tokenizer: Any, messages: Sequence[Any]) -> tuple[str, list[Span]]:
    """The templated text, and where in it the user's own words are."""
    if not tokenizer.chat_template:
        raise MechattrError("This model has no chat template. Pass the prompt as plain text.")
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        if not all(isinstance(fields.get(key), str) for key in ("role", "content")):
            raise MechattrError(f"A message needs a 'role' and a 'content', as text: {message!r}.")
    prefilled = messages[-1]["role"] == "assistant"

    def render(chat: Sequence[Any]) -> str:
        try:
            return tokenizer.apply_chat_template(
                list(chat),
                tokenize=False,
                add_generation_prompt=not prefilled,
                continue_final_message=prefilled,
            )
        except jinja2.TemplateError as error:
            raise MechattrError(f"The chat template refused these messages: {error}") from error

    text, typed = render(messages), []
    for index, message in enumerate(messages):
        if message["role"] == "user":
            # Searching for the words themselves could find them in the template.
            mark = _MARK * (text.count(_MARK) + 1)
            marked = render(
                [*messages[:index], {**message, "content": mark}, *messages[index + 1 :]]
            )
            head, _, tail = marked.partition(mark)
            typed.append((len(head), len(text) - len(tail)))
    return text, typed
