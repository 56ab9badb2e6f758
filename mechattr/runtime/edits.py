"""From the edits of a batch's rows to hooks. What differs by row is laid out before the pass."""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from mechattr.adapters.hooks import Hook
from mechattr.core.address import NamedPoint
from mechattr.core.all_but import AllBut
from mechattr.core.edges import Rerouting
from mechattr.core.intervention import Edit
from mechattr.core.site import Site, fit
from mechattr.runtime import rerouting
from mechattr.runtime.batch import Batch, Sources
from mechattr.runtime.cells import Cells
from mechattr.runtime.recoding import Apply, Recoding, owner_of
from mechattr.runtime.sources import source_run
from mechattr.runtime.view import View
from mechattr.support.errors import MechattrError


class _Value(NamedTuple):
    """What `change` is handed is `table`, or with `picks` those of its rows, as one row."""

    table: Tensor
    picks: Tensor | None = None

    def like(self, x: Tensor) -> Tensor:
        value = self.table.to(x) if self.table.is_floating_point() else self.table.to(x.device)
        return value if self.picks is None else value[self.picks.to(x.device)][None]


def hooks(
    view: View, batch: Batch, groups: Sequence[list[Cells]], sources: Sources, keep_graph: bool
) -> Iterator[Hook]:
    layout, device = view.layout, view.adapter.embedding.device
    recodings: dict[object, Recoding] = {}
    for group in groups:
        edit, site = group[0].edit, group[0].edit.site
        if isinstance(site, Rerouting):
            yield from rerouting.hooks(view, batch, groups, group, sources, keep_graph)
            continue
        # A patch that comes first still follows the taps, so no gradient passes through it.
        order = {"first": edit.comes_first, "last": edit.comes_first and edit.source is not None}
        for layer, name in site.names(layout).items():
            point = NamedPoint(name, layout.points[name])
            if not isinstance(site, Site):
                whole = functools.partial(_change_whole, edit, point)
                yield Hook(name, whole, first=edit.comes_first)
                continue
            # Values of other shapes cannot be laid side by side.
            alike = collections.defaultdict(list)
            for cells in group:
                values = _values(view, batch, cells, name, layer, sources)
                values = [_on(device, value if keep_graph else value.detach()) for value in values]
                alike[tuple((v.shape[2:], v.dtype) for v in values)].append((cells, values))
            steps = [_step(view, batch, point, members) for members in alike.values()]
            if site.basis is None:
                features = site.features and torch.tensor(site.feature_indices(layout)).to(device)
                for step in steps:
                    yield Hook(name, functools.partial(step, features=features), **order)
                continue
            key = name, group[0].run, owner_of(edit)
            if key not in recodings:
                recodings[key] = Recoding(layout)
                yield Hook(name, recodings[key], **order)
            recodings[key].add(site, steps)


def _on(device: torch.device, value: Tensor) -> Tensor:
    has_no_room = device.type == "mps" and value.dtype == torch.float64
    return (value.float() if has_no_room else value).to(device)


def _change_whole(edit: Edit, point: NamedPoint, x: Tensor) -> Tensor | None:
    return edit.change(x, point)


def _values(
    view: View, batch: Batch, cells: Cells, name: str, layer: int, sources: Sources
) -> Sequence[Tensor]:
    edit, part = cells.edit, cells.part
    values: list[Tensor] = []
    if edit.values is not None:
        run = source_run(view, part, edit)
        source = None if run is None else sources[run, name]
        values += edit.values(cells.place(view, batch, name, layer, source))
    if isinstance(edit.site, AllBut):
        spared = edit.site.is_spared(view.layout, layer, part.example.whole)
        values.append(spared[None, cells.positions])
    return values


def _step(
    view: View, batch: Batch, point: NamedPoint, members: list[tuple[Cells, list[Tensor]]]
) -> Apply:
    (first, own_values), *others = members
    edit, site, width = first.edit, first.edit.site, batch.stop - batch.offset
    assert isinstance(site, Site)
    values = _side_by_side(members) if others else [_Value(value) for value in own_values]

    def changed(whole: Tensor, features: Tensor | None) -> Tensor | None:
        features = None if features is None else features.to(whole.device)
        old = whole if features is None else whole[..., features]
        given = [value.like(old) for value in values]
        spared = given.pop() if isinstance(site, AllBut) else None
        new = edit.change(old, point, *given)
        if new is None:
            return None
        new = fit(new, old, point.name)
        if spared is not None:
            new = torch.where(spared, old, new)
        return new if features is None else whole.index_copy(-1, features, new)

    covers_all = (
        first.n_rows == sum(batch.sizes) and len(first.columns) == width and site.heads is None
    )
    index = None
    if not (covers_all or (site.is_raw and site.positions is None)):
        heads = None if site.heads is None else site.head_indices(view.layout)
        index = _index([cells for cells, _ in members], heads)

    def applied(x: Tensor, features: Tensor | None) -> Tensor | None:
        if site.is_raw and site.positions is not None and x.shape[1] != width:
            raise MechattrError(
                f"{point.name} is {list(x.shape)}: its second axis is not positions."
            )
        old = site.by_position(x)
        new = changed(old if index is None else old[index], features)
        if new is None:
            return None
        if index is None:  # A copy, as the next hook may write in place, and `new` may be stored.
            return site.by_position(new).clone(memory_format=torch.contiguous_format)
        edited = x.clone()
        site.by_position(edited)[index] = new
        return edited

    def within_the_mask(x: Tensor, features: Tensor | None) -> Tensor | None:
        if (edited := applied(x, features)) is None:
            return None
        seen = _keys_seen(view, batch).to(x.device)
        is_hidden = torch.arange(x.shape[-1], device=x.device) >= seen
        if edit.kind == "function" and (is_hidden & (edited != x)).any():
            # It may have counted the hidden keys too, so each query is shown its own alone.
            for count in seen.unique().tolist():
                own = cast(Tensor, applied(x[..., :count], features))
                edited = torch.cat([own, x[..., count:]], dim=-1).where(seen == count, edited)
        if site.kind == "attn_scores":  # A sliding window hides more.
            is_hidden = is_hidden | (x < torch.finfo(x.dtype).min / 2)
        return x.where(is_hidden, edited)

    return within_the_mask if site.has_keys and edit.keeps_mask else applied


def _keys_seen(view: View, batch: Batch) -> Tensor:
    """How many of the first keys each query sees. It broadcasts to [row, head, query, key]."""
    if view.is_causal:
        return torch.arange(batch.offset + 1, batch.stop + 1)[:, None]
    return torch.tensor(batch.lengths)[:, None, None, None]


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
