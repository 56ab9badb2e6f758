"""Heat maps and curves."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch

from mechattr.core.attribution import Attribution
from mechattr.core.grid import Grid, label
from mechattr.core.score import Score
from mechattr.core.units import characters
from mechattr.support.errors import MechattrError, unknown
from mechattr.viz.page import View
from mechattr.viz.plots import LINES, heatmap_view, literal, panels_figure
from mechattr.viz.readable import headings, readable

_MOST_FEATURES = 30


def heatmap(attribution: Attribution, *, special: bool = True) -> View:
    """Targets by tokens. What a target cannot see is grey; `special=False` drops BOS and such."""
    shown = readable(attribution)
    kept = shown.visible.any(dim=0) & (shown.columns.any(~shown.example.special) | special)
    scores = shown.scores.where(shown.visible, torch.nan)[:, kept]
    labels = [name for name, keep in zip(shown.labels, kept, strict=True) if keep]
    return heatmap_view(shown.method, scores, ("target", shown.target_labels), ("input", labels))


def grid(scores: Grid, *, columns: str | None = None, special: bool = True) -> View:
    """Layers by `columns`: "head" where the grid has heads, else its tokens, spans or sites.

    Other axes are summed, so choose first, as in `grid.at(target=0)`. A grid of features shows
    its 30 largest as the rows.
    """
    if not isinstance(scores, Grid):
        raise MechattrError(f"This view draws a Grid, not a {type(scores).__name__}.")
    axes = [axis for axis in ("layer", "head", "pos", "span", "site") if axis in scores.axes]
    note = ""
    if "feature" in scores.axes:
        count, scores = len(scores.axes["feature"]), _largest_features(scores)
        axes = ["feature", *([axis for axis in axes if len(scores.axes[axis]) > 1] or axes)[::-1]]
        note = f", the {_MOST_FEATURES} largest of {count} features" * (count > _MOST_FEATURES)
    columns = columns or "".join(axes[1:2] or axes)
    if columns not in axes:
        raise unknown("axis", columns, axes)
    rows = next((axis for axis in axes if axis != columns), "")
    summed = [axis for axis in scores.axes if axis not in (rows, columns)]
    flat = scores.sum(*summed)
    values = flat.scores.movedim(list(flat.axes).index(columns), -1).reshape(
        -1, len(flat.axes[columns])
    )
    labels = [str(label(entry)) for entry in flat.axes[columns]]
    if columns == "pos" and (example := flat.example):
        units, positions = characters(example), torch.tensor(list(flat.axes["pos"]))
        shown = example.visible[-1, positions] & (~example.special[positions] | special)
        owners, slots = units.owners[positions[shown]].unique(return_inverse=True)
        values = values.new_zeros(len(values), len(owners)).index_add(1, slots, values[:, shown])
        labels = [units.labels[owner] for owner in owners]
    title = scores.method if "site" in axes else f"{scores.method} at {scores.site.kind}"
    if "feature" in axes:
        summed = [axis for axis in summed if len(scores.axes[axis]) > 1]
    if summed:
        title += f", summed over {' and '.join(summed)}"
    title += note
    row_labels = [str(index) for index in flat.axes.get(rows, ["all"])]
    if axes == ["feature"]:
        return heatmap_view(title, values.T, (columns, labels), (rows, row_labels))
    return heatmap_view(
        title, values, (rows, row_labels), ("input" if columns == "pos" else columns, labels)
    )


def _largest_features(scores: Grid) -> Grid:
    dim = list(scores.axes).index("feature")
    sizes = scores.scores.abs().movedim(dim, 0).reshape(len(scores.axes["feature"]), -1).sum(dim=1)
    kept = sizes.argsort(descending=True, stable=True)[:_MOST_FEATURES]
    axes = {**scores.axes, "feature": [scores.axes["feature"][index] for index in kept.tolist()]}
    return dataclasses.replace(
        scores, scores=scores.scores.index_select(dim, kept), axes=axes, each=None
    )


def curves(scores: Score | Iterable[Score | Sequence[Score]]) -> View:
    """A panel for each metric with a curve, and a line for each method; controls are dashed.

    `scores` is a `Score`, a list of them, or the table from `ma.evaluate`.
    """
    rows = [scores] if isinstance(scores, Score) else scores
    listed = [score for row in rows for score in ([row] if isinstance(row, Score) else row)]
    drawn = [(s, s.grid, s.curve) for s in listed if s.grid is not None and s.curve is not None]
    if not drawn:
        raise MechattrError("None of these scores has a curve. π-Soft, Deletion and Insertion do.")
    titles = headings([score for score, _, _ in drawn])
    panels = list(dict.fromkeys(titles))
    methods = list(dict.fromkeys(score.method.removesuffix(", shuffled") for score, _, _ in drawn))
    figure = panels_figure(panels, legend=len({score.method for score, _, _ in drawn}))
    in_legend = set()
    for title, (score, x, y) in zip(titles, drawn, strict=True):
        row, column = (index + 1 for index in divmod(panels.index(title), 2))
        base = score.method.removesuffix(", shuffled")
        line = go.Scatter(
            x=x.tolist(),
            y=y.tolist(),
            name=literal(score.method),
            legendgroup=score.method,
            showlegend=score.method not in in_legend,
            mode="lines+markers",
            marker={"symbol": methods.index(base) // len(LINES), "size": 7},
            line={
                "color": LINES[methods.index(base) % len(LINES)],
                "dash": "solid" if base == score.method else "dash",
            },
        )
        in_legend.add(score.method)
        figure.add_trace(line, row, column)
        share = "π" if "d0" in score.details else "share of the text"
        figure.update_xaxes(title=share, row=row, col=column)
        figure.update_yaxes(rangemode="tozero", row=row, col=column)
    return View("Curves", (figure,))


def cost_against_score(lines: Sequence[Mapping[str, Any]]) -> View:
    """From the lines of a run's summary: a panel for each metric, and a point for each method."""
    metrics, methods = (
        list(dict.fromkeys(line[key] for line in lines)) for key in ("metric", "method")
    )
    figure, in_legend = panels_figure(metrics, legend=len(methods)), set()
    for line in lines:
        row, column = (index + 1 for index in divmod(metrics.index(line["metric"]), 2))
        index = methods.index(line["method"])
        point = go.Scatter(
            x=[line["seconds"]],
            y=[line["mean"]],
            error_y={
                "array": [line["high"] - line["mean"]],
                "arrayminus": [line["mean"] - line["low"]],
            },
            name=literal(line["method"]),
            legendgroup=line["method"],
            showlegend=index not in in_legend,
            mode="markers",
            marker={
                "color": LINES[index % len(LINES)],
                "size": 10,
                "symbol": index // len(LINES),
            },
        )
        in_legend.add(index)
        figure.add_trace(point, row, column)
    # Powers of ten alone would leave a narrow range with no tick.
    seconds = [line["seconds"] for line in lines if line["seconds"] > 0] or [1]
    ticks = np.geomspace(min(seconds), max(seconds), 4).tolist()
    figure.update_xaxes(
        title="median seconds for an example", type="log", tickvals=ticks, tickformat=".2r"
    )
    return View("Cost against score", (figure,))
