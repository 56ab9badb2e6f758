"""The plotly figures that views are made of."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from mechattr.viz.page import NEGATIVE, POSITIVE, View
from mechattr.viz.readable import one_line

LINES = ("#E67800", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#D55E00", "#999999")
_MOST_TICKS = 60


def panels_figure(titles: Sequence[str], legend: int) -> Any:
    """Two across, and tall enough for the legend's entries."""
    rows = (len(titles) + 1) // 2
    # A title's settings go on a second line, where they do not run into the next panel's.
    split = (title.partition("(") for title in titles)
    shown = [
        f"{literal(name)}<br><sub>{literal(bracket + rest)}</sub>" if rest else literal(name)
        for name, bracket, rest in split
    ]
    figure = make_subplots(
        rows, min(2, len(titles)), subplot_titles=shown, vertical_spacing=0.4 / rows
    )
    height = 80 + max(320 * rows, 32 * legend)
    return figure.update_layout(template="plotly_white", height=height, margin={"t": 60})


def literal(text: str) -> str:
    """plotly reads tags and entities in every label."""
    return html.escape(text, quote=False)


def labelled_axis(name: str, labels: Sequence[str]) -> dict[str, Any]:
    """Numbered ticks, since labels repeat. A long axis names every few; hovering names all."""
    ticks = list(range(0, len(labels), -(-len(labels) // _MOST_TICKS) or 1))
    names = [literal(one_line(labels[tick], 24)) for tick in ticks]
    return {
        "title": name,
        "tickvals": ticks,
        "ticktext": names,
        "showgrid": False,
        "zeroline": False,
    }


def heatmap_view(
    title: str,
    scores: Float[Tensor, "row column"],
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
) -> View:
    limit = float(scores.nan_to_num(0).abs().max()) if scores.numel() else 0
    x, y = (
        [f"{name} {literal(one_line(label, 80))}" for label in labels]
        for name, labels in (columns, rows)
    )
    cells = go.Heatmap(
        z=scores.numpy(),
        text=[[f"{row}<br>{column}" for column in x] for row in y],
        hovertemplate="%{text}<br>score %{z:.3g}<extra></extra>",
        hoverongaps=False,
        zmin=-limit or -1,
        zmax=limit or 1,
        colorscale=[(0, f"rgb{NEGATIVE}"), (0.5, "white"), (1, f"rgb{POSITIVE}")],
        colorbar={"title": "score", "thickness": 14, "exponentformat": "e"},
    )
    layout = go.Layout(
        template="plotly_white",
        title={"text": literal(title), "font": {"size": 16}},
        xaxis=labelled_axis(*columns),
        yaxis=labelled_axis(*rows) | {"autorange": "reversed"},
        plot_bgcolor="#e4e4e4",
        height=max(280, 170 + 24 * min(len(scores), _MOST_TICKS)),
        margin={"t": 50},
    )
    return View(title, (go.Figure(cells, layout),))


def lines_figure(title: str, lines: Mapping[str, Sequence[Any]], x: str, y: str) -> Any:
    """A named line through each list of (x, y) points."""
    figure = panels_figure([title], legend=len(lines))
    for index, (name, points) in enumerate(lines.items()):
        across, up = zip(*points, strict=True)
        marker = {"symbol": index, "size": 8, "color": LINES[index % len(LINES)]}
        figure.add_trace(go.Scatter(x=across, y=up, name=literal(name), marker=marker))
    figure.update_traces(mode="lines+markers", showlegend=True)
    return figure.update_xaxes(title=x).update_yaxes(title=y)
