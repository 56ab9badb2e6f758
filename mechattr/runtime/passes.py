"""The one executor of passes, and the shortcuts inside a pass.

`trials.py` tries each shortcut on the model. Padding is in `budget.py`, the cached prefix in
`sweeps.py`, Grad-ELLM's single backward pass in `head_gradients.py`, fused attention and
checkpoints in `long_texts.py`, and plain modules in `adapters/wrappers.py`.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Cache, Hook, Undo
from mechattr.core.edges import Rerouting
from mechattr.core.edits import Capability, Edit, Intervention, Reach
from mechattr.core.example import Example, Shortened
from mechattr.core.site import EMBED, UNEMBED_INPUT, Site, hook_name, layer_of
from mechattr.runtime import budget, long_texts
from mechattr.runtime.hooks import (
    Batch,
    Part,
    Recoding,
    SourceActivations,
    SourceRun,
    hooks_for,
    located,
    source_run,
)
from mechattr.runtime.rerouting import rerouting_hooks
from mechattr.runtime.state import ModelState
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen


def run(
    model: ModelState,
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
    hooks = [*_edit_hooks(model, batch, keep_graph), *hooks]
    reads, trimming = batch.reads(), []
    if reads is not None:
        trimming = unembed_only_reads(model, reads)
        hooks += last_mlp_only_at_reads(model, reads, batch.stop - batch.offset, hooks)
    logits = _forward(model, batch, [*trimming, *hooks], rules, counted)
    return logits if reads is None or trimming else at_reads(logits, reads)


def _forward(
    model: ModelState,
    batch: Batch,
    hooks: Sequence[Hook],
    rules: AbstractContextManager[Any] | None,
    counted: bool,
) -> Any:
    """The model's logits, or None if a hook ends the pass."""
    adapter, fused = model.adapter, long_texts.fused_layers(model, batch, hooks)
    hooks = [hook for hook in hooks if not (hook.if_eager and layer_of(hook.name) in fused)]
    has_graph, n_eager = torch.is_grad_enabled(), model.layout.n_layers - len(fused)
    is_checkpointed = has_graph and long_texts.is_checkpointed(model, batch, len(fused))
    keeps_every_layer = has_graph and not is_checkpointed
    long_texts.require_room_to_run(model, batch, n_eager if keeps_every_layer else min(n_eager, 1))
    unwraps = model.allows(Capability.UNWRAPPED)
    takes_sdpa = unwraps and not has_graph and _may_round_otherwise(model, batch, hooks)

    def attach(undo: Undo) -> set[str]:
        silent = adapter.attach(hooks, batch.first_layer, undo)
        if fused:
            adapter.fuse(fused, undo)
        elif takes_sdpa:
            adapter.use_sdpa(undo)
        if unwraps:  # Gradient rules know a norm as the wrapper writes it out.
            adapter.unwrap(hooks, rules is not None, undo)
        return silent

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        with adapter.lock, Undo() as undo, undo:
            adapter.freeze(undo)
            attach(undo)
            with rules or contextlib.nullcontext():
                yield

    logits = None
    with adapter.lock, Undo() as undo, undo:
        silent = attach(undo)
        if is_checkpointed:
            adapter.checkpoint(again, undo)
        tokens = _fed(model, batch, counted)
        with rules or contextlib.nullcontext(), contextlib.suppress(Finished):
            logits = adapter.forward(tokens, batch.lengths, batch.n_prompts, batch.cache)
    _require_all_ran(silent)
    return logits


def _may_round_otherwise(model: ModelState, batch: Batch, hooks: Sequence[Hook]) -> bool:
    """In half precision only while decoding: passes that are subtracted must round alike."""
    is_decoding = batch.ids is not None and batch.offset > 0
    if model.dtype.itemsize < 4 and not is_decoding:
        return False
    return not long_texts.layers_of_patterns(model, [hook.name for hook in hooks])


def outputs(
    model: ModelState,
    batch: Batch,
    hooks: Sequence[Hook] = (),
    *,
    rules: AbstractContextManager[Any] | None = None,
    keep_graph: bool = False,
) -> list[Tensor]:
    """Each part's [variant, read, vocab] logits, or if it has a site its [variant, read] values."""
    if all(part.site is None for part in batch.parts):
        return batch.split(run(model, batch, hooks, rules=rules, keep_graph=keep_graph))
    sites = SiteReadouts(model, batch)
    needs_every_block = hooks or rules or model.reach > Reach.POSITION
    if len(sites.parts) == len(batch.parts) and not needs_every_block:
        _run_as_far_as(model, batch, sites.hooks, keep_graph)
        return list(sites.values().values())
    logits = run(model, batch, [*hooks, *sites.hooks], rules=rules, keep_graph=keep_graph)
    values = sites.values()
    pairs = zip(batch.parts, batch.split(logits), strict=True)
    return [values.get(part, own) for part, own in pairs]


def watch(
    model: ModelState,
    batch: Batch,
    names: Collection[str],
    see: Callable[[str, Tensor], object],
    first: bool = False,
    counted: bool = True,
) -> None:
    """Show `see` the activations at `names`, after every edit or `first`. It may not keep them."""

    def watcher(name: str) -> Hook:
        def call(x: Tensor) -> None:
            see(name, x)

        return Hook(name, call, first=first, watches=True)

    watchers = [watcher(name) for name in names]
    with torch.no_grad():
        if model.reach > Reach.POSITION or any(Site(name).is_raw for name in names):
            run(model, batch, watchers, counted=counted)
        else:
            _run_as_far_as(model, batch, watchers, keep_graph=False, counted=counted)


def _run_as_far_as(
    model: ModelState,
    batch: Batch,
    watchers: Sequence[Hook],
    keep_graph: bool,
    counted: bool = True,
) -> None:
    last = max(_depth(hook.name) for hook in watchers)
    hooks = [hook for hook in _edit_hooks(model, batch, keep_graph) if _depth(hook.name) <= last]
    model = model.without(Capability.CHECKPOINTS)  # The pass ends inside a block.
    _forward(model, batch, [*hooks, *watchers, finish_after(last)], None, counted)


def _require_all_ran(silent: set[str]) -> None:
    if silent:
        raise MechattrError(
            f"{', '.join(sorted(silent))} did not run in this pass. Some points need a switch, "
            "such as model.hooked.set_use_attn_result(True) for `result`."
        )


def record(
    model: ModelState, batch: Batch, names: Collection[str], first: bool = False
) -> dict[str, Tensor]:
    long_texts.require_room_to_keep(model, batch, names)
    found: dict[str, Tensor] = {}
    watch(model, batch, names, lambda name, x: found.update({name: x.clone()}), first)
    return {name: found[name] for name in names}


def prefix(
    model: ModelState, examples: Sequence[Example], stop: int, hooks: Sequence[Hook] = ()
) -> Cache:
    """The keys and values of the positions before `stop`, or None if there are none."""
    if not stop:
        return None
    cache = model.adapter.new_cache(len(examples))
    with torch.no_grad():
        run(model, Batch([Part(e, stop) for e in examples], cache=cache), hooks, counted=False)
    return cache


def whole(model: ModelState, examples: Iterable[Example]) -> Batch:
    """All the tokens of each example, with no logits."""
    return Batch([Part(example, model.processor.input_length(example)) for example in examples])


def with_sources(
    model: ModelState, wanted: Iterable[tuple[Part, Edit]], known: SourceActivations
) -> SourceActivations:
    """`known`, and whatever else these edits take from their examples' counterfactuals."""
    missing: dict[Any, dict[SourceRun, set[str]]] = collections.defaultdict(dict)
    for part, edit in wanted:
        if (source := source_run(model, part, edit)) is not None:
            for name in edit.site.names(model.layout).values():
                if (source, name) not in known:
                    missing[source.under, source.first].setdefault(source, set()).add(name)
    sources = dict(known) if missing else known
    for needs in missing.values():
        sources |= _sources(model, list(needs), set().union(*needs.values()))
    return sources


def _sources(model: ModelState, runs: Sequence[SourceRun], names: set[str]) -> SourceActivations:
    """The runs are under the same edits."""
    source_model, others = model.with_edits(Intervention(runs[0].under)), [r.example for r in runs]

    sources = {}
    for attempt in budget.example_batches(source_model, others, "kept"):
        with attempt as indices:
            batch = whole(model, (others[index] for index in indices))
            for name, x in record(source_model, batch, names, runs[0].first).items():
                for index, rows in zip(indices, batch.rows, strict=True):
                    sources[runs[index], name] = x[rows]
    return sources


def _edit_hooks(model: ModelState, batch: Batch, keep_graph: bool) -> list[Hook]:
    groups = located(model, batch)
    wanted = ((placement.part, placement.edit) for group in groups for placement in group)
    sources = with_sources(model, wanted, batch.sources)
    hooks: list[Hook] = []
    recodings: dict[object, Recoding] = {}
    for group in groups:
        if isinstance(group[0].edit.site, Rerouting):
            hooks += rerouting_hooks(model, batch, groups, group, sources, keep_graph)
        else:
            hooks += hooks_for(model, batch, group, sources, keep_graph, recodings)
    if not batch.first_layer:
        return hooks
    reached = (hook for hook in hooks if _depth(hook.name) >= batch.first_layer)
    return [*resume_at_layer(batch), *reached]


def _depth(name: str) -> int:
    """The layer of a known site's hook point, or -1 for the embedding."""
    layer = layer_of(name)
    assert layer is not None or name == EMBED
    return -1 if layer is None else layer


def _fed(model: ModelState, batch: Batch, counted: bool) -> Tensor:
    """The batch's ids, on the model's device."""
    adapter = model.adapter
    if counted:
        for part in batch.parts:
            adapter.usage.add("forward", part.example, len(part.variants), part.stop - batch.offset)
    # A copy, because ids made in inference mode cannot be saved for a backward pass.
    return batch.tokens().to(adapter.embedding.device, copy=True)


def at_reads(x: Tensor, reads: Int[Tensor, "row read"]) -> Tensor:
    return x[torch.arange(len(x))[:, None], reads]


def unembed_only_reads(model: ModelState, reads: Int[Tensor, "row read"]) -> list[Hook]:
    if not model.allows(Capability.UNEMBEDDING):
        return []
    return [Hook(UNEMBED_INPUT, lambda x: at_reads(x, reads), first=True)]


def last_mlp_only_at_reads(
    model: ModelState, reads: Int[Tensor, "row read"], width: int, others: Sequence[Hook]
) -> list[Hook]:
    """Run the last MLP only where it is read, unless one of the `others` hooks needs it all."""
    block = f"blocks.{model.adapter.cfg.n_layers - 1}."
    inside = (hook.name for hook in others if hook.name.startswith(block))
    is_needed = any(".attn." not in name and "resid_pre" not in name for name in inside)
    if is_needed or reads.shape[1] >= width or not model.allows(Capability.LAST_MLP):
        return []
    if not model.is_causal:
        return [Hook(block + "hook_resid_mid", lambda x: x[:, :1])]
    # Each position takes the output of a read there, or else a row of zeros that is added last.
    count = reads.shape[1]
    slots = torch.full((len(reads), width), count)
    slots.scatter_(1, reads, torch.arange(count).expand_as(reads))

    def spread(x: Tensor) -> Tensor:
        return at_reads(torch.nn.functional.pad(x, (0, 0, 0, 1)), slots)

    return [
        Hook(block + model.adapter.mlp_input, lambda x: at_reads(x, reads)),
        Hook(block + "hook_mlp_out", spread),
    ]


def resume_at_layer(batch: Batch) -> list[Hook]:
    """Feed the stored stream to the first block that runs. It needs `Capability.LAYERS`."""
    if (residual := batch.residual) is None:
        return []
    return [Hook(hook_name("resid_pre", batch.first_layer), lambda x: residual.to(x), first=True)]


class Finished(BaseException):
    """Ends a pass whose later blocks nobody reads. No library's `except Exception` may take it."""


def finish_after(layer: int) -> Hook:
    """Layer -1 is the embedding."""

    def finish(_: Tensor) -> None:
        raise Finished

    name = EMBED if layer < 0 else hook_name("resid_post", layer)
    return Hook(name, finish, last=True, watches=True)


class SiteReadouts:
    """Each is a sum over the site's layers, heads and features, after every edit."""

    def __init__(self, model: ModelState, batch: Batch) -> None:
        self.parts = [part for part in batch.parts if part.site is not None]
        self.sizes = [len(part.variants) * len(part.reads or ()) for part in self.parts]
        self.terms: dict[tuple[Site, str], tuple[Tensor, Tensor]] = {}
        cells, first = collections.defaultdict(list), 0
        for part, rows in zip(batch.parts, batch.rows, strict=True):
            if part.site is not None:
                cells[part.site].append(_terms_of(part, rows, batch.offset, first))
                first += len(part.variants) * len(part.reads or ())
        self.hooks = [
            Hook(
                name,
                functools.partial(self._see, site, name, torch.cat(own)),
                last=True,
                watches=True,
            )
            for site, own in cells.items()
            for name in site.names(model.layout).values()
        ]

    def values(self) -> dict[Part, Float[Tensor, "variant read"]]:
        seen = list(self.terms.values())
        device = seen[-1][1].device
        slots = torch.cat([slots for slots, _ in seen]).to(device)
        terms = torch.cat([term.to(device) for _, term in seen])
        totals = terms.new_zeros(sum(self.sizes)).index_add(0, slots, terms).split(self.sizes)
        pairs = zip(self.parts, totals, strict=True)
        return {part: total.view(len(part.variants), -1) for part, total in pairs}

    def _see(self, site: Site, name: str, cells: Int[Tensor, "cell 3"], x: Tensor) -> None:
        rows, columns, slots = cells.T
        values = site.values(x[rows, columns][None])[0]
        # The first, as a checkpointed block runs again.
        self.terms.setdefault((site, name), (slots, widen(values).flatten(1).sum(dim=1)))


def _summed_positions(part: Part) -> list[int] | None:
    """Those that the part's site names and that still exist. None if it names none."""
    if part.site is None or part.site.positions is None:
        return None
    positions = part.site.position_indices(part.example.whole)
    if isinstance(part.example, Shortened):
        positions = part.example.moved_to[positions]
    return positions[positions >= 0].tolist()


def _terms_of(part: Part, rows: slice, offset: int, first_slot: int) -> Int[Tensor, "cell 3"]:
    """The row and the column of each term, and the number of the value that it counts for."""
    reads, summed = part.reads or (), _summed_positions(part)
    terms = list(enumerate(reads)) if summed is None else [(0, position) for position in summed]
    cells = [
        (row, position - offset, first_slot + number * len(reads) + read)
        for number, row in enumerate(range(rows.start, rows.stop))
        for read, position in terms
    ]
    return torch.tensor(cells, dtype=torch.long).view(-1, 3)
