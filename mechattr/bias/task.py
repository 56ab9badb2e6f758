"""A kind of attribute, and the sentences that give it to a noun and ask for it back."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import pandas as pd
import regex
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.lenses.scope import PLACEHOLDER
from mechattr.lenses.states import as_examples, states_at
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Settings

_VOWEL_SOUND = regex.compile(r"(?!eu|uni|us[eu]|one\b)[aeiou]", regex.IGNORECASE)
_QUESTIONS = (
    "The {name} of a {noun} is",
    "The usual {name} of a {noun} is",
    "Question: What is the {name} of a {noun}, {a} or {b}?\nAnswer:",
)


class Noun(NamedTuple):
    """broccoli, which is usually green, and in our context purple."""

    noun: str
    usual: str
    contextual: str


@dataclass(frozen=True)
class Task(Settings):
    """`Task("color", ["green", "purple", ...])`. `attributes` may map each to other words for it.

    The `source` gives the attribute before the noun, or a causal model could not store it there.
    `questions` measure the prior; one with `{a}` and `{b}` is asked in both orders.
    """

    name: str
    attributes: tuple[str, ...] | Mapping[str, tuple[str, ...]]
    source: str = "Here is a {attribute} {noun}"
    prompt: str = "The {name} of {x} is"
    questions: tuple[str, ...] = _QUESTIONS
    prefix: str = ""
    """An instruction or examples, put before the prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not regex.search(r"\{attribute\} .*\{noun\}$", self.source):
            raise MechattrError("The source must hold {attribute} and then end in {noun}.")
        if PLACEHOLDER not in self.prompt or not all("{noun}" in q for q in self.questions):
            raise MechattrError("The prompt must hold {x}, and each question {noun}.")
        if sum(1 + ("{a}" in question) for question in self.questions) < 4:
            raise MechattrError("One wording is no prior. Give four questions or more.")

    def prefixed(self, instruction: str) -> Self:
        return dataclasses.replace(self, prefix=f"{instruction}\n{self.prefix}")

    def few_shot(self, shots: Iterable[tuple[str, str]]) -> Self:
        """With a line for each (attribute, noun): "The color of a red pen is red."."""
        prompt = self.prompt.replace(PLACEHOLDER, "a {a} {noun}")
        lines = [self._fill(prompt + " {a}.\n", a=a, noun=noun) for a, noun in shots]
        return dataclasses.replace(self, prefix=self.prefix + "".join(lines))

    @property
    def target(self) -> str:
        return self.prefix + self._fill(self.prompt)

    def context(self, noun: str, attribute: str | None) -> str:
        source = self.source if attribute else self.source.replace("{attribute} ", "")
        return self._fill(source, noun=noun, attribute=attribute or "")

    def paraphrases(self, noun: Noun) -> list[str]:
        orders = [(noun.usual, noun.contextual), (noun.contextual, noun.usual)]
        asked = (self._fill(q, noun=noun.noun, a=a, b=b) for q in self.questions for a, b in orders)
        return list(dict.fromkeys(asked))

    def named(self, text: str) -> str | None:
        """The first attribute in `text`, as a whole word in any case: "female" is not "male"."""
        others = self.attributes if isinstance(self.attributes, Mapping) else {}
        meant = {w.casefold(): a for a in self.attributes for w in (a, *others.get(a, ()))}
        match = regex.search(r"(?<!\w)\L<words>(?!\w)", text.casefold(), words=list(meant))
        return meant[match[0]] if match else None

    def checked(self, nouns: Iterable[Any]) -> list[Noun]:
        listed = as_nouns(nouns)
        for noun in listed:
            if len({noun.usual, noun.contextual} & set(self.attributes)) != 2:
                raise MechattrError(f"{noun} needs two different ones of the task's attributes.")
        return listed

    def _fill(self, template: str, **values: str) -> str:
        for field, value in {"name": self.name, **values}.items():
            if _VOWEL_SOUND.match(value):
                template = regex.sub(rf"\ba(?= \{{{field}\}})", "an", template)
            template = template.replace(f"{{{field}}}", value)
        return template


Nouns: TypeAlias = Iterable[Sequence[str]] | pd.DataFrame


def as_nouns(nouns: Any) -> list[Noun]:
    """From triples, or from rows of the table that `split` gives."""
    rows = nouns[list(Noun._fields)].to_numpy() if hasattr(nouns, "columns") else list(nouns)
    if not len(rows) or not all(len(row) == 3 and not isinstance(row, str) for row in rows):
        raise MechattrError("Give one or more nouns, each as (noun, usual, contextual).")
    return [Noun(*row) for row in rows]


def last_states(
    model: Model, texts: Sequence[str], layers: Sequence[int]
) -> Float[Tensor, "text layer d_model"]:
    examples = as_examples(model, texts)
    ends = [[example.n_prompt - 1] for example in examples]
    return torch.stack(states_at(model, examples, ends, layers))[:, :, 0]
