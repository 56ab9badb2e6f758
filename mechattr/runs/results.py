"""A stored run, as data frames and as a report."""

import csv
import io
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import regex

from mechattr.core import storage
from mechattr.core.attribution import Attribution
from mechattr.rows.labels import as_label
from mechattr.runs import comparison, report, summary
from mechattr.runs.folder import Folder
from mechattr.runs.records import Record, Result
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.files import PathLike, write_text
from mechattr.viz.page import View

_SCORE_COLUMNS = ["row", "id", "method", "seconds", *Result.model_fields, "correct", "flagged"]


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
        return comparison.differences(self.frame(), self._pooled)

    def winners(self) -> dict[str, list[str]]:
        """For each metric, the best method, followed by any that tie with it."""
        return comparison.winners(self.summary())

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
        return report.page(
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
