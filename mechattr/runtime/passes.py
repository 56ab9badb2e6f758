"""The one executor of passes."""

import collections
import contextlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.adapters.adapter import Cache
from mechattr.adapters.hooks import Hook
from mechattr.adapters.undo import Undo
from mechattr.core.example import Example
from mechattr.core.intervention import Edit, Intervention, Reach
from mechattr.core.site import EMBED, Site, layer_of
from mechattr.runtime import budget, edits, shortcuts
from mechattr.runtime.batch import Batch, Part, Sources
from mechattr.runtime.cells import located
from mechattr.runtime.site_readouts import SiteReadouts
from mechattr.runtime.sources import SourceRun, source_run
from mechattr.runtime.view import View
from mechattr.support.errors import MechattrError


def run(
    view: View,
    batch: Batch,
    hooks: Sequence[Hook] = (),
    *,
    rules: AbstractContextManager[Any] | None = None,
    keep_graph: bool = False,
    counted: bool = True,
) -> Float[Tensor, "_row _read vocab"]:
    """The logits at the positions read, under the view's edits, the parts' and then `hooks`.

    `rules` is a context for the model's own code. With `keep_graph`, gradients can flow into the
    edits' values. A pass is not `counted` if it is the first part of those that follow.
    """
    hooks = [*_edit_hooks(view, batch, keep_graph), *hooks]
    reads, trimming = batch.reads(), []
    if reads is not None:
        trimming = shortcuts.unembed_only_reads(view, reads)
        hooks += shortcuts.last_mlp_only_at_reads(view, reads, batch.stop - batch.offset, hooks)
    with view.adapter.lock, Undo() as undo, undo:
        silent = view.adapter.attach([*trimming, *hooks], batch.first_layer, undo)
        tokens = _fed(view, batch, counted)
        with rules or contextlib.nullcontext():
            logits = view.adapter.forward(tokens, batch.lengths, batch.cache)
    _require_all_ran(silent)
    return logits if reads is None or trimming else shortcuts.at_reads(logits, reads)


def outputs(
    view: View,
    batch: Batch,
    hooks: Sequence[Hook] = (),
    *,
    rules: AbstractContextManager[Any] | None = None,
    keep_graph: bool = False,
) -> list[Tensor]:
    """Each part's [variant, read, vocab] logits, or if it has a site its [variant, read] values."""
    if all(part.site is None for part in batch.parts):
        return batch.split(run(view, batch, hooks, rules=rules, keep_graph=keep_graph))
    sites = SiteReadouts(view, batch)
    needs_every_block = hooks or rules or view.reach > Reach.POSITION
    if len(sites.parts) == len(batch.parts) and not needs_every_block:
        _run_as_far_as(view, batch, sites.hooks, keep_graph)
        return list(sites.values().values())
    logits = run(view, batch, [*hooks, *sites.hooks], rules=rules, keep_graph=keep_graph)
    values = sites.values()
    pairs = zip(batch.parts, batch.split(logits), strict=True)
    return [values.get(part, own) for part, own in pairs]


def watch(
    view: View,
    batch: Batch,
    names: Collection[str],
    see: Callable[[str, Tensor], object],
    first: bool = False,
) -> None:
    """Show `see` the activations at `names`, after every edit or `first`. It may not keep them."""

    def watcher(name: str) -> Hook:
        def call(x: Tensor) -> None:
            see(name, x)

        return Hook(name, call, first=first, watches=True)

    watchers = [watcher(name) for name in names]
    with torch.no_grad():
        if view.reach > Reach.POSITION or any(Site(name).is_raw for name in names):
            run(view, batch, watchers)
        else:
            _run_as_far_as(view, batch, watchers, keep_graph=False)


def _run_as_far_as(view: View, batch: Batch, watchers: Sequence[Hook], keep_graph: bool) -> None:
    last = max(_depth(hook.name) for hook in watchers)
    hooks = [hook for hook in _edit_hooks(view, batch, keep_graph) if _depth(hook.name) <= last]
    hooks += [*watchers, shortcuts.finish_after(last)]
    with view.adapter.lock, Undo() as undo, undo:
        silent = view.adapter.attach(hooks, batch.first_layer, undo)
        with contextlib.suppress(shortcuts.Finished):
            view.adapter.forward(_fed(view, batch, counted=True), batch.lengths, batch.cache)
    _require_all_ran(silent)


def _require_all_ran(silent: set[str]) -> None:
    if silent:
        raise MechattrError(
            f"{', '.join(sorted(silent))} did not run in this pass. Some points need a switch, "
            "such as model.hooked.set_use_attn_result(True) for `result`."
        )


def record(
    view: View, batch: Batch, names: Collection[str], first: bool = False
) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    watch(view, batch, names, lambda name, x: found.update({name: x.clone()}), first)
    return {name: found[name] for name in names}


def prefix(view: View, examples: Sequence[Example], stop: int, hooks: Sequence[Hook] = ()) -> Cache:
    """The keys and values of the positions before `stop`, or None if there are none."""
    if not stop:
        return None
    cache = view.adapter.new_cache(len(examples))
    with torch.no_grad():
        run(view, Batch([Part(e, stop) for e in examples], cache=cache), hooks, counted=False)
    return cache


def whole(view: View, examples: Iterable[Example]) -> Batch:
    """All the tokens of each example, with no logits."""
    return Batch([Part(example, view.processor.input_length(example)) for example in examples])


def with_sources(view: View, wanted: Iterable[tuple[Part, Edit]], known: Sources) -> Sources:
    """`known`, and whatever else these edits take from their examples' counterfactuals."""
    missing: dict[Any, dict[SourceRun, set[str]]] = collections.defaultdict(dict)
    for part, edit in wanted:
        if (source := source_run(view, part, edit)) is not None:
            for name in edit.site.names(view.layout).values():
                if (source, name) not in known:
                    missing[source.under, source.first].setdefault(source, set()).add(name)
    sources = dict(known) if missing else known
    for needs in missing.values():
        sources |= _sources(view, list(needs), set().union(*needs.values()))
    return sources


def _sources(view: View, runs: Sequence[SourceRun], names: set[str]) -> Sources:
    """The runs are under the same edits."""
    source_view, others = view.with_edits(Intervention(runs[0].under)), [r.example for r in runs]

    sources = {}
    for attempt in budget.example_batches(source_view, others, "kept"):
        with attempt as indices:
            batch = whole(view, (others[index] for index in indices))
            for name, x in record(source_view, batch, names, runs[0].first).items():
                for index, rows in zip(indices, batch.rows, strict=True):
                    sources[runs[index], name] = x[rows]
    return sources


def _edit_hooks(view: View, batch: Batch, keep_graph: bool) -> list[Hook]:
    groups = located(view, batch)
    wanted = ((cells.part, cells.edit) for group in groups for cells in group)
    sources = with_sources(view, wanted, batch.sources)
    hooks = edits.hooks(view, batch, groups, sources, keep_graph)
    if not batch.first_layer:
        return list(hooks)
    reached = (hook for hook in hooks if _depth(hook.name) >= batch.first_layer)
    return [*shortcuts.resume_at_layer(batch), *reached]


def _depth(name: str) -> int:
    """For the point of a known site."""
    layer = layer_of(name)
    assert layer is not None or name == EMBED
    return -1 if layer is None else layer


def _fed(view: View, batch: Batch, counted: bool) -> Tensor:
    """The batch's ids, on the model's device."""
    adapter = view.adapter
    if counted:
        for part in batch.parts:
            adapter.usage.add("forward", part.example, len(part.variants), part.stop - batch.offset)
    # A copy, because ids made in inference mode cannot be saved for a backward pass.
    return batch.tokens().to(adapter.embedding.device, copy=True)
