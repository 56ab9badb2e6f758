"""An attribution graph as text, with its edges in the margin."""

import json
from html import escape
from typing import Any

import torch

from mechattr.core.rows import Rows, chosen_rows
from mechattr.core.units import text_of
from mechattr.graphs.graph import Graph
from mechattr.support.errors import MechattrError
from mechattr.viz.page import View
from mechattr.viz.readable import node_name, one_line


def graph(graph: Graph, *, of: Rows = None, prune: float = 0.1) -> View:
    """A line for each node. Choosing one of the output shows what it rests on; `of` comes first.

    An edge is as thick as the share of the chosen node's credit that runs along it. Those below
    `prune` of the thickest are not drawn, but count in every figure.
    """
    if not isinstance(graph, Graph):
        raise MechattrError(f"This view draws a Graph, not a {type(graph).__name__}.")
    if not 0 <= prune <= 1:
        raise MechattrError(f"prune is a share of the thickest edge, from 0 to 1, not {prune}.")
    matrices = {"direct": graph.direct, "total": torch.cat([graph.total, graph.flow], dim=1)}
    data: dict[str, Any] = {
        name: [[float(f"{x:.4g}") for x in row] for row in matrix.tolist()]
        for name, matrix in matrices.items()
    }
    data |= {"start": chosen_rows(graph.base, of)[-1], "prune": prune}
    data["lost"] = graph.lost.tolist() if graph.mode == "normalised" else None
    lines = [_line(graph, node) for node in range(len(graph.labels))]
    lines.insert(graph.n_prompt, '<div class="part">Output</div>')
    notes = "".join(f'<div class="note">⚠ {escape(flag)}</div>' for flag in graph.flags)
    body = (
        f'<section class="graph" data-graph="{escape(json.dumps(data))}">'
        f"<h2>{escape(graph.attribution().method)}</h2>"
        '<div class="note">Choose a line of the output to see what it rests on. <b>Direct</b> is '
        "the edge from a line; <b>total</b> sums every path from it. Dark arcs are direct, and "
        "light ones lead to those. Orange is positive, and blue negative.</div>"
        f'{notes}<div class="lines"><svg></svg>'
        '<div class="node head"><span></span><span class="summary"></span><b>direct</b><b>total</b>'
        f'</div><div class="part">Prompt</div>{"".join(lines)}</div></section>'
    )
    return View(one_line(graph.labels[0], 80), (body,))


def _line(graph: Graph, node: int) -> str:
    label = graph.labels[node]
    text = text_of(graph.example, graph.base.columns.runs[graph.nodes[node]]).strip()
    name = f"<i>{escape(label)}</i> " if label.strip() != text else ""
    tag = "div" if node < graph.n_prompt else "button"
    return (
        f'<{tag} class="node"><span class="name">{node_name(node, graph.n_prompt)}</span>'
        f'<span class="words" dir="auto">{name}{escape(text or one_line(label))}</span>'
        f'<span class="bar"></span><span class="bar"></span></{tag}>'
    )
