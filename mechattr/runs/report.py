"""The page of a run."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mechattr import viz
from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.subject import Subject
from mechattr.rows import files
from mechattr.runs.comparison import conclusion, weights_of
from mechattr.runs.records import Header
from mechattr.runs.summary import as_text
from mechattr.viz import glossary
from mechattr.viz.caption import NOT_RECORDED, Caption, facts, model_name, users_text
from mechattr.viz.page import View
from mechattr.viz.readable import one_line
from mechattr.viz.scores import cost_against_score, curves_view

_MOST_FAILURES = 100


def page(
    header: Header,
    frame: pd.DataFrame,
    summary: pd.DataFrame,
    failures: pd.DataFrame,
    examples: Mapping[int, Sequence[Attribution]],
    zeroed: bool,
    pooled: bool,
    unfinished: str,
) -> View:
    reading = [
        "Each metric has a table, with its best method first. Brackets are 95% intervals, from "
        "1,000 resamples of the examples. A gain above 0 means that a method beats its own scores "
        "shuffled, and methods are ranked by it. Differences between methods are taken on the same "
        "rows, without those that a method flagged as doubtful.",
        glossary.about_pi(header.metrics),
        "Wrong answers count as 0 where higher is better." * zeroed,
        "Steps are pooled." * pooled,
    ]
    caption = Caption(
        f"Which method best explains {model_name(header.model)} on these data?",
        _facts(header, examples),
        " ".join(filter(None, reading)),
        _finding(summary, frame),
        [unfinished] * bool(unfinished) + _warnings(header, frame, failures),
    )
    view = View.of(caption)
    for heading, lines, said in as_text(summary):
        meaning = glossary.plain_name(heading)
        title = f"{heading}: {meaning}" if meaning else heading
        view += View.with_table(Caption(title, finding=said), lines)
    if curves := list(_mean_curves(frame, pooled)):
        view += curves_view(curves, has_facts=False)
    if len(ranked := summary.dropna(subset=["mean", "higher_is_better"])):
        view += cost_against_score(ranked.to_dict("records"))
    if len(failures):
        shown = failures.head(_MOST_FAILURES).fillna("").astype(str)
        heading = f"Failures ({len(shown)} shown of {len(failures)})"
        view += View.with_table(Caption(heading), [list(shown.columns), *shown.to_numpy().tolist()])
    if spelled := [[name, text] for name, text in header.settings.items() if text]:
        view += View.with_table(Caption("Every setting"), [["of", "settings"], *spelled])
    return view + View.of(Caption(f"The first {len(examples)} examples")) + _folded(examples)


def _facts(header: Header, examples: Mapping[int, Sequence[Attribution]]) -> dict[str, str]:
    named = []
    for data in header.data:
        # Earlier releases stored a file's whole path.
        name = Path(data.source).name if files.format_of(Path(data.source)) else data.source
        named.append(f"{name} ({data.rows:,} rows)" if data.rows else name)
    task = {key: value for key, value in header.task.items() if value is not None}
    first = next((found[0] for found in examples.values()), None)
    own = facts(Subject(first.origin, first.example)) if first else {}
    target = task.pop("target", None)
    return {
        "Model": model_name(header.model),
        "Data": ", and then ".join(named) or NOT_RECORDED,
        "Target": f"the template {target!r}" if target else "the model's own answer",
        "Readout": own.get("Readout", NOT_RECORDED),
        "Edits": own.get("Edits", NOT_RECORDED) if header.model["edits"] else "none",
        "Settings": ", ".join(f"{key}={value!r}" for key, value in task.items()),
    }


def _finding(summary: pd.DataFrame, frame: pd.DataFrame) -> str:
    sentences = []
    for metric, lines in summary.groupby("metric", sort=False):
        if said := conclusion(lines):
            sentences.append(f"By {str(metric).partition('(')[0]}, {said[0].lower()}{said[1:]}")
    correct = frame.groupby("row")["correct"].first().dropna()
    if len(correct):
        sentences.append(f"{correct.sum()} of {len(correct)} answers are right.")
    return " ".join(sentences) or "There is nothing to compare: no metric ranks two methods."


def _warnings(header: Header, frame: pd.DataFrame, failures: pd.DataFrame) -> list[str]:
    warnings, stored = [], max(frame["row"].tolist(), default=-1) + 1
    if header.data and (latest := header.data[-1].rows) and stored > latest:
        warnings.append(
            f"The results also hold {stored - latest:,} more rows, from an earlier run. For the "
            "latest data alone, run into a new folder."
        )
    if len(failures):
        warnings.append(
            f"Something failed in {failures['row'].nunique():,} of the rows, and is left out of "
            "the means. See “Failures” below, put the cause right, and run again."
        )
    return warnings


def _folded(examples: Mapping[int, Sequence[Attribution]]) -> View:
    sections = []
    for row, attributions in examples.items():
        example = attributions[0].example
        label = f"{row}: {one_line(users_text(example), 90)} → {one_line(example.output)}"
        for group in _alike(attributions):
            (section,) = viz.compare(group).sections
            sections.append(dataclasses.replace(section, folded=label))
    return View(tuple(sections))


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
