"""Metrics that remove whole units of the user's text, highest signed score first.

Deletion and Insertion are from Petsiuk et al. (arXiv 1806.07421); comprehensiveness, sufficiency
and their AOPC from DeYoung et al. (arXiv 1911.03429). All follow p, the target's probability,
unless the example asks something else, such as a contrast with a foil.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, ClassVar

import pydantic
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.sweeps import Pending, together
from mechattr.games.tokens import NEUTRAL, Removal, TokenGame
from mechattr.metrics.base import (
    FOLLOW,
    Follow,
    SharedPasses,
    SharingMetric,
    follows_readout,
    ignored_question,
    mean,
    ranks,
    removal_masks,
    target_alone,
)
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.numbers import stream
from mechattr.support.settings import Count, Share, describe


@dataclass(frozen=True, kw_only=True)
class HardMetric(SharingMetric):
    """A removed unit becomes `baseline`: by default a space in a decoder, [MASK] in an encoder.

    Occlusion and SHAP are favoured by the baseline that they share with the metric, so report a
    second one too. `seed` breaks ties, and every `stride`-th target is scored.
    With a foil, KL or a function, or with `follow="readout"`, the example's readout, less its
    foil's, takes the place of p.
    """

    baseline: Removal = NEUTRAL
    stride: Count = 1
    seed: int = 0
    follow: Follow = FOLLOW
    keeps_top: ClassVar[bool]
    higher_is_better: ClassVar[bool]

    def counts(self, n: int) -> Int[Tensor, "point"]:
        raise NotImplementedError

    def summary(
        self, p: Float[Tensor, "point"], full: float, grid: Float[Tensor, "point"]
    ) -> tuple[Tensor, float]:
        """The curve and its one number, from p at each count and on the whole text."""
        raise NotImplementedError

    def prepare(self, shared: SharedPasses, attribution: Attribution) -> TokenGame:
        check(shared.model, example := attribution.example)
        if not follows_readout(self.follow, example):
            example = target_alone(example, "probability")
        units = attribution.columns
        playing = units.any(example.user_text)
        return TokenGame.of(shared.model, example, units, playing, self.baseline)

    def plan(self, model: Model, attribution: Attribution, game: TokenGame) -> Pending[Score]:
        flags = ignored_question(self.follow, attribution.example)
        scores = attribution.scores[attribution.rows.owners][:, game.columns]
        counts = self.counts(len(game.players))
        grid = counts.double() / len(game.players)
        scored = range(0, len(scores), self.stride)

        def at(step: int) -> Pending[Tensor]:
            order = ranks(scores[step], stream("ties", self.seed, step))
            masks = removal_masks(order, counts, self.keeps_top)
            with_whole_text = torch.cat([masks, torch.ones_like(masks[:1])])
            distinct, which = with_whole_text.unique(dim=0, return_inverse=True)
            found = game.plan(distinct, slice(step, step + 1))
            return found.then(lambda values: values.cpu()[which, 0].double())

        def finish(found: list[Tensor]) -> Score:
            curves, values = zip(
                *(self.summary(p[:-1], float(p[-1]), grid) for p in found), strict=True
            )
            return Score(
                metric=describe(self),
                method=attribution.method,
                value=mean(values),
                higher_is_better=self.higher_is_better,
                steps=dict(zip(scored, values, strict=True)),
                grid=grid,
                curve=torch.stack(curves).mean(dim=0),
                flags=flags,
                subject=Subject(model.origin(), attribution.example),
            )

        return together(map(at, scored)).then(finish)


@dataclass(frozen=True, kw_only=True)
class AreaMetric(HardMetric):
    """The area under p over the fraction changed, from 0 to 1, in at most `points` steps."""

    points: Count = 20

    def counts(self, n: int) -> Int[Tensor, "point"]:
        steps = min(n, self.points)
        return (2 * n * torch.arange(steps + 1) + steps) // (2 * steps)  # Rounded to the nearest.

    def summary(
        self, p: Float[Tensor, "point"], full: float, grid: Float[Tensor, "point"]
    ) -> tuple[Tensor, float]:
        return p, float(torch.trapezoid(p, grid))


@dataclass(frozen=True, kw_only=True)
class DropMetric(HardMetric):
    """The mean over `fractions` of the drop in p (the AOPC). It is not clipped."""

    fractions: Annotated[tuple[Share, ...], pydantic.Field(min_length=1)] = (
        0.01,
        0.05,
        0.1,
        0.2,
        0.5,
    )

    def counts(self, n: int) -> Int[Tensor, "point"]:
        # In floating point, 0.07 * 100 would round up to 8.
        return torch.tensor(
            [math.ceil(Fraction(share).limit_denominator() * n) or 1 for share in self.fractions]
        )

    def summary(
        self, p: Float[Tensor, "point"], full: float, grid: Float[Tensor, "point"]
    ) -> tuple[Tensor, float]:
        return full - p, float((full - p).mean())


class Deletion(AreaMetric):
    """The area under p as the top units are removed. Lower is better."""

    keeps_top, higher_is_better = False, False


class Insertion(AreaMetric):
    """The area under p as the top units are restored to an emptied text. Higher is better."""

    keeps_top, higher_is_better = True, True


class Comprehensiveness(DropMetric):
    """p(full) - p(top units removed). Higher is better."""

    keeps_top, higher_is_better = False, True


class Sufficiency(DropMetric):
    """p(full) - p(only the top units kept). Lower is better, unlike Soft-NS."""

    keeps_top, higher_is_better = True, False
