"""The prompt that a state is patched into."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mechattr.core.example import Chat, Example
from mechattr.lenses.states import positions_of
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Count, Settings
from mechattr.text import prompts
from mechattr.text.processor import Processor

PLACEHOLDER = "{x}"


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
