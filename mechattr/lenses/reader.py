"""The prompt that a state is patched into, continued under many patches at once."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import regex
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.edits import NO_EDITS, Edit, Intervention, Place, overwrite
from mechattr.core.example import Chat, Example, by_length
from mechattr.core.site import Site
from mechattr.lenses.decoding import BALOR, Contrast, Decoding, as_decoding, patches_its_contrast
from mechattr.lenses.states import decoder, positions_of
from mechattr.runtime.model import Model, Stream
from mechattr.support.batches import slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Settings
from mechattr.text import prompts
from mechattr.text.prompts import Processor

PLACEHOLDER = "{x}"


Tokens = tuple[int, ...]
_STARTS_A_WORD = regex.compile(r"[\p{Cased}\d]")


@dataclass(frozen=True)
class Scope(Settings):
    """Text or chat messages in which each `{x}` takes a state; the model is shown an "x" there.

    With `at`, a word or a position, the state replaces that token's own, and no `{x}` is needed.
    """

    prompt: str | Sequence[Mapping[str, str]]
    at: str | int | None = None
    max_tokens: Count = 16

    @classmethod
    def token_identity(cls) -> Self:
        """Reads the token that the state would go on to predict (arXiv 2401.06102)."""
        return cls("cat -> cat\n1135 -> 1135\nhello -> hello\n?", at=-1, max_tokens=1)

    @classmethod
    def entity_description(cls) -> Self:
        """Reads what the state knows of an entity. Score it with `Readings.rouge_l`."""
        shots = "Peru: country in South America, Marie Curie: Polish physicist and chemist, "
        return cls(shots + "Toyota: Japanese maker of cars, {x}", max_tokens=50)

    @classmethod
    def feature(cls, relation: str) -> Self:
        """Reads one attribute, as in "The largest city in {x}". Score it with `Readings.hits`."""
        return cls(relation, max_tokens=20)

    @classmethod
    def second_hop(cls, prompt: str) -> Self:
        """For the answer of a first hop, which takes the last position: "The capital of"."""
        return cls(prompt, at=-1, max_tokens=20)

    def encode(self, processor: Processor) -> tuple[Example, list[int]]:
        """The prompt, and the positions to patch."""
        if self.at is not None:
            example = prompts.encode(processor, self._filled("x"))
            where = (self.at, None) if isinstance(self.at, str) else (None, self.at)
            return example, positions_of(example, *where)
        *before, _ = prompts.encode(processor, self.prompt).text.split(PLACEHOLDER)
        if not before:
            raise MechattrError(
                "The prompt has no placeholder. Put {x} where the state goes, as in 'The color of "
                "{x} is', or name a token with ma.Scope(prompt, at=...)."
            )
        example, positions = prompts.encode(processor, self._filled("x")), []
        for end in itertools.accumulate(len(piece) + 1 for piece in before):
            first, stop = example.locate((end - 1, end))
            if example.trimmed_offsets(first) != (end - 1, end) or stop > first + 1:
                raise MechattrError(
                    f"The placeholder became part of the token {example.labels[first]!r}. Put a "
                    "space on each side of {x}."
                )
            positions.append(first)
        return example, positions

    def with_word(self, processor: Processor, word: str | None) -> Example:
        """What BALOR contrasts with: the word itself in the placeholder, with no context."""
        if self.at is not None or not word:
            raise MechattrError(
                "BALOR needs a prompt with {x}, and the plain word to put there. If the source is "
                "a vector or several positions, give that word as `plain`."
            )
        return prompts.encode(processor, self._filled(word))

    def _filled(self, word: str) -> Any:
        if isinstance(self.prompt, str):
            return self.prompt.replace(PLACEHOLDER, word)
        return [{k: v.replace(PLACEHOLDER, word) for k, v in turn.items()} for turn in self.prompt]


ScopePrompt = Scope | str | Chat | None


def as_scope(prompt: ScopePrompt) -> Scope:
    if prompt is None:
        return Scope.entity_description()
    return prompt if isinstance(prompt, Scope) else Scope(prompt)


@dataclass(frozen=True)
class Patch:
    """States for the placeholders, after block `layer`. One state serves them all."""

    layer: int
    states: Float[Tensor, "_slot d_model"]
    word: str | None = None
    """The plain word, for BALOR. It also names the row's random stream."""
    bare: Float[Tensor, "1 d_model"] | None = None
    """The word's state with no context, for BALOR's patched contrast."""


class Reader:
    def __init__(
        self, model: Model, prompt: ScopePrompt, decode: Decoding | None, max_tokens: int | None
    ) -> None:
        self.model, self.scope, self.decode = decoder(model), as_scope(prompt), as_decoding(decode)
        self.processor = model.processor
        self.max_tokens = self.scope.max_tokens if max_tokens is None else max_tokens
        if self.max_tokens < 1:
            raise MechattrError("max_tokens must be at least 1.")
        self.prompt, self.slots = self.scope.encode(self.processor)
        self.model.streams_at_once(self.prompt, self.max_tokens)  # Refuses a long one at once.
        self._plain: dict[str | None, Example] = {}

    @property
    def last_useful_layer(self) -> int:
        """A patch after the last block reaches no other position."""
        last = self.processor.cfg.n_layers - 1
        return last if self.prompt.n_prompt - 1 in self.slots else last - 1

    def edits(self, patches: Sequence[Patch | None]) -> Intervention:
        """A variant for each patch.

        They follow the user's edits, as recording does, so a run's own state changes nothing.
        """
        real = [patch for patch in patches if patch]
        if not real:
            return NO_EDITS
        layers = torch.tensor([patch.layer if patch else -1 for patch in patches])
        device = self.model.device
        each = [(patch or real[0]).states.to(device) for patch in patches]
        states = torch.stack([own.expand(len(self.slots), -1) for own in each])

        def values(place: Place) -> list[Tensor]:
            is_here = layers[place.variants] == place.layer
            return [states[place.variants[:, None], place.order], is_here[:, None, None]]

        site = Site("resid_post", sorted({patch.layer for patch in real}), positions=self.slots)
        return Intervention((Edit("patchscope", site, overwrite, values, variants=len(patches)),))

    def read(
        self, patches: Sequence[Patch | None], first_logits: list[Tensor] | None = None
    ) -> list[Example]:
        """The prompt with its continuation, for each patch. None is the unpatched prompt."""
        self._check(patches)

        size, outputs = self._batch_size(patches, self.max_tokens), []
        for attempt in slices(len(patches), size, "readings"):
            with attempt as rows:
                outputs += self._decode(patches[rows], first_logits)
        return [prompts.with_target(self.processor, self.prompt, ids) for ids in outputs]

    def log_probs(
        self, patches: Sequence[Patch | None], answers: Sequence[Tokens]
    ) -> Float[Tensor, "patch answer"]:
        """Of each whole answer: after BALOR, and before any temperature, `top_k` or `ban`."""
        if isinstance(self.decode, BALOR) and self.decode.plausible is not None:
            raise MechattrError(
                "`plausible` can rule out every answer, and then they cannot be compared. Leave "
                "it out."
            )
        self._check(patches)

        size, found = self._batch_size(patches, max(map(len, answers))), []
        for attempt in slices(len(patches), size, "readings"):
            with attempt as rows:
                found.append(self._score(patches[rows], answers))
        return torch.cat(found)

    def _check(self, patches: Sequence[Patch | None]) -> None:
        real = list(filter(None, patches))
        if wrong := {len(patch.states) for patch in real} - {1, len(self.slots)}:
            raise MechattrError(
                f"There are {min(wrong)} states for {len(self.slots)} placeholders. Give one "
                "state, or one for each {x}."
            )
        if any(patch.layer > self.last_useful_layer for patch in real):
            raise MechattrError(
                "A patch after the last block changes no other position, and the placeholder is "
                "not the prompt's last token. Choose an earlier `into_layer`."
            )

    def _batch_size(self, patches: Sequence[Patch | None], steps: int) -> int:
        size = self.model.streams_at_once(self.prompt, steps, self.slots[0])
        if not isinstance(self.decode, BALOR):
            return size
        if not patches_its_contrast(self.decode):
            for word in {patch.word for patch in patches if patch}:
                size = min(size, self.model.streams_at_once(self._with_word(word), steps))
        return max(1, size // 2)

    def _with_word(self, word: str | None) -> Example:
        if word not in self._plain:
            self._plain[word] = self.scope.with_word(self.processor, word)
        return self._plain[word]

    def _stream(self, patches: Sequence[Patch | None], steps: int) -> Stream:
        rows = [self.prompt] * len(patches)
        return self.model.stream(rows, steps, self.edits(patches), self.slots[0])

    def _contrast(self, patches: Sequence[Patch | None], steps: int) -> Contrast:
        real = {row: patch for row, patch in enumerate(patches) if patch}
        streams = []
        if real and patches_its_contrast(self.decode):
            streams.append((list(real), self._stream(list(map(_bare, real.values())), steps)))
        elif isinstance(self.decode, BALOR):
            plain = {row: self._with_word(patch.word) for row, patch in real.items()}
            for rows in by_length(plain):
                batch = [plain[row] for row in rows]
                streams.append((rows, self.model.stream(batch, steps, shared=_alike(batch))))
        return Contrast(self.decode, streams, self._rngs("plain", patches))

    def _rngs(self, name: str, patches: Sequence[Patch | None]) -> list[torch.Generator]:
        return [stream(name, self.decode.seed, patch and patch.word) for patch in patches]

    def _decode(
        self, patches: Sequence[Patch | None], first_logits: list[Tensor] | None
    ) -> list[list[int]]:
        steps, rngs = self.max_tokens, self._rngs("patched", patches)
        patched, contrast = self._stream(patches, steps), self._contrast(patches, steps)

        def choose(tokens: Tensor, logits: Tensor) -> Tensor:
            logits = contrast.apply(logits.cpu())
            if first_logits is not None and tokens.shape[1] == self.prompt.n_prompt:
                first_logits.extend(logits)
            chosen = self.decode.choose(logits, rngs)
            contrast.follow(chosen)
            return chosen

        return patched.finish(steps, choose)

    def _score(
        self, patches: Sequence[Patch | None], answers: Sequence[Tokens]
    ) -> Float[Tensor, "patch answer"]:
        last_token: dict[Tokens, Tensor] = {}  # By the beginning of an answer that it ends.
        for fed in paths(answers):
            steps = len(fed) + 1
            patched, contrast = self._stream(patches, steps), self._contrast(patches, steps)
            for step in range(steps):
                log_probs = contrast.apply(patched.logits()).log_softmax(dim=1)
                for answer in answers:
                    if len(answer) > step and answer[:step] == fed[:step]:
                        last_token[answer[: step + 1]] = log_probs[:, answer[step]].clone()
                if step < len(fed):
                    ids = torch.full((len(patches),), fed[step])
                    patched.append(ids)
                    contrast.follow(ids)
        totals = [
            torch.stack([last_token[answer[: end + 1]] for end in range(len(answer))]).sum(dim=0)
            for answer in answers
        ]
        return torch.stack(totals, dim=1)


def _bare(patch: Patch) -> Patch:
    assert patch.bare is not None
    return Patch(patch.layer, patch.bare, patch.word)


def _alike(batch: Sequence[Example]) -> int:
    """How many positions prompts of one length share at their beginning."""
    tokens = torch.stack([example.tokens for example in batch])
    return int((tokens == tokens[0]).all(dim=0).cumprod(dim=0).sum())


def checked(answers: Sequence[str]) -> list[str]:
    listed = [answers] if isinstance(answers, str) else list(answers)
    are_words = all(isinstance(answer, str) and answer.strip() for answer in listed)
    if not are_words or len(listed) < 2:
        raise MechattrError('Give two or more answers as a list of texts: ["purple", "green"].')
    if len({answer.strip() for answer in listed}) < len(listed):
        raise MechattrError(f"An answer is given twice in {listed}. Give each once.")
    return listed


def spaced(prompt: Example, answer: str) -> str:
    """With the space that keeps an answer apart from the prompt's last word."""
    needs_space = _STARTS_A_WORD.match(answer) and not prompt.text[-1:].isspace()
    return f" {answer}" if needs_space else answer


def encode(processor: Processor, prompt: Example, texts: Iterable[str]) -> list[Tokens]:
    return [tuple(prompts.continuation(processor, prompt, text, "answer")) for text in texts]


def paths(answers: Sequence[Tokens]) -> list[Tokens]:
    """The fewest continuations to feed, so that every token of every answer is predicted."""
    kept: list[Tokens] = []
    for fed in sorted({answer[:-1] for answer in answers}, key=lambda ids: (-len(ids), ids)):
        if not any(longer[: len(fed)] == fed for longer in kept):
            kept.append(fed)
    return kept


def shares(log_probs: Mapping[str, float]) -> dict[str, float]:
    """Each answer's probability, given that one of them is said."""
    values = torch.tensor(list(log_probs.values()), dtype=torch.float64)
    return dict(zip(log_probs, values.softmax(dim=0).tolist(), strict=True))
