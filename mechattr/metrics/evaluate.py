"""Many attributions by many metrics."""

from collections.abc import Callable, Sequence
from typing import Any

from mechattr.core.errors import MechattrError
from mechattr.core.model import Model
from mechattr.core.progress import progress
from mechattr.core.score import Score
from mechattr.metrics.common import require_attribution
from mechattr.metrics.reference import Reference
from mechattr.metrics.soft import SoftMetric


def evaluate(
    model: Model, attributions: Sequence[Any], metrics: Sequence[Callable[..., Score]]
) -> list[list[Score]]:
    """Scores as [attribution][metric]. Neighbours on one example share clean and zero passes."""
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
    references: dict[Any, Reference] = {}

    def score(metric: Any, attribution: Any) -> Score:
        if not isinstance(metric, SoftMetric):
            return metric(model, attribution)
        routing, example = metric.routing, attribution.example
        if routing not in references or not references[routing].serves(model, example, routing):
            references[routing] = Reference(model, example, routing)
        return metric(model, attribution, references[routing])

    return [[score(metric, one) for metric in metrics] for one in progress("scoring", attributions)]
