"""Attribution Coverage (Walker and Ewetz, arXiv 2512.15663)."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.metrics.sources import SourceMetric
from mechattr.runtime.model import Model
from mechattr.support.settings import describe


@dataclass(frozen=True, kw_only=True)
class Coverage(SourceMetric):
    """The fraction of the gold sentences that get about an even share of the absolute score.

    With E = 1 / their number, a share must be strictly between E / 2 and 3E / 2. `form` may ask
    only for more than E / 2 ("half") or than E ("whole"). Shares are of the prompt's scores, or
    with `output=True` of those on earlier output too. Higher is better.
    """

    form: Literal["two-sided", "half", "whole"] = "two-sided"
    output: bool = False

    def __call__(self, model: Model, attribution: Attribution) -> Score:
        sources = self.sources(attribution)
        pooled, example = sources.attribution, attribution.example
        gold, mass = pooled.columns.any(example.is_gold)[sources.playing], sources.scores.abs()
        total = mass.sum()
        if self.output:
            starts = torch.tensor(pooled.columns.cuts[:-1]) - example.n_prompt
            earlier = (starts >= 0) & (starts < torch.tensor(pooled.rows.cuts)[sources.rows, None])
            total = total + (pooled.scores[sources.rows] * earlier).sum(dim=0).abs().sum()
        faults = {"the example has no gold sentence": not gold.any(), "all scores are 0": not total}
        flags = tuple(fault for fault, found in faults.items() if found)
        low, high = {"two-sided": (0.5, 1.5), "half": (0.5, math.inf), "whole": (1, math.inf)}[
            self.form
        ]
        even = mass[gold] * gold.sum() / total
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=math.nan if flags else float(((low < even) & (even < high)).double().mean()),
            undefined=int(bool(flags)),
            flags=(*flags, *self.doubts(sources)),
        )
