"""Gradients of examples' readouts at hook points, with none for the weights."""

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Hook, Undo
from mechattr.core.edits import NO_EDITS, Capability, Intervention
from mechattr.core.example import Example, Unread, less_foils, read_together, sequences_of
from mechattr.core.site import UNEMBED_INPUT, Site
from mechattr.runtime import activations, budget, long_texts, passes
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.state import ModelState
from mechattr.support.batches import slices
from mechattr.support.numbers import differentiable, finite, pull_back


class Rules(NamedTuple):
    """Hooks, and a context for the forward pass, that change only the backward pass."""

    hooks: Sequence[Hook] = ()
    context: AbstractContextManager[Any] | None = None
    covers_readout: bool = False


NO_RULES = Rules()


@dataclass
class Taps:
    """Live activations to differentiate by.

    Each is taken before any edit at its point, so that a head that is ablated gets no gradient.
    """

    found: dict[str, Tensor] = field(default_factory=dict)
    are_live: bool = True

    def hook(self, name: str) -> Hook:
        def tap(x: Tensor) -> Tensor:
            live = x if x.requires_grad else x.detach().requires_grad_(self.are_live)
            self.found.setdefault(name, live)  # The first, as a checkpointed block runs again.
            # The point may hand over a view, which is in the graph only if it is returned.
            return live.clone()

        return Hook(name, tap, first=True)


@dataclass(frozen=True)
class Trace:
    """A forward pass, kept for backward passes. Each example has as many rows as the others.

    Whole foils run in further rows of `batch`, whose gradients are added to their examples'.
    """

    model: ModelState
    examples: Sequence[Example]
    batch: Batch
    owners: Int[Tensor, "batch_row"]
    """For each row of the batch, the row of `values` that it counts for."""
    values: Float[Tensor, "row target"]
    """0 past an example's last target."""
    taps: Mapping[str, Tensor]
    watched: Mapping[str, Tensor]
    """Activations after every edit, for each row of the batch."""
    final: Tensor | None
    """What is unembedded for each target, [batch_row, target, d_model], where that is known."""

    @property
    def activations(self) -> dict[str, Tensor]:
        return {name: x.detach()[: len(self.values)] for name, x in self.taps.items()}

    @property
    def totals(self) -> Float[Tensor, "example target"]:
        """The weight of each target in its example's score."""
        each = torch.eye(self.values.shape[1])
        return torch.stack([e.total(each[:, : len(e.targets)]) for e in self.examples])

    def of_total(self) -> dict[str, Tensor]:
        """The gradient of `model.score` at each activation, as [row, ...]."""
        (found,) = self._pull_back(lambda gradients, _: gradients, self.totals[None])
        return {name: gradient[0] for name, gradient in found.items()}

    def of_sequences(self) -> list[Tensor]:
        """As `of_total`, for each row of the batch, so with a whole foil's apart."""
        found = pull_back(self.values, list(self.taps.values()), self.totals.to(self.values))
        for part in self.batch.parts:
            self.model.usage.add("backward", part.example, 1, part.stop)
        return found

    def of_each(
        self,
        reduce: Callable[[dict[str, Tensor], slice], Tensor],
        sums: Float[Tensor, "sum example target"] | None = None,
    ) -> Tensor:
        """`reduce({name: [target, row, ...] gradients}, targets)`, joined over the targets.

        With `sums`, each weighted sum of an example's targets takes the place of a target.
        """
        if sums is None:
            counts = torch.tensor([len(example.targets) for example in self.examples])
            each = torch.eye(self.values.shape[1])
            sums = each[:, None] * (torch.arange(len(each)) < counts[:, None])
        return torch.cat(self._pull_back(reduce, sums))

    def _pull_back(
        self,
        reduce: Callable[[dict[str, Tensor], slice], Any],
        sums: Float[Tensor, "sum example target"],
    ) -> list[Any]:
        variants = len(self.values) // len(self.examples)
        by_row = sums.repeat_interleave(variants, dim=1)
        outputs, seed, shares = self.values, torch.ones_like(self.values), by_row
        if self.final is not None:
            # Each value reads its own final state: go back through the unembedding only once.
            outputs, (seed,) = self.final, pull_back(self.values, [self.final], seed)
            # What remains of a longer foil counts for its example's last target.
            lasts = torch.tensor([len(example.targets) - 1 for example in self.examples])
            targets = torch.arange(outputs.shape[1]).minimum(lasts[self.owners // variants, None])
            shares = by_row[:, self.owners[:, None], targets, None]
        shares, inputs = shares.to(seed.device), list(self.taps.values())

        def gradients(some: slice) -> dict[str, Tensor]:
            weights = (shares[some] * seed).to(outputs)
            if len(weights) > 1:
                found = torch.vmap(functools.partial(pull_back, outputs, inputs))(weights)
            else:
                found = [gradient[None] for gradient in pull_back(outputs, inputs, weights[0])]
            pairs = zip(self.taps, found, strict=True)
            return {name: self._folded(name, gradient) for name, gradient in pairs}

        size = budget.BatchSizer(self.model, "targets").rows(self.batch.stop, self.values.shape[1])
        if not long_texts.goes_back_in_batches(self.model, self.batch):
            size = 1
        results = []
        for attempt in slices(len(sums), max(1, size // len(self.owners)), "targets"):
            with attempt as some:
                results.append(reduce(gradients(some), some))
        used = by_row.any(dim=2).sum(dim=0)[self.owners]
        for part, rows in zip(self.batch.parts, self.batch.rows, strict=True):
            self.model.usage.add("backward", part.example, int(used[rows].sum()), part.stop)
        return results

    def _folded(self, name: str, gradient: Tensor) -> Tensor:
        """A foil's row shares the prompt with its example, and nothing after it."""
        count = len(self.values)
        if len(self.owners) == count:
            return gradient
        axis = 3 if Site(name).has_keys else 2
        n_prompts = torch.tensor(self.batch.n_prompts[count:])
        is_prompt = torch.arange(gradient.shape[axis]) < n_prompts[:, None]
        foils = gradient[:, count:].movedim((1, axis), (-2, -1)) * is_prompt.to(gradient.device)
        foils = foils.movedim((-2, -1), (1, axis))
        return gradient[:, :count].index_add(1, self.owners[count:].to(gradient.device), foils)


def trace(
    model: ModelState,
    examples: Sequence[Example],
    names: Sequence[str],
    *,
    edits: Sequence[Intervention] | None = None,
    variants: Sequence[int] = (0,),
    rules: Rules = NO_RULES,
    watch: Collection[str] = (),
    clean: Sequence[Tensor | None] | None = None,
    keep_graph: bool = False,
    goes_back: bool = True,
) -> Trace:
    """Run one batch, tapping `names`. Each example may have its own `edits`, and `clean` logits.

    With `keep_graph`, gradients can also flow into the edits' values. Unless it `goes_back`, it
    builds no graph, and is good only for its values and activations.
    """
    edits, clean = edits or [NO_EDITS] * len(examples), clean or [None] * len(examples)
    sequences, owners = sequences_of(examples)
    parts = []
    for sequence, owner in zip(sequences, owners, strict=True):
        reads, site = sequence.read_positions.tolist(), sequence.readout_site
        parts.append(Part(sequence, model.stop(sequence), reads, edits[owner], variants, site))
    batch, taps, final = Batch(parts), Taps(are_live=goes_back), list[Tensor]()
    watched: dict[str, Tensor] = {}

    def watcher(name: str) -> Hook:
        return Hook(name, lambda x: watched.update({name: x.detach()}), last=True, watches=True)

    hooks = [*rules.hooks, *map(watcher, watch), *map(taps.hook, names)]
    if model.allows(Capability.UNEMBEDDING) and not any(part.site for part in parts):
        hooks.append(Hook(UNEMBED_INPUT, final.append, watches=True))
    with differentiable(), model.adapter.lock, Undo() as undo, undo:
        model.adapter.freeze(undo)
        outputs = passes.outputs(model, batch, hooks, rules=rules.context, keep_graph=keep_graph)
        with rules.context if rules.covers_readout and rules.context else contextlib.nullcontext():
            unread = {
                index: Unread(sequence, outputs[index], clean=clean[owners[index]])
                for index, sequence in enumerate(sequences)
                if not sequence.readout_site
            }
            read = dict(enumerate(outputs))
            read.update(zip(unread, read_together([*unread.values()]), strict=True))
        values = finite(_padded(less_foils(examples, [*read.values()])))
    rows = torch.tensor(owners)[:, None] * len(variants) + torch.arange(len(variants))
    last = final[0] if final and final[0].requires_grad else None
    found = {name: taps.found[name] for name in names}
    return Trace(model, examples, batch, rows.flatten(), values, found, watched, last)


def _padded(values: Sequence[Tensor]) -> Float[Tensor, "row target"]:
    most = max(x.shape[1] for x in values)
    pad = torch.nn.functional.pad
    return torch.cat([x if x.shape[1] == most else pad(x, (0, most - x.shape[1])) for x in values])


def gradients_at(model: ModelState, batch: Sequence[Example], site: Site) -> list[Tensor]:
    """The gradient of each example's score, as [layer, pos, (head,) width]."""
    run = trace(model, batch, list(site.names(model.layout).values()))
    layers = zip(run.activations.values(), run.of_total().values(), strict=True)
    return activations.addressed(model, batch, site, list(layers), site.slopes)
