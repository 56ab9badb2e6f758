"""Where an attribution's mass falls: on special tokens, punctuation, stop words or content."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.units import group, words
from mechattr.metrics.common import require_attribution
from mechattr.runtime.model import Model
from mechattr.support.settings import Settings, describe

CLASSES = ("special", "punctuation", "stop", "content")
# Model-labelled. Negations and intensifiers carry meaning, so they are content.
STOP_WORDS = frozenset(
    """a about an and are as at be because been being between by can could d did do does doing
    during each for from had has have having he her here hers herself him himself his how i
    if in into is it it's its itself ll m may me might my myself of on onto or our ours
    ourselves re s shall she should than that that's the their theirs them themselves then
    there these they this those through to until upon us ve was we were what when where
    which while who whom whose why will with would you your yours yourself""".split()
)


@dataclass(frozen=True)
class TokenClassMass(Settings):
    """Each class's share of the prompt's |score|; the value is that of content.

    `details` has each class's "share" and "enrichment" (the share over its share of tokens), and
    both again "without_special". IG and SHAP hold special tokens fixed, and so give them 0.
    """

    def __call__(self, model: Model, attribution: Attribution) -> Score:
        require_attribution(attribution)
        example, columns = attribution.example, attribution.columns
        units, prompt = group(example, words), slice(example.n_prompt)
        classes = torch.tensor([CLASSES.index(_class_of(label)) for label in units.labels])
        classes = classes[units.owners].masked_fill(example.special, CLASSES.index("special"))[
            prompt
        ]
        per_token = attribution.scores.abs().sum(dim=0) / torch.tensor(columns.cuts).diff()
        mass, text = per_token[columns.owners][prompt], example.user_text[prompt]
        details: dict[str, Any] = _shares(mass, classes) | {
            "without_special": _shares(mass[text], classes[text])
        }
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=details["share"].get("content", math.nan),
            higher_is_better=None,
            details=details,
            flags=() if mass[text].any() else ("all scores on the text are zero",),
        )


def _class_of(word: str) -> str:
    if all(unicodedata.category(character)[0] in "PS" or character.isspace() for character in word):
        return "punctuation"
    return "stop" if word.casefold().replace("’", "'") in STOP_WORDS else "content"


def _shares(mass: Float[Tensor, "pos"], classes: Int[Tensor, "pos"]) -> dict[str, Any]:
    """Enrichment is given for the classes that occur, and nothing where there is no mass."""
    share, enrichment = {}, {}
    for index, name in enumerate(CLASSES if mass.any() else ()):
        members = classes == index
        share[name] = float(mass[members].sum() / mass.sum())
        if members.any():
            enrichment[name] = share[name] / float(members.float().mean())
    return {"share": share, "enrichment": enrichment}
