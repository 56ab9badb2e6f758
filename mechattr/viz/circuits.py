"""A circuit drawn by layers, and its faithfulness."""

from collections.abc import Iterator
from html import escape

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit
from mechattr.circuits.faithfulness import Estimate, Faithfulness
from mechattr.core.edges import INPUT, LOGITS, EdgeGraph
from mechattr.support.errors import MechattrError
from mechattr.viz.page import View
from mechattr.viz.plots import LINES, panels_figure
from mechattr.viz.text import table

_WIDTH, _ROW, _BOX_WIDTH, _BOX_HEIGHT = 1000, 46, 46, 18
_COLOURS = {"q": "#CC79A7", "k": "#009E73", "v": "#0072B2", "": "#555555"}
_PORTS = {"q": -14, "k": 0, "v": 14, "": 0}
_RANKINGS = {"absolute": "by absolute score", "signed": "by signed score", "random": "random"}
Point = tuple[float, float]


def circuit(circuit: Circuit, *, most: int = 80) -> View:
    """Heads and MLPs by layer, from the input at the bottom to the logits at the top.

    Only the `most` strongest edges are drawn, and the page says so; `.frame()` has them all.
    """
    if not isinstance(circuit, Circuit):
        raise MechattrError(
            f"This view draws a Circuit, not a {type(circuit).__name__}. Use scores.top(n)."
        )
    if most < 1:
        raise MechattrError(f"`most` is a number of edges, from 1 up, not {most}.")
    ranking = circuit.scores
    scores = circuit.mask.detach().cpu().float() if ranking is None else ranking.scores
    order = scores.abs().where(circuit.is_kept, -1).argsort(descending=True, stable=True)
    drawn = torch.zeros_like(circuit.is_kept)
    drawn[order[: min(most, len(circuit))]] = True
    title = f"A circuit of {len(circuit):,} of {len(circuit.mask):,} edges"
    if ranking is not None:
        model = f" in {ranking.origin['name']}" if ranking.origin and ranking.origin["name"] else ""
        title += f"{model}, by {ranking.method} on {len(ranking.found_on)} pairs"
    shown = "All its edges" if len(circuit) <= most else f"Its {most} strongest edges"
    keys = ", ".join(
        f'<span class="key" style="color: {_COLOURS[letter]}">{name}</span>'
        for letter, name in {"q": "query", "k": "key", "v": "value"}.items()
    )
    body = (
        f'<section class="circuit"><h2>{escape(title)}</h2><div class="note">{shown} are drawn, '
        f"from the bottom up. 9.6 is head 6 of layer 9. An edge goes into a head's {keys}, or is "
        "grey. It is as thick as its score, and dashed where it works against the answer. Point "
        f"at one for its score.</div>{_drawing(circuit.graph, drawn, scores)}</section>"
    )
    return View(title, (body,))


def _drawing(graph: EdgeGraph, drawn: Bool[Tensor, "edge"], scores: Float[Tensor, "edge"]) -> str:
    edges = list(_edges(graph, drawn, scores))
    nodes = {INPUT, LOGITS} | {node for edge in edges for node in edge[:2]}
    places, height = _places(graph, nodes)
    strongest = max((abs(score) for *_, score in edges), default=0) or 1
    lines = []
    for source, node, name, score in sorted(edges, key=lambda edge: abs(edge[3])):
        letter = name[-2] if name.endswith(">") else ""
        (x0, y0), (x1, y1) = places[source], places[node]
        x1, y0, y1 = x1 + _PORTS[letter], y0 - _BOX_HEIGHT / 2, y1 + _BOX_HEIGHT / 2
        # An edge that passes other rows bows aside, so that it does not seem to end in them.
        bow = (y0 - y1) / 5 if abs(x1 - x0) < _BOX_WIDTH and y0 - y1 > _ROW else 0
        middle, share = (y0 + y1) / 2, (abs(score) / strongest) ** 0.7
        dashes = ' stroke-dasharray="6 3"' if score < 0 else ""
        lines.append(
            f'<path d="M{x0:.0f} {y0:.0f}C{x0 + bow:.0f} {middle:.0f} {x1 + bow:.0f} {middle:.0f} '
            f'{x1:.0f} {y1:.0f}" stroke="{_COLOURS[letter]}" stroke-width="{0.5 + 7 * share:.1f}" '
            f'stroke-opacity="0.6"{dashes}><title>{escape(f"{source} → {name}")}: {score:.3g}'
            "</title></path>"
        )
    boxes = (
        f'<rect x="{x - _BOX_WIDTH / 2:.0f}" y="{y - _BOX_HEIGHT / 2:.0f}" width="{_BOX_WIDTH}" '
        f'height="{_BOX_HEIGHT}" rx="4"/><text x="{x:.0f}" y="{y:.0f}">{_caption(node)}</text>'
        for node, (x, y) in places.items()
    )
    width = max(_WIDTH, *(x + _BOX_WIDTH for x, _ in places.values()))
    return f'<svg viewBox="0 0 {width:.0f} {height}">{"".join(lines)}{"".join(boxes)}</svg>'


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
    step = max((_WIDTH - 40) / (graph.n_heads + 1), _BOX_WIDTH + 6)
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
    if not isinstance(found, Faithfulness):
        raise MechattrError(
            f"This view draws the result of ma.faithfulness, not a {type(found).__name__}."
        )
    seen = f"{found.seen} of which were" if found.seen else "none of which was"
    heading = (
        f"<h2>Faithfulness on {len(found.scores)} pairs, {seen} used to find the circuit</h2>"
        '<div class="note">At 1 the circuit alone scores as the whole model does, and at 0 as on '
        "the counterfactuals. Brackets and bars are 95% intervals.</div>"
    )
    parts = [heading + table(summary(found))]
    if found.curve is not None:
        title = f"CPR {found.cpr:.2f}, CMD {found.cmd:.2f} (higher CPR and lower CMD are better)"
        figure = panels_figure([title], legend=len(_RANKINGS))
        for colour, (ranking, name) in zip(LINES, _RANKINGS.items(), strict=False):
            own = found.curve[(found.curve.ranking == ranking) & (found.curve.edges > 0)]
            bars = {"array": own.high - own.value, "arrayminus": own.value - own.low, "width": 2}
            line = {"color": colour, "dash": "dash" if ranking == "random" else "solid"}
            figure.add_trace(
                go.Scatter(x=own.edges, y=own.value, error_y=bars, name=name, line=line)
            )
        figure.add_hline(1, line={"width": 1, "color": "#999999"})
        ticks = own.edges.tolist()
        figure.update_xaxes(
            title="edges, before pruning", type="log", tickvals=ticks, tickformat=","
        )
        parts.append(figure.update_yaxes(title="faithfulness"))
    return View("Faithfulness", tuple(parts))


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
