"""Where the scores fall: on a human rationale, or on which class of token. No model is run.

Agreement with a rationale (DeYoung et al., arXiv 1911.03429) is plausibility, and not truth.
"""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from sklearn.metrics import average_precision_score
from torch import Tensor

from mechattr.core.results import Attribution, Score
from mechattr.core.units import group, words
from mechattr.metrics.base import by_word, ranks, require_attribution
from mechattr.metrics.soft import Signed, unsigned
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Settings, describe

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


@dataclass(frozen=True, kw_only=True)
class RationaleMetric(Settings):
    """Scores are summed into words and over targets. A word is gold if any token of it is."""

    signed: Signed = "raw"

    def agreement(self, scores: Float[Tensor, "word"], gold: Bool[Tensor, "word"]) -> float:
        raise NotImplementedError

    def __call__(self, model: Model, attribution: Attribution) -> Score:
        require_attribution(attribution)
        example, pooled = attribution.example, by_word(attribution)
        text = pooled.columns.any(example.user_text)
        gold = pooled.columns.any(example.is_gold)[text]
        if not gold.any():
            raise MechattrError(
                "This example has no rationale. Give one with model.example(..., gold=[...])."
            )
        value = self.agreement(unsigned(pooled.scores.sum(dim=0)[text], self.signed), gold)
        details = {"gold_share": float(gold.float().mean())}
        return Score(metric=describe(self), method=attribution.method, value=value, details=details)


class AUPRC(RationaleMetric):
    """Average precision of the ranking of words. Constant scores get the share of gold words."""

    def agreement(self, scores: Float[Tensor, "word"], gold: Bool[Tensor, "word"]) -> float:
        return float(average_precision_score(gold.numpy(), scores.numpy()))


@dataclass(frozen=True, kw_only=True)
class TokenF1(RationaleMetric):
    """F1 of the top `k` words against the gold ones. By default k is the number of gold words."""

    k: Count | None = None
    seed: int = 0

    def agreement(self, scores: Float[Tensor, "word"], gold: Bool[Tensor, "word"]) -> float:
        chosen = ranks(scores, stream("ties", self.seed)) < (self.k or gold.sum())
        return 2 * int((chosen & gold).sum()) / int(chosen.sum() + gold.sum())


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
