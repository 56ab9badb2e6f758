"""An attribution graph as text, with its edges in the margin."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.results import Rows, Subject, chosen_rows
from mechattr.core.units import text_of
from mechattr.methods.cage import Graph, node_name
from mechattr.support.errors import MechattrError
from mechattr.viz.caption import (
    Caption,
    earlier_settings,
    facts,
    listed,
    one_line,
    quoted,
    require,
    warning,
)
from mechattr.viz.page import View
from mechattr.viz.sheet import GREY, INK, WIDTH, Box, Sheet, tint, wrapped

_READING = (
    "p0, p1, … are the prompt's parts and g0, g1, … the output's. The bars show what the chosen "
    "line rests on: “direct” is the edge from each line, and “total” adds every path through the "
    "lines between. Dark arcs are direct, and light ones lead to those. Orange is positive, and "
    "blue negative."
)
_ARCS, _BAR = 130, 70


class _Line(NamedTuple):
    part: str
    name: str
    label: str
    text: str


def graph(graph: Graph, *, of: Rows = None, prune: float = 0.1) -> View:
    """A line for each node. Choosing one of the output shows what it rests on; `of` comes first.

    An edge is as thick as the share of the chosen node's credit that runs along it. Those below
    `prune` of the thickest are not drawn, but count in every figure.
    """
    require(graph, Graph)
    if not 0 <= prune <= 1:
        raise MechattrError(f"prune is a share of the thickest edge, from 0 to 1, not {prune}.")
    matrices = {"direct": graph.direct, "total": _totals(graph)}
    data: dict[str, Any] = {
        name: [[float(f"{x:.4g}") for x in row] for row in matrix.tolist()]
        for name, matrix in matrices.items()
    }
    start = chosen_rows(graph.base, of)[-1]
    findings = [_finding(graph, row) for row in range(len(graph.direct))]
    data |= {"start": start, "prune": prune, "findings": findings}
    data["lost"] = graph.lost.tolist() if graph.mode == "normalised" else None
    lines = [_line(graph, node) for node in range(len(graph.labels))]
    method = graph.attribution().method
    caption = Caption(
        "Which parts of the prompt does the model's output rest on?",
        facts(Subject(graph.base.origin, graph.example), prompt=False)
        | {"Method": method}
        | earlier_settings(graph.base),
        _READING,
        findings[start],
        [warning(method, _with_names(flag)) for flag in graph.flags],
    )
    draw = functools.partial(_draw, graph, lines, start, prune)
    return View.of(caption, "graph.html", {"data": data, "lines": lines}, draw)


def _totals(graph: Graph) -> Float[Tensor, "output node"]:
    return torch.cat([graph.total, graph.flow], dim=1)


def _with_names(flag: str) -> str:
    """A graph's rows are called g0, g1, ... here."""

    def named(rows: re.Match[str]) -> str:
        numbers = rows[1].split(", ")
        return f"the line{'s' * (len(numbers) > 1)} {listed([f'g{row}' for row in numbers])}"

    return re.sub(r"rows \[([\d, ]+)\]", named, flag)


def _finding(graph: Graph, row: int) -> str:
    def named(node: int) -> str:
        return f"{node_name(node, graph.n_prompt)} {quoted(graph.labels[node], 60)}"

    totals = graph.total[row]
    best = [at for at in totals.argsort(descending=True)[:2].tolist() if totals[at] > 0]
    sources = listed([f"{named(node)} ({totals[node]:.3g})" for node in best])
    rest = f"rests most on {sources}" if best else "gets no credit from the prompt"
    return f"Over all paths, {named(graph.n_prompt + row)} {rest}."


def _line(graph: Graph, node: int) -> _Line:
    label = graph.labels[node]
    text = text_of(graph.example, graph.base.columns.runs[graph.nodes[node]]).strip()
    return _Line(
        "Prompt" if node < graph.n_prompt else "Output",
        node_name(node, graph.n_prompt),
        label if label.strip() != text else "",
        text or one_line(label),
    )


def _draw(graph: Graph, lines: Sequence[_Line], row: int, prune: float, sheet: Sheet) -> None:
    chosen, columns = graph.n_prompt + row, {"direct": graph.direct, "total": _totals(graph)}
    limit = max(float(matrix[row].abs().max()) for matrix in columns.values()) or 1
    lefts, middles = (WIDTH - 2 * _BAR - 8, WIDTH - _BAR), []
    for left, name in zip(lefts, columns, strict=True):
        sheet.text(left, sheet.y + 11, name, 12, bold=True)
    for node, line in enumerate(lines):
        if node in (0, graph.n_prompt):
            sheet.text(_ARCS + 4, sheet.y + 11, line.part, 12, bold=True)
            sheet.y += 22
        parts = wrapped(f"{line.label} {line.text}".strip(), 12, lefts[0] - _ARCS - 44)
        height = 6 + 16 * len(parts)
        middles.append(middle := sheet.y + height / 2)
        ink = "white" if node == chosen else GREY if node > chosen else INK
        if node == chosen:
            sheet.box(Box(_ARCS, sheet.y, WIDTH - _ARCS, height), INK)
        sheet.text(_ARCS + 4, middle, line.name, 11, ink)
        for index, part in enumerate(parts):
            sheet.text(_ARCS + 36, sheet.y + 11 + 16 * index, part, 12, ink)
        for left, matrix in zip(lefts, columns.values(), strict=True) if node < chosen else ():
            weight = float(matrix[row, node])
            bar = Box(left, middle - 8, _BAR * abs(weight) / limit, 16)
            sheet.box(bar, tint(weight, abs(weight), most=0.6))
            sheet.text(left + 3, middle, f"{weight:.3f}", 11)
        sheet.y += height
    _draw_arcs(graph, row, prune, middles, sheet)


def _draw_arcs(graph: Graph, row: int, prune: float, ys: Sequence[float], sheet: Sheet) -> None:
    onward = torch.cat([graph.flow[row, :row], torch.ones(1)])
    carried = graph.direct[: row + 1] * onward[:, None]
    limit, first = float(carried.abs().max()), graph.n_prompt
    for to, source in ((carried != 0) & (carried.abs() >= prune * limit)).nonzero().tolist():
        weight, y0, y1 = float(carried[to, source]), ys[source], ys[first + to]
        x = _ARCS * (1 - 1.28 * math.sqrt((y1 - y0) / (ys[first + row] - ys[0])))
        sheet.add(
            "path",
            d=f"M{_ARCS} {y0}C{x:.0f} {y0} {x:.0f} {y1} {_ARCS} {y1}",
            fill="none",
            stroke=tint(weight, abs(weight), most=1),
            stroke_opacity=0.9 if to == row else 0.35,
            stroke_width=0.5 + 6 * abs(weight) / limit,
        )
