"""Many variants of many examples, in four steps.

1. Group the sweeps by their input, so that those of one example share a clean pass.
2. Choose where each variant starts: at the first position and the first layer that it changes.
3. For as many inputs as fit the budget, run the clean pass. It keeps the keys, values and stream.
4. Run the variants in batches, in the order of their starts, which forks rely on.
"""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from jaxtyping import Bool
from torch import Tensor

from mechattr.adapters.adapter import Cache, Hook, Undo, rows_of
from mechattr.core.edges import has_circuit
from mechattr.core.edits import Capability, Intervention
from mechattr.core.example import Derived, Example, Shortened, Unread, read_together
from mechattr.core.site import Site, hook_name
from mechattr.core.sweeps import Pending, T, together
from mechattr.core.sweeps import Sweep as Sweep
from mechattr.core.sweeps import whole_logits as whole_logits
from mechattr.runtime import budget, passes
from mechattr.runtime.hooks import Batch, Part, SourceActivations
from mechattr.runtime.state import ModelState
from mechattr.support.batches import attempts
from mechattr.support.numbers import differentiable, finite, to_host

_WORTH_A_CLEAN_PASS = 1.5
"""A clean pass is run if late starts save this many times its cost."""
_WORTH_FORKING = 0.15
"""The least share of a sweep's positions that forks must save."""
_MANY = 100


CLEAN = -1


def run(
    model: ModelState,
    sweeps: Sequence[Sweep],
    grad: bool = False,
    clean_from: ModelState | None = None,
) -> list[Tensor]:
    """Each sweep's [variant, ...] results, on the model's device.

    With `grad` they keep their graph. KL and rivals come from `clean_from`, or else this view.
    """
    found: dict[Sweep, Tensor] = {}
    for view, alike in _by_reach(model, sweeps):
        # A clean pass has no graph, so it would cut off the gradient of the view's edits.
        inputs = planned(view, alike, times=0 if grad else 1)
        with contextlib.nullcontext() if grad else torch.no_grad():
            for attempt in attempts(_groups(view, inputs), "examples"):
                with attempt as rows:
                    some = [inputs[row] for row in rows]
                    found |= _Group(view, some, grad).prepared(clean_from).run()
    return [found[sweep] for sweep in sweeps]


def repeated(model: ModelState, waiting: Pending[T]) -> Callable[[], T]:
    """Each call runs the sweeps again, with a graph, to train a tensor in their own edits.

    The clean passes and the counterfactuals are run now, and kept.
    """
    groups = []
    with torch.no_grad():
        for view, alike in _by_reach(model, waiting.sweeps):
            inputs = planned(view, alike, times=_MANY)
            for rows in _groups(view, inputs):
                groups.append(_Group(view, [inputs[row] for row in rows], True).prepared(None))

    def again() -> T:
        with differentiable(), model.adapter.lock, Undo() as undo, undo:
            model.adapter.freeze(undo)
            found = {sweep: x for group in groups for sweep, x in group.run().items()}
            return waiting.finish([found[sweep] for sweep in waiting.sweeps])

    return again


def _by_reach(
    model: ModelState, sweeps: Sequence[Sweep]
) -> Iterator[tuple[ModelState, list[Sweep]]]:
    """Each with the view that takes only the shortcuts that are safe for them."""
    by_reach = collections.defaultdict(list)
    for sweep in sweeps:
        by_reach[(sweep.edits + sweep.under).reach].append(sweep)
    for reach, alike in by_reach.items():
        view = model.reaching(reach)
        view.sweeps_circuits = any(has_circuit(sweep.edits) for sweep in alike)
        view.sweeps_features = max(model.features_in(sweep.edits) for sweep in alike)
        yield view, alike


def results(
    model: ModelState,
    waiting: Iterable[Pending[T]],
    grad: bool = False,
    clean_from: ModelState | None = None,
) -> Iterator[T]:
    """Each result in turn. Only a window of them waits at a time.

    Without `grad`, they are finished on the host.
    """

    enough, waiting = tokens_in_window(model), iter(waiting)
    while window := _next_window(waiting, enough):
        whole = together(window)
        found = run(model, whole.sweeps, grad, clean_from)
        yield from whole.finish(found if grad else to_host(found))


def tokens_in_window(model: ModelState) -> int:
    """Enough work to sort into full batches, of rows that start and stop alike."""
    return 64 * budget.BatchSizer(model).tokens()


def _next_window(waiting: Iterator[Pending[T]], enough: int) -> list[Pending[T]]:
    window, tokens = [], 0
    for one in waiting:
        window.append(one)
        tokens += one.tokens
        if tokens >= enough:
            break
    return window


@dataclass(frozen=True)
class Forks:
    """Variants that begin alike, as the masks of a removal curve do, share their first positions.

    Sorted by their masks, each variant shares the most with the one before it. It starts where the
    two differ, from the keys and values of an earlier variant in place of the clean run's.
    """

    starts: list[int]
    parents: list[int]
    """For each variant, one that starts earlier and is the same up to its start, or `CLEAN`."""

    @classmethod
    def of(cls, changed: Bool[Tensor, "variant pos"], clean_starts: list[int]) -> "Forks":
        """`changed` stops at the first position read, since a variant's logits are not kept."""
        rows = [tuple(row) for row in changed.tolist()]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        in_order = changed[order]
        before = torch.cat([torch.zeros_like(in_order[:1]), in_order[:-1]])
        shared = (in_order == before).cumprod(dim=1).sum(dim=1).tolist()
        starts, parents = list(clean_starts), [CLEAN] * len(rows)
        ancestors: list[int] = []
        for variant, length in zip(order, shared, strict=True):
            while ancestors and starts[ancestors[-1]] >= length:
                ancestors.pop()
            if length > clean_starts[variant]:
                starts[variant], parents[variant] = length, ancestors[-1]
            ancestors.append(variant)
        return cls(starts, parents)

    @property
    def kept(self) -> set[int]:
        """The variants whose keys and values others need."""
        return set(self.parents) - {CLEAN}

    def origin(self, variant: int, offset: int) -> int:
        """The variant, or `CLEAN`, that holds this one's keys and values before `offset`."""
        while variant != CLEAN and self.starts[variant] >= offset:
            variant = self.parents[variant]
        return variant


@dataclass(eq=False)
class Plan:
    """Where each variant of a sweep begins and ends."""

    sweep: Sweep
    reads: list[int]
    stop: int
    starts: list[int]
    layer: int
    forks: Forks | None = None


@dataclass(eq=False)
class Input:
    """The sweeps that share a clean pass."""

    example: Example
    under: Intervention
    plans: list[Plan] = field(default_factory=list)

    @functools.cached_property
    def stop(self) -> int:
        return max(plan.stop for plan in self.plans)

    @functools.cached_property
    def reads(self) -> list[int]:
        """Those that some variant starts after, and so takes from the clean pass."""
        starts = ((plan, max(plan.starts)) for plan in self.plans)
        return sorted({read for plan, start in starts for read in plan.reads if read < start})

    @property
    def last_start(self) -> int:
        return max(max(plan.starts) for plan in self.plans)

    @property
    def clean_stop(self) -> int:
        """How much of it the clean pass needs."""
        if any(plan.layer or plan.forks for plan in self.plans):
            return self.stop
        return self.last_start

    @property
    def kept_variants(self) -> int:
        return sum(len(plan.forks.kept) for plan in self.plans if plan.forks)


def planned(model: ModelState, sweeps: Sequence[Sweep], times: int = 1) -> list[Input]:
    """For sweeps that are run so many `times` after one clean pass. With 0, there is none."""
    inputs: dict[Hashable, Input] = {}
    # Many sweeps are of one example, whose long key is then made and hashed once.
    keys, numbers = dict[int, int](), dict[Hashable, int]()
    cuts = not model.is_classifier and model.allows(Capability.PADDING)
    for sweep in sweeps:
        example = sweep.example
        every = (example.read_positions if sweep.site else example.predicting_positions).tolist()
        reads = every[sweep.targets] if sweep.at is None else list(sweep.at)
        least = example.n_prompt if model.has_encoder else 0
        stop = max(least, (reads or every)[-1] + 1)
        stop = stop if cuts else model.processor.input_length(example)
        plan = Plan(sweep, reads, stop, [0] * sweep.edits.variants, 0)
        shared = example.whole if _only_deletes(sweep) else example
        if id(shared) not in keys:
            keys[id(shared)] = numbers.setdefault(_input_key(shared), len(numbers))
        key = keys[id(shared)], sweep.under
        if key not in inputs:
            inputs[key] = Input(shared, sweep.under)
        inputs[key].plans.append(plan)
    for one in inputs.values():
        if times * sum(len(plan.starts) for plan in one.plans) > 1:
            _start_late(model, one, times)
            _fork(model, one)
    return list(inputs.values())


def _only_deletes(sweep: Sweep) -> bool:
    """Then it is a variant of the whole example, which starts at the first token that is gone."""
    return isinstance(sweep.example, Shortened) and not sweep.edits.edits and sweep.site is None


def _unmoved(example: Shortened) -> int:
    """How many of its first tokens are the whole example's. A foil's may follow its prompt."""
    moved = example.moved_to[: example.whole.n_prompt]
    return int((moved == torch.arange(len(moved))).cumprod(dim=0).sum())


def _input_key(example: Example) -> Hashable:
    """All that a pass under any edit can depend on."""
    if isinstance(example, Derived):
        moved = tuple(example.moved_to.tolist()) if isinstance(example, Shortened) else None
        return moved, tuple(example.tokens.tolist()), _input_key(example.whole)
    spans = tuple(example.spans.items())
    return tuple(example.tokens.tolist()), example.n_prompt, spans, example.counterfactual


def _start_late(model: ModelState, one: Input, times: int) -> None:
    """Start each variant at its first change, if that saves more than the clean pass costs."""
    layout, example = model.layout, one.example
    starts, layers = [], []
    for plan in one.plans:
        last = (plan.reads or [plan.stop - 1])[-1]
        own, layer = torch.full((len(plan.starts),), last), layout.n_layers - 1
        if isinstance(plan.sweep.example, Shortened) and _only_deletes(plan.sweep):
            own = own.clamp(max=_unmoved(plan.sweep.example))
        if (site := plan.sweep.site) is not None:  # The clean pass does not keep its values.
            own = own.clamp(max=0 if site.positions is not None else plan.reads[0])
            if site.positions is not None and not isinstance(example, Shortened):
                own += int(site.position_indices(example)[0])
            layer = site.first_layer(layout)
        for edit in plan.sweep.edits.edits:
            first = 0
            if isinstance(edit.site, Site) and not isinstance(example, Shortened):
                first = int(edit.site.position_indices(example.whole)[0])
            declared = torch.tensor(0) if edit.starts is None else edit.starts
            own = own.minimum(declared.clamp(min=first))
            layer = min(layer, edit.site.first_layer(layout))
        starts.append(own.tolist())
        layers.append(layer if plan.sweep.edits.edits else 0)
    if any(map(any, starts)) and not model.allows(Capability.PREFIX):
        starts = [plan.starts for plan in one.plans]
    if any(layers) and not model.allows(Capability.LAYERS):
        layers = [0] * len(layers)
    late = list(zip(one.plans, starts, layers, strict=True))
    saved = sum(
        start + (plan.stop - start) * layer / layout.n_layers
        for plan, own_starts, layer in late
        for start in own_starts
    )
    cost = one.stop if any(layers) else max(map(max, starts))
    if times * saved > _WORTH_A_CLEAN_PASS * cost:
        for plan, own_starts, layer in late:
            plan.starts, plan.layer = own_starts, layer


def _fork(model: ModelState, one: Input) -> None:
    for plan in one.plans:
        edits = plan.sweep.edits.edits
        if len(edits) != 1 or edits[0].changed is None or not plan.reads or plan.sweep.site:
            continue
        changed = edits[0].changed[:, : plan.reads[0]]
        last = plan.reads[-1]
        clean_starts = torch.as_tensor(edits[0].starts).clamp(max=last).tolist()
        forks = Forks.of(changed, clean_starts)
        saved = sum(forks.starts) - sum(plan.starts) - (0 if one.clean_stop else one.stop)
        is_worth_it = saved > _WORTH_FORKING * sum(plan.stop - start for start in plan.starts)
        size = 4 * (one.kept_variants + len(forks.kept)) * budget.cache_floats(model, one.stop)
        if is_worth_it and size <= budget.memory(model) and model.allows(Capability.PREFIX):
            plan.forks, plan.starts = forks, forks.starts


def _groups(model: ModelState, inputs: Sequence[Input]) -> list[list[int]]:
    """As many inputs as fit. Only their clean pass is padded, so padding is given no cost."""
    if len(inputs) == 1:
        return [[0]]
    rows = [
        budget.RowShape(0, 0, one.stop, max(len(plan.reads) for plan in one.plans), index)
        for index, one in enumerate(inputs)
    ]
    return budget.BatchSizer(model, "kept", max(one.kept_variants for one in inputs)).plan(rows)


class _Group:
    """Inputs that share one clean pass."""

    def __init__(self, model: ModelState, inputs: list[Input], grad: bool) -> None:
        self.model, self.grad = model, grad
        self.plans = [(one, plan) for one in inputs for plan in one.plans]
        self.sources: SourceActivations = {}
        self.clean_logits: dict[Input, Tensor] = {}
        self.late = [one for one in inputs if one.clean_stop]
        self.clean_rows = {one: row for row, one in enumerate(self.late)}
        self.kept_rows: dict[tuple[Plan, int], int] = {}
        """Where in the prefix a variant that others fork from is stored."""
        self.prefix: Cache = None
        self.residuals: dict[int, Tensor] = {}
        self.early_logits: dict[Input, Tensor] = {}

    def prepared(self, clean_from: ModelState | None) -> Self:
        self.sources = passes.with_sources(self.model, self._lasting_patches(), {})
        self.clean_logits = self._logits_to_compare(clean_from or self.model)
        if self.late:
            self._run_clean()
            self._make_room_for_forks()
        return self

    def run(self) -> dict[Sweep, Tensor]:
        n_layers, rows, owners = self.model.adapter.cfg.n_layers, [], []
        for index, (_, plan) in enumerate(self.plans):
            depth, reads = 1 - plan.layer / n_layers, len(plan.reads)
            rows += [
                budget.RowShape(depth, start, plan.stop, reads, index) for start in plan.starts
            ]
            owners += [(index, variant) for variant in range(len(plan.starts))]
        pieces = collections.defaultdict(list)
        batches = budget.BatchSizer(self.model, "backward" if self.grad else "forward").plan(rows)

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
            for edit in (self.model.intervention + sweep.under + sweep.edits).edits:
                if edit.source == "plain" or (edit.source and is_alone):
                    yield part, edit

    def _logits_to_compare(self, model: ModelState) -> dict[Input, Tensor]:
        wanted = {
            one: Sweep(plan.sweep.example, read=whole_logits, under=plan.sweep.under)
            for one, plan in self.plans
            if plan.sweep.read is None and plan.sweep.example.needs_clean_run
        }
        found = run(model, list(wanted.values()))
        return {one: logits[0] for one, logits in zip(wanted, found, strict=True)}

    def _run_clean(self) -> None:
        parts = [Part(one.example, one.clean_stop, one.reads, one.under) for one in self.late]
        if any(one.last_start for one in self.late):
            self.prefix = self.model.adapter.new_cache(len(parts))

        def keep(layer: int) -> Hook:
            def store(x: Tensor) -> None:
                self.residuals[layer] = x.clone()

            return Hook(hook_name("resid_pre", layer), store, first=True, watches=True)

        hooks = [keep(layer) for layer in {plan.layer for _, plan in self.plans} - {0}]
        batch = Batch(parts, cache=self.prefix, sources=self.sources)
        logits = passes.run(self.model, batch, hooks, counted=False)
        self.early_logits = dict(zip(self.late, batch.split(logits), strict=True))

    def _make_room_for_forks(self) -> None:
        rows = list(self.clean_rows.values())
        for one, plan in self.plans:
            for variant in plan.forks.kept if plan.forks else ():
                self.kept_rows[plan, variant] = len(rows)
                rows.append(self.clean_rows[one])
        if self.kept_rows:
            stop = max(one.clean_stop for one in self.late)
            self.prefix = self.model.adapter.cache_from(self.prefix, rows, stop, grows=True)

    def _keep(self, slots: list[int | None], cache: Cache) -> None:
        rows = torch.tensor([row for row, slot in enumerate(slots) if slot is not None])
        places = torch.tensor([slot for slot in slots if slot is not None])
        adapter = self.model.adapter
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
        outputs = passes.outputs(self.model, batch, keep_graph=self.grad)
        if is_kept:
            self._keep(slots, batch.cache)
        found = self._read(dict(zip(chosen, outputs, strict=True)))
        return [(index, variants, found[index]) for index, variants in chosen.items()]

    def _batch(self, chosen: dict[int, list[int]], is_kept: bool) -> Batch:
        adapter = self.model.adapter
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

    def _read(self, outputs: dict[int, Tensor]) -> dict[int, Tensor]:
        """Each plan's values, from its site's or from its logits."""
        found, unread = {}, {}
        for index, own in outputs.items():
            one, plan = self.plans[index]
            if (sweep := plan.sweep).site:
                found[index] = own
            elif sweep.read is not None:
                found[index] = sweep.read(self._with_early_logits(one, plan, own))
            else:
                logits, clean = self._with_early_logits(one, plan, own), self.clean_logits.get(one)
                unread[index] = Unread(sweep.example, logits, sweep.targets, clean)
        return found | dict(zip(unread, read_together([*unread.values()]), strict=True))

    def _with_early_logits(self, one: Input, plan: Plan, logits: Tensor) -> Tensor:
        """Logits from before the batch's first position are those of the clean pass."""
        if early := plan.reads[: len(plan.reads) - logits.shape[1]]:
            clean = self.early_logits[one][:, [one.reads.index(read) for read in early]]
            logits = torch.cat([clean.expand(len(logits), -1, -1), logits], dim=1)
        return logits


def _by_variant(pieces: list[tuple[Sequence[int], Tensor]]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0][1]
    variants = torch.tensor([variant for own, _ in pieces for variant in own])
    return torch.cat([values for _, values in pieces])[variants.argsort()]
