"""The metrics of ContextCite (arXiv 2409.00729). Both follow the explained sentences alone."""

import math
from dataclasses import dataclass
from typing import Annotated

import pydantic
import scipy.stats
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.score import Score
from mechattr.games.baselines import Removal
from mechattr.metrics.common import removal_masks
from mechattr.metrics.sources import RemovalMetric, Sources
from mechattr.runtime.model import Model
from mechattr.support.limits import require_few_masks
from mechattr.support.seeds import stream
from mechattr.support.settings import Count, describe


@dataclass(frozen=True, kw_only=True)
class CitationMetric(RemovalMetric):
    baseline: Removal = "delete"


@dataclass(frozen=True, kw_only=True)
class TopKDrop(CitationMetric):
    """The drop in log-probability without the top k sentences, averaged over `k`. Higher is better.

    `details["drops"]` has one for each k.
    """

    k: Count | Annotated[tuple[Count, ...], pydantic.Field(min_length=1)] = (1, 3, 5)

    @property
    def counts(self) -> list[int]:
        return [self.k] if isinstance(self.k, int) else list(self.k)

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        return removal_masks(sources.ranks, torch.tensor([0, *self.counts]))

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        totals = found[:, sources.targets].sum(dim=1)
        drops, n = totals[0] - totals[1:], len(sources.scores)
        flags = [f"a k of {n} or more removes every sentence"] if max(self.counts) >= n else []
        return Score(
            metric=describe(self),
            method=sources.attribution.method,
            value=float(drops.mean()),
            details={"drops": drops.tolist()},
            flags=(*flags, *self.doubts(sources)),
        )


@dataclass(frozen=True, kw_only=True)
class LDS(CitationMetric):
    """The linear datamodeling score: how well the kept sentences' scores rank random `masks`.

    It is a Spearman correlation with the log-probability, on other masks than any method was fitted
    on. Higher is better.
    """

    masks: Annotated[int, pydantic.Field(ge=3)] = 100
    seed: int = 0

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        require_few_masks(self.masks, len(sources.attribution.example.tokens), "masks")
        return torch.rand(self.masks, len(sources.scores), generator=stream("lds", self.seed)) < 0.5

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        true, summed = found[:, sources.targets].sum(dim=1), self.kept(sources) * sources.scores
        sides = [true.numpy(), summed.sum(dim=1).numpy()]
        constant = any(side.max() == side.min() for side in sides)
        flags = ["the scores or the log-probabilities are constant"] if constant else []
        return Score(
            metric=describe(self),
            method=sources.attribution.method,
            value=math.nan if constant else float(scipy.stats.spearmanr(*sides).statistic),
            undefined=int(constant),
            flags=(*flags, *self.doubts(sources)),
        )
