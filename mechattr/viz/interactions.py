"""Interactions: as arcs over the text, as links between heads, and how well they fit."""

import json
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import plotly.graph_objects as go
import torch

from mechattr.games.heads import head_of
from mechattr.games.index import Interaction
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError
from mechattr.viz.page import NEGATIVE, POSITIVE, View
from mechattr.viz.plots import heatmap_view, lines_figure
from mechattr.viz.readable import fit_of, one_line
from mechattr.viz.text import LEGEND, table


def arcs(spectrum: Spectrum, *, k: int = 8, order: int = 2) -> View:
    """The players coloured by Shapley value, under arcs for the `k` strongest sets of `order`."""
    found = _required(spectrum).strongest(order, k)
    data = {
        "scores": spectrum.shapley().scores.tolist(),
        "sets": [[one.players, one.score] for one in found],
    }
    # Sentences get a line each, and their arcs the margin.
    layout = "listed" if sum(map(len, spectrum.players)) > 24 * len(spectrum.players) else "inline"
    spans = " ".join(f"<span>{escape(one_line(name, 400))}</span>" for name in spectrum.players)
    body = (
        f'<section class="arcs {layout}" data-arcs="{escape(json.dumps(data))}">'
        '<div class="method">'
        f"<header><b>{escape(fit_of(spectrum))}</b>{LEGEND}</header>"
        '<div class="note">A colour is a Shapley value. An arc is what a set adds beyond its '
        "parts: orange raises the value and blue lowers it. Point at a row to single it out.</div>"
        f'<div class="players" dir="auto">{spans}<svg></svg></div></div>{_table(found)}</section>'
    )
    return View(one_line(" ".join(spectrum.players), 80), (body,))


def heads(spectrum: Spectrum, *, k: int = 10) -> View:
    """A head game's Shapley values by layer and head, with links for the `k` strongest pairs."""
    places = list(map(head_of, _required(spectrum).players))
    layers, columns = (sorted(set(axis)) for axis in zip(*places, strict=True))
    cells = [(layers.index(layer), columns.index(head)) for layer, head in places]
    scores = torch.full((len(layers), len(columns)), torch.nan)
    scores[tuple(zip(*cells, strict=True))] = spectrum.shapley().scores.float()
    axes = ("layer", list(map(str, layers))), ("head", list(map(str, columns)))
    view = heatmap_view(f"Shapley values and strongest pairs. {fit_of(spectrum)}", scores, *axes)
    figure, pairs = view.figures[0], spectrum.strongest(2, k)
    figure.update_layout(height=200 + 70 * len(layers), showlegend=False)
    figure.update_yaxes(autorange=False, range=[len(layers) - 0.5, -0.5])
    figure.update_xaxes(range=[-0.5, len(columns) - 0.5])
    for pair in reversed(pairs):
        (y0, x0), (y1, x1) = (cells[player] for player in pair.players)
        # Bowed, so that links along one row or column stay apart.
        bow = 0.45 * (1 - 0.75 ** (abs(x1 - x0) + abs(y1 - y0)))
        x = [x0, (x0 + x1) / 2 + bow * (x0 == x1), x1]
        y = [y0, (y0 + y1) / 2 - bow * (x0 != x1), y1]
        width = 1 + 5 * abs(pair.score / pairs[0].score)
        own = f"rgb{NEGATIVE if pair.score < 0 else POSITIVE}"
        # A dark edge keeps a link visible on a cell of its own colour.
        for colour, edge in (("#1c1c1c", 1.5), (own, 0)):
            line = {"color": colour, "width": width + edge, "shape": "spline"}
            marker = {"size": [9, 0, 9], "color": "#1c1c1c", "opacity": 1}
            text = f"{' + '.join(pair.names)}: {pair.score:.3g}"
            figure.add_trace(go.Scatter(x=x, y=y, line=line, marker=marker, hovertext=text))
    figure.update_traces(hoverinfo="text", selector={"type": "scatter"})
    return View(view.title, (*view.parts, _table(pairs)))


def fits(spectra: Mapping[str, Sequence[Any]], title: str = "Held-out R² against budget") -> View:
    """R² against calls, with a line for each name. A point is a spectrum, or (calls, R²)."""
    if not isinstance(spectra, Mapping) or not spectra or not all(spectra.values()):
        raise MechattrError('Give spectra by name, as in {"ProxySPEX": [small, large]}.')
    lines = {
        name: sorted((p.calls, p.r2) if isinstance(p, Spectrum) else tuple(p) for p in points)
        for name, points in spectra.items()
    }
    figure = lines_figure(title, lines, "calls of the game", "R²")
    return View(title, (figure.update_xaxes(type="log", dtick="D2", minorloglabels="complete"),))


def _required(spectrum: object) -> Spectrum:
    if not isinstance(spectrum, Spectrum):
        raise MechattrError(f"This view draws a Spectrum, not a {type(spectrum).__name__}.")
    return spectrum


def _table(found: Sequence[Interaction]) -> str:
    if not found:
        return '<div class="note">No interaction of this order was found.</div>'
    rows = [[" + ".join(map(one_line, one.names)), f"{one.score:+.3g}", one.kind] for one in found]
    return table([["Together", "Shapley interaction", "Kind"], *rows])
