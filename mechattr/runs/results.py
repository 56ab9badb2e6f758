"""A stored run, as data frames and as a report."""

import csv
import dataclasses
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import regex
import torch

from mechattr import viz
from mechattr.core import storage
from mechattr.core.results import Attribution, Score, Subject
from mechattr.data import tables
from mechattr.data.cells import as_label
from mechattr.runs import summary
from mechattr.runs.folder import Folder, Record, Result, RunHeader
from mechattr.runs.summary import (
    ENOUGH_ROWS,
    GLOSS,
    as_text,
    differences,
    weights_of,
    winners,
)
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.files import PathLike, write_text
from mechattr.viz.caption import (
    NOT_RECORDED,
    Caption,
    about_pi,
    facts,
    listed,
    model_name,
    one_line,
    plain_name,
    users_text,
)
from mechattr.viz.charts import cost_against_score, curves_view
from mechattr.viz.page import View

_SCORE_COLUMNS = ["row", "id", "method", "seconds", *Result.model_fields, "correct", "flagged"]


_MOST_FAILURES = 100


class Run:
    """The results in a run folder. It needs no model, and may be read while the run goes on.

    Steps are averaged within an example, and right and wrong answers count alike. The code of arXiv
    2601.03089 differs in both: `pooled` takes one mean over all steps, and `wrong="zero"` gives a
    wrong answer 0 on each metric of faithfulness where higher is better. With a `limit`, only so
    many rows count.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        wrong: Literal["keep", "zero"] = "keep",
        pooled: bool = False,
        limit: int | None = None,
    ) -> None:
        self._folder = Folder(folder)
        if not (header := self._folder.header()):
            raise MechattrError(f"{Path(folder)} is not a run folder: it has no run.json.")
        if wrong not in ("keep", "zero"):
            raise unknown("choice for wrong answers", wrong, ["keep", "zero"])
        if wrong == "zero" and not header.task.get("label"):
            raise MechattrError(
                "This run does not know which answers are wrong. Run it into a new folder with a "
                "label, as in --label '{answer}'."
            )
        if limit is not None and limit < 1:
            raise MechattrError(f"The limit must be at least 1, not {limit}.")
        self._limit = limit
        self._header, self._zero, self._pooled = header, wrong == "zero", pooled

    def __repr__(self) -> str:
        return f"Run({str(self._folder.path)!r})"

    @property
    def settings(self) -> dict[str, str | None]:
        """For each "method NAME" and "metric NAME", all its settings; None for a function."""
        return dict(self._header.settings)

    @property
    def unfinished(self) -> str:
        """A sentence if the run stopped before the end of its data, and otherwise empty."""
        wanted = self._header.data[-1].rows if self._header.data else None
        stored = len([row for row in self._folder.numbers() if row < (wanted or 0)])
        if not wanted or stored >= min(wanted, self._limit or wanted):
            return ""
        return (
            f"The run is unfinished: it has {stored:,} of its {wanted:,} rows. Run it again to "
            "compute the rest."
        )

    def frame(self) -> pd.DataFrame:
        """A line for each row, method, metric and control. `value` is NaN where it is undefined."""
        lines = [
            {
                "row": record.row,
                "id": record.id,
                "correct": correct,
                "method": name,
                "seconds": found.seconds,
                "flagged": bool(found.attribution and found.attribution["flags"]),
                **vars(_zeroed(result) if self._zero and correct is False else result),
            }
            for record in self._folder.records(self._limit)
            for correct in [_is_correct(record)]
            for name, found in record.methods.items()
            for result in found.results
            if not result.error
        ]
        frame = pd.DataFrame(lines, columns=_SCORE_COLUMNS).drop(columns="error")
        return frame.astype({"value": float, "shuffled": bool, "flagged": bool})

    def failures(self) -> pd.DataFrame:
        """Why each row, method or metric failed. A blank method or metric stands for all."""
        records = self._folder.records(self._limit)
        lines = [(record.row, record.id, *one) for record in records for one in record.reasons()]
        return pd.DataFrame(lines, columns=["row", "id", "method", "metric", "reason"])

    def summary(self) -> pd.DataFrame:
        """Methods by metrics: the mean, its gain over the shuffle, its rank and how far it is
        behind the best, with 95% intervals."""
        return summary.summarise(self.frame(), self.failures(), self._header, self._pooled)

    def differences(self) -> pd.DataFrame:
        """For each metric and pair of methods, how much better `method` is than `other`.

        It is what the ranking goes by, on the rows that both have, with a 95% interval. The best
        come first.
        """
        return differences(self.frame(), self._pooled)

    def winners(self) -> dict[str, list[str]]:
        """For each metric, the best method, followed by any that tie with it."""
        return winners(self.summary())

    def attributions(self, row: int) -> dict[str, Attribution]:
        if not (record := self._folder.record(row)):
            raise unknown(
                "row", row, [f"0 to {sum(1 for _ in self._folder.records(self._limit)) - 1}"]
            )
        return _attributions(record)

    def report(self, examples: int = 20) -> View:
        """One page: the summary, curves, cost, failures, and the first rows to browse."""
        shown: dict[int, Any] = {}
        for record in self._folder.records(self._limit):
            if len(shown) == examples:
                break
            if found := _attributions(record):
                shown[record.row] = list(found.values())
        header, frame, failures = self._header, self.frame(), self.failures()
        table = summary.summarise(frame, failures, header, self._pooled)
        return _report(
            header, frame, table, failures, shown, self._zero, self._pooled, self.unfinished
        )

    def write_csv(self, path: PathLike) -> None:
        """The summary, with a BOM for spreadsheets, and no name that reads as a formula."""
        table, text = self.summary(), io.StringIO()
        for column in ("method", "metric"):
            table[column] = (
                table[column].astype(str).str.replace(r"^(?=[=+\-@\s\d])", "'", regex=True)
            )
        table.to_csv(text, index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        write_text(path, "\ufeff" + text.getvalue())


def _attributions(record: Record) -> dict[str, Attribution]:
    stored = {name: found.attribution for name, found in record.methods.items()}
    return {name: storage.from_content(one, Attribution) for name, one in stored.items() if one}


def _is_correct(record: Record) -> bool | None:
    """Whether the answer begins with the label's words, or is its class by name or number."""
    if record.label is None or not record.example:
        return None
    example = storage.example_from(record.example)
    if record.label_class is not None:
        return record.label_class == example.targets[0]
    answer, label = (
        [*map(as_label, regex.findall(r"-?\d+(?:[.,]\d+)*|\w+", text.casefold()))]
        for text in (example.output, record.label)
    )
    if example.is_classification:
        return label in (answer, [str(example.targets[0])])
    return (
        answer[: len(label)] == label if label else example.output.split() == record.label.split()
    )


def _zeroed(result: Result) -> Result:
    if not (result.higher_is_better and result.steps):
        return result
    curve = result.curve and [0.0] * len(result.curve)
    zeros = {"value": 0.0, "steps": dict.fromkeys(result.steps, 0.0), "curve": curve}
    return result.model_copy(update=zeros)


def _report(
    header: RunHeader,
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
        GLOSS,
        about_pi(header.metrics),
    ]
    if zeroed:
        reading.append("Wrong answers count as 0 where higher is better.")
    if pooled:
        reading.append("Steps are pooled.")
    caption = Caption(
        f"Which method best explains {model_name(header.model)} on these data?",
        _facts(header, examples) | _accuracy(frame),
        " ".join(filter(None, reading)),
        _finding(summary),
        list(filter(None, [unfinished, *_warnings(header, frame, failures)])),
    )
    view = View.of(caption)
    for heading, lines, said in as_text(summary):
        meaning = plain_name(heading)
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


def _facts(header: RunHeader, examples: Mapping[int, Sequence[Attribution]]) -> dict[str, str]:
    named = []
    for data in header.data:
        # Earlier releases stored a file's whole path.
        name = Path(data.source).name if tables.format_of(Path(data.source)) else data.source
        named.append(f"{name} ({data.rows:,} rows)" if data.rows else name)
    unsaid = ("readout", "readout_is_default")
    task = {k: v for k, v in header.task.items() if v is not None and k not in unsaid}
    first = next((found[0] for found in examples.values()), None)
    own = facts(Subject(first.origin, first.example)) if first else {}
    target = task.pop("target", None)
    if target or (first and first.example.is_classification):  # Nothing was generated.
        task = {k: v for k, v in task.items() if k not in ("max_tokens", "temperature", "seed")}
    return {
        "Model": model_name(header.model),
        "Data": ", and then ".join(named) or NOT_RECORDED,
        "Target": f"the template {target!r}" if target else "the model's own answer",
        "Readout": own.get("Readout", NOT_RECORDED),
        "Edits": own.get("Edits", NOT_RECORDED) if header.model["edits"] else "none",
        "Settings": ", ".join(f"{key}={value!r}" for key, value in task.items()) or "none",
    }


def _accuracy(frame: pd.DataFrame) -> dict[str, str]:
    correct = frame.groupby("row")["correct"].first().dropna()
    return {"Right answers": f"{correct.sum()} of {len(correct)}"} if len(correct) else {}


def _finding(summary: pd.DataFrame) -> str:
    ranked = summary[summary.groupby("metric")["rank"].transform("count") > 1]
    leads: dict[str, list[str]] = {}
    for metric, best in winners(ranked).items():
        said = f"{best[0]} is best" if len(best) == 1 else f"{listed(best)} cannot be told apart"
        leads.setdefault(said, []).append(metric.partition("(")[0])
    if not leads:
        return "There is nothing to compare: no metric ranks two methods."
    rows = int(ranked["n"].max())
    doubt = ", which are too few to be sure" if rows < ENOUGH_ROWS else ""
    clauses = "; ".join(f"{said} by {listed(metrics)}" for said, metrics in leads.items())
    return f"{clauses}, on {rows:,} rows{doubt}."


def _warnings(header: RunHeader, frame: pd.DataFrame, failures: pd.DataFrame) -> list[str]:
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
