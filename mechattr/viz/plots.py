"""The plotly figures that views are made of."""

import html
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from mechattr.viz.colours import LINES, NEGATIVE, POSITIVE
from mechattr.viz.glossary import plain_name
from mechattr.viz.readable import one_line

_MOST_TICKS = 60


def panels_figure(titles: Sequence[str], legend: int) -> Any:
    """Two across, above a legend of so many entries. A narrow page stacks them."""
    rows = (len(titles) + 1) // 2
    # A title's settings go on a second line, where they do not run into the next panel's.
    split = (title.partition("(") for title in titles)
    shown = []
    for name, bracket, rest in split:
        below = filter(None, [plain_name(name), bracket + rest])
        shown.append(folded(name) + "".join(f"<br><sub>{literal(line)}</sub>" for line in below))
    figure = make_subplots(
        rows, min(2, len(titles)), subplot_titles=shown, vertical_spacing=0.4 / rows
    )
    return figure.update_annotations(font_size=15).update_layout(
        template="plotly_white",
        height=90 + 320 * rows + 24 * legend,
        margin={"t": 70, "l": 50, "r": 10},
        legend={"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"},
        meta={"panels": len(titles)},
    )


def folded(text: str, width: int = 36) -> str:
    """In lines that fit a narrow window."""
    return "<br>".join(map(literal, textwrap.wrap(text, width, drop_whitespace=False)))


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


def heatmap_figure(
    title: str,
    scores: Float[Tensor, "row column"],
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
) -> Any:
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
        title={"text": folded(title, 70), "font": {"size": 13}, "x": 0, "xref": "paper"},
        xaxis=labelled_axis(*columns),
        yaxis=labelled_axis(*rows) | {"autorange": "reversed"},
        plot_bgcolor="#e4e4e4",
        height=max(280, 170 + 24 * min(len(scores), _MOST_TICKS)),
        margin={"t": 50, "l": 50, "r": 10},
        meta={"least_width": 160 + 13 * min(len(x), _MOST_TICKS)},
    )
    return go.Figure(cells, layout)


def lines_figure(title: str, lines: Mapping[str, Sequence[Any]], x: str, y: str) -> Any:
    """A named line through each list of (x, y) points."""
    figure = panels_figure([title], legend=len(lines))
    for index, (name, points) in enumerate(lines.items()):
        across, up = zip(*points, strict=True)
        marker = {"symbol": index, "size": 8, "color": LINES[index % len(LINES)]}
        figure.add_trace(go.Scatter(x=across, y=up, name=folded(name), marker=marker))
    figure.update_traces(mode="lines+markers", showlegend=True)
    return figure.update_xaxes(title=x).update_yaxes(title=y)
