"""The readouts of those rows of a batch that read a site, and not the logits."""

import collections
import functools

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.hooks import Hook
from mechattr.core.example import Shortened
from mechattr.core.site import Site
from mechattr.runtime.batch import Batch, Part
from mechattr.runtime.view import View
from mechattr.support.numerics import widen


class SiteReadouts:
    """Each is a sum over the site's layers, heads and features, after every edit."""

    def __init__(self, view: View, batch: Batch) -> None:
        self.parts = [part for part in batch.parts if part.site is not None]
        self.sizes = [len(part.variants) * len(part.reads or ()) for part in self.parts]
        self.terms: list[tuple[Tensor, Tensor]] = []
        cells, first = collections.defaultdict(list), 0
        for part, rows in zip(batch.parts, batch.rows, strict=True):
            if part.site is not None:
                cells[part.site].append(_cells(part, rows, batch.offset, first))
                first += len(part.variants) * len(part.reads or ())
        self.hooks = [
            Hook(name, functools.partial(self._see, site, torch.cat(own)), last=True, watches=True)
            for site, own in cells.items()
            for name in site.names(view.layout).values()
        ]

    def values(self) -> dict[Part, Float[Tensor, "variant read"]]:
        device = self.terms[-1][1].device
        slots = torch.cat([slots for slots, _ in self.terms]).to(device)
        terms = torch.cat([term.to(device) for _, term in self.terms])
        totals = terms.new_zeros(sum(self.sizes)).index_add(0, slots, terms).split(self.sizes)
        pairs = zip(self.parts, totals, strict=True)
        return {part: total.view(len(part.variants), -1) for part, total in pairs}

    def _see(self, site: Site, cells: Int[Tensor, "cell 3"], x: Tensor) -> None:
        rows, columns, slots = cells.T
        values = site.values(x[rows, columns][None])[0]
        self.terms.append((slots, widen(values).flatten(1).sum(dim=1)))


def _summed_positions(part: Part) -> list[int] | None:
    """Those that the part's site names and that still exist. None if it names none."""
    if part.site is None or part.site.positions is None:
        return None
    positions = part.site.position_indices(part.example.whole)
    if isinstance(part.example, Shortened):
        positions = part.example.moved_to[positions]
    return positions[positions >= 0].tolist()


def _cells(part: Part, rows: slice, offset: int, first_slot: int) -> Int[Tensor, "cell 3"]:
    """The row and the column of each term, and the number of the value that it counts for."""
    reads, summed = part.reads or (), _summed_positions(part)
    terms = list(enumerate(reads)) if summed is None else [(0, position) for position in summed]
    cells = [
        (row, position - offset, first_slot + number * len(reads) + read)
        for number, row in enumerate(range(rows.start, rows.stop))
        for read, position in terms
    ]
    return torch.tensor(cells, dtype=torch.long).view(-1, 3)
