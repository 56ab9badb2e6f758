"""Hooks under which each destination reads a stream of its own.

The stream itself is left alone. Where a destination should read `x + shift`, the change that this
makes after its norm and its weights is added to its q, k, v or MLP input.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.adapters.adapter import Hook
from mechattr.core.edges import (
    BETWEEN_ENDS,
    Edges,
    Output,
    Rerouting,
    Stage,
    Wiring,
    in_pieces,
    require_additive,
)
from mechattr.core.site import Site
from mechattr.core.units import aligned
from mechattr.runtime.hooks import Batch, Placement, SourceActivations, source_run
from mechattr.runtime.state import ModelState
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen


def rerouting_hooks(
    model: ModelState,
    batch: Batch,
    groups: Sequence[list[Placement]],
    group: list[Placement],
    sources: SourceActivations,
    keep_graph: bool,
) -> list[Hook]:
    """Those of `group`, which is one of the batch's `groups`."""
    wiring = model.wiring()
    if not isinstance(group[0].edit.site, Edges):
        return _shifts(model, batch, wiring, group)
    others = [placement for other in groups if other is not group for placement in other]
    own_parts = {placement.part for placement in group}
    if any(isinstance(c.edit.site, Rerouting) and c.part in own_parts for c in others):
        raise MechattrError("A model runs one circuit at a time. Keep the edges of both in one.")
    is_in_doubt = model.has_user_hooks() or any(map(_may_cut_edges, others))
    return _Circuit(model, batch, wiring, group, sources, keep_graph).hooks(is_in_doubt)


def _may_cut_edges(placement: Placement) -> bool:
    site = placement.edit.site
    return not isinstance(site, Site) or site.is_raw or site.kind in BETWEEN_ENDS


def _reading(
    wiring: Wiring, stage: Stage, shift: Callable[[Tensor], Tensor], who: Tensor | None = None
) -> list[Hook]:
    """`shift` takes the stream, as [row, 1, pos, d_model], to what each destination reads, or all.

    `who` is a [row, pos, destination] mask of those that do read it.
    """
    if stage.kind == "logits":  # Nothing else reads this point.

        def replace(x: Tensor) -> Tensor:
            new = shift(widen(x)[:, None])[:, 0].to(x)
            return new if who is None else new.where(who.to(x.device), x)

        return [Hook(stage.stream, replace, last=True)]
    changes: dict[str, Tensor] = {}

    def prepare(x: Tensor) -> None:
        norm, stream = wiring.norm(stage), widen(x)[:, None]
        shifted, plain = (wiring.read(stage, norm(y)) for y in (shift(stream), stream))
        found = [new - old for new, old in zip(shifted, plain, strict=True)]
        if who is not None:
            masks = [who.to(x.device)]
            if stage.kind == "attention":
                masks = list(masks[0][..., None].split(wiring.graph.head_counts, dim=2))
            found = [change.where(mask, 0) for change, mask in zip(found, masks, strict=True)]
        changes.update(zip(stage.inputs, found, strict=True))

    def add(name: str, x: Tensor) -> Tensor:
        return (x + changes.pop(name)).to(x.dtype)

    adding = [Hook(name, functools.partial(add, name), first=True) for name in stage.inputs]
    return [Hook(stage.stream, prepare, last=True, watches=True), *adding]


def _shifts(model: ModelState, batch: Batch, wiring: Wiring, group: list[Placement]) -> list[Hook]:
    like, found = widen(model.adapter.embedding[:0]), []
    shape = (sum(batch.sizes), batch.stop - batch.offset)
    for number, name in group[0].edit.site.names(model.layout).items():
        stage = wiring.graph.stages[number]
        shift = like.new_zeros(*shape, wiring.graph.d_model)
        who = torch.zeros(*shape, len(stage.destinations), dtype=torch.bool)
        for placement in group:
            assert placement.edit.values is not None
            own, readers = placement.edit.values(placement.place(model, batch, name, number))
            shift[placement.rows, placement.columns], who[placement.rows, placement.columns] = (
                own.to(like),
                readers,
            )
        found += _reading(wiring, stage, functools.partial(_for_all, shift), who)
    return found


def _for_all(shift: Tensor, stream: Tensor) -> Tensor:
    return stream + shift[:, None].to(stream)


class _Circuit:
    """One pass, in which an edge that is not kept carries its source's counterfactual output.

    A destination reads the stream, plus every source's gap to its counterfactual, less the gaps
    of its kept edges. So a source with no kept edge is never widened on its own.
    """

    def __init__(
        self,
        model: ModelState,
        batch: Batch,
        wiring: Wiring,
        group: list[Placement],
        sources: SourceActivations,
        keep_graph: bool,
    ) -> None:
        self.wiring, like = wiring, widen(model.adapter.embedding[:0])
        n_rows, names = sum(batch.sizes), group[0].edit.site.names(model.layout).values()
        kept = like.new_zeros(n_rows, *wiring.graph.is_edge.shape)
        self.is_used = torch.zeros_like(wiring.graph.is_edge)
        picks, stored = torch.full((n_rows, batch.stop - batch.offset), -1), 0
        self.tables: dict[str, list[Tensor]] = {name: [] for name in names}
        for placement in group:
            positions = aligned(placement.part.example.whole)[placement.positions]
            run = source_run(model, placement.part, placement.edit)
            for name, table in self.tables.items():
                table.append(sources[run, name][0, positions])
            picks[placement.rows, placement.columns] = stored + torch.arange(len(positions))
            stored += len(positions)
            assert placement.edit.values is not None
            (mask,) = placement.edit.values(placement.place(model, batch, "", 0))
            mask = mask if keep_graph else mask.detach()
            kept[placement.rows] = mask.to(like)
            # An edge at 0 still has a gradient.
            self.is_used |= True if mask.requires_grad else (mask != 0).any(dim=0).cpu()
        self.kept, self.picks = kept, picks.to(like.device)
        self.gaps: list[Output] = []
        self.totals = {0: like.new_zeros(())}
        """The sum of the gaps of the first so many sources."""

    def hooks(self, is_in_doubt: bool) -> list[Hook]:
        graph = self.wiring.graph
        found = [
            Hook(name, functools.partial(self._keep_gap, name), last=True, watches=True)
            for name in graph.source_points
        ]
        if is_in_doubt:
            found.append(Hook(graph.stages[-1].stream, self._check, last=True, watches=True))
        for stage in graph.stages:
            found += _reading(self.wiring, stage, functools.partial(self._shift, stage))
        return found

    def _counterfactual(self, name: str, live: Tensor) -> Tensor:
        """Padding, and the rows of other edits, keep their live values."""
        picks = self.picks.to(live.device)
        other = torch.cat(self.tables[name]).to(live)[picks]
        return other.where((picks >= 0).view(*picks.shape, *[1] * (live.ndim - 2)), live)

    def _keep_gap(self, name: str, x: Tensor) -> None:
        live = self.wiring.output(name, x)
        gap = live.holding(self.wiring.output(name, self._counterfactual(name, x)).x - live.x)
        self.gaps.append(gap)
        self.totals[gap.sources.stop] = self.totals[gap.first].to(x.device) + gap.total()
        if len(self.totals) > 3:  # A parallel block's MLP reads the oldest of three.
            del self.totals[min(self.totals)]

    def _check(self, x: Tensor) -> None:
        stage = self.wiring.graph.stages[-1]
        require_additive(self.totals[stage.n_sources], self._counterfactual(stage.stream, x), x)

    def _shift(
        self, stage: Stage, stream: Float[Tensor, "row 1 pos d_model"]
    ) -> Float[Tensor, "row _destination pos d_model"]:
        read = (stream + self.totals[stage.n_sources][:, None].to(stream)).flatten(2)
        wanted = (self.is_used & self.wiring.graph.is_edge)[:, stage.columns].any(dim=1)
        size = sum(self.wiring.graph.head_counts)
        for sources, gaps in in_pieces(self.gaps, wanted, size, stream):
            kept = self.kept[:, sources, stage.columns].to(stream)
            read = torch.baddbmm(read, kept.mT, gaps.flatten(2).transpose(0, 1), alpha=-1)
        return read.unflatten(2, stream.shape[2:])
