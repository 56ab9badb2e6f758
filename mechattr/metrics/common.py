"""What several metrics need of an attribution."""

import math
import statistics
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.score import Score
from mechattr.core.sweeps import Pending
from mechattr.core.units import group, words
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Settings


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


def question_of(example: Example) -> Hashable:
    """All that is asked of an input, as a key for `SharedPasses`."""
    sets = tuple(example.target_sets), tuple(example.foil_sets)
    return example.readout, sets, example.whole_foil
