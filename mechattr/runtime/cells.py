"""Which rows and positions of a batch each edit acts on."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.core.edges import Rerouting
from mechattr.core.example import Example, Rival, Shortened
from mechattr.core.intervention import Edit, Place
from mechattr.core.site import Site
from mechattr.runtime.batch import Batch, Part
from mechattr.runtime.recoding import owner_of
from mechattr.runtime.view import View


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
    run: int
    """The turn of the first in a run of edits of one dictionary, or else the edit's own."""

    @property
    def n_rows(self) -> int:
        return self.rows.stop - self.rows.start

    def place(
        self, view: View, batch: Batch, name: str, layer: int, source: Tensor | None = None
    ) -> Place:
        return Place(
            name=name,
            layer=layer,
            example=self.part.example.whole,
            variants=torch.tensor(self.part.variants),
            positions=self.positions,
            order=self.order,
            keys=batch.stop,
            is_causal=view.is_causal,
            has_deletions=isinstance(self.part.example, Shortened),
            source=source,
        )


def located(view: View, batch: Batch) -> list[list[Cells]]:
    """Each edit's cells, in the order in which the edits act. Those that can share a hook do."""
    joined: dict[Any, list[Cells]] = collections.defaultdict(list)
    for part, rows in zip(batch.parts, batch.rows, strict=True):
        edits = (*view.intervention.edits, *part.edits.edits)
        for turn, (edit, run) in enumerate(zip(edits, _runs(view, edits), strict=True)):
            positions, moved = _followed(edit, part.example)
            if _skips_first(view, edit):
                moved = moved.where(positions > 0, -1)
            order = ((moved >= batch.offset) & (moved < part.stop)).nonzero()[:, 0]
            if len(order):
                columns = moved[order] - batch.offset
                cells = Cells(edit, part, rows, positions[order], order, columns, run)
                _add(joined[run, turn, edit.site, edit.change, edit.comes_first], cells)
    return [joined[key] for key in sorted(joined, key=lambda key: key[:2])]


def _skips_first(view: View, edit: Edit) -> bool:
    """Steering adds the same wherever it acts, so it does not rest on the values there."""
    is_site = isinstance(edit.site, Site)
    return is_site and edit.kind != "steer" and cast(Site, edit.site).skips_first_position(view)


def _runs(view: View, edits: Sequence[Edit]) -> list[int]:
    """Edits with one owner are a run until something else edits their hook point."""
    layout, runs = view.layout, list(range(len(edits)))
    owners = [owner_of(edit) for edit in edits]
    latest: dict[object, int] = {}
    for turn, edit in enumerate(edits if any(owners) else ()):
        points = [layout.point(name) for name in edit.site.names(layout).values()]
        earlier = {runs[latest[point]] for point in points if point in latest}
        if owners[turn] and len(earlier) == 1 and owners[min(earlier)] == owners[turn]:
            runs[turn] = min(earlier)
        latest.update(dict.fromkeys(points, turn))
    return runs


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


def _followed(edit: Edit, example: Example) -> tuple[Int[Tensor, "pos"], Int[Tensor, "pos"]]:
    """The positions that the edit names, and where they are in this sequence: -1 if gone."""
    site = Site("embed") if isinstance(edit.site, Rerouting) else edit.site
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
