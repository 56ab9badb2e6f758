"""Many attributions by many metrics."""

import inspect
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
    score = Scorer(model)
    return [[score(metric, one) for metric in metrics] for one in progress("scoring", attributions)]


def judges_a_method(metric: Any) -> bool:
    """Whether it takes `(model, method, example)`, and not `(model, attribution)`."""
    return "method" in inspect.signature(metric).parameters


class Scorer:
    """Calls metrics, keeping the latest example's clean and zero passes under each routing."""

    def __init__(self, model: Model) -> None:
        self.model, self.references = model, dict[Any, Reference]()

    def __call__(self, metric: Any, attribution: Any) -> Any:
        if not isinstance(metric, SoftMetric):
            return metric(self.model, attribution)
        key, held = (
            (self.model, attribution.example, metric.routing),
            self.references.get(metric.routing),
        )
        if held is None or not held.serves(*key):
            held = self.references[metric.routing] = Reference(*key)
        return metric(self.model, attribution, held)
