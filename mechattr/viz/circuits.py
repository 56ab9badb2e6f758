"""A circuit drawn by layers, and its faithfulness."""

import functools
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit
from mechattr.circuits.faithfulness import Estimate, Faithfulness
from mechattr.core.edges import INPUT, LOGITS, EdgeGraph
from mechattr.core.results import UNKNOWN, Subject
from mechattr.support.errors import MechattrError
from mechattr.viz.caption import Caption, aim_of, facts, require
from mechattr.viz.charts import panels_figure
from mechattr.viz.page import View
from mechattr.viz.sheet import LINES, WIDTH, Box, Sheet, width_of

_ROW, _BOX_WIDTH, _BOX_HEIGHT = 42, 46, 18
_INPUTS = {"q": "query", "k": "key", "v": "value", "": "MLP or logits"}
_COLOURS = {"q": "#CC79A7", "k": "#009E73", "v": "#0072B2", "": "#555555"}
_PORTS = {"q": -14, "k": 0, "v": 14, "": 0}
_RANKINGS = {"absolute": "by absolute score", "signed": "by signed score", "random": "random"}
Point = tuple[float, float]


def circuit(circuit: Circuit, *, most: int = 80) -> View:
    """Heads and MLPs by layer, from the input at the bottom to the logits at the top.

    Only the `most` strongest edges are drawn, and the page says so; `.frame()` has them all.
    """
    require(circuit, Circuit, "Use scores.top(n).")
    if most < 1:
        raise MechattrError(f"`most` is a number of edges, from 1 up, not {most}.")
    ranking = circuit.scores
    scores = circuit.mask.detach().cpu().float() if ranking is None else ranking.scores
    order = scores.abs().where(circuit.is_kept, -1).argsort(descending=True, stable=True)
    drawn = torch.zeros_like(circuit.is_kept)
    drawn[order[: min(most, len(circuit))]] = True
    subject, method = UNKNOWN, {}
    if ranking is not None:
        subject = Subject(ranking.origin, ranking.example, len(ranking.found_on))
        method = {"Method": ranking.method}
    edges = sorted(_edges(circuit.graph, drawn, scores), key=lambda edge: abs(edge[3]))
    finding = f"The circuit has {len(circuit):,} of the model's {len(circuit.mask):,} edges."
    if ranking is not None and edges:
        source, _, name, score = edges[-1]
        finding += (
            f" The strongest goes from {_in_words(source)} to {_in_words(name)} ({score:.3g})."
        )
    shown = "All its edges" if len(circuit) <= most else f"Its {most} strongest edges"
    caption = Caption(
        f"Which heads and MLPs produce {aim_of(subject)}?",
        facts(subject) | method,
        f"{shown} are drawn, from the input at the bottom to the logits at the top. 9.6 is head 6 "
        "of layer 9. An edge is as thick as its score, and dashed where it works against the "
        "answer. Its colour says what it goes into.",
        finding,
    )
    draw = functools.partial(_draw, circuit.graph, edges)
    draw(sheet := Sheet())
    return View.of(caption, "circuit.html", {"svg": sheet.svg()}, draw)


def _draw(graph: EdgeGraph, edges: Sequence[tuple[str, str, str, float]], sheet: Sheet) -> None:
    for index, (letter, name) in enumerate(_INPUTS.items()):
        sheet.box(Box(130 * index, sheet.y + 6, 22, 5), _COLOURS[letter])
        sheet.text(130 * index + 28, sheet.y + 8, name, 12)
    nodes = {INPUT, LOGITS} | {node for edge in edges for node in edge[:2]}
    places, height = _places(graph, nodes)
    places = {node: (x, y + sheet.y + 20) for node, (x, y) in places.items()}
    strongest = max((abs(score) for *_, score in edges), default=0) or 1
    for source, node, name, score in edges:
        letter = name[-2] if name.endswith(">") else ""
        (x0, y0), (x1, y1) = places[source], places[node]
        x1, y0, y1 = x1 + _PORTS[letter], y0 - _BOX_HEIGHT / 2, y1 + _BOX_HEIGHT / 2
        # An edge that passes other rows bows aside, so that it does not seem to end in them.
        bow = (y0 - y1) / 5 if abs(x1 - x0) < _BOX_WIDTH and y0 - y1 > _ROW else 0
        middle = (y0 + y1) / 2
        points = (x0 + bow, middle, x1 + bow, middle, x1, y1)
        path = sheet.add(
            "path",
            d=f"M{x0:.0f} {y0:.0f}C{' '.join(f'{value:.0f}' for value in points)}",
            fill="none",
            stroke=_COLOURS[letter],
            stroke_width=0.5 + 7 * (abs(score) / strongest) ** 0.7,
            stroke_opacity=0.6,
            stroke_dasharray="6 3" if score < 0 else "none",
        )
        ElementTree.SubElement(path, "title").text = f"{source} → {name}: {score:.3g}"
    for node, (x, y) in places.items():
        box = Box(x - _BOX_WIDTH / 2, y - _BOX_HEIGHT / 2, _BOX_WIDTH, _BOX_HEIGHT)
        sheet.box(box, "white", stroke="#444444", rx=4)
        sheet.text(x - width_of(_caption(node), 11) / 2, y, _caption(node), 11)
    sheet.width = max(sheet.width, *(x + _BOX_WIDTH for x, _ in places.values()))
    sheet.y += 20 + height


def _in_words(name: str) -> str:
    node, _, letter = name.removesuffix(">").partition("<")
    if node in (INPUT, LOGITS):
        return f"the {node}"
    owner = f"head {_caption(node)}" if ".h" in node else _caption(node)
    return f"the {_INPUTS[letter]} of {owner}" if letter else owner


def _edges(
    graph: EdgeGraph, drawn: Bool[Tensor, "edge"], scores: Float[Tensor, "edge"]
) -> Iterator[tuple[str, str, str, float]]:
    """The source, the node reached, the destination's name and the score.

    A shared key or value is drawn into those of its heads that write something, or else its first.
    """
    writers = set(graph.ends[drawn, 0].tolist())
    for (source, end), score in zip(
        graph.ends[drawn].tolist(), scores[drawn].tolist(), strict=True
    ):
        readers = graph.feeds[end].nonzero()[:, 0].tolist()
        shown = [reader for reader in readers if reader in writers] or readers[:1]
        for node in [graph.sources[reader] for reader in shown] or [LOGITS]:
            yield graph.sources[source], node, graph.destinations[end], score


def _places(graph: EdgeGraph, nodes: set[str]) -> tuple[dict[str, Point], int]:
    """A row for each layer's heads and for each MLP, if they are in. Each keeps its column."""
    rows: dict[str, list[str]] = {}
    for node in [*graph.sources, LOGITS]:
        if node in nodes:
            rows.setdefault(node.partition(".")[0], []).append(node)
    step = max((WIDTH - 40) / (graph.n_heads + 1), _BOX_WIDTH + 6)
    places = {}
    for row, own in enumerate(reversed(rows.values())):
        for node in own:
            column = (graph.n_heads - 1) / 2
            if ".h" in node:
                column = int(node.partition(".h")[2])
            elif node.startswith("m"):
                column = -1
            places[node] = 20 + step * (column + 1.5), _ROW * (row + 0.5)
    return places, _ROW * len(rows)


def _caption(node: str) -> str:
    if node.startswith("m"):
        return f"MLP {node[1:]}"
    return node[1:].replace("h", "") if ".h" in node else node


def faithfulness(found: Faithfulness) -> View:
    """A circuit's faithfulness beside that of random ones, above its curve if it has one."""
    require(found, Faithfulness, "Give the result of ma.faithfulness.")
    seen = f"{found.seen} of which were" if found.seen else "none of which was"
    own, figures = Estimate(found.value, found.low, found.high), []
    reading = (
        "At 1 the circuit alone scores as the whole model does, and at 0 as the model does on the "
        "counterfactual prompts. Brackets and bars are 95% intervals."
    )
    if found.curve is not None:
        reading += (
            " CPR (circuit performance ratio) is the area under the curve by signed score, where "
            "higher is better. CMD (circuit-model distance) is the area between 1 and the curve by "
            "absolute score, where 0 is best."
        )
        title = f"CPR {found.cpr:.2f}, CMD {found.cmd:.2f}"
        figure = panels_figure([title], legend=len(_RANKINGS))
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
    doubt = "The circuit was found on some of these pairs, which flatters it. Test it on others."
    caption = Caption(
        "Does the circuit alone do what the whole model does?",
        facts(found.subject),
        reading,
        f"Its faithfulness is {own} on {len(found.scores)} pairs, {seen} used to find it. Random "
        f"circuits of its size reach {found.random}.",
        [doubt] if found.seen else [],
    )
    return View.with_table(caption, summary(found), *figures)


def summary(found: Faithfulness) -> list[list[str]]:
    means = found.scores.drop(columns="prompt").mean()
    own = Estimate(found.value, found.low, found.high)
    return [
        ["", "mean score", "faithfulness"],
        ["The model", f"{means.clean:.3g}", "1"],
        [f"The circuit, of {found.n_edges:,} edges", f"{means.circuit:.3g}", str(own)],
        ["Random circuits of that size", f"{means.random:.3g}", str(found.random)],
        ["The counterfactuals", f"{means.corrupted:.3g}", "0"],
    ]
