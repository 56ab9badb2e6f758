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
from mechattr.methods.cage import NO_PATHS, Graph
from mechattr.methods.rollouts import Rollouts, Step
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
from mechattr.viz.sheet import GREY, INK, RULE, WIDTH, Box, Sheet, tint, wrapped

_BARS = "The bars show what the chosen line rests on. Orange is positive, and blue negative."
_PATHS = (
    " “direct” is the edge from each line, and “total” adds every path through the lines between. "
    "Dark arcs are direct, and light ones lead to those."
)
_ROLLOUTS = " Under a line is how writing it changed the share of rollouts that reach this answer."
_ARCS, _BAR = 130, 70


class _Line(NamedTuple):
    part: str
    label: str
    text: str
    is_shown: bool
    steers: str
    """What rollouts found, if there were any."""
    colour: str


def graph(
    graph: Graph, *, of: Rows = None, prune: float = 0.1, rollouts: Rollouts | None = None
) -> View:
    """A line for each node. Choosing one of the output shows what it rests on; `of` comes first.

    An edge is as thick as the share of the chosen node's credit that runs along it. Those below
    `prune` of the thickest are not drawn, but count in every figure. `rollouts` adds which lines
    steer what is written after them.
    """
    require(graph, Graph)
    if not 0 <= prune <= 1:
        raise MechattrError(f"prune is a share of the thickest edge, from 0 to 1, not {prune}.")
    data: dict[str, Any] = {
        name: [[float(f"{x:.4g}") for x in row] for row in matrix.tolist()]
        for name, matrix in {"direct": graph.direct, "total": _totals(graph)}.items()
    }
    start, has_paths = chosen_rows(graph.base, of)[-1], bool(graph.flow.any())
    findings = [_finding(graph, row) for row in range(len(graph.direct))]
    data |= {"start": start, "prune": prune, "findings": findings, "figures": _figures(graph)}
    data["lost"] = graph.lost.tolist() if graph.mode == "normalised" else None
    steps = _steps(graph, rollouts)
    lines = [_line(graph, node, start, steps.get(node)) for node in range(len(graph.labels))]
    method = graph.attribution().method if has_paths else graph.method
    caption = Caption(
        "Which parts of the prompt does the model's output rest on?",
        facts(Subject(graph.base.origin, graph.example), prompt=False)
        | {"Method": method}
        | earlier_settings(graph.base),
        _BARS + _PATHS * has_paths + _ROLLOUTS * bool(steps),
        findings[start],
        # With one column, the page itself shows that there are no paths.
        [warning(method, _quoting(graph, flag)) for flag in graph.flags if flag not in NO_PATHS],
    )
    draw = functools.partial(_draw, graph, lines, start, prune)
    content = {"data": data, "lines": lines, "has_paths": has_paths}
    return View.of(caption, "graph.html", content, draw)


def _totals(graph: Graph) -> Float[Tensor, "output node"]:
    return torch.cat([graph.total, graph.flow], dim=1)


def _figures(graph: Graph) -> list[list[list[str]]]:
    """[column][row][node]. A node that the method gave no score at all has none here."""
    is_scored = graph.raw.any(dim=0).tolist()
    return [
        [
            [_figure(graph, x) if own else "–" for x, own in zip(row, is_scored, strict=True)]
            for row in matrix.tolist()
        ]
        for matrix in (graph.direct, _totals(graph))
    ]


def _figure(graph: Graph, weight: float) -> str:
    return f"{weight:.3f}" if graph.mode == "normalised" else f"{weight:.3g}"


def _quoting(graph: Graph, flag: str) -> str:
    """A page has no numbers for its rows."""

    def named(rows: re.Match[str]) -> str:
        own = [quoted(graph.labels[graph.n_prompt + int(row)]) for row in rows[1].split(", ")]
        return f"the line{'s' * (len(own) > 1)} {listed(own)}"

    return re.sub(r"rows \[([\d, ]+)\]", named, flag)


def _finding(graph: Graph, row: int) -> str:
    def named(node: int) -> str:
        return f"{quoted(graph.labels[node], 60)} ({_figure(graph, float(totals[node]))})"

    totals, n = _totals(graph)[row], graph.n_prompt
    best = [at for at in totals[:n].argsort(descending=True)[:2].tolist() if totals[at] > 0]
    line = quoted(graph.labels[n + row], 60)
    if not best:
        return f"{line} gets no credit from the prompt."
    finding = f"Of the prompt, {line} rests most on {listed(list(map(named, best)))}"
    if row and totals[n:].max() > 0:
        finding += f"; of the earlier output, on {named(n + int(totals[n:].argmax()))}"
    return f"{finding}."


def _steps(graph: Graph, rollouts: Rollouts | None) -> dict[int, Step]:
    if rollouts is None:
        return {}
    require(rollouts, Rollouts, "Give the result of ma.rollouts.")
    nodes = {graph.base.columns.runs[unit]: node for node, unit in enumerate(graph.nodes)}
    is_alike = rollouts.example.tokens.equal(graph.example.tokens)
    if not is_alike or any(step.positions not in nodes for step in rollouts.steps):
        raise MechattrError("Give the graph and the rollouts the same example and `units`.")
    return {nodes[step.positions]: step for step in rollouts.steps}


def _line(graph: Graph, node: int, start: int, step: Step | None) -> _Line:
    label, run = graph.labels[node], graph.base.columns.runs[graph.nodes[node]]
    text = text_of(graph.example, run).strip()
    is_end_mark = node == len(graph.labels) - 1 and bool(graph.example.special[slice(*run)].all())
    return _Line(
        "Prompt" if node < graph.n_prompt else "Output",
        label if label.strip() != text else "",
        text or one_line(label),
        not is_end_mark or node == graph.n_prompt + start,
        str(step or ""),
        tint(step.change, abs(step.change), most=1) if step and step.outcome == "steers" else RULE,
    )


def _draw(graph: Graph, lines: Sequence[_Line], row: int, prune: float, sheet: Sheet) -> None:
    chosen, columns = graph.n_prompt + row, {"direct": graph.direct, "total": _totals(graph)}
    columns = columns if graph.flow.any() else {"credit": graph.direct}
    limit = max(float(matrix[row].abs().max()) for matrix in columns.values()) or 1
    lefts, middles = (WIDTH - 2 * _BAR - 8, WIDTH - _BAR)[-len(columns) :], []
    bars = list(zip(lefts, columns.values(), _figures(graph), strict=False))
    for left, name in zip(lefts, columns, strict=True):
        sheet.text(left, sheet.y + 11, name, 12, bold=True)
    for node, line in enumerate(one for one in lines if one.is_shown):
        if node in (0, graph.n_prompt):
            sheet.text(_ARCS + 4, sheet.y + 11, line.part, 12, bold=True)
            sheet.y += 22
        parts = wrapped(f"{line.label} {line.text}".strip(), 12, lefts[0] - _ARCS - 12)
        height = 6 + 16 * len(parts)
        middles.append(middle := sheet.y + height / 2)
        ink = "white" if node == chosen else GREY if node > chosen else INK
        if node == chosen:
            sheet.box(Box(_ARCS, sheet.y, WIDTH - _ARCS, height), INK)
        for index, part in enumerate(parts):
            sheet.text(_ARCS + 4, sheet.y + 11 + 16 * index, part, 12, ink)
        for left, matrix, figures in bars if node < chosen else ():
            weight = float(matrix[row, node])
            bar = Box(left, middle - 8, _BAR * abs(weight) / limit, 16)
            sheet.box(bar, tint(weight, abs(weight), most=0.6))
            sheet.text(left + 3, middle, figures[row][node], 11)
        sheet.y += height
        if line.steers:
            sheet.box(Box(_ARCS + 4, sheet.y, 4, 14), line.colour)
            sheet.text(_ARCS + 14, sheet.y + 7, line.steers, 11, GREY)
            sheet.y += 18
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
