"""A circuit drawn by layers, and its faithfulness."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit
from mechattr.circuits.faithfulness import Faithfulness
from mechattr.core.edges import INPUT, LOGITS, EdgeGraph, in_words
from mechattr.core.results import UNKNOWN, Subject
from mechattr.core.site import Site
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.intervals import Estimate
from mechattr.viz.caption import Caption, aim_of, facts, one_line, require
from mechattr.viz.charts import panels_figure
from mechattr.viz.layered import layered
from mechattr.viz.page import View
from mechattr.viz.sheet import GREY, LINES, Box, Sheet, width_of

_BETWEEN_ROWS, _RANKED = 24, 8
_INPUTS = {
    "q": "into a query",
    "k": "into a key",
    "v": "into a value",
    "": "into an MLP or the logits",
}
_COLOURS = {"q": "#CC79A7", "k": "#009E73", "v": "#0072B2", "": "#555555"}
_GROUNDS = ("#fbd9a5", "#bfe0f5", "#b8e6d6", "#eecbdf", "#f7f3a8", "#f2c2a0", "#dddddd", "#d5cdf2")
_RANKINGS = {"absolute": "by absolute score", "signed": "by signed score", "random": "random"}
Head = str | Site


class _Edge(NamedTuple):
    source: str
    node: str
    destination: str
    score: float


class _Node(NamedTuple):
    label: str
    span: str
    ground: str


def circuit(
    circuit: Circuit,
    *,
    most: int = 40,
    names: Mapping[Head, str] | None = None,
    groups: Mapping[str, Iterable[Head]] | None = None,
) -> View:
    """The `most` strongest edges, from the input at the bottom to the logits, and the top nodes.

    `names` labels heads, as in `{"9.9": "name mover"}`, and `groups` colours them, as in
    `{"Induction": ["5.5", "6.9"]}`. If the examples had spans, each box says where it acts.
    """
    require(circuit, Circuit, "Use scores.top(n).")
    if most < 1:
        raise MechattrError(f"`most` is a number of edges, from 1 up, not {most}.")
    graph, ranking = circuit.graph, circuit.scores
    scores = circuit.mask.detach().cpu().float() if ranking is None else ranking.scores
    order = scores.abs().where(circuit.is_kept, -1).argsort(descending=True, stable=True)
    edges = list(_edges(graph, order[: min(most, len(circuit))].tolist(), scores))
    grounds = dict(zip(groups or {}, itertools.cycle(_GROUNDS)))
    nodes = _nodes(circuit, names or {}, groups or {}, grounds)
    subject, method, tables = UNKNOWN, {}, []
    finding = f"The circuit has {len(circuit):,} of the model's {len(circuit.mask):,} edges"
    if ranking is not None:
        subject = Subject(ranking.origin, ranking.example, len(ranking.found_on))
        method, tables = {"Method": ranking.method}, _tables(circuit, nodes, edges, scores)
        finding += "".join(f", and the strongest is {_told(edge)}" for edge in edges[:1])
    shown = "All its edges" if len(circuit) <= most else f"Its {most} strongest edges"
    caption = Caption(
        f"Which heads and MLPs score highest for {aim_of(subject)}?",
        facts(subject) | method,
        f"{shown} are drawn, from the input at the bottom to the logits at the top, each as thick "
        "as its score. 9.6 is head 6 of layer 9.",
        f"{finding}.",
    )
    draw = functools.partial(_draw, nodes, edges, grounds)
    draw(sheet := Sheet())
    return View.of(caption, "circuit.html", {"svg": sheet.svg(), "tables": tables}, draw)


def _edges(graph: EdgeGraph, drawn: list[int], scores: Float[Tensor, "edge"]) -> Iterator[_Edge]:
    """A shared key or value goes into those of its heads that write something, or its first."""
    writers = set(graph.ends[drawn, 0].tolist())
    for edge in drawn:
        source, end = graph.ends[edge].tolist()
        readers = graph.feeds[end].nonzero()[:, 0].tolist()
        shown = [reader for reader in readers if reader in writers] or readers[:1]
        for node in [graph.sources[reader] for reader in shown] or [LOGITS]:
            yield _Edge(graph.sources[source], node, graph.destinations[end], float(scores[edge]))


def _told(edge: _Edge) -> str:
    return f"from {in_words(edge.source)} to {in_words(edge.destination)} ({edge.score:.3g})"


def _short(node: str) -> str:
    return in_words(node).removeprefix("head ").removeprefix("the ")


def _by_source(circuit: Circuit, values: Float[Tensor, "edge"]) -> Float[Tensor, "source"]:
    kept, graph = circuit.is_kept, circuit.graph
    return values.new_zeros(len(graph.sources)).index_add(0, graph.ends[kept, 0], values[kept])


def _nodes(
    circuit: Circuit,
    names: Mapping[Head, str],
    groups: Mapping[str, Iterable[Head]],
    grounds: Mapping[str, str],
) -> dict[str, _Node]:
    """Every node of the model, in its order."""
    every = [*circuit.graph.sources, LOGITS]
    known = {spelling: node for node in every for spelling in (node, _short(node))}

    def meant(head: Head) -> list[str]:
        own = [head]
        if isinstance(head, Site) and head.layers and head.heads:
            own = [f"{layer}.{index}" for layer in head.layers for index in head.heads]
        if missing := [one for one in own if one not in known]:
            raise unknown("head", str(missing[0]), map(_short, every))
        return [known[str(one)] for one in own]

    named = {node: name for head, name in names.items() for node in meant(head)}
    ground = {
        node: grounds[group]
        for group, own in groups.items()
        for head in ([own] if isinstance(own, str | Site) else own)
        for node in meant(head)
    }
    spans = {}
    if parts := circuit.scores.parts if circuit.scores else {}:
        sizes = torch.stack([_by_source(circuit, one.abs()) for one in parts.values()])
        for node, own in zip(every, sizes.T, strict=False):
            spans[node] = list(parts)[int(own.argmax())] if own.any() else ""
    return {
        node: _Node(
            one_line(f"{_short(node)} {named.get(node, '')}"),
            spans.get(node, ""),
            ground.get(node, "white"),
        )
        for node in every
    }


def _tables(
    circuit: Circuit,
    nodes: Mapping[str, _Node],
    edges: Sequence[_Edge],
    scores: Float[Tensor, "edge"],
) -> list[list[list[str]]]:
    totals, has_spans = _by_source(circuit, scores), any(node.span for node in nodes.values())
    top = [["Top nodes", "score\nsum of its edges out", "acts mostly at"][: 2 + has_spans]]
    for source in totals.abs().argsort(descending=True, stable=True)[:_RANKED].tolist():
        node = nodes[circuit.graph.sources[source]]
        if totals[source]:
            top.append([node.label, f"{totals[source]:+.3g}", node.span][: 2 + has_spans])
    strongest = {f"{in_words(e.source)} → {in_words(e.destination)}": e.score for e in edges}
    lines = [[name, f"{score:+.3g}"] for name, score in strongest.items()]
    return [top, [["Top edges", "score"], *lines[:_RANKED]]]


def _draw(
    nodes: Mapping[str, _Node], edges: Sequence[_Edge], grounds: Mapping[str, str], sheet: Sheet
) -> None:
    shown = {INPUT, LOGITS} | {node for edge in edges for node in edge[:2]}
    layers = itertools.groupby((n for n in nodes if n in shown), lambda n: n.partition(".")[0])
    rows = [list(own) for _, own in layers]
    widths = {
        name: 24 + max(30, width_of(nodes[name].label, 12), width_of(nodes[name].span, 10))
        for name in shown
    }
    layout = layered(rows, widths, [edge[:2] for edge in edges])
    lines = [(name, _COLOURS[letter], "none") for letter, name in _INPUTS.items()]
    sheet.key([*lines, ("against the answer", GREY, "6 3")], grounds)
    height = 30 if any(nodes[name].span for name in shown) else 20
    step, left = height + _BETWEEN_ROWS, max(0, sheet.width - layout.width) / 2
    tops = {n: sheet.y + 8 + step * row for row, own in enumerate(rows[::-1]) for n in own}
    boxes = {
        n: Box(left + layout.centres[n] - widths[n] / 2, tops[n], widths[n], height) for n in shown
    }
    paths = [
        [layout.centres[edge.source], *route, layout.centres[edge.node]]
        for edge, route in zip(edges, layout.routes, strict=True)
    ]
    _spread_ends(edges, paths, widths)
    strongest = max((abs(edge.score) for edge in edges), default=0) or 1
    for edge, xs in zip(edges, paths, strict=True):
        path = sheet.add(
            "path",
            d=_upwards([left + x for x in xs], tops[edge.source], height),
            fill="none",
            stroke=_COLOURS[edge.destination[-2] if edge.destination.endswith(">") else ""],
            stroke_width=0.7 + 6 * (abs(edge.score) / strongest) ** 0.7,
            stroke_opacity=0.7,
            stroke_dasharray="6 3" if edge.score < 0 else "none",
        )
        told = f"{in_words(edge.source)} → {in_words(edge.destination)}: {edge.score:.3g}"
        ElementTree.SubElement(path, "title").text = told
    for name in itertools.chain(*rows):
        box, node = boxes[name], nodes[name]
        sheet.box(box, node.ground, stroke="#444444", rx=4)
        middle = box.x + box.width / 2
        sheet.text(middle, box.y + (10 if node.span else height / 2), node.label, 12, centred=True)
        sheet.text(middle, box.y + 22, node.span, 10, GREY, centred=True)
    sheet.y += 8 + step * len(rows) - _BETWEEN_ROWS


def _spread_ends(
    edges: Sequence[_Edge], paths: Sequence[list[float]], widths: Mapping[str, float]
) -> None:
    """Along each side of a box, in the order of where they go."""
    for end, onward in ((0, 1), (-1, -2)):
        meeting = collections.defaultdict(list)
        for edge, path in zip(edges, paths, strict=True):
            meeting[edge.node if end else edge.source].append(path)
        for node, own in meeting.items():
            for rank, path in enumerate(sorted(own, key=lambda one: one[onward])):
                path[end] += (widths[node] - 6) * ((rank + 0.5) / len(own) - 0.5)


def _upwards(xs: Sequence[float], y: float, height: float) -> str:
    """It bends between the rows, and goes straight past each."""
    bends = []
    for x0, x1 in itertools.pairwise(xs):
        middle, end = y - _BETWEEN_ROWS / 2, y - _BETWEEN_ROWS
        bends.append(
            f"{x0:.0f} {y:.0f}C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} {x1:.0f} {end:.0f}"
        )
        y = end - height
    return "M" + "L".join(bends)


def faithfulness(found: Faithfulness) -> View:
    """A circuit's faithfulness beside that of random ones, above its curve if it has one."""
    require(found, Faithfulness, "Give the result of ma.faithfulness.")
    figures = []
    reading = (
        "At 1 the circuit alone scores as the whole model does, and at 0 as the model does on the "
        "counterfactual prompts. Brackets and bars are 95% intervals."
    )
    if found.seen == 0:
        reading += " None of these pairs was used to find the circuit."
    if found.curve is not None:
        first, second = ("CPR", "CMD") if found.is_mibs else ("The area", "The distance")
        reading += (
            f" {first} is under the curve by signed score, and higher is better. {second} is the "
            "area between 1 and the curve by absolute score, and 0 is best."
        )
        figure = panels_figure([found.areas_in_words], legend=len(_RANKINGS))
        for colour, (ranking, name) in zip(LINES, _RANKINGS.items(), strict=False):
            line = found.curve[(found.curve.ranking == ranking) & (found.curve.edges > 0)]
            bars = {"array": line.high - line.value, "arrayminus": line.value - line.low}
            look = {"color": colour, "dash": "dash" if ranking == "random" else "solid"}
            figure.add_trace(
                go.Scatter(x=line.edges, y=line.value, error_y=bars, name=name, line=look)
            )
        figure.add_hline(1, line={"width": 1, "color": "#999999"})
        ticks = line.edges.tolist()
        figure.update_xaxes(
            title="edges, before pruning", type="log", tickvals=ticks, tickformat=","
        )
        figures.append(figure.update_traces(error_y_width=2).update_yaxes(title="faithfulness"))
    doubt = f"It was found on {found.seen} of these pairs, which flatters it. Test it on others."
    caption = Caption(
        "Does the circuit alone do what the whole model does?",
        facts(found.subject),
        reading,
        found.finding,
        [doubt] if found.seen else [],
    )
    return View.with_table(caption, summary(found), *figures)


def summary(found: Faithfulness) -> list[list[str]]:
    means = found.scores.drop(columns="prompt").mean()
    own = Estimate(found.value, found.low, found.high)
    return [
        ["", "mean score", "faithfulness"],
        ["The model", f"{means.clean:.3g}", "1"],
        [f"The circuit, of {found.kept}", f"{means.circuit:.3g}", str(own)],
        ["Random circuits of that size", f"{means.random:.3g}", str(found.random)],
        ["The counterfactuals", f"{means.corrupted:.3g}", "0"],
    ]
