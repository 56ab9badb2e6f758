"""The page of a run."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape

import numpy as np
import pandas as pd
import torch

from mechattr import viz
from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.units import text_of
from mechattr.runs.comparison import weights_of
from mechattr.runs.records import Header
from mechattr.runs.summary import as_text
from mechattr.viz.figures import cost_against_score
from mechattr.viz.page import View
from mechattr.viz.readable import one_line
from mechattr.viz.text import table

_MOST_FAILURES = 100


def page(
    header: Header,
    frame: pd.DataFrame,
    summary: pd.DataFrame,
    failures: pd.DataFrame,
    examples: Mapping[int, Sequence[Attribution]],
    zeroed: bool,
    pooled: bool,
) -> View:
    title = f"Run on {header.model['name']}"
    if header.data:
        title += f", with {header.data[-1].source}"
    settings = ", ".join(
        f"{key}={value!r}" for key, value in header.task.items() if value is not None
    )
    correct = frame.groupby("row")["correct"].first().dropna()
    notes = _about_data(header, max(frame["row"].tolist(), default=-1) + 1)
    if len(correct):
        notes += f" {correct.sum()} of {len(correct)} answers are right."
    if zeroed:
        notes += " Wrong answers count as 0 where higher is better."
    if pooled:
        notes += " Steps are pooled."
    parts = [
        f"<h1>{escape(title)}</h1><p class='note'>{escape(settings)}. Intervals come from 1,000 "
        "resamples of the examples. A gain above 0 means that a method beats its own scores "
        f"shuffled. Differences between methods are taken on the same rows.{notes}</p>",
        *(
            f"<h2>{escape(heading)}</h2><p>{escape(conclusion)}</p>{table(lines)}"
            for heading, lines, conclusion in as_text(summary)
        ),
    ]
    view = View(title, tuple(parts))
    if curves := list(_mean_curves(frame, pooled)):
        view += View("", ("<h2>Mean curves</h2>",)) + viz.curves(curves)
    if len(ranked := summary.dropna(subset=["mean", "higher_is_better"])):
        view += View("", ("<h2>Cost against score</h2>",)) + cost_against_score(
            ranked.to_dict("records")
        )
    if len(failures):
        shown = failures.head(_MOST_FAILURES).fillna("").astype(str)
        heading = f"<h2>Failures ({len(shown)} shown of {len(failures)})</h2>"
        view += View("", (heading + table([list(shown.columns), *shown.to_numpy().tolist()]),))
    view += View("", (f"<h2>The first {len(examples)} examples</h2>",))
    for row, attributions in examples.items():
        example = attributions[0].example
        first, last = example.user_text.nonzero()[[0, -1], 0].tolist()
        asked = one_line(text_of(example, (first, last + 1)), 90)
        label = escape(f"{row}: {asked} → {one_line(example.output)}")
        texts = "".join(
            viz.compare(group, special=False).parts[0] for group in _alike(attributions)
        )
        view += View("", (f"<details><summary>{label}</summary>{texts}</details>",))
    return view


def _about_data(header: Header, stored: int) -> str:
    if not header.data:
        return " The data were not recorded."
    named = [f"{one.source} ({one.rows:,} rows)" if one.rows else one.source for one in header.data]
    text = f" Data: {', and then '.join(named)}."
    if (latest := header.data[-1].rows) and stored > latest:
        text += f" The results also hold {stored - latest:,} more rows, from an earlier run."
    return escape(text)


def _alike(attributions: Sequence[Attribution]) -> Iterator[list[Attribution]]:
    """Those whose targets are grouped alike can share one row of buttons."""
    for cuts in dict.fromkeys(one.rows.cuts for one in attributions):
        yield [one for one in attributions if one.rows.cuts == cuts]


def _mean_curves(frame: pd.DataFrame, pooled: bool) -> Iterator[Score]:
    """Curves whose points depend on the text's length are read off at 21 common fractions."""
    drawn = frame.dropna(subset=["value", "curve"])
    for (method, shuffled, metric), lines in drawn.groupby(
        ["method", "shuffled", "metric"], sort=False
    ):
        grid = lines["grid"].iloc[0]
        if any(other != grid for other in lines["grid"]):
            if any((other[0], other[-1]) != (0, 1) for other in lines["grid"]):
                continue
            grid = np.linspace(0, 1, 21)
        curves = [np.interp(grid, x, y) for x, y in zip(lines["grid"], lines["curve"], strict=True)]
        better = lines["higher_is_better"].iloc[0]
        weights = weights_of(lines, pooled)
        yield Score(
            metric=metric,
            method=f"{method}, shuffled" if shuffled else method,
            value=float(np.average(lines["value"], weights=weights)),
            higher_is_better=None if better is None else bool(better),
            grid=torch.tensor(grid),
            curve=torch.tensor(np.average(curves, axis=0, weights=weights)),
            details=lines["details"].iloc[0],
        )
