"""Text, ids and chat messages to examples. Ids are kept end to end, and never re-tokenised."""

import contextlib
import dataclasses
import datetime
import difflib
import functools
import itertools
import json
import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jinja2
import torch

from mechattr.core.address import is_mask
from mechattr.core.example import NO_FOIL, Chat, Example, Span, is_chat
from mechattr.core.readouts import Head
from mechattr.support.errors import MechattrError, QuestionWarning, warn

_PLAIN_WORD = re.compile(r"\s*[A-Za-z]+")  # Which no tokenizer normalises beyond its case.
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
_NO_SPACE = re.compile(r"\S*")
_CHARACTERS_AT_ONCE = 2**16
_WORDS_COMPARED = 8
_ROOM_IN_A_PIECE = 8

Ids = int | Sequence[int] | torch.Tensor


_WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(["repetition_penalty", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["min_length", "min_new_tokens"], 0),
    **dict.fromkeys(["sequence_bias", "bad_words_ids", "forced_bos_token_id", "stop_strings"]),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "watermarking_config"]),
    "exponential_decay_length_penalty": None,
}
"""Each setting of generation that we heed, with the value at which it does nothing."""

TODAY = "2024-07-26"
"""For a template that asks. It is the date that Llama 3's falls back on."""
_OUR_OPTIONS = ("today",)
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_Ending = Literal["prompt", "open", "closed"]
_MARK = "\ue000"  # A private-use character, which no template changes.


class Processor:
    """All that making an example needs of a model. It runs no pass."""

    def __init__(
        self, hooked: Any, original: Any, is_classifier: bool, is_causal: bool, has_encoder: bool
    ) -> None:
        self._hooked, self._original, self.cfg = hooked, original, hooked.cfg
        self.is_classifier, self.is_causal, self.has_encoder = is_classifier, is_causal, has_encoder
        self.continues_the_prompt = not (is_classifier or has_encoder)
        self.head: Head = _head_of(original.config) if is_classifier else "softmax"
        self.chat_options: dict[str, Any] = {}

    @property
    def tokenizer(self) -> Any:
        return self._hooked.tokenizer

    @property
    def stop_ids(self) -> set[int]:
        listed = getattr(getattr(self._original, "generation_config", None), "eos_token_id", None)
        ids = listed if isinstance(listed, list) else [listed]
        ids = [*ids, getattr(self.tokenizer, "eos_token_id", None)]
        return {id_ for id_ in ids if id_ is not None}

    @property
    def start(self) -> list[int]:
        """What an encoder-decoder's decoder is fed before the answer."""
        return self._hooked.start if self.has_encoder else []

    @property
    def generation_settings(self) -> dict[str, Any]:
        """Those in the model's `generation_config` that change a greedy answer."""
        config = getattr(self._original, "generation_config", None)
        found = {name: getattr(config, name, None) for name in _WITHOUT_EFFECT}
        return {name: x for name, x in found.items() if x not in (None, _WITHOUT_EFFECT[name])}

    def class_position(self, ids: Sequence[int]) -> int:
        """What a classifier reads: an encoder's first token, or a decoder's last real one."""
        if not (self.is_classifier and self.is_causal):
            return 0
        return max((at for at, id_ in enumerate(ids) if id_ != self.cfg.padding), default=0)

    def segments(self, ids: Sequence[int]) -> tuple[int, ...]:
        """Which sentence each id is in, if the model is told so and there are two."""
        is_encoder = self.is_classifier and not self.is_causal
        found = self._hooked.segments(torch.tensor([ids]))[0].tolist() if is_encoder else []
        return tuple(found) if any(found) else ()

    def input_length(self, example: Example) -> int:
        """All its tokens, but for a last target that is past the context: nothing reads that."""
        length, n_target = len(example.tokens), len(example.tokens) - example.n_prompt
        return length - 1 if 0 < n_target == self.room_after(example.n_prompt) else length

    def room_after(self, n_prompt: int) -> int:
        """For how many targets."""
        return self.cfg.n_ctx + 1 - (len(self.start) if self.has_encoder else n_prompt)

    def check_fits(self, length: int, what: str = "The input", n_prompt: int = 0) -> None:
        """Each stack of an encoder-decoder has a context of its own."""
        if self.has_encoder and n_prompt:
            length = max(n_prompt, length - n_prompt + len(self.start))
        if length > self.cfg.n_ctx:
            raise MechattrError(
                f"{what} has {length} tokens, but the model's context holds "
                f"{self.cfg.n_ctx}. Shorten it, or use a model with a longer context."
            )


def _head_of(config: Any) -> Head:
    if config.problem_type == "multi_label_classification":
        return "sigmoid"
    return "value" if config.problem_type == "regression" or config.num_labels == 1 else "softmax"


@dataclasses.dataclass(frozen=True)
class Pair:
    """Two sentences, for a classifier."""

    first: str
    second: str


Prompt = str | Ids | Chat | Example | Pair


def encode(processor: Processor, prompt: Prompt) -> Example:
    """A prompt as an example that has no target yet."""
    if isinstance(prompt, Example):
        return prompt.without_target()
    if isinstance(prompt, Pair):
        return _pair(processor, prompt)
    if is_chat(prompt):
        options, is_judged = processor.chat_options, processor.is_classifier
        text, typed = render_chat(_tokenizer(processor), prompt, options, is_judged)
        ids, offsets = _tokenize(processor, text, add_special=False)
        template = [not any(max(a, c) < min(b, d) for c, d in typed) for a, b in offsets]
        return _prompt(processor, ids, text, offsets, template)
    if isinstance(prompt, str):
        if not prompt:
            raise MechattrError("The prompt is empty. Give some text to explain.")
        ids, offsets = _tokenize(processor, prompt, add_special=True)
        marks = markers_in(processor.tokenizer, prompt, processor.chat_options)
        template = [any(c <= a < b <= d for c, d in marks) for a, b in offsets]
        example = _prompt(processor, ids, prompt, offsets, template)
        if example.segments:
            warn(
                f"The text holds {processor.tokenizer.sep_token}, so it is read as a pair of "
                "sentences. Give the second as `pair` instead.",
                QuestionWarning,
            )
        return example
    ids = as_ids(processor, prompt, "prompt")
    processor.check_fits(len(ids), "The prompt")
    _require_unpadded(processor, ids)
    text, offsets = _decode(processor, [], ids, "")
    return _prompt(processor, ids, text, offsets, [False] * len(ids))


def _require_unpadded(processor: Processor, ids: list[int]) -> None:
    """One row of a padded batch comes without its mask, so the model would read the padding.

    Decoders are often padded with EOS, which may be their BOS too. One BOS is no padding, and nor
    is the EOS that ends a classifier's text. A decoder's head skips padding on the right by itself.
    """
    tokenizer = processor.tokenizer
    if tokenizer is None:
        return
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    pads = {tokenizer.pad_token_id, eos}
    left, right = (list(itertools.takewhile(pads.__contains__, x)) for x in (ids, ids[::-1]))
    is_padded = left not in ([], [bos])
    if processor.continues_the_prompt:
        is_padded |= bool(right)
    elif not processor.is_causal:
        is_padded |= right not in ([], [eos])
    if is_padded and len(left) < len(ids):
        raise MechattrError(
            "These ids begin or end in padding, which the model would read as text. Give the text, "
            "or the ids without it, as in ids[attention_mask.bool()]."
        )


def _pair(processor: Processor, pair: Pair) -> Example:
    """Its text is the two sentences with a space between, and each is a span."""
    if not processor.is_classifier:
        raise MechattrError("Only a classifier takes a pair. Join the two texts into one prompt.")
    sentences = pair.first, pair.second
    if not all(isinstance(one, str) and one.strip() for one in sentences):
        raise MechattrError(f"A pair is two texts, neither of them empty, and not {sentences!r}.")
    own = [_tokenize(processor, one, add_special=False) for one in sentences]
    if any(getattr(processor.tokenizer, "sep_token_id", None) in ids for ids, _ in own):
        raise MechattrError(
            f"A sentence of the pair holds {processor.tokenizer.sep_token}. Remove it."
        )
    found = processor.tokenizer(*sentences, verbose=False)
    owners, shift = found.sequence_ids(), len(pair.first) + 1
    # The space goes to the second sentence's first token.
    second = [(a + shift - (a == 0), b + shift) for a, b in own[1][1]]
    remaining, offsets, cursor = (iter(own[0][1]), iter(second)), [], 0
    for owner in owners:
        offsets.append((cursor, cursor) if owner is None else next(remaining[owner]))
        cursor = offsets[-1][1]
    example = _prompt(
        processor, found["input_ids"], " ".join(sentences), offsets, [False] * len(owners)
    )
    spans = {
        name: (owners.index(number), owners.index(number) + owners.count(number))
        for number, name in enumerate(("first", "second"))
        if number in owners
    }
    return dataclasses.replace(example, spans=spans)


def in_pieces(processor: Processor, prompt: Prompt) -> list[Example]:
    """A text of any length as examples that fit the context. A blank one gives none."""
    if not isinstance(prompt, str):
        return [encode(processor, prompt)]
    _, offsets = _tokenize(processor, prompt, add_special=False, any_length=True)
    # A piece gets special tokens of its own, and may be tokenised a little differently.
    size = max(1, processor.cfg.n_ctx - _ROOM_IN_A_PIECE)
    cuts = [0, *(start for start, _ in offsets[size::size]), len(prompt)]
    pieces = (prompt[start:end] for start, end in itertools.pairwise(cuts))
    return [encode(processor, piece) for piece in pieces if piece.strip()]


def bare(ids: Sequence[int], targets: Sequence[int] = ()) -> Example:
    """Ids that are only run, not explained, and so need no text."""
    length = len(ids) + len(targets)
    return Example(
        tokens=torch.tensor([*ids, *targets]),
        n_prompt=len(ids),
        text="",
        offsets=((0, 0),) * length,
        labels=("",) * length,
        special=torch.zeros(length, dtype=torch.bool),
        targets=tuple(targets),
        foils=(NO_FOIL,) * len(targets),
        target_labels=("",) * len(targets),
    )


def fixed_ids(processor: Processor, length: int) -> Example:
    """Arbitrary ids that begin as any text does, to measure the model on."""
    markers = [] if processor.tokenizer is None or not processor.is_causal else _markers(processor)
    ids = [*markers, *(7919 * step % processor.cfg.d_vocab for step in range(1, length + 1))]
    return bare(ids[: min(length, processor.cfg.n_ctx)])


def as_ids(processor: Processor, value: object, what: str) -> list[int]:
    ids: Any = value.tolist() if hasattr(value, "tolist") else value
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
        if not 0 <= id_ < processor.cfg.d_vocab:
            raise MechattrError(
                f"The {what} holds id {id_}; ids are 0 to {processor.cfg.d_vocab - 1}."
            )
    return ids


def continuation(processor: Processor, prompt: Example, text: object, what: str) -> list[int]:
    """The ids that follow the prompt's own and spell `text`, adding nothing at the join."""
    if not isinstance(text, str):
        return as_ids(processor, text, what)
    if processor.has_encoder:
        return as_ids(processor, _as_an_answer(processor, text), what)
    # Alone, a SentencePiece tokenizer would put a space first; after an anchor it does not.
    for anchor in (prompt.text[-32:], "\n", ""):
        head, _ = _tokenize(processor, anchor, add_special=False)
        joined, _ = _tokenize(processor, anchor + text, add_special=False)
        if joined[: len(head)] == head:
            break
    return as_ids(processor, joined[len(head) :], what)


def _as_an_answer(processor: Processor, text: str) -> list[int]:
    """As an encoder-decoder's labels, without the EOS or a first token that is forced."""
    tokenizer = processor.tokenizer
    _require_utf_8(text)
    require_near_fit(processor, text)
    ids = list(tokenizer(text_target=text, verbose=False)["input_ids"]) if text.strip() else []
    ids = ids[:-1] if ids[-1:] == [tokenizer.eos_token_id] else ids
    return ids[1:] if ids[:1] == processor.start[1:] else ids


def splits_a_token(processor: Processor, prompt: str, following: str) -> bool:
    """Whether the two texts, tokenised as one, would have a token across their join."""
    head, _ = _tokenize(processor, prompt[-32:], add_special=False)
    joined, _ = _tokenize(processor, prompt[-32:] + following, add_special=False)
    return joined[: len(head)] != head


def with_target(processor: Processor, prompt: Example, ids: Sequence[int]) -> Example:
    """Append target tokens, with no foil."""
    before = prompt.tokens.tolist()
    text, offsets = _decode(processor, _context(processor, prompt), list(ids), prompt.text)
    labels = _labels(processor, ids, text, offsets)
    return dataclasses.replace(
        prompt,
        tokens=torch.tensor([*before, *ids]),
        text=text,
        offsets=(*prompt.offsets, *offsets),
        labels=(*prompt.labels, *labels),
        special=torch.cat([prompt.special, torch.tensor(_special(processor, ids))]),
        targets=tuple(ids),
        foils=(NO_FOIL,) * len(ids),
        target_labels=tuple(labels),
        output=text[len(prompt.text) :],
    )


def labels_after(processor: Processor, prompt: Example, ids: Sequence[int]) -> list[str]:
    """The text of each of `ids`, if they followed the prompt."""
    return _labels(processor, ids, *_decode(processor, _context(processor, prompt), list(ids), ""))


def _context(processor: Processor, prompt: Example) -> list[int]:
    """The ids that new ones are spelled after. An encoder-decoder's answer is a text of its own."""
    return prompt.tokens[prompt.n_prompt if processor.has_encoder else 0 :].tolist()


def with_text(processor: Processor, example: Example, run: Span, text: str) -> Example:
    """The prompt alone, with a run of its tokens rewritten and the others untouched."""
    old, (first, stop) = example.without_target(), run
    start, end = old.offsets[first][0], old.offsets[stop - 1][1]
    ids, offsets = _tokenize(processor, text, add_special=False)
    shift = start + len(text) - end
    return _prompt(
        processor,
        [*old.tokens[:first].tolist(), *ids, *old.tokens[stop:].tolist()],
        old.text[:start] + text + old.text[end:],
        [
            *old.offsets[:first],
            *((a + start, b + start) for a, b in offsets),
            *((a + shift, b + shift) for a, b in old.offsets[stop:]),
        ],
        [*old.special[:first].tolist(), *[False] * len(ids), *old.special[stop:].tolist()],
    )


def _tokenizer(processor: Processor) -> Any:
    if not (getattr(processor.tokenizer, "is_fast", False) or processor.has_encoder):
        raise MechattrError("This model has no tokenizer that gives offsets. Pass token ids.")
    return processor.tokenizer


def require_near_fit(processor: Processor, text: str) -> None:
    """A text far past the context is refused before all of it is tokenised."""
    count, context = 0, processor.cfg.n_ctx
    for start in range(0, len(text) - _CHARACTERS_AT_ONCE, _CHARACTERS_AT_ONCE):
        piece = text[start : start + _CHARACTERS_AT_ONCE]
        count += len(processor.tokenizer.encode(piece, add_special_tokens=False, verbose=False))
        if count > 2 * context:
            raise MechattrError(
                f"The text has {len(text):,} characters and over {count:,} tokens, but the model's "
                f"context holds {context}. Shorten it, or use a model with a longer context."
            )


def _tokenize(
    processor: Processor, text: str, add_special: bool, any_length: bool = False
) -> tuple[list[int], list[Span]]:
    tokenizer = _tokenizer(processor)
    _require_utf_8(text)
    if not any_length:
        require_near_fit(processor, text)
    # TransformerLens may make a decoder's tokenizer add BOS; its config says whether to.
    wrap, is_fast = add_special and not processor.continues_the_prompt, tokenizer.is_fast
    found = tokenizer(text, add_special_tokens=wrap, return_offsets_mapping=is_fast, verbose=False)
    ids = list(found["input_ids"])
    offsets = list(found["offset_mapping"]) if is_fast else _aligned(tokenizer, text, len(ids))
    if (last := max(ids, default=0)) >= processor.cfg.d_vocab:
        raise MechattrError(
            f"The tokenizer has the token {tokenizer.convert_ids_to_tokens(last)!r}, but the model "
            "has no embedding for it. Call resize_token_embeddings on the model, or leave it out."
        )
    markers = _markers(processor) if add_special and not wrap else []
    if ids[: len(markers)] != markers:
        ids, offsets = [*markers, *ids], [(0, 0)] * len(markers) + offsets
    return ids, _tiled(text, offsets)


def _require_utf_8(text: str) -> None:
    if _HALF_A_CHARACTER.search(text):
        raise MechattrError("The text holds bytes that are not valid UTF-8. Save it as UTF-8.")


def _aligned(tokenizer: Any, text: str, count: int) -> list[Span]:
    """Marian's tokenizer gives no offsets, so its pieces are matched to the text. EOS follows."""
    pieces = [piece.replace("▁", " ") for piece in tokenizer.tokenize(text)]
    spelled = "".join(pieces)
    spans: list[Span] = []  # For each of its characters.
    matcher = difflib.SequenceMatcher(None, spelled, text, autojunk=False)
    for change, first, stop, start, end in matcher.get_opcodes():
        same = itertools.pairwise(range(start, end + 1))
        spans += same if change == "equal" else [(start, end)] * (stop - first)
    cuts = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
    offsets = [(spans[first][0], spans[stop - 1][1]) for first, stop in cuts]
    return offsets + [(0, 0)] * (count - len(pieces))


def _tiled(text: str, offsets: list[Span]) -> list[Span]:
    """Offsets that leave nothing out.

    What a tokenizer drops at the end of a word, such as an accent, goes to the token before. White
    space, and whatever follows that, goes to the next.
    """
    real = sorted({span for span in offsets if span[1]})
    ends = {real[-1][1]: len(text)} if real else {}
    for (_, end), (start, _) in itertools.pairwise(real):
        if start > end:
            ends[end] = end + len(_NO_SPACE.findall(text[end:start])[0])
    tiled, cursor = [], 0
    for start, own_end in offsets:
        end = ends.get(own_end, own_end)
        tiled.append((min(start, cursor), end) if end else (cursor, cursor))
        cursor = max(cursor, end)
    return tiled


def _markers(processor: Processor) -> list[int]:
    """What a decoder's text begins with: BOS, or whatever else its tokenizer puts first."""
    bos = processor.tokenizer.bos_token_id
    usual = [bos] if processor.cfg.default_prepend_bos and bos is not None else []
    return list(getattr(processor.cfg, "markers", None) or usual)


def _decode(
    processor: Processor, before: list[int], ids: list[int], text: str
) -> tuple[str, list[Span]]:
    """`text` followed by the text of `ids`, and their offsets. Byte pieces share a character."""
    offsets: list[Span] = []
    whole, done = [*before, *ids], len(before)
    hidden = _special(processor, whole)
    for stop in range(done + 1, len(whole) + 1):
        # A few tokens of context tell the tokenizer whether a leading space is real.
        context = max(0, done - 4)
        old, new = (
            _spell(processor, whole[context:end], hidden[context:end]) for end in (done, stop)
        )
        if new.endswith("\ufffd") and stop < len(whole) and not hidden[stop] and stop - done < 8:
            continue
        piece = new[len(os.path.commonprefix([old, new])) :]
        offsets += [(len(text), len(text) + len(piece))] * (stop - done)
        text, done = text + piece, stop
    return text, offsets


def _spell(processor: Processor, ids: list[int], hidden: list[bool]) -> str:
    if processor.tokenizer is None:
        return "".join(f" {id_}" for id_ in ids)
    shown = [id_ for id_, hide in zip(ids, hidden, strict=True) if not hide]
    return processor.tokenizer.decode(shown, clean_up_tokenization_spaces=False)


def is_spelled_alike(processor: Processor, example: Example) -> bool:
    """Whether this tokenizer reads most of a few of the example's ids as their labels do."""
    if processor.tokenizer is None:
        return True
    pairs = zip(example.tokens.tolist(), example.labels, strict=True)
    words = ((id_, label.strip()) for id_, label in pairs if _PLAIN_WORD.fullmatch(label))
    alike = [
        processor.tokenizer.decode([id_]).strip().removeprefix("##").casefold() == word.casefold()
        for id_, word in itertools.islice(words, _WORDS_COMPARED)
        if id_ != processor.tokenizer.unk_token_id
    ]
    return 2 * sum(alike) >= len(alike)


def special_ids(processor: Processor) -> set[int]:
    tokenizer = processor.tokenizer
    if tokenizer is None:
        return set()
    added = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
    # [UNK] stands for something that the user wrote.
    marks = (added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
    marks |= set(getattr(processor.cfg, "markers", ()))
    return (marks | {tokenizer.bos_token_id, tokenizer.eos_token_id}) - {None}


def _special(processor: Processor, ids: Sequence[int]) -> list[bool]:
    marks = special_ids(processor)
    return [id_ in marks for id_ in ids]


def _labels(processor: Processor, ids: Sequence[int], text: str, offsets: list[Span]) -> list[str]:
    return [
        text[start:end] or processor.tokenizer.convert_ids_to_tokens(id_) or f"<{id_}>"
        for id_, (start, end) in zip(ids, offsets, strict=True)
    ]


def _prompt(
    processor: Processor, ids: list[int], text: str, offsets: list[Span], template: list[bool]
) -> Example:
    processor.check_fits(len(ids), "The prompt")
    special = (
        torch.tensor(_special(processor, ids), dtype=torch.bool) | torch.tensor(template).bool()
    )
    if special.all():
        raise MechattrError(
            "The prompt is empty but for special tokens. Give some text to explain."
        )
    return Example(
        tokens=torch.tensor(ids),
        n_prompt=len(ids),
        text=text,
        offsets=tuple(offsets),
        labels=tuple(_labels(processor, ids, text, offsets)),
        special=special,
        readout_is_default=True,
        segments=processor.segments(ids),
        head=processor.head,
        read_at=processor.class_position(ids),
        has_encoder=processor.has_encoder,
    )


def render_chat(
    tokenizer: Any, messages: Sequence[Any], options: Mapping[str, Any], is_judged: bool
) -> tuple[str, list[Span]]:
    """The templated text, and where in it the messages' own words are, whatever their role.

    A last message of the assistant's begins the answer, and is not explained, unless the chat
    `is_judged`, as by a reward model.
    """
    if not tokenizer.chat_template:
        raise MechattrError("This model has no chat template. Pass the prompt as plain text.")
    messages = [with_plain_content(message) for message in messages]
    ending: _Ending = "open" if messages[-1]["role"] == "assistant" else "prompt"
    render = functools.partial(
        _rendered, tokenizer, options=options, ending="closed" if is_judged else ending
    )
    text, typed = render(messages), []
    for index, message in enumerate(messages):
        begins_the_answer = index == len(messages) - 1 and ending == "open" and not is_judged
        if message["content"] and not begins_the_answer:
            # Searching for the words themselves could find them in the template.
            mark = _MARK * (text.count(_MARK) + 1)
            marked = render(
                [*messages[:index], {**message, "content": mark}, *messages[index + 1 :]]
            )
            head, is_shown, tail = marked.partition(mark)
            if is_shown:  # A template may lay a message out by what it holds, such as reasoning.
                start = len(os.path.commonprefix([head, text]))
                after = len(os.path.commonprefix([tail[::-1], text[::-1]]))
                typed.append((start, len(text) - after))
    return text, typed


def with_plain_content(message: object) -> dict[str, Any]:
    """Its content as one text: that of its parts, or none in a message that only calls tools."""
    fields = dict(message) if isinstance(message, Mapping) else {}
    content = fields.get("content")
    if content is None and fields.get("tool_calls"):
        content = ""
    elif isinstance(content, list | tuple):
        texts: list[Any] = [p.get("text") if isinstance(p, Mapping) else p for p in content]
        if not all(isinstance(text, str) for text in texts):
            raise MechattrError(
                "A part of a message has no 'text'. Images and sound cannot be explained, so leave "
                "them out."
            )
        content = "".join(texts)
    if not (isinstance(fields.get("role"), str) and isinstance(content, str)):
        raise MechattrError(f"A message needs a 'role' and a 'content', as text: {message!r}.")
    return fields | {"content": content}


def template_options(tokenizer: Any, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The user's options, checked, with a date if the template would otherwise read the clock."""
    options = dict(given or {})
    template = str(getattr(tokenizer, "chat_template", None) or "")
    for name in options:
        if name not in _OUR_OPTIONS and not re.search(rf"\b{re.escape(str(name))}\b", template):
            raise MechattrError(
                f"This model's chat template has no option {name!r}. Check its spelling in "
                "tokenizer.chat_template."
            )
    if "strftime_now" in template:
        options.setdefault("today", TODAY)
    try:
        datetime.date.fromisoformat(options.get("today", TODAY))
        return json.loads(json.dumps(options, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise MechattrError(
            f"Chat options must be JSON data, and `today` a date such as {TODAY!r}: {error}."
        ) from None


def markers_in(tokenizer: Any, text: str, options: Mapping[str, Any]) -> list[Span]:
    """Where a text that was templated by hand has the template's own words, such as its roles."""
    if not tokenizer.chat_template:
        return []
    added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    if not any(token in text for token in added):
        return []
    pieces = set()
    at_a_token = f"(?={'|'.join(map(re.escape, added))})"
    for roles in (["user"], ["system", "user"], ["user", "assistant", "user"]):
        with contextlib.suppress(MechattrError):  # Some templates have no system turn.
            chat = [{"role": role, "content": _MARK} for role in roles]
            for gap in _rendered(tokenizer, chat, options, "prompt").split(_MARK):
                pieces |= set(re.split(at_a_token, gap))
    marked = (piece for piece in pieces if any(token in piece for token in added))
    return [found.span() for piece in marked for found in re.finditer(re.escape(piece), text)]


def _rendered(
    tokenizer: Any, chat: Sequence[Any], options: Mapping[str, Any], ending: _Ending
) -> str:
    today = datetime.date.fromisoformat(options.get("today", TODAY))
    try:
        # A template cannot be handed a function, so the date is written into it.
        dated = _CLOCK.sub(
            lambda call: repr(today.strftime(call[2])), tokenizer.get_chat_template()
        )
        return tokenizer.apply_chat_template(
            list(chat),
            chat_template=dated,
            tokenize=False,
            add_generation_prompt=ending == "prompt",
            continue_final_message=ending == "open",
            **options,
        )
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise MechattrError(f"The chat template refused these messages: {error}") from error
