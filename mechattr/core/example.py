"""The ids that a model is fed, and what about its output is explained."""

import copy
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, NamedTuple, TypeGuard

import regex
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core import readouts
from mechattr.core.address import Address
from mechattr.core.readouts import DEFAULT_READOUT, Head, Readout
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen

Span = tuple[int, int]
Piece = str | Span | range
"""Part of a text: its words, its (start, end) characters, or a range of token positions."""
NO_FOIL = -1
_INSIDE_A_WORD = regex.compile(r"\w\w")

Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Example:
    """A prompt and its explained targets. `Model.example` and `Model.generate` build them.

    For a decoder `tokens` is the prompt followed by the target, and each target token is read at
    the position before it. A classification has one target, the class, read at `read_at`.
    """

    tokens: Int[Tensor, "pos"]
    n_prompt: int
    text: str
    """The prompt as typed (a chat as its template renders it), then a decoder's output."""
    offsets: tuple[Span, ...]
    """Each token's characters in `text`. Empty for BOS and the like; shared by byte pieces."""
    labels: tuple[str, ...]
    special: Bool[Tensor, "pos"]
    """BOS, EOS, [CLS], [SEP] and chat template tokens: never perturbed."""
    targets: tuple[int, ...] = ()
    foils: tuple[int, ...] = ()
    """What each target is contrasted with, or -1."""
    target_set: tuple[int, ...] = ()
    """If the one target is an `any_of`, its ids. The first of them is in `tokens` and `targets`."""
    foil_set: tuple[int, ...] = ()
    """Likewise for the first target's foil."""
    target_labels: tuple[str, ...] = ()
    output: str = ""
    cut_off: bool = False
    """Whether generation stopped at its limit of tokens, and not at EOS."""
    readout: Readout = DEFAULT_READOUT
    readout_is_default: bool = False
    """Nobody named it, so a method may use one that suits it better. A stored readout is fixed."""
    spans: Mapping[str, Span] = field(default_factory=dict)
    """Named runs of positions, as (first, stop)."""
    gold: tuple[int, ...] = ()
    """Positions of the human rationale."""
    counterfactual: Any = None
    """Another prompt, the source for patching. `model.score` asks it this example's question."""
    id: str | None = None
    segments: tuple[int, ...] = ()
    """Which sentence of a pair each token is in, for a model that is told so."""
    whole_foil: tuple[int, ...] = ()
    """All the foil's ids, if they must be read in a sequence of their own."""
    head: Head = "softmax"
    read_at: int = 0
    """The position that a classifier's head reads: an encoder's first, or a decoder's last."""
    has_encoder: bool = False
    """Whether the prompt is an encoder-decoder's source, each position of which sees all of it."""
    owner: ClassVar["Example | None"] = None
    """Set on a counterfactual: the example that has it. As a field, each would hold the other."""

    def __post_init__(self) -> None:
        readouts.check_readout(self.readout)
        if self.has_foil and not readouts.reads_tokens(self.readout):
            raise MechattrError(
                f"The readout {readouts.readout_name(self.readout)} does not read the target, so "
                "it cannot take a foil. Leave out the foil, or use readout='log_odds'."
            )
        length, n_targets = len(self.tokens), len(self.targets)
        spans = self.spans.values()
        if not (
            0 < self.n_prompt <= length == len(self.offsets) == len(self.labels)
            and length == len(self.special)
            and n_targets == len(self.foils) == len(self.target_labels)
            and (n_targets == 1 if self.is_classification else n_targets == length - self.n_prompt)
            and all(0 <= start <= end <= len(self.text) for start, end in self.offsets)
            and all(0 <= first < stop <= length for first, stop in spans)
            and all(0 <= position < length for position in self.gold)
            and (not self.target_set or self.target_set[:1] == self.targets)
            and (not self.foil_set or self.foil_set[:1] == self.foils[:1])
            and len(self.segments) in (0, length)
            and 0 <= self.read_at < length
        ):
            raise MechattrError("The example's tokens, offsets, spans and targets do not agree.")
        if self.readout_site is not None:
            self.readout_site.require_readable(self)
        if self.counterfactual is not None:
            own = copy.copy(self.counterfactual)
            vars(own)["owner"] = self
            object.__setattr__(self, "counterfactual", own)

    def __repr__(self) -> str:
        return f"Example({self.prompt!r} -> {self.output!r}, {len(self.tokens)} tokens)"

    @property
    def prompt(self) -> str:
        return self.text[: self.offsets[self.n_prompt - 1][1]]

    @property
    def whole(self) -> "Example":
        """The example that sites are looked up in."""
        return self

    @property
    def is_classification(self) -> bool:
        return bool(self.targets) and self.n_prompt == len(self.tokens)

    @property
    def readout_site(self) -> Any:
        """The `Site` that is read in place of the logits, or None."""
        return self.readout if isinstance(self.readout, Address) else None

    @property
    def read_positions(self) -> Int[Tensor, "target"]:
        """Where each target is predicted, or the last position that the readout's site names."""
        site = self.readout_site
        if site is None or site.positions is None or self.n_prompt == len(self.tokens):
            return self.predicting_positions
        return site.position_indices(self)[-1:]

    @property
    def predicting_positions(self) -> Int[Tensor, "target"]:
        """The position whose output predicts each target."""
        if self.is_classification:
            return torch.tensor([self.read_at])
        return torch.arange(self.n_prompt - 1, len(self.tokens) - 1)

    @property
    def row_labels(self) -> tuple[str, ...]:
        """What each row of an attribution explains: a target, or the readout's site at a token."""
        if self.readout_site is None:
            return self.target_labels
        name = self.readout_site.narrowed(positions=None).label
        if self.readout_site.positions is None:
            return tuple(f"{name} at {self.labels[at].strip()}" for at in self.read_positions)
        tokens = "".join(self.labels[at] for at in self.readout_site.position_indices(self))
        return (f"{name} at {tokens.strip()}",)

    @property
    def visible(self) -> Bool[Tensor, "target pos"]:
        """Which positions can influence each target."""
        if self.is_classification:
            return torch.ones(1, len(self.tokens), dtype=torch.bool)
        last = self.read_positions.clamp(min=self.n_prompt - 1 if self.has_encoder else 0)
        return torch.arange(len(self.tokens)) <= last[:, None]

    @property
    def user_text(self) -> Bool[Tensor, "pos"]:
        """The prompt without its special and template tokens: what metrics perturb."""
        is_text = ~self.special & (torch.arange(len(self.tokens)) < self.n_prompt)
        return is_text & self.visible[-1] if self.readout_site and self.targets else is_text

    @property
    def is_gold(self) -> Bool[Tensor, "pos"]:
        return torch.isin(torch.arange(len(self.tokens)), torch.tensor(self.gold, dtype=torch.long))

    @property
    def target_sets(self) -> list[tuple[int, ...]]:
        """The ids that count as each target: its own, unless it is an `any_of`."""
        return [self.target_set] if self.target_set else [(id_,) for id_ in self.targets]

    @property
    def foil_sets(self) -> list[tuple[int, ...]]:
        singles: list[tuple[int, ...]] = [(id_,) for id_ in self.foils]
        return [self.foil_set, *singles[1:]] if self.foil_set else singles

    @property
    def has_foil(self) -> bool:
        return any(foil != NO_FOIL for foil in self.foils)

    @property
    def foil_ids(self) -> tuple[int, ...]:
        return self.whole_foil or tuple(foil for foil in self.foils if foil != NO_FOIL)

    def parts_from(self, foil: Sequence[int]) -> bool:
        """Whether the foil leaves the target's tokens before its last, or goes on past them."""
        shared = tuple(foil[:-1]) == self.targets[: len(foil[:-1])]
        return not shared or len(foil) > len(self.targets)

    @property
    def usual_readout(self) -> Readout:
        """The log of the target's odds: against every other answer, or against the whole foil.

        For one token against another, that is the difference of their logits.
        """
        if not self.has_foil:
            return DEFAULT_READOUT
        return "logit" if len(self.targets) == len(self.foil_ids) == 1 else "log_prob"

    @property
    def plain_readout(self) -> Readout:
        """The readout. But "rivals" against a foil is a difference of log-probabilities."""
        is_contrast = self.readout == "rivals" and self.has_foil and self.head == "softmax"
        return "log_prob" if is_contrast else self.readout

    @property
    def needs_clean_run(self) -> bool:
        return self.readout == "kl" or (self.plain_readout == "rivals" and self.head == "softmax")

    def require_runnable(self) -> None:
        """A file can hold an example that can be shown, but not run again."""
        if isinstance(self.readout, readouts.StoredReadout):
            raise self.readout.refusal()
        is_fed = self.targets == tuple(self.tokens[self.n_prompt :].tolist())
        if is_fed and not self.whole_foil and self.parts_from(self.foil_ids):
            raise MechattrError(
                "An earlier release stored this example, and read each token of its foil after the "
                "target's tokens, which is wrong. Make it again with model.example(..., foil=...)."
            )
        if len(self.whole_foil) > len(self.targets):
            self._require_comparable()

    def _require_comparable(self) -> None:
        """Raise unless the readout can be summed over answers of different lengths."""
        if self.readout in ("logit", "probability"):
            raise MechattrError(
                f"The target has {len(self.targets)} tokens and the foil {len(self.foil_ids)}, so "
                f"their sums of the {self.readout} do not compare. Use readout='log_prob'."
            )

    def read(
        self,
        logits: Float[Tensor, "*batch target vocab"],
        targets: slice = slice(None),
        clean: Float[Tensor, "all_targets vocab"] | None = None,
    ) -> Float[Tensor, "*batch target"]:
        """The explained quantity: each target's readout, less its foil's.

        KL is measured from the `clean` logits, and rivals are chosen on them. Without them, the
        first of a batch is taken to be the clean run.
        """
        if self.whole_foil:
            raise MechattrError(
                "This foil is read after its own tokens, so the target's logits do not hold it. "
                "Use model.score(example)."
            )
        if isinstance(self.readout, Address):
            raise MechattrError(
                f"This example reads {self.readout}, which the logits do not hold. Use "
                "model.score(example)."
            )
        logits = widen(logits)
        if callable(self.readout):
            return readouts.of_function(logits, self.readout)
        if self.readout == "kl":
            if clean is None:
                raise MechattrError(
                    "KL from the clean run has no gradient at the clean run, so this method would "
                    "give only noise. Use readout='log_odds', or a method that changes the input: "
                    "Occlusion, SHAP, IntegratedGradients, DeepLIFT or activation_patching."
                )
            return readouts.negative_kl(logits, clean[targets], self.head)
        if self.needs_clean_run:
            fixed = logits.reshape(-1, *logits.shape[-2:])[0] if clean is None else clean[targets]
            return readouts.over_rivals(logits, self.target_sets[targets], fixed)
        sets = self.target_sets[targets], self.foil_sets[targets]
        return _against_foils(logits, *sets, self.plain_readout, self.head)

    def log_probs(
        self, logits: Float[Tensor, "*batch target vocab"], targets: slice = slice(None)
    ) -> Float[Tensor, "*batch target"]:
        """Of each target, whatever the readout and the foil."""
        return readouts.of_tokens(widen(logits), self.target_sets[targets], "log_prob", self.head)

    def reading(self, readout: Readout | None) -> "Example":
        """The same example with another readout, if one is given."""
        if self.owner is not None:
            return self.owner.reading(readout).counterfactual
        return self if readout is None else replace(self, readout=readout, readout_is_default=False)

    def reading_log_prob(self) -> "Example":
        """Read as a log-probability, unless it asks for KL, rivals, a function or a value."""
        is_defined = readouts.reads_tokens(self.readout) and self.head != "value"
        is_defined &= self.readout != "rivals"
        return self.reading("log_prob") if is_defined else self

    def without_target(self) -> "Example":
        n = self.n_prompt
        return Example(
            tokens=self.tokens[:n],
            n_prompt=n,
            text=self.prompt,
            offsets=self.offsets[:n],
            labels=self.labels[:n],
            special=self.special[:n],
            readout=DEFAULT_READOUT if self.readout == self.usual_readout else self.readout,
            readout_is_default=self.readout_is_default,
            spans={name: run for name, run in self.spans.items() if run[1] <= n},
            gold=self.gold,
            counterfactual=self.counterfactual,
            id=self.id,
            segments=self.segments,
            head=self.head,
            read_at=self.read_at,
            has_encoder=self.has_encoder,
        )

    def require_counterfactual(self) -> "Example":
        if self.counterfactual is None:
            raise MechattrError(
                f"{self.prompt!r} has no counterfactual. Give it one, as in "
                "model.example(..., counterfactual=...)."
            )
        return self.counterfactual

    def swapped(self) -> "Example":
        """The same question on the counterfactual, whose counterfactual is this prompt."""
        other, n = self.require_counterfactual(), self.n_prompt
        characters, positions = len(other.text) - len(self.prompt), other.n_prompt - n
        offsets = tuple((start + characters, end + characters) for start, end in self.offsets[n:])
        spans = {
            name: (first + positions, stop + positions)
            for name, (first, stop) in self.spans.items()
            if first >= n
        }
        changes: dict[str, Any] = {
            "tokens": torch.cat([other.tokens, self.tokens[n:]]),
            "n_prompt": other.n_prompt,
            "text": other.text + self.text[len(self.prompt) :],
            "offsets": other.offsets + offsets,
            "labels": other.labels + self.labels[n:],
            "special": torch.cat([other.special, self.special[n:]]),
            "spans": {**spans, **other.spans},
            "gold": other.gold,
            "segments": other.segments,
            "read_at": other.read_at,
            "counterfactual": replace(self.whole.without_target(), counterfactual=None),
        }
        return Example(**_fields(self) | changes)

    def without_foil(self) -> "Example":
        foils = (NO_FOIL,) * len(self.foils)
        return replace(self, foils=foils, foil_set=(), whole_foil=(), readout=self.plain_readout)

    def rival(self) -> "Rival":
        """The `whole_foil` in the target's place. `pairing` says how its readouts are subtracted.

        Targets past the foil's end stay, unread, so that it is no shorter than the example.
        """
        original = self._lengthened(self.whole_foil[len(self.targets) :])
        ids = (*self.whole_foil, *self.targets[len(self.whole_foil) :])
        tokens = torch.cat([self.tokens[: self.n_prompt], torch.tensor(ids)])
        changes: dict[str, Any] = {"tokens": tokens, "targets": ids, "target_set": ()}
        return Rival(**_fields(original.without_foil()) | changes, original=original)

    def _lengthened(self, ids: tuple[int, ...]) -> "Example":
        """With more targets, so that an edit of every position covers a longer foil too."""
        if not ids:
            return self
        blank, end = ("",) * len(ids), len(self.text)
        return replace(
            self.without_foil(),
            tokens=torch.cat([self.tokens, torch.tensor(ids)]),
            offsets=self.offsets + ((end, end),) * len(ids),
            labels=self.labels + blank,
            special=torch.cat([self.special, torch.zeros(len(ids), dtype=torch.bool)]),
            targets=self.targets + ids,
            foils=(NO_FOIL,) * (len(self.targets) + len(ids)),
            target_set=(),
            target_labels=self.target_labels + blank,
        )

    @property
    def pairing(self) -> Float[Tensor, "target rival_target"]:
        """1 where a token of the `rival` counts against a target. The last takes the rest."""
        rivals = torch.arange(max(len(self.whole_foil), len(self.targets)))
        is_its = rivals.clamp(max=len(self.targets) - 1) == torch.arange(len(self.targets))[:, None]
        return (is_its & (rivals < len(self.whole_foil))).float()

    def less_foil(
        self, own: Tensor, rival: Tensor, targets: slice = slice(None), rivals: slice = slice(None)
    ) -> Tensor:
        """[..., target] values, less those of the `rival`'s tokens that count against each."""
        return own - rival @ self.pairing[targets, rivals].T.to(rival)

    def total(self, values: Float[Tensor, "*batch target"]) -> Float[Tensor, "*batch"]:
        """One number for the example: the sum over its targets, so whole answers are compared."""
        if self.has_foil and len(self.foil_ids) != len(self.targets):
            self._require_comparable()
        return values.sum(-1)

    def locate(self, where: Piece) -> Span:
        """The run of positions that holds a piece of the text, or (start, end) characters.

        A `range` is positions already.
        """
        if isinstance(where, range):
            if where.step != 1 or not 0 <= where.start < where.stop <= len(self.tokens):
                raise MechattrError(
                    f"{where} is no run of positions; the example has {len(self.tokens)} tokens."
                )
            return where.start, where.stop
        if not isinstance(where, str):
            try:
                start, end = map(operator.index, where)
            except (TypeError, ValueError):
                raise MechattrError(
                    "A span is a piece of the text, (start, end) characters or a range of "
                    f"positions, not {where!r}."
                ) from None
            if not 0 <= start < end <= len(self.text) or not (run := self._covering(start, end)):
                raise MechattrError(
                    f"Characters {(start, end)} cover no token; the text has {len(self.text)}."
                )
            return run
        starts = [at for at in range(len(self.text)) if where and self.text.startswith(where, at)]
        found = {at: run for at in starts if (run := self._covering(at, at + len(where)))}
        # A word of the user's may also occur in the chat template or in the answer.
        found = {at: run for at, run in found.items() if self.user_text[run[0]]} or found
        found = {at: run for at, run in found.items() if self._is_whole(at, where)} or found
        if not found:
            raise MechattrError(f"{where!r} is not in the text. Check its spelling and case.")
        if len(found) > 1:
            choices = ", ".join(str((at, at + len(where))) for at in found)
            raise MechattrError(
                f"{where!r} occurs {len(found)} times. Give its characters instead: {choices}."
            )
        return found.popitem()[1]

    def locate_in_output(self, piece: str) -> Span:
        """An answer often quotes its prompt, so this looks in the output alone."""
        first, (start, end) = len(self.text) - len(self.output), only_place(self.output, piece)
        return self.locate((first + start, first + end))

    def _is_whole(self, start: int, piece: str) -> bool:
        """Whether the piece of the text that begins here cuts no word at either end."""
        join = {len(self.prompt)} if self.has_encoder else set()
        return not _cuts_a_word(self.text, {start, start + len(piece)} - join)

    def trimmed_offsets(self, position: int) -> Span:
        """A token's characters without the white space around them, unless that is all it is."""
        start, end = self.offsets[position]
        piece = self.text[start:end]
        if not piece.strip():
            return start, end
        return end - len(piece.lstrip()), start + len(piece.rstrip())

    def _covering(self, start: int, end: int) -> Span | None:
        trimmed = enumerate(map(self.trimmed_offsets, range(len(self.tokens))))
        hit = [position for position, (a, b) in trimmed if max(a, start) < min(b, end)]
        return (hit[0], hit[-1] + 1) if hit else None


def only_place(output: str, piece: str) -> Span:
    """The characters of a piece that occurs once in an output, or once as whole words."""
    is_text = isinstance(piece, str) and piece.strip()
    starts = [at for at in range(len(output)) if is_text and output.startswith(piece, at)]
    whole = [at for at in starts if not _cuts_a_word(output, {at, at + len(piece)})]
    if len(starts := whole or starts) != 1:
        raise MechattrError(
            f"{piece!r} occurs {len(starts)} times in the output. Give one that occurs once."
        )
    return starts[0], starts[0] + len(piece)


def _cuts_a_word(text: str, cuts: set[int]) -> bool:
    return any(at and _INSIDE_A_WORD.match(text, at - 1) for at in cuts)


def _fields(example: Example) -> dict[str, Any]:
    return {one.name: getattr(example, one.name) for one in fields(Example)}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Derived(Example):
    """Another sequence that is run on behalf of an example. Edits name the original's tokens."""

    original: Example

    @property
    def whole(self) -> Example:
        return self.original


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rival(Derived):
    """The foil in the target's place."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Shortened(Derived):
    """Some tokens are deleted."""

    moved_to: Int[Tensor, "original_pos"]
    """Each original token's position here, or -1."""
    has_stand_in: bool
    """Whether BOS was put first, in the place of a prompt that was deleted whole."""


def sequences_of(examples: Sequence[Example]) -> tuple[list[Example], list[int]]:
    """The examples and then their whole foils, with the index of the example that each is for."""
    with_foils = [index for index, example in enumerate(examples) if example.whole_foil]
    sequences = [example.without_foil() if example.whole_foil else example for example in examples]
    sequences += [examples[index].rival() for index in with_foils]
    return sequences, [*range(len(examples)), *with_foils]


class Unread(NamedTuple):
    """The arguments of one call of `Example.read`."""

    example: Example
    logits: Float[Tensor, "variant target vocab"]
    targets: slice = slice(None)
    clean: Tensor | None = None


def read_together(unread: Sequence[Unread]) -> list[Tensor]:
    """What `Example.read` gives for each. Many that ask alike take a few operations in all."""
    asked = {_asked_of_tokens(one.example) for one in unread}
    is_large = readouts.is_large([one.logits for one in unread])
    if len(unread) < 2 or is_large or len(asked) > 1 or (question := asked.pop()) is None:
        return [one.example.read(one.logits, one.targets, one.clean) for one in unread]
    sets, foil_sets = [], []
    for example, logits, targets, _ in unread:
        sets += example.target_sets[targets] * len(logits)
        foil_sets += example.foil_sets[targets] * len(logits)
    cells = widen(torch.cat([one.logits.flatten(0, 1) for one in unread]))
    shapes = [one.logits.shape[:2] for one in unread]
    values = _against_foils(cells, sets, foil_sets, *question).split([s.numel() for s in shapes])
    return [own.view(shape) for own, shape in zip(values, shapes, strict=True)]


def _asked_of_tokens(example: Example) -> tuple[Readout, Head] | None:
    """None unless it reads single tokens, and needs no other pass for that."""
    has_more = example.needs_clean_run or example.whole_foil
    if has_more or example.target_set or example.foil_set or not isinstance(example.readout, str):
        return None
    return example.plain_readout, example.head


def _against_foils(
    logits: Float[Tensor, "*batch target vocab"],
    sets: Sequence[tuple[int, ...]],
    foil_sets: Sequence[tuple[int, ...]],
    readout: Readout,
    head: Head,
) -> Float[Tensor, "*batch target"]:
    own = readouts.of_tokens(logits, sets, readout, head)
    paired = [foils != (NO_FOIL,) for foils in foil_sets]
    if not any(paired):
        return own
    rival = readouts.of_tokens(logits, foil_sets, readout, head)
    return torch.where(torch.tensor(paired, device=own.device), own - rival, own)


def less_foils(examples: Sequence[Example], values: Sequence[Tensor]) -> list[Tensor]:
    """From the [..., target] values of `sequences_of(examples)` to those of the examples."""
    rivals = iter(values[len(examples) :])
    return [
        example.less_foil(own, next(rivals)) if example.whole_foil else own
        for example, own in zip(examples, values, strict=False)
    ]


def is_chat(prompt: object) -> TypeGuard[Chat]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def by_length(examples: dict[int, Example]) -> Iterator[list[int]]:
    """The keys, in groups whose prompts are equally long."""
    order = sorted(examples, key=lambda key: examples[key].n_prompt)
    return (
        list(group) for _, group in itertools.groupby(order, lambda key: examples[key].n_prompt)
    )


def require_one_question(examples: Sequence[Example]) -> None:
    """Raise unless the scores of these examples can be averaged."""
    kinds = {_kind_of_score(example): example for example in examples}
    if len(kinds) > 1:
        (one, first), (other, second), *_ = kinds.items()
        raise MechattrError(
            f"These examples cannot be averaged: {first.prompt!r} reads {one}, and "
            f"{second.prompt!r} {other}. Give all the same readout, and a foil to all or to none."
        )


def _kind_of_score(example: Example) -> str:
    if not isinstance(example.readout, str):
        return "a function" if example.readout_site is None else "a site"
    if not example.has_foil:
        return f"the {example.readout}"
    # These two differences are the same number, where each answer is one token.
    is_odds = example.readout in ("logit", "log_prob", "rivals")
    return f"the {'log_prob' if is_odds else example.readout} less a foil's"


def require_prediction(example: Example) -> None:
    """For a method that has a measure of its own: raise if the example asks something else."""
    if example.readout_site is not None:
        raise MechattrError(
            f"This method measures the prediction, so it cannot explain {example.readout_site}. "
            "Use Occlusion, Perturbation or a gradient method."
        )
    if example.head != "softmax":
        raise MechattrError(
            "This method compares distributions over rival answers, and this model's outputs each "
            "stand alone. Use Occlusion, Perturbation or a gradient method."
        )
    if question := question_beyond_target(example):
        raise MechattrError(
            f"This method measures the prediction, so it cannot explain {question}. Leave that "
            "out, or use Occlusion, Perturbation or a gradient method."
        )


def question_beyond_target(example: Example) -> str | None:
    """Names the foil or the readout, if the target's probability alone would not answer it."""
    if example.has_foil:
        return "the foil"
    if not readouts.reads_tokens(example.readout):
        return f"the readout {readouts.readout_name(example.readout)}"
    return None
