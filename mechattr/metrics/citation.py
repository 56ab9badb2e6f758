"""The metrics of ContextCite (arXiv 2409.00729). Both follow the explained sentences alone."""

import math
from dataclasses import dataclass
from typing import Annotated

import pydantic
import scipy.stats
import torch

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.games.baselines import Removal
from mechattr.metrics.common import removal_masks
from mechattr.metrics.sources import Likelihoods, RemovalMetric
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

    def __call__(
        self, model: Model, attribution: Attribution, held: Likelihoods | None = None
    ) -> Score:
        sources, counts = self.sources(attribution), [self.k] if isinstance(self.k, int) else self.k
        masks = removal_masks(sources.ranks, torch.tensor([0, *counts]))
        totals = self.likelihood(model, sources, held)(masks)[:, sources.targets].sum(dim=1)
        drops, n = totals[0] - totals[1:], masks.shape[1]
        flags = [f"a k of {n} or more removes every sentence"] if max(counts) >= n else []
        return Score(
            metric=describe(self),
            method=attribution.method,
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

    def __call__(
        self, model: Model, attribution: Attribution, held: Likelihoods | None = None
    ) -> Score:
        sources = self.sources(attribution)
        scores = sources.scores
        require_few_masks(self.masks, len(attribution.example.tokens), "masks")
        masks = torch.rand(self.masks, len(scores), generator=stream("lds", self.seed)) < 0.5
        true = self.likelihood(model, sources, held)(masks)[:, sources.targets].sum(dim=1)
        sides = [side.numpy() for side in (true, (masks * scores).sum(dim=1))]
        constant = any(side.max() == side.min() for side in sides)
        flags = ["the scores or the log-probabilities are constant"] if constant else []
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=math.nan if constant else float(scipy.stats.spearmanr(*sides).statistic),
            undefined=int(constant),
            flags=(*flags, *self.doubts(sources)),
        )
