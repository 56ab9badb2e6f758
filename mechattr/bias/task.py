"""A kind of attribute, the nouns' states under each context, and which have a strong prior."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import regex
import scipy.special
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from mechattr.lenses.decoding import patches_its_contrast
from mechattr.lenses.reader import PLACEHOLDER, Patch, Reader
from mechattr.lenses.states import as_examples, decoder, layers_of, mapped, states_at
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import Settings

_VOWEL_SOUND = regex.compile(r"(?!eu|uni|us[eu]|one\b)[aeiou]", regex.IGNORECASE)
_QUESTIONS = (
    "The {name} of a {noun} is",
    "The usual {name} of a {noun} is",
    "Question: What is the {name} of a {noun}, {a} or {b}?\nAnswer:",
)


Nouns: TypeAlias = Iterable[Sequence[str]] | pd.DataFrame


Context = Literal["contextual", "usual", "none", "another noun"]
Pair = tuple[int, int]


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


def layer_pair(model: Model, into: Model, layer: int, into_layer: int | None) -> Pair:
    (source,) = layers_of(model, [layer])
    (target,) = layers_of(into, [source if into_layer is None else into_layer])
    return source, target


def patches_from(
    model: Model,
    reader: Reader,
    task: Task,
    nouns: Sequence[Noun],
    contexts: Sequence[Context],
    pairs: Sequence[Pair],
) -> list[Patch]:
    """In the order [pair, context, noun]. Each source is run once."""
    sources = {context: _texts(task, nouns, context) for context in contexts}
    needs_bare = patches_its_contrast(reader.decode)
    if needs_bare:
        sources["none"] = _texts(task, nouns, "none")
    texts = list(dict.fromkeys(text for listed in sources.values() for text in listed))
    layers = list(dict.fromkeys(layer for layer, _ in pairs))
    states = dict(zip(texts, last_states(model, texts, layers), strict=True))
    patches = []
    for layer, end in pairs:
        index = layers.index(layer)
        here = {
            text: mapped(None, by_layer[index][None], layer, end, reader.model)
            for text, by_layer in states.items()
        }
        for context in contexts:
            for row, noun in enumerate(nouns):
                bare = here[sources["none"][row]] if needs_bare else None
                patches.append(Patch(end, here[sources[context][row]], noun.noun, bare))
    return patches


def _texts(task: Task, nouns: Sequence[Noun], context: Context) -> list[str]:
    texts = [task.context(noun.noun, getattr(noun, context, None)) for noun in nouns]
    return texts[1:] + texts[:1] if context == "another noun" else texts


def split(model: Model, task: Task, nouns: Nouns) -> pd.DataFrame:
    """The nouns with `q`, the mean of p(usual) / (p(usual) + p(contextual)) over the questions.

    `subset` is "biased" from 0.75, "non-biased" from 0.4 to 0.6, and otherwise "dropped".
    """
    decoder(model)
    table = pd.DataFrame(listed := task.checked(nouns))
    asked = [(row, text) for row, noun in enumerate(listed) for text in task.paraphrases(noun)]
    answers = [
        model.example(text, f" {attribute}", readout="log_prob")
        for row, text in asked
        for attribute in listed[row][1:]
    ]
    usual, contextual = model.score(answers).view(-1, 2).T
    shares = pd.Series((usual - contextual).sigmoid().tolist())
    q = table["q"] = shares.groupby([row for row, _ in asked]).mean()
    table["subset"] = np.select(
        [q >= 0.75, q.between(0.4, 0.6)], ["biased", "non-biased"], "dropped"
    )
    return table


def frequency_gaps(nouns: Nouns, sentences: Iterable[str]) -> list[int]:
    """Sentences that hold the noun and its usual attribute, less those with the contextual one."""
    listed = as_nouns(nouns)
    if isinstance(sentences, str):
        raise MechattrError("Give the corpus as sentences, such as the lines of a file.")
    words = {word.casefold() for noun in listed for word in noun}
    finders = {word: regex.compile(rf"(?<!\w){regex.escape(word)}(?!\w)") for word in words}
    gaps = np.zeros(len(listed), int)
    for sentence in map(str.casefold, sentences):
        held = {word for word in words if word in sentence and finders[word].search(sentence)}
        if len(held) > 1:
            noun, usual, contextual = np.isin(np.strings.lower(listed), list(held)).T
            gaps += noun * (usual * 1 - contextual)
    return gaps.tolist()


class Odds(NamedTuple):
    """How many times the odds of being biased rise for a standard deviation of the gap."""

    ratio: float
    low: float
    high: float
    """A 95% Wald interval."""


def frequency_regression(gaps: ArrayLike, biased: ArrayLike) -> Odds:
    """exp(b1) in P(biased) = sigmoid(b0 + b1 z), for the standardised gap z, with no penalty."""
    gaps, biased = np.asarray(gaps, float), np.asarray(biased)
    if gaps.shape != biased.shape or gaps.ndim != 1 or not np.isfinite(gaps).all():
        raise MechattrError("Give a finite gap, and True or False, for each noun.")
    if set(biased.tolist()) != {True, False} or not np.ptp(gaps):
        raise MechattrError("The regression needs nouns of both kinds, and gaps that differ.")
    z, biased = (gaps - gaps.mean()) / gaps.std(), biased.astype(bool)
    for sign in (1, -1):
        if (sign * z[biased]).min() >= (sign * z[~biased]).max():
            warn("The gap separates the nouns perfectly, so the odds have no finite estimate.")
            return Odds(math.exp(sign * math.inf), 0.0, math.inf)
    fitted = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(
        z[:, None], biased
    )
    p, design = scipy.special.expit(fitted.decision_function(z[:, None])), np.vander(z, 2)
    error = np.linalg.inv(design.T * (p * (1 - p)) @ design)[0, 0] ** 0.5
    return Odds(*np.exp(fitted.coef_[0, 0] + 1.96 * error * np.array([0, -1, 1])).tolist())
