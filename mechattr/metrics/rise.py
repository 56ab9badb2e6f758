"""RISE (arXiv 1806.07421) and MAS deletion over sentences, in the forms of arXiv 2512.15663."""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.score import Score
from mechattr.core.subject import Subject
from mechattr.metrics.common import removal_masks
from mechattr.metrics.sources import RemovalMetric, Sources
from mechattr.runtime.model import Model
from mechattr.support.settings import describe


def response(log_probs: Float[Tensor, "point"]) -> Float[Tensor, "point"]:
    """From 1 with every sentence to 0 with none, never rising."""
    scaled = (log_probs - log_probs[-1]) / (log_probs[0] - log_probs[-1])
    return scaled.clamp(0, 1).cummin(dim=0).values


def penalised(r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]) -> Float[Tensor, "point"]:
    """The response, plus its distance from the share of the positive score that remains."""
    removed = torch.nn.functional.pad(ranked.relu().cumsum(dim=0), (1, 0))
    return r + (r - (1 - removed / removed[-1])).abs()


def area(curve: Float[Tensor, "point"]) -> float:
    return float(torch.trapezoid(curve)) / (len(curve) - 1)


@dataclass(frozen=True, kw_only=True)
class RISE(RemovalMetric):
    """The area under the output's scaled log-probability as sentences are overwritten, top first.

    Lower is better. `scored="explained"` follows only the sentences `of`; the reasoning before them
    stays, and hides most of the prompt's effect.
    """

    scored: Literal["output", "explained"] = "output"

    @classmethod
    def published(cls) -> Self:
        """Sentences are overwritten with EOS, as in arXiv 2512.15663."""
        return cls(baseline="eos")

    def curve(
        self, r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]
    ) -> tuple[Float[Tensor, "point"] | None, dict[str, float]]:
        return r, {}

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        return removal_masks(sources.ranks, torch.arange(len(sources.scores) + 1))

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        attribution, n = sources.attribution, len(sources.scores)
        totals = (found if self.scored == "output" else found[:, sources.targets]).sum(dim=1)
        flags = ["one sentence has only one order"] if n == 1 else []
        if totals[0] > totals[-1]:
            curve, details = self.curve(response(totals), sources.scores[sources.ranks.argsort()])
            if curve is None:
                flags.append("no score is positive")
        else:
            curve, details = None, {}
            flags.append("the output is no less likely without the prompt")
        return Score(
            metric=describe(self),
            method=attribution.method,
            subject=Subject(model.origin(), attribution.example),
            value=math.nan if curve is None else area(curve),
            higher_is_better=False,
            undefined=int(curve is None),
            grid=None if curve is None else torch.linspace(0, 1, n + 1, dtype=torch.float64),
            curve=curve,
            details={"drop": float(totals[0] - totals[-1]), **details},
            flags=(*flags, *self.doubts(sources)),
        )


class MAS(RISE):
    """As `RISE`, with a penalty where the scores' sizes do not match the drops. Lower is better.

    `details["unclipped"]` is the area before the curve is clipped to [0, 1].
    """

    def curve(
        self, r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]
    ) -> tuple[Float[Tensor, "point"] | None, dict[str, float]]:
        if ranked[0] <= 0:
            return None, {}
        # It runs from 1 to 0, so the rescaling in the authors' code would change nothing.
        curve = penalised(r, ranked)
        return curve.clamp(0, 1), {"unclipped": area(curve)}
