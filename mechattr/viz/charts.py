"""Views that are plotly charts: heat maps, attention patterns, and metrics' curves and costs."""

import dataclasses
import html
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from plotly.subplots import make_subplots
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.grid import Grid, label
from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.site import Site, Sites, as_sites
from mechattr.core.units import characters, group, words
from mechattr.metrics.base import by_word
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.text import prompts
from mechattr.viz.caption import (
    Caption,
    about_pi,
    aim_of,
    arrow,
    colours,
    earlier_settings,
    facts,
    headings,
    one_line,
    plain_name,
    quoted,
    readable,
    require,
    short_names,
    warning,
    warnings_of,
    within,
    word_at,
)
from mechattr.viz.page import View
from mechattr.viz.sheet import LINES, NEGATIVE, POSITIVE

_MOST_FEATURES = 30
_PLURALS = {"pos": "tokens", "site": "parts of the model"}
_Axis = tuple[str, Sequence[str]]


MOST_CELLS, _MOST_IN_A_HEAT_MAP = 2**20, 2**14
_ACROSS = 3


_MOST_TICKS = 60


def heatmap(attribution: Attribution, *, special: bool = False) -> View:
    """Targets by tokens. What a target cannot see is grey; `special` adds BOS and the like."""
    given = readable(attribution)
    shown = within(given, _MOST_IN_A_HEAT_MAP)
    subject, pooled = Subject(shown.origin, shown.example), {}
    if shown is not given:
        pooled = {"Pooled": "into {:,} by {:,} parts, to fit a page".format(*shown.scores.shape)}
    caption = Caption(
        f"Which parts of the text led to each part of {aim_of(subject)}?",
        facts(subject) | {"Method": shown.method} | earlier_settings(shown) | pooled,
        "A row is a target, and a column is a part of the text. "
        f"{colours([shown], 'the target')} Grey is text that comes after the target.",
        f"{_extremes(*_cells(by_word(shown), special))}.",
        [warning(shown.method, flag) for flag in shown.flags],
    )
    return View.of(caption, figures=(heatmap_figure(shown.method, *_cells(shown, special)),))


def _cells(shown: Attribution, special: bool) -> tuple[Tensor, _Axis, _Axis]:
    kept = shown.visible.any(dim=0) & (shown.columns.any(~shown.example.special) | special)
    labels = [name for name, keep in zip(shown.labels, kept, strict=True) if keep]
    scores = shown.scores.where(shown.visible, torch.nan)[:, kept]
    return scores, ("target", shown.target_labels), ("input", labels)


def grid(scores: Grid, *, columns: str | None = None, special: bool = False) -> View:
    """Layers by `columns`: "head" where the grid has heads, else its tokens, spans or sites.

    Other axes are summed, so choose first, as in `grid.at(target=0)`. A grid of features shows
    its 30 largest as the rows.
    """
    require(scores, Grid)
    axes = [axis for axis in ("layer", "head", "pos", "span", "site") if axis in scores.axes]
    note = ""
    if "feature" in scores.axes:
        count, scores = len(scores.axes["feature"]), _largest_features(scores)
        axes = ["feature", *([axis for axis in axes if len(scores.axes[axis]) > 1] or axes)[::-1]]
        is_cut = count > _MOST_FEATURES
        note = f", the {_MOST_FEATURES} largest of {count} features" if is_cut else ""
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
    named = labels
    if columns == "pos" and (example := flat.example):
        units, positions = characters(example), torch.tensor(list(flat.axes["pos"]))
        shown = example.visible[-1, positions] & (~example.special[positions] | special)
        owners, slots = units.owners[positions[shown]].unique(return_inverse=True)
        values = values.new_zeros(len(values), len(owners)).index_add(1, slots, values[:, shown])
        labels = [units.labels[owner] for owner in owners]
        whole = group(example, words)
        named = [whole.labels[whole.owners[units.cuts[owner]]] for owner in owners]
    title = scores.method if "site" in axes else f"{scores.method} at {scores.site.kind}"
    if "feature" in axes:
        summed = [axis for axis in summed if len(scores.axes[axis]) > 1]
    if summed:
        title += f", summed over {' and '.join(summed)}"
    title += note
    row_labels = [str(index) for index in flat.axes.get(rows, ["all"])]
    drawn = [(rows, row_labels), ("input" if columns == "pos" else columns, labels)]
    finding = _extremes(values, drawn[0], (drawn[1][0], named)) + _doubt(flat)
    if axes == ["feature"]:
        values, drawn = values.T, drawn[::-1]
    subject = Subject(scores.origin, scores.example, len(scores.prompts) or 1)
    places = " and ".join(_PLURALS.get(axis, f"{axis}s") for axis in (rows, columns) if axis)
    signs = f"Orange pushes towards {aim_of(subject)}, and blue away from it."
    if not (values < 0).any():
        signs = "None is negative."
    if " less " in scores.method:
        signs = (
            "This is a difference: orange where the first is higher, and blue where it is lower."
        )
    caption = Caption(
        f"Which {places} matter for {aim_of(subject)}?",
        facts(subject) | {"Method": title} | earlier_settings(scores),
        f"Each cell is the score of one place in the model. {signs}",
        f"{finding}.",
    )
    return View.of(caption, figures=(heatmap_figure(title, values, *drawn),))


def _extremes(values: Float[Tensor, "row column"], rows: _Axis, columns: _Axis) -> str:
    flat = values.nan_to_num(0).flatten()
    if not flat.any():
        return "Every score is 0"

    def named(index: int) -> str:
        places = zip((rows, columns), divmod(index, values.shape[1]), strict=True)
        parts = [
            f"{axis} {quoted(labels[at]) if axis in ('input', 'target') else labels[at]}"
            for (axis, labels), at in places
            if axis
        ]
        return f"{', '.join(parts)} ({flat[index]:.3g})"

    ends = []
    if flat.max() > 0:
        ends.append(f"highest score is at {named(int(flat.argmax()))}")
    if flat.min() < 0:
        ends.append(f"most negative is at {named(int(flat.argmin()))}")
    return f"The {', and the '.join(ends)}"


def _doubt(scores: Grid) -> str:
    if not scores.has_interval or scores.interval()[0].flatten()[scores.scores.argmax()] > 0:
        return ""
    return f", but on these {len(scores.prompts)} prompts the highest may be chance"


def _largest_features(scores: Grid) -> Grid:
    dim = list(scores.axes).index("feature")
    sizes = scores.scores.abs().movedim(dim, 0).reshape(len(scores.axes["feature"]), -1).sum(dim=1)
    kept = sizes.argsort(descending=True, stable=True)[:_MOST_FEATURES]
    axes = {**scores.axes, "feature": [scores.axes["feature"][index] for index in kept.tolist()]}
    return dataclasses.replace(
        scores, scores=scores.scores.index_select(dim, kept), axes=axes, each=None
    )


def attention(model: Model, example: Example | str, heads: Sites) -> View:
    """A panel for each head: how much each token (a row) attends to each token (a column).

    `heads` are sites that have heads, such as `ma.Site("z", 9, [6, 9])` or `grid.top(3)`. Only
    the positions that a site names are shown as rows. Patterns are taken under the model's edits.
    """
    require_model(model)
    if not isinstance(example, Example):
        example = prompts.encode(model.processor, example)
    chosen = _heads(model, heads)
    if len(kinds := {site.kind for site in chosen}) > 1:
        raise MechattrError("Draw cross-attention and self-attention in views of their own.")
    units = characters(example)
    # A character of several tokens is a query at its last one, where all of it has been seen.
    lasts = torch.tensor(units.cuts[1:]) - 1
    fed = model.processor.input_length(example)
    queries = [
        lasts[torch.isin(lasts, site.position_indices(example)) & (lasts < fed)] for site in chosen
    ]
    _require_few(sum(map(len, queries)) * len(units))
    layers = sorted({layer for site in chosen for layer in site.layers or ()})
    patterns = dict(zip(layers, model.read(example, Site(kinds.pop(), layers)), strict=True))
    across = min(len(chosen), _ACROSS if len(units) <= 24 else 1)
    down, longest = math.ceil(len(chosen) / across), max(map(len, queries))
    height = 130 + 14 * min(longest, 60)
    figure = make_subplots(
        down,
        across,
        subplot_titles=[f"head {_name(site)}" for site in chosen],
        vertical_spacing=110 / (height * down),
        horizontal_spacing=0.09,
    )
    labels = [literal(one_line(label)) for label in units.labels]
    findings = []
    for index, (site, own) in enumerate(zip(chosen, queries, strict=True)):
        assert site.layers
        by_token = site.take(patterns[site.layers[0]].transpose(0, 1)[None], own)[0, :, 0].float()
        weights = by_token.new_zeros(len(own), len(units)).index_add(
            1, units.owners[:fed], by_token
        )
        rows = units.owners[own].tolist()
        if model.is_causal:
            weights[torch.arange(len(units)) > units.owners[own][:, None]] = torch.nan
        if rows:
            last = max(0, int((own < example.n_prompt).sum()) - 1)  # It predicts the answer.
            findings.append(_finding(site, example, int(own[last]), by_token[last]))
        cells = go.Heatmap(
            z=weights.numpy(),
            text=[[f"{labels[row]} → {key}" for key in labels] for row in rows],
            hovertemplate="%{text}<br>%{z:.3f}<extra></extra>",
            hoverongaps=False,
            coloraxis="coloraxis",
        )
        place = {"row": index // across + 1, "col": index % across + 1}
        figure.add_trace(cells, **place)
        figure.update_xaxes(labelled_axis("", units.labels), tickangle=-60, **place)
        row_labels = [units.labels[row] for row in rows]
        figure.update_yaxes(labelled_axis("", row_labels), autorange="reversed", **place)
    scale, bar = [(0, "white"), (1, f"rgb{POSITIVE}")], {"title": "attention", "thickness": 14}
    figure.update_layout(
        template="plotly_white",
        margin={"t": 40, "l": 50, "r": 10},
        meta={"least_width": across * (170 + 11 * min(len(units), 60))},
        coloraxis={"cmin": 0, "cmax": 1, "colorscale": scale, "colorbar": bar},
        plot_bgcolor="#e4e4e4",
        font={"size": 11},
        height=70 + height * down,
    )
    caption = Caption(
        "Where do these heads look?",
        facts(Subject(model.origin(), example.without_target())),
        "Each row shows how one token divides its attention over the columns, from white (none) "
        "to orange (all). 9.6 is head 6 of layer 9. Grey is what a token cannot see.",
        f"From {'; from '.join(findings[:_ACROSS])}." if findings else "",
    )
    return View.of(caption, figures=(figure,))


def _finding(site: Site, example: Example, query: int, weights: Float[Tensor, "key"]) -> str:
    def named(key: int) -> str:
        return f"{word_at(example, key)} with {weights[key]:.2f}"

    first, *second = weights.argsort(descending=True, stable=True)[:2].tolist()
    found = named(first)
    if first == 0 and second and weights[second[0]] > 0:
        found = (
            f"the first token, where idle heads rest, with {weights[0]:.2f}, and then to "
            f"{named(second[0])}"
        )
    return f"{word_at(example, query)}, head {_name(site)} attends most to {found}"


def _heads(model: Model, heads: Sites) -> list[Site]:
    layout, found = model.layout, []
    for site in as_sites(heads):
        site.require_block()
        if not site.has_heads or (site.kind in ("k", "v") and layout.n_kv_heads != layout.n_heads):
            raise MechattrError(f"{site} names no query heads. Give ma.Site('z', layers, heads).")
        kind = "cross_pattern" if site.kind.startswith("cross_") else "pattern"
        for layer in site.names(layout):
            found += [Site(kind, layer, h, site.positions) for h in site.head_indices(layout)]
    return found


def _name(site: Site) -> str:
    return ".".join(str(indices[0]) for indices in (site.layers, site.heads) if indices)


def _require_few(cells: int) -> None:
    if cells > MOST_CELLS:
        raise MechattrError(
            f"These patterns have {cells} cells, and a page holds {MOST_CELLS}. Choose fewer "
            "heads, or only some queries, as in ma.Site('z', 9, 9, positions=-1)."
        )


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
        f"{about_pi(score.metric for score in shown)}"
    )
    caption = Caption(
        "Does the answer change as the explanation says, when the text is taken away?",
        facts(shown[0].subject) if has_facts else {},
        reading.strip(),
        "; ".join(_leader(panel, titles, shown) for panel in panels)
        + (", on this one example alone." if has_facts else "."),
        warnings_of(shown),
    )
    return View.of(caption, figures=(figure,))


def _leader(panel: str, titles: Sequence[str], scores: Sequence[Score]) -> str:
    own = [score for title, score in zip(titles, scores, strict=True) if title == panel]
    methods = [score.method for score in own]
    names = dict(zip(methods, short_names(methods), strict=True))
    if len(own) == 1 or own[0].higher_is_better is None:
        return f"{panel} of {names[own[0].method]} is {own[0].value:.3f}"
    best, second, *_ = sorted(own, key=float, reverse=own[0].higher_is_better)
    return (
        f"{panel} is best by area for {names[best.method]} ({best.value:.3f}, against "
        f"{second.value:.3f} for the next)"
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
        + (f", and {slowest} {times[slowest]:.2g} s" if fastest != slowest else "")
        + ".",
    )
    return View.of(caption, figures=(figure,))


def panels_figure(titles: Sequence[str], legend: int) -> Any:
    """Panels two across, above a legend of so many entries. A narrow page stacks them."""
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
    """Text that stays text, though plotly reads tags and entities in every label."""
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
