"""A neuron graph: positions across, layers up, and a slider that prunes it."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from mechattr.circuits.neuron_graph import NODES, NeuronGraph
from mechattr.core.results import Subject
from mechattr.viz.caption import Caption, aim_of, facts, one_line, quoted, require
from mechattr.viz.page import View
from mechattr.viz.sheet import GREY, WIDTH, Box, Sheet, tint, width_of

_STRONGEST, _MOST_EDGES, _LISTED, _EVERY_TOKEN = 60, 1000, 8, 30
_STEP, _ACROSS, _MARGIN = 13, 15, 52
Point = tuple[float, float]


def neurons(graph: NeuronGraph, *, keep: float = NODES) -> View:
    """The graph, pruned to the share `keep` of its influence, which the reader can change.

    Choosing a neuron shows its inputs, its outputs and the tokens that it promotes.
    """
    require(graph, NeuronGraph, "Give the result of ma.neuron_graph.")
    shares = sorted({keep, *(step / 10 for step in range(2, 11))})
    levels = [_drawn_edges(graph, share) for share in shares]
    edges = pd.concat(levels).drop_duplicates(["source", "destination"])
    pairs = list(zip(edges.source, edges.destination, strict=True))
    numbers = {pair: number for number, pair in enumerate(pairs)}
    _draw(graph, edges, sheet := Sheet())
    data = {
        "shares": shares,
        "start": shares.index(keep),
        "levels": [
            [numbers[pair] for pair in zip(one.source, one.destination, strict=True)]
            for one in levels
        ],
        "edges": pairs,
        "nodes": _details(graph, _shown(graph, edges)),
    }
    subject = Subject(graph.origin, graph.example)
    caption = Caption(
        f"Which neurons lead to {aim_of(subject)}?",
        facts(subject),
        "A dot is a neuron, above its token and in its layer: m9.n5 is neuron 5 of MLP 9. Orange "
        "pushes towards the answer, and blue away from it. A hollow square is the rest of an MLP. "
        f"The {_STRONGEST} strongest edges are drawn, and each neuron's strongest in and out, but "
        "none from biases.",
        str(graph.test),
    )
    content = {"svg": sheet.svg(), "data": data, "tables": [top_neurons(graph), _test(graph)]}
    draw = functools.partial(_draw, graph, levels[shares.index(keep)])
    return View.of(caption, "neurons.html", content, draw)


def top_neurons(graph: NeuronGraph) -> list[list[str]]:
    own = graph.nodes[graph.nodes.kind == "neuron"]
    lines = [["Top neurons", "at", "score", "promotes"]]
    for node in own.loc[own.score.abs().nlargest(_LISTED).index].itertuples():
        token = one_line(graph.example.labels[node.position])
        lines.append([node.name, token, f"{node.score:+.3g}", _promoted(node, 3)])
    return lines


def _promoted(node: Any, count: int) -> str:
    return ", ".join(one_line(token, 12) for token in node.promotes[:count])


def _test(graph: NeuronGraph) -> list[list[str]]:
    means = graph.test.frame().groupby("removed", sort=False).score.mean()
    lines = [[name, f"{score:z.2f}"] for name, score in means.items()]
    return [[f"Neurons {graph.test.how}", "the model's score"], *lines]


def _drawn_edges(graph: NeuronGraph, share: float) -> pd.DataFrame:
    nodes, edges = graph.nodes, graph.frame(share)
    edges = edges[~edges.source.isin(nodes.index[(nodes.kind == "error") & (nodes.layer < 0)])]
    edges = edges.sort_values("flow", key=abs, ascending=False, kind="stable", ignore_index=True)
    is_first = ~edges.destination.duplicated() | (
        ~edges.source.duplicated() & edges.source.isin(nodes.index[nodes.kind != "error"])
    )
    return edges[is_first | (edges.index < _STRONGEST)].head(_MOST_EDGES)


def _shown(graph: NeuronGraph, edges: pd.DataFrame) -> pd.DataFrame:
    nodes = graph.nodes
    own = nodes.index.isin([*edges.source, *edges.destination]) | (nodes.kind == "logit")
    is_short = nodes.position.max() < _EVERY_TOKEN
    in_use = nodes.position.isin(nodes.position[own]) | is_short
    return nodes[own | ((nodes.kind == "embedding") & in_use)]


def _title(graph: NeuronGraph, number: int) -> str:
    node = graph.nodes.loc[number]
    if node.kind in ("embedding", "logit"):
        return f"{'the answer' if node.kind == 'logit' else 'the token'} {quoted(node['name'])}"
    at = f" at {quoted(graph.example.labels[node.position])}"
    return node["name"] + at * bool(node.layer >= 0)


def _details(graph: NeuronGraph, shown: pd.DataFrame) -> dict[int, dict[str, Any]]:
    """From the whole graph, however it is pruned."""
    edges = graph.frame().sort_values("flow", key=abs, ascending=False, kind="stable")
    title = functools.cache(functools.partial(_title, graph))
    found: dict[int, dict[str, Any]] = {}
    for node in shown.itertuples():
        about = f"{title(node.Index)} adds {node.score:.3g} to the score."
        if node.promotes:
            about += f" Its activation is {node.activation:.3g}. It promotes: {_promoted(node, 8)}."
        found[node.Index] = {"about": about}
    for side, here, there in (("in", "destination", "source"), ("out", "source", "destination")):
        strongest = edges[edges[here].isin(shown.index)].groupby(here).head(_LISTED)
        for number, own in strongest.groupby(here):
            pairs = zip(own[there], own.flow, strict=True)
            found[number][side] = [[title(other), f"{flow:+.3g}"] for other, flow in pairs]
    return found


def _draw(graph: NeuronGraph, edges: pd.DataFrame, sheet: Sheet) -> None:
    nodes = _shown(graph, edges).sort_values("score", key=abs, ascending=False, kind="stable")
    places, strongest = _places(graph, nodes, sheet), edges.flow.abs().max()
    for source, end, _, flow in edges.itertuples(index=False):
        (x0, y0), (x1, y1) = places[source], places[end]
        strength = math.sqrt(abs(flow) / strongest) if strongest else 0
        bend = f"{(x0 + 3 * x1) / 4:.0f} {(3 * y0 + y1) / 4:.0f}"
        sheet.add(
            "path",
            d=f"M{x0:.0f} {y0:.0f}Q{bend} {x1:.0f} {y1:.0f}",
            fill="none",
            stroke=tint(flow, abs(flow), most=1),
            stroke_width=0.3 + 4 * strength,
            stroke_opacity=0.12 + 0.6 * strength,
        )
    limit = nodes.score[nodes.kind == "neuron"].abs().max()
    for node in nodes.itertuples():
        (x, y), strength = places[node.Index], min(1.0, math.sqrt(abs(node.score) / limit))
        look = {"data_node": node.Index, "stroke": "#444444", "stroke_width": 0.7}
        fill = tint(node.score, abs(node.score), most=0.35 + 0.65 * strength)
        if node.kind == "neuron":
            shape = sheet.add("circle", cx=x, cy=y, r=3 + 3.5 * strength, fill=fill, **look)
        else:
            size, fill = (7, "white") if node.kind == "error" else (11, fill)
            box = Box(x - size / 2, y - size / 2, size, size)
            shape = sheet.add("rect", **box._asdict(), fill=fill, **look)
        title = ElementTree.SubElement(shape, "title")
        title.text = f"{_title(graph, node.Index)}: {node.score:.3g}"
        if node.kind == "logit":
            sheet.text(x + 12, y, one_line(node.name), 12, bold=True)


def _places(graph: NeuronGraph, nodes: pd.DataFrame, sheet: Sheet) -> Mapping[int, Point]:
    """It also draws the rows' and the columns' names."""
    counts = nodes.groupby(["layer", "position"]).size()
    tokens = {at: one_line(graph.example.labels[at], 16) for at in sorted(set(nodes.position))}
    widest = counts.groupby("position").max().clip(upper=_ACROSS) * _STEP + _STEP
    widths = [10 + max(widest[at], width_of(token, 12)) for at, token in tokens.items()]
    widths = [width + max(0, WIDTH - 100 - sum(widths)) / len(widths) for width in widths]
    *lefts, right = itertools.accumulate(widths, initial=float(_MARGIN))
    middles = {at: x + width / 2 for at, x, width in zip(tokens, lefts, widths, strict=True)}
    places, top = {}, nodes.layer.max()
    for band, (layer, row) in enumerate(nodes.groupby(-nodes.layer)):
        height = 16 + _STEP * math.ceil(counts[-layer].max() / _ACROSS)
        sheet.box(Box(0, sheet.y, right, height), "#f5f5f5" if band % 2 else "white")
        name = {top: "answer", -1: "tokens"}.get(-layer, f"MLP {-layer}")
        sheet.text(3, sheet.y + height / 2, name, 11, GREY)
        for at, cell in row.groupby("position"):
            for rank, number in enumerate(cell.index):
                down, across = divmod(rank, _ACROSS)
                # The strongest are in the middle, so that those which pruning leaves stay together.
                x = middles[at] + _STEP * ((across + 1) // 2) * (-1) ** across
                places[number] = x, sheet.y + 8 + _STEP * (down + 0.5)
        sheet.y += height
    for at, token in tokens.items():
        sheet.text(middles[at], sheet.y + 10, token, 12, centred=True)
        if len(tokens) <= max(tokens):  # Some are left out.
            sheet.text(middles[at], sheet.y + 24, str(at), 10, GREY, centred=True)
    sheet.y += 30
    return places
