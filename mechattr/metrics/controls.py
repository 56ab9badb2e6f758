"""A metric's score for an attribution's shuffles, and how sure the gain over them is."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.sweeps import Pending, together
from mechattr.metrics.common import SharedPasses, mean
from mechattr.metrics.evaluate import Metric, as_score, scoring, shares_passes
from mechattr.support.intervals import student_margin

SHUFFLES = 5
"""Of one example, for a metric under which each shuffle costs a whole score."""


class Gain(NamedTuple):
    """How much better than its shuffles an attribution scores, with a 95% interval."""

    value: float
    low: float
    high: float


def control(
    shared: SharedPasses, metric: Metric, attribution: Attribution, seed: int, shuffles: int
) -> Pending[Score]:
    """The mean score over shuffles: one for each of a soft metric's masks, or else so many."""
    if shares_passes(metric) and metric.shuffles_each_mask:
        return metric.plan_control(shared.model, attribution, metric.prepare(shared, attribution))
    shuffled = [attribution.shuffled(seed * shuffles + draw) for draw in range(shuffles)]
    waiting = together(scoring(shared, metric, one) for one in shuffled)
    name = shuffled[0].method
    return waiting.then(lambda found: _mean_of([as_score(metric, name, one) for one in found]))


def _mean_of(scores: Sequence[Score]) -> Score:
    """With each one's value in `draws`."""
    defined = [score for score in scores if not math.isnan(score.value)]
    if not defined or len(scores) == 1:
        return scores[0]
    steps = set.intersection(*(set(score.steps) for score in defined))
    draws = {step: [score.steps[step] for score in defined] for step in sorted(steps)}
    curves = [score.curve for score in defined if score.curve is not None]
    values = [score.value for score in defined]
    return dataclasses.replace(
        defined[0],
        value=mean(values),
        steps={step: mean(found) for step, found in draws.items()},
        draws=draws,
        curve=torch.stack(curves).mean(dim=0) if curves else None,
        details={"shuffles": values},
    )


def gain(own: Score, shuffled: Score, targets: Sequence[int]) -> Gain | None:
    """The mean over some targets, or that of the whole output if the metric scores it at once.

    It is None where the metric is undefined or does not rank. One draw gives no interval.
    """
    if own.higher_is_better is None:
        return None
    if not own.steps:
        value, draws = own.value - shuffled.value, shuffled.details.get("shuffles", ())
        differences = [own.value - draw for draw in draws]
    else:
        scored = [at for at in targets if at in own.steps and at in shuffled.steps]
        value = mean(own.steps[at] - shuffled.steps[at] for at in scored)
        by_target = (_differences(own, shuffled, at) for at in scored)
        differences = [mean(draw) for draw in zip(*by_target, strict=False)]
    if math.isnan(value):
        return None
    value = value if own.higher_is_better else -value
    margin = student_margin(differences)
    return Gain(value, value - margin, value + margin)


def _differences(own: Score, shuffled: Score, target: int) -> list[float]:
    """A soft metric's draws are paired: both sides use the same random numbers."""
    draws = shuffled.draws[target]
    own_draws = own.draws.get(target) or [own.steps[target]] * len(draws)
    return [a - b for a, b in zip(own_draws, draws, strict=False)]
