"""A metric's score for an attribution's shuffles, and how sure the gain over them is."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import scipy.special
import torch

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.metrics.common import mean
from mechattr.metrics.evaluate import Metric, Scorer
from mechattr.metrics.soft import SoftMetric

SHUFFLES = 5
"""For a metric that draws no masks, so that each shuffle costs a whole score."""


class Gain(NamedTuple):
    """How much better than its shuffles an attribution scores, with a 95% interval."""

    value: float
    low: float
    high: float


def control(scorer: Scorer, metric: Metric, attribution: Attribution, seed: int) -> Score:
    """The mean score over many shuffles, with each one's in `draws`."""
    if isinstance(metric, SoftMetric):
        return metric.control(scorer.model, attribution, scorer.reference(metric, attribution))
    seeds = range(seed * SHUFFLES, (seed + 1) * SHUFFLES)
    return _mean_of([scorer.score(metric, attribution.shuffled(one)) for one in seeds])


def _mean_of(scores: Sequence[Score]) -> Score:
    defined = [score for score in scores if not math.isnan(score.value)]
    if not defined:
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
    margin = _margin(differences)
    return Gain(value, value - margin, value + margin)


def _differences(own: Score, shuffled: Score, target: int) -> list[float]:
    """A soft metric's draws are paired: both sides use the same random numbers."""
    draws = shuffled.draws[target]
    own_draws = own.draws.get(target) or [own.steps[target]] * len(draws)
    return [a - b for a, b in zip(own_draws, draws, strict=False)]


def _margin(differences: Sequence[float]) -> float:
    """Half the width of Student's 95% interval for their mean."""
    n = len(differences)
    if n < 2:
        return math.inf
    return float(scipy.special.stdtrit(n - 1, 0.975)) * statistics.stdev(differences) / math.sqrt(n)
