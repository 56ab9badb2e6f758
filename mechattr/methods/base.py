"""Calling methods on one example or many, and the two controls that know nothing."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch

from mechattr.core.example import Example
from mechattr.core.results import Attribution
from mechattr.runtime.checks import check, require_model
from mechattr.runtime.model import Model, as_examples
from mechattr.support.batches import Attempt, in_order, progress
from mechattr.support.errors import MechattrError, warn
from mechattr.support.numbers import stream
from mechattr.support.settings import Settings, describe, spelled_out

Method = Callable[[Model, Example], Attribution]
Call = TypeVar("Call", bound=Callable[..., Attribution])


def attribute(model: Model, method: Method, examples: Iterable[Example]) -> list[Attribution]:
    """`method(model, example)` for each example, in batches where the method can be.

    The gradient and attention methods and Grad-ELLM can, and so can any method that also has
    `many(model, examples)`, which returns a list.
    """
    require_model(model)
    return attribute_as(describe(method), model, method, as_examples(examples))


def attribute_as(
    name: str, model: Model, method: Method, examples: Sequence[Example]
) -> list[Attribution]:
    """A result that has no name of its own is given this one."""
    if isinstance(method, type) or not callable(method):
        raise MechattrError(f"{name} is not a method. Build one, as in ma.GradELLM().")
    if len(examples) > 1 and stands_for_call(method, "many"):
        results = list(cast(Any, method).many(model, examples))
    else:
        results = []
        for example in progress("examples", examples) if len(examples) > 1 else examples:
            results.append(method(model, example))
    if len(results) != len(examples) or not all(isinstance(one, Attribution) for one in results):
        raise MechattrError(f"{name} must return ma.Attribution(example, scores) for each example.")
    for result in results:
        if result.method == "custom":
            result.method = name
        result.origin = result.origin or model.origin()
        result.settings = result.settings or spelled_out(method)
    return results


def attribute_one(
    method: Method, model: Model, example: Example, name: str | None = None
) -> Attribution:
    return attribute_as(name or describe(method), model, method, [example])[0]


def stands_for_call(thing: object, attribute: str) -> bool:
    """Whether its batched `attribute` may replace a call: not if a subclass overrode the call."""
    for cls in type(thing).__mro__:
        if attribute in vars(cls):
            return True
        if "__call__" in vars(cls):
            return False
    return False


def method(call: Call) -> Call:
    """Wrap a method's `__call__`: check the example first, then sign and vet the result."""

    @functools.wraps(call)
    def checked(self: object, model: Model, example: Example, *more: object) -> Attribution:
        check(model, example)
        usage = model.usage
        forward, backward = usage.forward, usage.backward
        result = call(self, model, example, *more)
        _sign(result, self, model, usage.forward - forward, usage.backward - backward)
        return result

    return cast(Call, checked)


@dataclasses.dataclass(frozen=True)
class BatchedMethod(Settings):
    """A method writes `explain_batch`. This class sorts, sizes, halves and reorders the batches."""

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        raise NotImplementedError

    def in_batches(self, model: Model, examples: Sequence[Example]) -> Iterator[Attempt]:
        """A method that needs more room than a forward pass says so here."""
        return model.batches(examples)

    def explain(self, model: Model, examples: Sequence[Example]) -> list[Attribution]:
        """Of examples that have been checked."""
        found: dict[int, Attribution] = {}
        for attempt in self.in_batches(model, examples):
            with attempt as rows:
                batch = [examples[row] for row in rows]
                found.update(zip(rows, self.explain_batch(model, batch), strict=True))
        return in_order(found)

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        return self.explain(model, [example])[0]

    def many(self, model: Model, examples: Sequence[Example]) -> list[Attribution]:
        """What `ma.attribute` calls."""
        for example in examples:
            check(model, example)
        # Passes are counted by the tensor of ids, which examples may share.
        uses = collections.Counter(id(example.tokens) for example in examples)
        own = [
            dataclasses.replace(e, tokens=e.tokens.clone()) if uses[id(e.tokens)] > 1 else e
            for e in examples
        ]
        usage = model.usage
        outer, usage.by_input = usage.by_input, collections.Counter()
        try:
            results, passes = self.explain(model, own), usage.by_input
        finally:
            usage.by_input = outer
        for example, result in zip(own, results, strict=True):
            inputs = [id(one.tokens) for one in (example, example.counterfactual) if one]
            forward = sum(passes["forward", key] for key in inputs)
            _sign(result, self, model, forward, passes["backward", inputs[0]])
        return results


def _sign(result: Attribution, method: object, model: Model, forward: int, backward: int) -> None:
    result.method, result.origin = describe(method), model.origin()
    result.settings = spelled_out(method)
    result.checks |= {"forward": forward, "backward": backward}
    if not result.scores.any():
        result.flags += ("all scores are zero",)
    for flag in result.flags:
        warn(f"{result.method}: {flag}.")


@dataclass(frozen=True)
class Random(Settings):
    """An independent U(0, 1) for each token and target, drawn from `seed` and the example's ids."""

    seed: int = 0

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        rng = stream("random", self.seed, example.tokens.tolist())
        return Attribution(
            example, torch.rand(example.visible.shape, generator=rng) * example.visible
        )


@dataclass(frozen=True)
class Uniform(Settings):
    """The same score everywhere, which the π-Soft metrics turn into π for every token."""

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        return Attribution(example, example.visible)
