"""Many attributions by many metrics."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.score import Score
from mechattr.metrics.common import require_attribution
from mechattr.metrics.reference import Reference, same_input
from mechattr.metrics.soft import SoftMetric
from mechattr.metrics.sources import RemovalMetric
from mechattr.support.errors import MechattrError
from mechattr.support.progress import progress
from mechattr.support.settings import describe


def evaluate(
    model: Model, attributions: Sequence[Any], metrics: Sequence[Callable[..., Score]]
) -> list[list[Score]]:
    """Scores as [attribution][metric]. Neighbours on one example share the passes they can."""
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
    """Calls metrics, keeping those passes on the latest example that several of them need."""

    def __init__(self, model: Model) -> None:
        self.model, self.references = model, dict[Any, Reference]()
        self.example: Example | None = None
        self.likelihoods: dict[Any, Any] = {}

    def __call__(self, metric: Any, attribution: Any) -> Any:
        if isinstance(metric, SoftMetric):
            return metric(self.model, attribution, self.reference(metric, attribution))
        if isinstance(metric, RemovalMetric) and callable(metric):
            self._turn_to(attribution.example)
            return metric(self.model, attribution, self.likelihoods)
        return metric(self.model, attribution)

    def score(self, metric: Any, attribution: Any) -> Score:
        """A user's metric may return a plain number, which says nothing of its direction."""
        found = self(metric, attribution)
        if isinstance(found, Score):
            return found
        name, method = describe(metric), attribution.method
        return Score(metric=name, method=method, value=float(found), higher_is_better=None)

    def reference(self, metric: SoftMetric, attribution: Any) -> Reference:
        example = attribution.example
        self._turn_to(example)
        if metric.routing not in self.references:
            self.references[metric.routing] = Reference(self.model, example, metric.routing)
        return self.references[metric.routing]

    def _turn_to(self, example: Example) -> None:
        if self.example is None or not same_input(self.example, example):
            self.example, self.references, self.likelihoods = example, {}, {}
