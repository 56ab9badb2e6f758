"""Many attributions by many metrics."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.sweeps import Pending, ready
from mechattr.methods.base import stands_for_call
from mechattr.metrics.common import SharedPasses, SharingMetric, require_attribution
from mechattr.metrics.necessity import Necessity
from mechattr.metrics.soft import PiSoftNC, PiSoftNS
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.settings import describe

Metric = Callable[..., Any]
"""`(model, attribution)`, or `(model, method, example)`, to a `Score` or a number."""


def evaluate(
    model: Model, attributions: Sequence[Attribution], metrics: Sequence[Metric]
) -> list[list[Score]]:
    """Scores as [attribution][metric]. The metrics share their passes and their batches."""
    if (
        not isinstance(attributions, Sequence)
        or not isinstance(metrics, Sequence)
        or any(isinstance(metric, type) for metric in metrics)
    ):
        raise MechattrError(
            "Give two lists, as in ma.evaluate(model, [attribution], [ma.Deletion()])."
        )
    for attribution in attributions:
        require_attribution(attribution)
    shared, listed = SharedPasses(model), progress("scoring", attributions)
    scores = model.run_each(scoring(shared, metric, one) for one in listed for metric in metrics)
    return [[next(scores) for _ in metrics] for _ in attributions]


def usual_metrics(seed: int = 0) -> list[Metric]:
    """A run's: the one that agrees best with known causes, and then the Grad-ELLM paper's."""
    soft = [dataclasses.replace(kind.small(), seed=seed) for kind in (PiSoftNC, PiSoftNS)]
    return [Necessity(), *soft]


def judges_a_method(metric: Metric) -> bool:
    """Whether it takes `(model, method, example)`, and not `(model, attribution)`."""
    return "method" in inspect.signature(metric).parameters


def shares_passes(metric: Metric) -> TypeGuard[SharingMetric]:
    return isinstance(metric, SharingMetric) and stands_for_call(metric, "plan")


def scoring(shared: SharedPasses, metric: Metric, attribution: Attribution) -> Pending[Any]:
    """Start any metric. One of ours may leave passes waiting, and a user's is simply called."""
    if shares_passes(metric):
        return metric.plan(shared.model, attribution, metric.prepare(shared, attribution))
    return ready(metric(shared.model, attribution))


def as_score(metric: Metric, method: str, found: Any) -> Score:
    """A user's metric may return a plain number, which says nothing of its direction."""
    if isinstance(found, Score):
        return found
    return Score(metric=describe(metric), method=method, value=float(found), higher_is_better=None)
