"""Many attributions by many metrics."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.score import Score
from mechattr.interventions.routing import Routing
from mechattr.metrics.blanking import Blanking
from mechattr.metrics.common import require_attribution
from mechattr.metrics.hard import HardMetric
from mechattr.metrics.necessity import Necessity
from mechattr.metrics.reference import Reference, same_input
from mechattr.metrics.soft import PiSoftNC, PiSoftNS, SoftMetric
from mechattr.metrics.sources import Likelihoods, RemovalMetric
from mechattr.runtime.attributing import stands_for_call
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.runtime.sweeps import Pending, results
from mechattr.support.errors import MechattrError
from mechattr.support.progress import progress
from mechattr.support.settings import describe

Metric = Callable[..., Any]
"""`(model, attribution)`, or `(model, method, example)`, to a `Score` or a number."""


def evaluate(
    model: Model, attributions: Sequence[Attribution], metrics: Sequence[Metric]
) -> list[list[Score]]:
    """Scores as [attribution][metric]. The soft and hard metrics share their batches."""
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
    scorer = Scorer(model)
    listed = progress("scoring", attributions)
    scores = results(model, (scorer.plan(metric, one) for one in listed for metric in metrics))
    return [[next(scores) for _ in metrics] for _ in attributions]


def usual_metrics(seed: int = 0) -> list[Metric]:
    """A run's: the one that agrees best with known causes, and then the Grad-ELLM paper's."""
    soft = [dataclasses.replace(kind.small(), seed=seed) for kind in (PiSoftNC, PiSoftNS)]
    return [Necessity(), *soft]


def judges_a_method(metric: Metric) -> bool:
    """Whether it takes `(model, method, example)`, and not `(model, attribution)`."""
    return "method" in inspect.signature(metric).parameters


def shares_batches(metric: Metric) -> TypeGuard[SoftMetric | HardMetric]:
    return isinstance(metric, SoftMetric | HardMetric) and stands_for_call(metric, "plan")


class Scorer:
    """Calls metrics, keeping those passes on the latest example that several of them need."""

    def __init__(self, model: Model) -> None:
        self.model, self.references = model, dict[Routing, Reference]()
        self.example: Example | None = None
        self.likelihoods: Likelihoods = {}
        self.blankings: list[tuple[Necessity, Blanking]] = []

    def __call__(self, metric: Metric, attribution: Attribution) -> Any:
        if isinstance(metric, SoftMetric):
            return metric(self.model, attribution, self.reference(metric, attribution))
        if isinstance(metric, Necessity):
            return metric(self.model, attribution, self.blanking(metric, attribution))
        if isinstance(metric, RemovalMetric) and callable(metric):
            self._turn_to(attribution.example)
            return metric(self.model, attribution, self.likelihoods)
        return metric(self.model, attribution)

    def plan(self, metric: Metric, attribution: Attribution) -> Pending[Any]:
        """What a call gives. Only a metric that `shares_batches` is left waiting."""
        if not shares_batches(metric):
            score = self(metric, attribution)
            return Pending([], lambda _: score)
        if isinstance(metric, SoftMetric):
            return metric.plan(self.model, attribution, self.reference(metric, attribution))
        return metric.plan(self.model, attribution)

    def score(self, metric: Metric, attribution: Attribution) -> Score:
        """A user's metric may return a plain number, which says nothing of its direction."""
        found = self(metric, attribution)
        if isinstance(found, Score):
            return found
        name, method = describe(metric), attribution.method
        return Score(metric=name, method=method, value=float(found), higher_is_better=None)

    def reference(self, metric: SoftMetric, attribution: Attribution) -> Reference:
        example = attribution.example
        self._turn_to(example)
        if metric.routing not in self.references:
            self.references[metric.routing] = Reference(self.model, example, metric.routing)
        return self.references[metric.routing]

    def blanking(self, metric: Necessity, attribution: Attribution) -> Blanking:
        check(self.model, attribution.example)
        self._turn_to(attribution.example)
        for owner, blanking in self.blankings:
            if owner == metric and blanking.serves(attribution):
                return blanking
        self.blankings.append((metric, Blanking(self.model, attribution, metric.baseline)))
        return self.blankings[-1][1]

    def _turn_to(self, example: Example) -> None:
        if self.example is None or not same_input(self.example, example):
            self.example, self.references, self.likelihoods = example, {}, {}
            self.blankings = []
