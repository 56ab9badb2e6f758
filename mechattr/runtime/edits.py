"""From the edits of a batch's rows to hooks. What differs by row is laid out before the pass."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.adapters.hooks import Hook
from mechattr.core.address import NamedPoint
from mechattr.core.example import Example, Rival, Shortened
from mechattr.core.intervention import Edit, Place
from mechattr.core.site import Site, fit
from mechattr.runtime.batch import Batch, Part, Sources
from mechattr.runtime.view import View
from mechattr.support.errors import MechattrError


@dataclass(frozen=True, eq=False)
class Cells:
    """Where one edit acts in one part of a batch, or in several that are alike."""

    edit: Edit
    part: Part
    rows: slice
    positions: Int[Tensor, "pos"]
    """In the whole example."""
    order: Int[Tensor, "pos"]
    columns: Int[Tensor, "pos"]
    """The same positions in the pass."""

    @property
    def n_rows(self) -> int:
        return self.rows.stop - self.rows.start


class _Value(NamedTuple):
    """What `change` is handed is `table`, or with `picks` those of its rows, as one row."""

    table: Tensor
    picks: Tensor | None = None

    def like(self, x: Tensor) -> Tensor:
        value = self.table.to(x) if self.table.is_floating_point() else self.table.to(x.device)
        return value if self.picks is None else value[self.picks.to(x.device)][None]


def located(view: View, batch: Batch) -> list[list[Cells]]:
    """Each edit's cells, in the order in which the edits act. Those that can share a hook do."""
    joined: dict[Any, list[Cells]] = collections.defaultdict(list)
    for part, rows in zip(batch.parts, batch.rows, strict=True):
        for turn, edit in enumerate((*view.intervention.edits, *part.edits.edits)):
            positions, moved = _followed(edit, part.example)
            order = ((moved >= batch.offset) & (moved < part.stop)).nonzero()[:, 0]
            if len(order):
                cells = Cells(
                    edit, part, rows, positions[order], order, moved[order] - batch.offset
                )
                _add(joined[turn, edit.site, edit.change, edit.comes_first], cells)
    return [joined[key] for key in sorted(joined, key=lambda key: key[0])]


def _add(group: list[Cells], cells: Cells) -> None:
    """An edit of the model has one value for neighbouring parts of one example, so they merge."""
    last = group[-1] if group else None
    if (
        last is not None
        and last.edit is cells.edit
        and last.edit.variants is None
        and last.edit.source != "edited"
        and last.part.example is cells.part.example
        and last.part.stop == cells.part.stop
        and last.rows.stop == cells.rows.start
    ):
        group[-1] = dataclasses.replace(last, rows=slice(last.rows.start, cells.rows.stop))
    else:
        group.append(cells)


def source_edits(view: View, part: Part, edit: Edit) -> tuple[Edit, ...] | None:
    """Those under which an edit's counterfactual is run. It is never patched from itself."""
    if edit.source == "plain":
        return None
    every = (*view.intervention.edits, *part.edits.edits)
    return tuple(other for other in every if other.source is None and other.variants is None)


def hooks(
    view: View, batch: Batch, groups: Sequence[list[Cells]], sources: Sources, keep_graph: bool
) -> Iterator[Hook]:
    layout, device = view.adapter.layout, view.adapter.embedding.device
    for group in groups:
        edit = group[0].edit
        for layer, name in edit.site.names(layout).items():
            # Values of other shapes cannot be laid side by side.
            alike = collections.defaultdict(list)
            for cells in group:
                values = _values(view, batch, cells, name, layer, sources)
                values = [(value if keep_graph else value.detach()).to(device) for value in values]
                alike[tuple((v.shape[2:], v.dtype) for v in values)].append((cells, values))
            for members in alike.values():
                yield _hook(view, batch, NamedPoint(name, layout.points[name]), members)


def _followed(edit: Edit, example: Example) -> tuple[Int[Tensor, "pos"], Int[Tensor, "pos"]]:
    """The positions that the edit names, and where they are in this sequence: -1 if gone."""
    site = edit.site
    if not isinstance(site, Site):
        every = torch.arange(len(example.tokens))
        return every, every
    positions = site.position_indices(example.whole)
    if isinstance(example, Rival) and edit.of_tokens:
        return positions, positions.where(positions < example.n_prompt, -1)
    if not isinstance(example, Shortened):
        return positions, positions
    moved = example.moved_to[positions]
    if site.positions is None and example.has_stand_in:
        moved[0] = 0  # A site at every position also covers the BOS of an emptied prompt.
    return positions, moved


def _values(
    view: View, batch: Batch, cells: Cells, name: str, layer: int, sources: Sources
) -> Sequence[Tensor]:
    edit, part = cells.edit, cells.part
    if edit.values is None:
        return ()
    example, source = part.example.whole, None
    if edit.source is not None:
        source = sources.get((example.counterfactual, name, source_edits(view, part, edit)))
    place = Place(
        name=name,
        layer=layer,
        example=example,
        variants=torch.tensor(part.variants),
        positions=cells.positions,
        order=cells.order,
        keys=batch.stop,
        is_causal=not view.adapter.is_classifier,
        has_deletions=isinstance(part.example, Shortened),
        source=source,
    )
    return edit.values(place)


def _hook(
    view: View, batch: Batch, point: NamedPoint, members: list[tuple[Cells, list[Tensor]]]
) -> Hook:
    (first, own_values), *others = members
    edit, site, width = first.edit, first.edit.site, batch.stop - batch.offset
    values = _side_by_side(members) if others else [_Value(value) for value in own_values]

    def changed(old: Tensor) -> Tensor | None:
        new = edit.change(old, point, *(value.like(old) for value in values))
        return None if new is None else fit(new, old, point.name)

    if not isinstance(site, Site):
        return Hook(point.name, lambda x: edit.change(x, point), first=edit.comes_first)
    covers_all = (
        first.n_rows == sum(batch.sizes) and len(first.columns) == width and site.heads is None
    )
    index = None
    if not (covers_all or (site.is_raw and site.positions is None)):
        heads = None if site.heads is None else site.head_indices(view.adapter.layout)
        index = _index([cells for cells, _ in members], heads)

    def apply(x: Tensor) -> Tensor | None:
        if site.is_raw and site.positions is not None and x.shape[1] != width:
            raise MechattrError(
                f"{point.name} is {list(x.shape)}: its second axis is not positions."
            )
        old = site.by_position(x)
        new = changed(old if index is None else old[index])
        if new is None:
            return None
        if index is None:  # A copy, as the next hook may write in place, and `new` may be stored.
            return site.by_position(new).clone(memory_format=torch.contiguous_format)
        edited = x.clone()
        site.by_position(edited)[index] = new
        return edited

    return Hook(point.name, apply, first=edit.comes_first)


def _index(members: Sequence[Cells], heads: list[int] | None) -> tuple[Any, ...]:
    """Into [row, pos, head, ...]. One part gives [variant, pos, ...], several [1, cell, ...]."""
    rows: Any
    columns: Any
    if len(members) > 1:
        pairs = [
            torch.cartesian_prod(torch.arange(cells.rows.start, cells.rows.stop), cells.columns)
            for cells in members
        ]
        rows, columns = torch.cat(pairs).T[:, None]
        if heads is None:
            return rows, columns
        return rows[..., None], columns[..., None], torch.tensor(heads)
    rows, columns = members[0].rows, members[0].columns
    if bool((columns.diff() == 1).all()):
        columns = slice(int(columns[0]), int(columns[-1]) + 1)
    elif heads is not None:
        columns = columns[:, None]
    return (rows, columns) if heads is None else (rows, columns, torch.tensor(heads))


def _side_by_side(members: list[tuple[Cells, list[Tensor]]]) -> list[_Value]:
    """A value that variants or positions share is stored once, and repeated by the index."""
    joined = []
    for column in zip(*(values for _, values in members), strict=True):
        indices, stored = [], 0
        for (cells, _), value in zip(members, column, strict=True):
            own = stored + torch.arange(value.shape[:2].numel()).view(value.shape[:2])
            indices.append(own.expand(cells.n_rows, len(cells.columns)).flatten())
            stored += own.numel()
        table = torch.cat([value.flatten(0, 1) for value in column])
        joined.append(_Value(table, torch.cat(indices).to(table.device)))
    return joined
