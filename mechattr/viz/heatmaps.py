"""Heat maps of attributions and of grids."""

import dataclasses
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.grid import Grid, label
from mechattr.core.subject import Subject
from mechattr.core.units import characters
from mechattr.support.errors import unknown
from mechattr.viz import glossary
from mechattr.viz.caption import Caption, aim_of, earlier_settings, facts
from mechattr.viz.page import View
from mechattr.viz.plots import heatmap_figure
from mechattr.viz.readable import quoted, readable, require

_MOST_FEATURES = 30
_PLURALS = {"pos": "tokens", "site": "parts of the model"}
_Axis = tuple[str, Sequence[str]]


def heatmap(attribution: Attribution, *, special: bool = False) -> View:
    """Targets by tokens. What a target cannot see is grey; `special` adds BOS and the like."""
    shown = readable(attribution)
    kept = shown.visible.any(dim=0) & (shown.columns.any(~shown.example.special) | special)
    scores = shown.scores.where(shown.visible, torch.nan)[:, kept]
    labels = [name for name, keep in zip(shown.labels, kept, strict=True) if keep]
    subject, axes = Subject(shown.origin, shown.example), [("target", shown.target_labels)]
    axes.append(("input", labels))
    caption = Caption(
        f"Which parts of the text led to each part of {aim_of(subject)}?",
        facts(subject) | {"Method": shown.method} | earlier_settings(shown),
        "A row is a target, and a column is a part of the text. Orange counts for the target, and "
        "blue against it. Grey is text that comes after the target.",
        _extremes(scores, *axes),
        [glossary.warning(shown.method, flag) for flag in shown.flags],
    )
    return View.of(caption, figures=(heatmap_figure(shown.method, scores, *axes),))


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
    drawn = [(rows, row_labels), ("input" if columns == "pos" else columns, labels)]
    if axes == ["feature"]:
        values, drawn = values.T, drawn[::-1]
    subject = Subject(scores.origin, scores.example, len(scores.prompts) or 1)
    places = " and ".join(_PLURALS.get(axis, f"{axis}s") for axis in (rows, columns) if axis)
    signs = "Orange supports the target, by raising its readout, and blue works against it."
    if " less " in scores.method:
        signs = (
            "This is a difference: orange where the first is higher, and blue where it is lower."
        )
    caption = Caption(
        f"Which {places} matter for {aim_of(subject)}?",
        facts(subject) | {"Method": title} | earlier_settings(scores),
        f"Each cell is the score of one place in the model. {signs}",
        _extremes(values, *drawn),
    )
    return View.of(caption, figures=(heatmap_figure(title, values, *drawn),))


def _extremes(values: Float[Tensor, "row column"], rows: _Axis, columns: _Axis) -> str:
    flat = values.nan_to_num(0).flatten()
    if not flat.any():
        return "Every score is 0."

    def named(index: int) -> str:
        places = zip((rows, columns), divmod(index, values.shape[1]), strict=True)
        parts = [
            f"{axis} {quoted(labels[at]) if axis in ('input', 'target') else labels[at]}"
            for (axis, labels), at in places
            if axis
        ]
        return f"{', '.join(parts)} ({flat[index]:.3g})"

    ends = [f"The highest score is at {named(int(flat.argmax()))}."] * bool(flat.max() > 0)
    ends += [f"The most negative is at {named(int(flat.argmin()))}."] * bool(flat.min() < 0)
    return " ".join(ends)


def _largest_features(scores: Grid) -> Grid:
    dim = list(scores.axes).index("feature")
    sizes = scores.scores.abs().movedim(dim, 0).reshape(len(scores.axes["feature"]), -1).sum(dim=1)
    kept = sizes.argsort(descending=True, stable=True)[:_MOST_FEATURES]
    axes = {**scores.axes, "feature": [scores.axes["feature"][index] for index in kept.tolist()]}
    return dataclasses.replace(
        scores, scores=scores.scores.index_select(dim, kept), axes=axes, each=None
    )
