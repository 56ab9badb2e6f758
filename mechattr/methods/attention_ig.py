"""Attention x IG, a base method of CAGE (arXiv 2512.15663)."""

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

import torch

from mechattr.core.attribution import Attribution, on_all_positions
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.games.baselines import NEUTRAL, Baseline
from mechattr.methods.attention import mean_pattern
from mechattr.methods.base import method
from mechattr.methods.integrated_gradients import IntegratedGradients
from mechattr.runtime.model import Model
from mechattr.support.settings import Count, Settings


@dataclass(frozen=True, kw_only=True)
class AttentionXIG(Settings):
    """`IntegratedGradients.cage()` times the attention paid to each token, over layers and heads.

    The authors' code averages over all the queries that the target sees, which favours early
    tokens; `queries="predicting"` takes the one that predicts it. The product is taken token by
    token, so this costs `steps` backward passes for every target.
    """

    steps: Count = 20
    baseline: Baseline = NEUTRAL
    queries: Literal["all", "predicting"] = "all"

    @classmethod
    def published(cls) -> Self:
        """The path starts from EOS, as in the paper."""
        return cls(baseline="eos")

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        ig = IntegratedGradients.cage()
        ig = dataclasses.replace(ig, steps=self.steps, baseline=self.baseline, readout=None)
        (result,) = ig.explain(model, [example.reading_log_prob()])
        rows = example.visible
        if self.queries == "predicting":
            rows = torch.nn.functional.one_hot(example.read_positions, len(example.tokens))
        queries = rows / rows.sum(dim=1, keepdim=True)
        (pattern,) = mean_pattern(model, [example], Site("pattern"))
        attention = queries[:, : len(pattern)].to(pattern) @ pattern
        result.scores = result.scores * on_all_positions(example, attention)
        return result
