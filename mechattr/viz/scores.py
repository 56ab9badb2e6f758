"""Metrics' curves, and the cost of methods against their scores."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from mechattr.core.score import Score
from mechattr.support.errors import MechattrError
from mechattr.viz import glossary
from mechattr.viz.caption import Caption, facts
from mechattr.viz.colours import LINES
from mechattr.viz.page import View
from mechattr.viz.plots import folded, panels_figure
from mechattr.viz.readable import arrow, headings


def curves(scores: Score | Iterable[Score | Sequence[Score]]) -> View:
    """A panel for each metric with a curve, and a line for each method; controls are dashed.

    `scores` is a `Score`, a list of them, or the table from `ma.evaluate`.
    """
    return curves_view(scores, has_facts=True)


def curves_view(scores: Score | Iterable[Score | Sequence[Score]], has_facts: bool) -> View:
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
            name=folded(score.method),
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
        share = "π, a share of the text" if "d0" in score.details else "share of the text"
        figure.update_xaxes(title=share, row=row, col=column)
        figure.update_yaxes(rangemode="tozero", row=row, col=column)
    shown = [score for score, _, _ in drawn]
    reading = (
        "A panel is a metric, and a line is a method, averaged over the targets. Where a metric "
        "has ↑ a higher line is better, and with ↓ a lower one. A dashed line is the same scores "
        "shuffled over the text. Small gaps may be chance. "
        f"{glossary.about_pi(score.metric for score in shown)}"
    )
    caption = Caption(
        "Does the answer change as the explanation says, when the text is taken away?",
        facts(shown[0].subject) if has_facts else {},
        reading.strip(),
        " ".join(_leader(panel, titles, shown) for panel in panels).strip(),
        glossary.warnings_of(shown),
    )
    return View.of(caption, figures=(figure,))


def _leader(panel: str, titles: Sequence[str], scores: Sequence[Score]) -> str:
    own = [score for title, score in zip(titles, scores, strict=True) if title == panel]
    if len(own) == 1 or own[0].higher_is_better is None:
        return f"{panel} of {own[0].method} is {own[0].value:.3f}."
    best, second, *_ = sorted(own, key=float, reverse=own[0].higher_is_better)
    return (
        f"By area, {panel} is best for {best.method} ({best.value:.3f}, against "
        f"{second.value:.3f} for the next)."
    )


def cost_against_score(lines: Sequence[Mapping[str, Any]]) -> View:
    """From the lines of a run's summary: a panel for each metric, and a point for each method."""
    metrics, methods = (
        list(dict.fromkeys(line[key] for line in lines)) for key in ("metric", "method")
    )
    better = {line["metric"]: arrow(bool(line["higher_is_better"])) for line in lines}
    figure = panels_figure([metric + better[metric] for metric in metrics], legend=len(methods))
    in_legend = set()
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
            name=folded(line["method"]),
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
    times = {line["method"]: line["seconds"] for line in lines}
    fastest, slowest = min(times, key=times.__getitem__), max(times, key=times.__getitem__)
    caption = Caption(
        "What does each method cost for its score?",
        reading="Further left is faster, on a logarithmic scale. Bars are 95% intervals.",
        finding=f"{fastest} takes {times[fastest]:.2g} s for an example"
        + f", and {slowest} {times[slowest]:.2g} s" * (fastest != slowest)
        + ".",
    )
    return View.of(caption, figures=(figure,))
