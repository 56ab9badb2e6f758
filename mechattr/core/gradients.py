"""Gradients of an example's readout at hook points, with none for the weights."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.backend import Hook
from mechattr.core.engine import Engine, in_batches
from mechattr.core.example import Example
from mechattr.core.site import UNEMBED_INPUT
from mechattr.support.numerics import finite, widen


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    """Gradients on, even in a script that has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


@dataclass
class Taps:
    """Live activations to differentiate by.

    Each is taken before any edit at its point, so that a head that is ablated gets no gradient.
    """

    found: dict[str, Tensor] = field(default_factory=dict)

    def hook(self, name: str) -> Hook:
        def tap(x: Tensor) -> Tensor:
            self.found[name] = x if x.requires_grad else x.detach().requires_grad_()
            # The point may hand over a view, which is in the graph only if it is returned.
            return self.found[name].clone()

        return Hook(name, tap, first=True)


def pull_back(
    outputs: Tensor, inputs: Sequence[Tensor], weights: Tensor, batched: bool = False
) -> list[Tensor]:
    """The vector-Jacobian product, which is zero where edits have cut every path."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if outputs.requires_grad:
        found = torch.autograd.grad(
            outputs, inputs, weights, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
    lead = weights.shape[:1] if batched else ()
    return [
        widen(x.new_zeros(*lead, *x.shape) if gradient is None else gradient)
        for x, gradient in zip(inputs, found, strict=True)
    ]


@dataclass(frozen=True)
class Trace:
    """A forward pass over variants of one example, kept for backward passes."""

    engine: Engine
    example: Example
    values: Float[Tensor, "batch target"]
    activations: dict[str, Tensor]
    final: Tensor | None
    """What is unembedded for each target, [batch, target, d_model], where that is known."""

    def of_total(self) -> dict[str, Tensor]:
        """The gradient of `model.score` at each activation."""
        with differentiable():
            total = self.example.total(self.values)
            found = pull_back(total, list(self.activations.values()), torch.ones_like(total))
        self.engine.backend.usage.backward += len(self.values)
        return dict(zip(self.activations, found, strict=True))

    def of_each(
        self,
        reduce: Callable[[dict[str, Tensor], slice], Tensor],
        rows: Float[Tensor, "row target"] | None = None,
    ) -> Tensor:
        """`reduce({name: [target, batch, ...] gradients}, targets)`, joined over the targets.

        With `rows`, each weighted sum of the targets takes the place of a target.
        """
        batch, n_targets = self.values.shape
        outputs, seed = self.values, torch.ones_like(self.values)
        if self.final is not None:
            # Each value reads its own final state: go back through the unembedding only once.
            outputs, (seed,) = self.final, pull_back(self.values, [self.final], seed)
        own = (torch.eye(n_targets) if rows is None else rows).to(seed.device)
        own = own.view(len(own), 1, n_targets, *[1] * (seed.ndim - 2))

        def run(targets: slice) -> Tensor:
            weights, inputs = (own[targets] * seed).to(outputs), list(self.activations.values())
            if len(weights) > 1:
                found = pull_back(outputs, inputs, weights, batched=True)
            else:
                found = [gradient[None] for gradient in pull_back(outputs, inputs, weights[0])]
            self.engine.backend.usage.backward += batch * len(weights)
            return reduce(dict(zip(self.activations, found, strict=True)), targets)

        size = (
            self.engine.rows_per_pass(len(self.example.tokens), n_targets, gradients=True) // batch
        )
        return torch.cat(list(in_batches(len(own), max(1, size), run, "targets")))


def trace(
    engine: Engine,
    example: Example,
    names: Sequence[str],
    hooks: Sequence[Hook] = (),
    batch: int = 1,
    rules: Any = None,
    read: Callable[[Tensor], Tensor] | None = None,
) -> Trace:
    """Run `batch` rows under `hooks`, tapping `names`.

    `rules` is the forward pass's context, and `read` takes the place of `example.read`.
    """
    taps, final = Taps(), list[Tensor]()
    hooks = [*hooks, *map(taps.hook, names)]
    if engine.shortcuts:
        hooks.append(Hook(UNEMBED_INPUT, final.append, watches=True))
    with differentiable():
        # A copy, because ids made in inference mode cannot be saved for a backward pass.
        tokens = engine.window(example).repeat(batch, 1)
        with rules or contextlib.nullcontext():
            logits = engine.run([example], tokens, example.read_positions[None], hooks)
        values = (read or example.read)(logits)
    finite(values.detach())
    last = final[0] if final and final[0].requires_grad else None
    return Trace(engine, example, values, {name: taps.found[name] for name in names}, last)
