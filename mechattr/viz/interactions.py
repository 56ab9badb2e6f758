"""Interactions: as arcs over the text, as links between heads, and how well they fit."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
import torch

from mechattr.core.results import UNKNOWN
from mechattr.games.components import head_of
from mechattr.games.game import Interaction
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError
from mechattr.viz.caption import (
    Caption,
    aim_of,
    facts,
    fit_of,
    listed,
    one_line,
    quoted,
    require,
    warning,
)
from mechattr.viz.charts import heatmap_figure, lines_figure
from mechattr.viz.page import View
from mechattr.viz.sheet import INK, NEGATIVE, POSITIVE, Box, Piece, Sheet, tint

_KINDS = (
    "In “synergy” they do more together than apart, in “redundancy” less, and a “mixed” set has "
    "members that push opposite ways."
)
_MARGIN = 130


def arcs(spectrum: Spectrum, *, k: int = 8, order: int = 2) -> View:
    """The players coloured by Shapley value, under arcs for the `k` strongest sets of `order`."""
    require(spectrum, Spectrum)
    found, scores = spectrum.strongest(order, k), spectrum.shapley().scores.tolist()
    players = [one_line(name, 400) for name in spectrum.players]
    # Sentences get a line each, and their arcs the margin.
    is_listed = sum(map(len, spectrum.players)) > 24 * len(players)
    content = {
        "data": {"scores": scores, "sets": [[one.players, one.score] for one in found]},
        "layout": "listed" if is_listed else "inline",
        "players": players,
        "lines": _table(found),
    }
    caption = _caption(spectrum, found, "parts", "An arc", is_shown=spectrum.subject.count == 1)
    draw = functools.partial(_draw, players, scores, found, is_listed)
    return View.of(caption, "arcs.html", content, draw)


def heads(spectrum: Spectrum, *, k: int = 10) -> View:
    """A head game's Shapley values by layer and head, with links for the `k` strongest pairs."""
    require(spectrum, Spectrum)
    places = list(map(head_of, spectrum.players))
    layers, columns = (sorted(set(axis)) for axis in zip(*places, strict=True))
    cells = [(layers.index(layer), columns.index(head)) for layer, head in places]
    scores = torch.full((len(layers), len(columns)), torch.nan)
    scores[tuple(zip(*cells, strict=True))] = spectrum.shapley().scores.float()
    axes = ("layer", list(map(str, layers))), ("head", list(map(str, columns)))
    figure = heatmap_figure("Shapley values and strongest pairs", scores, *axes)
    pairs = spectrum.strongest(2, k)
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
        for colour, edge in ((INK, 1.5), (own, 0)):
            line = {"color": colour, "width": width + edge, "shape": "spline"}
            marker = {"size": [9, 0, 9], "color": INK, "opacity": 1}
            text = f"{' + '.join(pair.names)}: {pair.score:.3g}"
            figure.add_trace(go.Scatter(x=x, y=y, line=line, marker=marker, hovertext=text))
    figure.update_traces(hoverinfo="text", selector={"type": "scatter"})
    caption = _caption(spectrum, pairs, "heads", "9.6 is head 6 of layer 9. A link", is_shown=False)
    return View.with_table(caption, _table(pairs), figure)


def fits(spectra: Mapping[str, Sequence[Any]], title: str = "Held-out R² against budget") -> View:
    """R² against calls, with a line for each name. A point is a spectrum, or (calls, R²)."""
    if not isinstance(spectra, Mapping) or not spectra or not all(spectra.values()):
        raise MechattrError('Give spectra by name, as in {"ProxySPEX": [small, large]}.')
    lines = {
        name: sorted((p.calls, p.r2) if isinstance(p, Spectrum) else tuple(p) for p in points)
        for name, points in spectra.items()
    }
    figure = lines_figure(title, lines, "calls of the game", "R²")
    figure.update_xaxes(type="log", dtick="D2", minorloglabels="complete")
    given = (p for points in spectra.values() for p in points if isinstance(p, Spectrum))
    best = max(lines, key=lambda name: lines[name][-1][1])
    caption = Caption(
        "How many calls of the game does a good fit need?",
        facts(next((spectrum.subject for spectrum in given), UNKNOWN)),
        "R² is the share of the game's variance that a fit predicts, on masks that it has not "
        "seen. 1 is perfect, and 0 is no better than the mean.",
        f"The best last fit is that of {quoted(best)}: R² {lines[best][-1][1]:.2f} from "
        f"{lines[best][-1][0]:,} calls.",
    )
    return View.of(caption, figures=(figure,))


def _caption(
    spectrum: Spectrum, found: Sequence[Interaction], players: str, link: str, is_shown: bool
) -> Caption:
    from mechattr.interactions.fits import doubt_about  # It brings scikit-learn.

    (alone,) = spectrum.strongest(1, 1)
    finding = "No interaction of this order was found"
    if found:
        names = listed([quoted(name) for name in found[0].names])
        finding = f"The strongest interaction is of {names} ({found[0].score:+.3g})"
    finding += f", and {quoted(alone.names[0])} counts most on its own ({alone.score:+.3g})"
    doubt = doubt_about(spectrum) if spectrum.samples else ""
    finding += ", but the fit is too poor to be sure." if doubt else "."
    return Caption(
        f"Which {players} matter together for {aim_of(spectrum.subject)}?",
        facts(spectrum.subject, prompt=not is_shown) | {"Fit": fit_of(spectrum)},
        "A colour is a Shapley value: what one adds to the score, on average. "
        f"{link} is what a set adds beyond its members, and is thicker the more that is. Orange "
        f"pushes towards {aim_of(spectrum.subject)}, and blue away from it. {_KINDS}",
        finding,
        [warning(spectrum.method, doubt)] if doubt else [],
    )


def _table(found: Sequence[Interaction]) -> list[list[str]]:
    rows = [[" + ".join(map(one_line, one.names)), f"{one.score:+.3g}", one.kind] for one in found]
    return rows and [["Together", "Shapley interaction", "Kind"], *rows]


def _draw(
    players: Sequence[str],
    scores: Sequence[float],
    found: Sequence[Interaction],
    is_listed: bool,
    sheet: Sheet,
) -> None:
    limit = max(map(abs, scores))
    sheet.scale("Shapley value", f"{-limit:z.3g}", f"{limit:.3g}")
    pieces = [Piece(name, tint(score, limit)) for name, score in zip(players, scores, strict=True)]
    if is_listed:
        boxes = [sheet.flow([piece], left=_MARGIN)[0] for piece in pieces]
    else:
        boxes = sheet.flow(pieces, leading=72, gap=10)
    for one in reversed(found):
        ends = itertools.pairwise(boxes[player] for player in one.players)
        sheet.add(
            "path",
            d="".join(_curve(a, b, is_listed) for a, b in ends),
            fill="none",
            stroke=tint(one.score, abs(one.score), most=1),
            stroke_opacity=0.85,
            stroke_width=1 + 6 * abs(one.score / found[0].score),
        )
    if found:
        sheet.table(_table(found))


def _curve(a: Box, b: Box, is_listed: bool) -> str:
    if is_listed:
        y0, y1 = a.y + a.height / 2, b.y + b.height / 2
        bend = _MARGIN - min(1.3 * _MARGIN, 20 + 0.5 * (y1 - y0))
        return f"M{_MARGIN} {y0}C{bend} {y0} {bend} {y1} {_MARGIN} {y1}"
    x0, x1, wraps = round(a.x + a.width / 2), round(b.x + b.width / 2), b.y > a.y
    y0, rise = a.y + a.height * wraps, round(58 - 44 * math.exp(-abs(x1 - x0) / 200))
    return f"M{x0} {y0}C{x0} {y0 + (rise if wraps else -rise)} {x1} {b.y - rise} {x1} {b.y}"
