"""Many variants of many examples.

The examples are taken in groups that fit the budget. One clean pass over a group keeps its keys,
values and residual stream. Each batch of variants then starts at the first position and the first
layer that any of its rows changes. Batches run in the order of their starts, which forks rely on.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mechattr.adapters.adapter import Cache, rows_of
from mechattr.adapters.hooks import Hook
from mechattr.core.edges import has_circuit
from mechattr.core.site import hook_name
from mechattr.core.sweeps import Sweep, whole_logits
from mechattr.runtime import budget, passes
from mechattr.runtime.batch import Batch, Part, Sources
from mechattr.runtime.forks import CLEAN
from mechattr.runtime.starts import Input, Plan, planned
from mechattr.runtime.view import View
from mechattr.support.batches import attempts
from mechattr.support.numerics import finite


def run(
    view: View, sweeps: Sequence[Sweep], grad: bool = False, clean_from: View | None = None
) -> list[Tensor]:
    """Each sweep's [variant, ...] results, on the model's device.

    With `grad` they keep their graph. KL and rivals come from `clean_from`, or else this view.
    """
    found: dict[Sweep, Tensor] = {}
    by_reach = collections.defaultdict(list)
    for sweep in sweeps:
        by_reach[(sweep.edits + sweep.under).reach].append(sweep)
    for reach, alike in by_reach.items():
        cautious = view.reaching(reach)
        cautious.sweeps_circuits = any(has_circuit(sweep.edits) for sweep in alike)
        cautious.sweeps_features = max(view.features_in(sweep.edits) for sweep in alike)
        inputs = planned(cautious, alike, grad)

        with contextlib.nullcontext() if grad else torch.no_grad():
            for attempt in attempts(_groups(cautious, inputs), "examples"):
                with attempt as rows:
                    found |= _Group(cautious, [inputs[row] for row in rows], grad).run(clean_from)
    return [found[sweep] for sweep in sweeps]


def _groups(view: View, inputs: Sequence[Input]) -> list[list[int]]:
    """A group's padding is in its clean pass alone, so it is as large as fits: depth 0."""
    if len(inputs) == 1:
        return [[0]]
    rows = [budget.Row(0, 0, one.stop, len(one.reads), i) for i, one in enumerate(inputs)]
    return budget.Sizer(view, "kept", max(one.kept_variants for one in inputs)).plan(rows)


class _Group:
    """Inputs that share one clean pass."""

    def __init__(self, view: View, inputs: list[Input], grad: bool) -> None:
        self.view, self.grad = view, grad
        self.plans = [(one, plan) for one in inputs for plan in one.plans]
        self.sources: Sources = {}
        self.clean_logits: dict[Input, Tensor] = {}
        self.late = [one for one in inputs if one.clean_stop]
        self.clean_rows = {one: row for row, one in enumerate(self.late)}
        self.kept_rows: dict[tuple[Plan, int], int] = {}
        """Where in the prefix a variant that others fork from is stored."""
        self.prefix: Cache = None
        self.residuals: dict[int, Tensor] = {}
        self.early_logits: dict[Input, Tensor] = {}

    def run(self, clean_from: View | None) -> dict[Sweep, Tensor]:
        self.sources = passes.with_sources(self.view, self._lasting_patches(), {})
        self.clean_logits = self._logits_to_compare(clean_from or self.view)
        if self.late:
            self._run_clean()
            self._make_room_for_forks()

        n_layers, rows, owners = self.view.adapter.cfg.n_layers, [], []
        for index, (_, plan) in enumerate(self.plans):
            depth, reads = 1 - plan.layer / n_layers, len(plan.reads)
            rows += [budget.Row(depth, start, plan.stop, reads, index) for start in plan.starts]
            owners += [(index, variant) for variant in range(len(plan.starts))]
        pieces = collections.defaultdict(list)
        batches = budget.Sizer(self.view, "backward" if self.grad else "forward").plan(rows)

        for attempt in attempts(batches, "passes"):
            with attempt as indices:
                chosen = [owners[index] for index in sorted(indices)]
                for index, variants, values in self._run_variants(chosen):
                    pieces[index].append((variants, values))
        found = {self.plans[index][1].sweep: _by_variant(own) for index, own in pieces.items()}
        finite(torch.cat([values.detach().flatten().float() for values in found.values()]))
        return found

    def _lasting_patches(self) -> Iterator[tuple[Part, Any]]:
        """A source that depends on a sweep's own edits is recorded with its batch instead."""
        for _, plan in self.plans:
            sweep = plan.sweep
            part = Part(sweep.example, plan.stop, edits=sweep.under)
            is_alone = all(edit.source or edit.variants for edit in sweep.edits.edits)
            for edit in (self.view.intervention + sweep.under + sweep.edits).edits:
                if edit.source == "plain" or (edit.source and is_alone):
                    yield part, edit

    def _logits_to_compare(self, view: View) -> dict[Input, Tensor]:
        wanted = {
            one: Sweep(plan.sweep.example, read=whole_logits, under=plan.sweep.under)
            for one, plan in self.plans
            if plan.sweep.read is None and plan.sweep.example.needs_clean_run
        }
        found = run(view, list(wanted.values()))
        return {one: logits[0] for one, logits in zip(wanted, found, strict=True)}

    def _run_clean(self) -> None:
        parts = [
            Part(
                one.sweep.example,
                one.clean_stop,
                [read for read in one.reads if read < one.last_start],
                one.sweep.under,
            )
            for one in self.late
        ]
        if any(one.last_start for one in self.late):
            self.prefix = self.view.adapter.new_cache(len(parts))

        def keep(layer: int) -> Hook:
            def store(x: Tensor) -> None:
                self.residuals[layer] = x.clone()

            return Hook(hook_name("resid_pre", layer), store, first=True, watches=True)

        hooks = [keep(layer) for layer in {plan.layer for _, plan in self.plans} - {0}]
        batch = Batch(parts, cache=self.prefix, sources=self.sources)
        logits = passes.run(self.view, batch, hooks, counted=False)
        self.early_logits = dict(zip(self.late, batch.split(logits), strict=True))

    def _make_room_for_forks(self) -> None:
        rows = list(self.clean_rows.values())
        for one, plan in self.plans:
            for variant in plan.forks.kept if plan.forks else ():
                self.kept_rows[plan, variant] = len(rows)
                rows.append(self.clean_rows[one])
        if self.kept_rows:
            stop = max(one.clean_stop for one in self.late)
            self.prefix = self.view.adapter.cache_from(self.prefix, rows, stop, grows=True)

    def _keep(self, slots: list[int | None], cache: Cache) -> None:
        rows = torch.tensor([row for row, slot in enumerate(slots) if slot is not None])
        places = torch.tensor([slot for slot in slots if slot is not None])
        adapter = self.view.adapter
        for kept, new in zip(adapter.cached(self.prefix), adapter.cached(cache), strict=True):
            stop = min(kept.shape[1], new.shape[1])
            kept[places, :stop] = new[rows, :stop]

    def _prefix_row(self, one: Input, plan: Plan, variant: int, offset: int) -> int:
        origin = plan.forks.origin(variant, offset) if plan.forks else CLEAN
        return self.clean_rows[one] if origin == CLEAN else self.kept_rows[plan, origin]

    def _run_variants(self, rows: list[tuple[int, int]]) -> list[tuple[int, Sequence[int], Tensor]]:
        """`rows` are (plan, variant), sorted."""
        chosen = {
            index: [variant for _, variant in own]
            for index, own in itertools.groupby(rows, lambda row: row[0])
        }
        slots = [self.kept_rows.get((self.plans[index][1], variant)) for index, variant in rows]
        is_kept = any(slot is not None for slot in slots)
        batch = self._batch(chosen, is_kept)
        outputs = passes.outputs(self.view, batch, keep_graph=self.grad)
        if is_kept:
            self._keep(slots, batch.cache)
        found: list[tuple[int, Sequence[int], Tensor]] = []
        for (index, variants), own in zip(chosen.items(), outputs, strict=True):
            one, plan = self.plans[index]
            found.append((index, variants, own if plan.sweep.site else self._read(one, plan, own)))
        return found

    def _batch(self, chosen: dict[int, list[int]], is_kept: bool) -> Batch:
        adapter = self.view.adapter
        parts, rows = [], []
        for index, variants in chosen.items():
            one, plan = self.plans[index]
            sweep = plan.sweep
            edits = sweep.under + sweep.edits
            parts.append(Part(sweep.example, plan.stop, plan.reads, edits, variants, sweep.site))
            rows += [(one, plan, variant) for variant in variants]
        offset = min(plan.starts[variant] for _, plan, variant in rows)
        layer = min(plan.layer for _, plan, _ in rows)
        cache = residual = None
        if offset:
            origins = [self._prefix_row(one, plan, variant, offset) for one, plan, variant in rows]
            cache = adapter.cache_from(self.prefix, origins, offset, grows=is_kept)
        elif is_kept:
            cache = adapter.new_cache(len(rows))
        if layer:
            clean_rows = [self.clean_rows[one] for one, _, _ in rows]
            stop = max(part.stop for part in parts)
            residual = rows_of(self.residuals[layer][:, offset:stop], clean_rows).clone()
        return Batch(parts, offset, cache, layer, residual, sources=self.sources)

    def _read(self, one: Input, plan: Plan, logits: Tensor) -> Tensor:
        """Logits from before the batch's first position are those of the clean pass."""
        sweep = plan.sweep
        if early := plan.reads[: len(plan.reads) - logits.shape[1]]:
            clean = self.early_logits[one][:, [one.reads.index(read) for read in early]]
            logits = torch.cat([clean.expand(len(logits), -1, -1), logits], dim=1)
        if sweep.read is not None:
            return sweep.read(logits)
        return sweep.example.read(logits, sweep.targets, self.clean_logits.get(one))


def _by_variant(pieces: list[tuple[Sequence[int], Tensor]]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0][1]
    variants = torch.tensor([variant for own, _ in pieces for variant in own])
    return torch.cat([values for _, values in pieces])[variants.argsort()]
