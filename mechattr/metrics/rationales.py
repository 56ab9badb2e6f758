"""Agreement with a human rationale (DeYoung et al., arXiv 1911.03429): plausibility, not truth."""

from dataclasses import dataclass

from jaxtyping import Bool, Float
from sklearn.metrics import average_precision_score
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.metrics.common import by_word, ranks, require_attribution
from mechattr.metrics.retention import Signed, unsigned
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.seeds import stream
from mechattr.support.settings import Count, Settings, describe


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
