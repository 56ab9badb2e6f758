"""A stored run, as data frames and as a report."""

import csv
import io
from pathlib import Path
from typing import Any

import pandas as pd

from mechattr.core import storage
from mechattr.core.attribution import Attribution
from mechattr.core.errors import MechattrError, unknown
from mechattr.core.files import PathLike, write_text
from mechattr.runs import report, summary
from mechattr.runs.folder import Folder, Record, Result
from mechattr.viz.page import View

_SCORE_COLUMNS = ["row", "id", "method", "seconds", *Result.model_fields]


class Run:
    """The results in a run folder. It needs no model, and may be read while the run goes on."""

    def __init__(self, folder: PathLike) -> None:
        self._folder = Folder(folder)
        if not (header := self._folder.header()):
            raise MechattrError(f"{Path(folder)} is not a run folder: it has no run.json.")
        self._header = header

    def __repr__(self) -> str:
        return f"Run({str(self._folder.path)!r})"

    def frame(self) -> pd.DataFrame:
        """A line for each row, method, metric and control. `value` is NaN where it is undefined."""
        lines = [
            {
                "row": record.row,
                "id": record.id,
                "method": name,
                "seconds": found.seconds,
                **vars(result),
            }
            for record in self._folder.records()
            for name, found in record.methods.items()
            for result in found.results
            if not result.error
        ]
        frame = pd.DataFrame(lines, columns=_SCORE_COLUMNS).drop(columns="error")
        return frame.astype({"value": float, "shuffled": bool})

    def failures(self) -> pd.DataFrame:
        """Why each row, method or metric failed. A blank method or metric stands for all."""
        lines = []
        for record in self._folder.records():
            errors = [("", "", record.error)]
            for name, found in record.methods.items():
                errors += [
                    (name, "", found.error),
                    *((name, r.metric, r.error) for r in found.results),
                ]
            lines += [
                (record.row, record.id, *error) for error in dict.fromkeys(errors) if error[2]
            ]
        return pd.DataFrame(lines, columns=["row", "id", "method", "metric", "reason"])

    def summary(self) -> pd.DataFrame:
        """Methods by metrics: the mean and its gain over the shuffle, with 95% intervals."""
        return summary.summarise(
            self.frame(), self.failures(), self._header.methods, self._header.metrics
        )

    def attributions(self, row: int) -> dict[str, Attribution]:
        if not (record := self._folder.record(row)):
            raise unknown("row", row, [f"0 to {sum(1 for _ in self._folder.records()) - 1}"])
        return _attributions(record)

    def report(self, examples: int = 20) -> View:
        """One page: the summary, curves, cost, failures, and the first rows to browse."""
        shown: dict[int, Any] = {}
        for record in self._folder.records():
            if len(shown) == examples:
                break
            if found := _attributions(record):
                shown[record.row] = list(found.values())
        header, frame, failures = self._header, self.frame(), self.failures()
        table = summary.summarise(frame, failures, header.methods, header.metrics)
        return report.page(header, frame, table, failures, shown)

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
