"""What a state was read as, and how readings are scored."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import pandas as pd
import regex
from jaxtyping import Float
from torch import Tensor

from mechattr.core.subject import UNKNOWN, Subject
from mechattr.lenses.answers import shares
from mechattr.support.display import Drawn
from mechattr.support.errors import MechattrError


@dataclass(frozen=True, eq=False)
class Reading:
    text: str
    unpatched: str
    """What the prompt gives with no patch, and no BALOR."""
    layer: int
    into_layer: int
    tokens: tuple[int, ...] = field(repr=False)
    logits: Float[Tensor, "vocab"] | None = field(default=None, repr=False)
    """Those that the first token was chosen from. A sweep does not keep them."""
    log_probs: Mapping[str, float] = field(default_factory=dict, repr=False)
    """Of each of the `answers` that were asked for, as a whole."""
    unpatched_log_probs: Mapping[str, float] = field(default_factory=dict, repr=False)

    @property
    def answers(self) -> dict[str, float]:
        """Each answer's probability, given that one of them is said."""
        return shares(self.log_probs)

    @property
    def unpatched_answers(self) -> dict[str, float]:
        return shares(self.unpatched_log_probs)


@dataclass(frozen=True, eq=False, repr=False)
class Readings(Drawn):
    """`readings[layer, into_layer]` is a `Reading`. Scores are dicts with the same keys."""

    cells: Mapping[tuple[int, int], Reading]
    unpatched: str
    title: str
    subject: Subject = UNKNOWN
    _view = "readings"

    def __repr__(self) -> str:
        return f"Readings({self.title}, {len(self.cells)} cells)"

    def __getitem__(self, pair: tuple[int, int]) -> Reading:
        if pair not in self.cells:
            raise MechattrError(f"No reading is at {pair}. Index by (layer, into_layer), from 0.")
        return self.cells[pair]

    def __iter__(self) -> Iterator[Reading]:
        return iter(self.cells.values())

    def frame(self) -> pd.DataFrame:
        """A line for each pair of layers, with its reading's `text`, and any `p(answer)`."""
        lines = [(*pair, cell.text, self.unpatched) for pair, cell in self.cells.items()]
        texts = pd.DataFrame(lines, columns=["layer", "into_layer", "text", "unpatched"])
        answers = pd.DataFrame([cell.answers for cell in self])
        return texts.join(answers.rename(columns=lambda answer: f"p({answer.strip()})"))

    def hits(self, answer: str) -> dict[tuple[int, int], bool]:
        """Whether each text holds `answer`, spaces and letter case aside."""
        if not (wanted := _squeezed(answer)):
            raise MechattrError("The answer is empty, so every reading would hold it.")
        return {pair: wanted in _squeezed(cell.text) for pair, cell in self.cells.items()}

    def any_hit(self, answer: str) -> dict[int, bool]:
        """By source layer, whether any target layer hits: the paper's measure, and an oracle."""
        found = {layer for (layer, _), hit in self.hits(answer).items() if hit}
        return {layer: layer in found for layer, _ in self.cells}

    def rouge_l(self, reference: str) -> dict[tuple[int, int], float]:
        """F1 of the longest common subsequence of lower-cased words (Lin 2004)."""
        if not (theirs := _words(reference)):
            raise MechattrError("The reference description has no words.")
        return {pair: _f1(_words(cell.text), theirs) for pair, cell in self.cells.items()}


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _words(text: str) -> list[str]:
    return regex.findall(r"\w+", text.casefold())


def _f1(ours: list[str], theirs: list[str]) -> float:
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        above = longest[:]
        for j, other in enumerate(theirs):
            longest[j + 1] = above[j] + 1 if word == other else max(above[j + 1], longest[j])
    return 2 * longest[-1] / (len(ours) + len(theirs))
