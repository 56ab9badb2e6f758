"""Scoring attributions: many by many metrics, beside their shuffles, on passes that they share.

A metric that runs the model is a `SharingMetric`. It follows the prediction or the example's own
question, and removes units in the order of `ranks`.
"""

import dataclasses
import functools
import inspect
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Literal, NamedTuple, TypeGuard

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.example import Example, question_beyond_target
from mechattr.core.results import Attribution, Score
from mechattr.core.sweeps import Pending, ready, together
from mechattr.core.units import group, words
from mechattr.methods.base import stands_for_call
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.intervals import student_margin
from mechattr.support.settings import Settings, describe

Metric = Callable[..., Any]
"""`(model, attribution)`, or `(model, method, example)`, to a `Score` or a number."""


SHUFFLES = 5
"""Of one example, for a metric under which each shuffle costs a whole score."""


Follow = Literal["example", "prediction", "readout"]
"""What the "example" asks for is the prediction, unless it has a foil or reads KL or a function. A
site's activation, and a regression's value, are always followed."""
FOLLOW: Final = "example"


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


def judges_a_method(metric: Metric) -> bool:
    """Whether it takes `(model, method, example)`, and not `(model, attribution)`."""
    return "method" in inspect.signature(metric).parameters


class SharedPasses:
    """What metrics have run on the latest example, so that another metric or method need not."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._example: Example | None = None
        self._known: dict[Hashable, Any] = {}

    def on(self, example: Example) -> dict[Hashable, Any]:
        """Each metric keeps its results here, under a key that holds all that they depend on."""
        if self._example is None or not same_input(self._example, example):
            self._example, self._known = example, {}
        return self._known


@dataclass(frozen=True)
class SharingMetric(Settings):
    """A metric that runs the model. It does so in two steps, so that it can share its passes."""

    shuffles_each_mask: ClassVar[bool] = False

    def prepare(self, shared: SharedPasses, attribution: Attribution) -> Any:
        """Run what other metrics and methods can use too, unless `shared` has it already."""
        raise NotImplementedError

    def plan(self, model: Model, attribution: Attribution, prepared: Any) -> Pending[Score]:
        """The score. It runs nothing: passes that are left wait to share batches with others."""
        raise NotImplementedError

    def plan_control(self, model: Model, attribution: Attribution, prepared: Any) -> Pending[Score]:
        """If it `shuffles_each_mask`, the score of many shuffles for the price of one."""
        raise NotImplementedError

    def __call__(self, model: Model, attribution: Attribution) -> Score:
        require_attribution(attribution)
        prepared = self.prepare(SharedPasses(model), attribution)
        return model.run(self.plan(model, attribution, prepared))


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


def question_of(example: Example) -> Hashable:
    """All that is asked of an input, as a key for `SharedPasses`."""
    sets = tuple(example.target_sets), tuple(example.foil_sets)
    return example.readout, sets, example.whole_foil


def same_input(one: Example, other: Example) -> bool:
    """Whether a pass on one, under any edit, is a pass on the other."""
    fields = ("n_prompt", "targets", "spans")
    return (
        one.tokens.equal(other.tokens)
        and one.special.equal(other.special)
        and one.user_text.equal(other.user_text)
        and all(getattr(one, name) == getattr(other, name) for name in fields)
        and _same_or_none(one.counterfactual, other.counterfactual)
    )


def _same_or_none(one: Example | None, other: Example | None) -> bool:
    return same_input(one, other) if one and other else one is other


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
    waiting = []
    for draw in range(shuffles):
        shuffled = attribution.shuffled(seed * shuffles + draw)
        score = scoring(shared, metric, shuffled)
        waiting.append(score.then(functools.partial(as_score, metric, shuffled.method)))
    return together(waiting).then(_mean_of)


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


def is_plain_number(example: Example) -> bool:
    return example.readout_site is not None or example.head == "value"


def follows_readout(follow: Follow, example: Example) -> bool:
    if example.readout_site is not None and follow == "prediction":
        raise MechattrError(
            f"This explains {example.readout_site}, and not the prediction. Leave out `follow`."
        )
    if follow == "example" and question_beyond_target(example):
        return True
    return follow == "readout" or is_plain_number(example)


def ignored_question(follow: Follow, example: Example) -> tuple[str, ...]:
    """A flag, if the metric was told to follow the prediction and the example asks more."""
    question = question_beyond_target(example)
    if follows_readout(follow, example) or question is None:
        return ()
    return (f"it ignores {question}",)


def target_alone(example: Example, readout: Literal["probability", "log_prob"]) -> Example:
    return example.without_foil().reading(readout)


def require_attribution(attribution: object) -> None:
    if not isinstance(attribution, Attribution):
        raise MechattrError(
            f"This metric scores an Attribution, not a {type(attribution).__name__}. Call the "
            "method first, or wrap your own scores in ma.Attribution(example, scores)."
        )


def require_method(model: Model, method: object, example: Example | None) -> Example:
    if not callable(method) or example is None:
        raise MechattrError(
            "This metric judges a method, not one attribution. Call metric(model, method, example)."
        )
    check(model, example)
    return example


def mean(values: Iterable[float]) -> float:
    """NaN for no values, which `Score` then reports as undefined."""
    listed = list(values)
    return statistics.fmean(listed) if listed else math.nan


def ranks(scores: Float[Tensor, "unit"], rng: torch.Generator) -> Int[Tensor, "unit"]:
    """0 for the highest score. Ties fall at random: by position would favour sparse methods."""
    shuffle = torch.randperm(len(scores), generator=rng)
    return shuffle[scores[shuffle].argsort(descending=True, stable=True)].argsort()


def removal_masks(
    ranks: Int[Tensor, "unit"], counts: Int[Tensor, "point"], keeps_top: bool = False
) -> Bool[Tensor, "point unit"]:
    """What is kept at each point of a curve: all but that many of the top units, or only those."""
    is_top = ranks < counts[:, None]
    return is_top if keeps_top else ~is_top


def by_word(attribution: Attribution) -> Attribution:
    """Columns pooled into words, unless they are already coarser than that."""
    units = group(attribution.example, words)
    finer = set(units.cuts) <= set(attribution.columns.cuts)
    return attribution.pooled(units, attribution.rows) if finer else attribution
