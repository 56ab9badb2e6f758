"""A sweep, and the position and layer at which each of its variants can start."""

import collections
import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from mechattr.core.example import Derived, Example, Shortened
from mechattr.core.intervention import Capability
from mechattr.core.site import Site
from mechattr.core.sweeps import Sweep
from mechattr.runtime import budget
from mechattr.runtime.forks import Forks
from mechattr.runtime.view import View

_WORTH_A_CLEAN_PASS = 1.5
"""The least that it must save, as a multiple of its own cost."""
_WORTH_FORKING = 0.15
"""The least share of a sweep's positions that forks must save."""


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

    plans: list[Plan] = field(default_factory=list)

    @property
    def sweep(self) -> Sweep:
        return self.plans[0].sweep

    @functools.cached_property
    def stop(self) -> int:
        return max(plan.stop for plan in self.plans)

    @functools.cached_property
    def reads(self) -> list[int]:
        return sorted({read for plan in self.plans for read in plan.reads})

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


def planned(view: View, sweeps: Sequence[Sweep], grad: bool) -> list[Input]:
    inputs: dict[Hashable, Input] = collections.defaultdict(Input)
    cuts = not view.is_classifier and view.allows(Capability.PADDING)
    for sweep in sweeps:
        example = sweep.example
        every = (example.read_positions if sweep.site else example.predicting_positions).tolist()
        reads = every[sweep.targets] if sweep.at is None else list(sweep.at)
        stop = view.processor.input_length(example)
        last = (reads or every)[-1]
        plan = Plan(sweep, reads, last + 1 if cuts else stop, [0] * sweep.edits.variants, 0)
        inputs[_input_key(example), sweep.under].plans.append(plan)
    for one in inputs.values():
        # A clean pass has no graph, so it would cut off the gradient of the view's edits.
        if not grad and sum(len(plan.starts) for plan in one.plans) > 1:
            _start_late(view, one)
            _fork(view, one)
    return list(inputs.values())


def _input_key(example: Example) -> Hashable:
    """All that a pass under any edit can depend on."""
    if isinstance(example, Derived):
        moved = tuple(example.moved_to.tolist()) if isinstance(example, Shortened) else None
        return moved, tuple(example.tokens.tolist()), _input_key(example.whole)
    spans = tuple(example.spans.items())
    return tuple(example.tokens.tolist()), example.n_prompt, spans, example.counterfactual


def _start_late(view: View, one: Input) -> None:
    """Start each variant at its first change, if that saves more than the clean pass costs."""
    layout, example = view.layout, one.sweep.example
    starts, layers = [], []
    for plan in one.plans:
        last = (plan.reads or [plan.stop - 1])[-1]
        own, layer = torch.full((len(plan.starts),), last), layout.n_layers - 1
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
    if any(map(any, starts)) and not view.allows(Capability.PREFIX):
        starts = [plan.starts for plan in one.plans]
    if any(layers) and not view.allows(Capability.LAYERS):
        layers = [0] * len(layers)
    late = list(zip(one.plans, starts, layers, strict=True))
    saved = sum(
        start + (plan.stop - start) * layer / layout.n_layers
        for plan, own_starts, layer in late
        for start in own_starts
    )
    cost = one.stop if any(layers) else max(map(max, starts))
    if saved > _WORTH_A_CLEAN_PASS * cost:
        for plan, own_starts, layer in late:
            plan.starts, plan.layer = own_starts, layer


def _fork(view: View, one: Input) -> None:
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
        size = 4 * (one.kept_variants + len(forks.kept)) * budget.cache_floats(view, one.stop)
        if is_worth_it and size <= budget.memory(view) and view.allows(Capability.PREFIX):
            plan.forks, plan.starts = forks, forks.starts
