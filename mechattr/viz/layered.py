"""Places the boxes of a graph in rows, and routes its edges between them (Sugiyama et al. 1981).

An edge that passes a row takes a narrow slot of its own there, so that it runs under no box.
"""

import collections
import itertools
import statistics
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

_SLOT, _GAP, _SWEEPS = 2, 12, 12


class Layout(NamedTuple):
    centres: dict[str, float]
    routes: list[list[float]]
    """For each edge, where it crosses the rows between its ends, from the source on."""
    width: float


def layered(
    rows: Sequence[Sequence[str]], widths: Mapping[str, float], edges: Sequence[tuple[str, str]]
) -> Layout:
    """Each edge goes from an earlier row to a later one."""
    row_of = {node: number for number, row in enumerate(rows) for node in row}
    slots: list[list[Hashable]] = [list(row) for row in rows]
    neighbours, chains = collections.defaultdict[Hashable, list[Hashable]](list), []
    for number, (source, end) in enumerate(edges):
        chains.append([(number, row) for row in range(row_of[source] + 1, row_of[end])])
        for slot in chains[-1]:
            slots[slot[1]].append(slot)
        for a, b in itertools.pairwise([source, *chains[-1], end]):
            neighbours[a].append(b)
            neighbours[b].append(a)
    sizes = {one: _GAP + widths.get(str(one), _SLOT) for row in slots for one in row}
    x = {one: at for row in slots for one, at in _packed(row, dict.fromkeys(row, 0), sizes).items()}
    for sweep in range(_SWEEPS):
        for row in slots[:: -1 if sweep % 2 else 1]:
            wanted = {one: statistics.fmean(x[n] for n in neighbours[one] or [one]) for one in row}
            row.sort(key=wanted.__getitem__)
            x |= _packed(row, wanted, sizes)
    left = min(x[one] - sizes[one] / 2 for one in x)
    return Layout(
        {node: x[node] - left for node in row_of},
        [[x[slot] - left for slot in chain] for chain in chains],
        max(x[one] + sizes[one] / 2 for one in x) - left,
    )


def _packed(
    row: Sequence[Hashable], wanted: Mapping[Hashable, float], sizes: Mapping[Hashable, float]
) -> dict[Hashable, float]:
    """As near to where each is wanted as they can be, in this order and with no overlap."""
    own = np.array([sizes[one] for one in row])
    tight = own.cumsum() - own / 2
    shifts = isotonic_regression(np.array([wanted[one] for one in row]) - tight).x
    return dict(zip(row, (tight + shifts).tolist(), strict=True))
