"""The rows of the data beside those of the folder: which are still to do."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from mechattr.core.example import Example
from mechattr.rows.cells import Cells
from mechattr.rows.sources import Rows
from mechattr.runs import version_1
from mechattr.runs.fingerprints import Fingerprint, fingerprint
from mechattr.runs.folder import Folder
from mechattr.runs.job import Job
from mechattr.runs.ledger import compared
from mechattr.runs.records import READING, Record
from mechattr.runs.task import Request, digest
from mechattr.support.errors import MechattrError, warn

Entry = tuple[Record, Request | Example | None]
"""With no request, the row cannot be read, and the record says why."""


class Backlog:
    """Reading it changes nothing in the folder. `store` does."""

    def __init__(
        self, job: Job, folder: Folder, rows: Rows, limit: int | None, resumes: bool
    ) -> None:
        self.job, self.folder, self.rows, self.limit = job, folder, rows, limit
        self.done = 0
        """How many rows so far need nothing more."""
        self.has_succeeded, self.first_failure = False, ""
        self._numbers = set(folder.numbers() if resumes else ())
        self._version_1 = version_1.Reading(rows, job.task)
        self._misread_from: int | None = None
        self._has_warned_of_reading = False
        self._last_readout: tuple[Any, Fingerprint | None] = None, None

    def __iter__(self) -> Iterator[Entry]:
        prompts_seen, count = collections.Counter[str](), 0
        for count, row in enumerate(itertools.islice(self.rows, self.limit), 1):
            record, request = self._fresh(count - 1, row)
            if self.job.task.temperature and isinstance(request, Request):
                prompt = digest(Request(request.prompt))
                request = dataclasses.replace(request, repeat=prompts_seen[prompt])
                prompts_seen[prompt] += 1
            stored = self.folder.record(record.row) if record.row in self._numbers else None
            if stored and stored.example:
                record, request = self._resumed(stored, (record, request), row)
            is_known_fault = request is None and stored and stored.error == record.error
            if is_known_fault or (request is not None and not self.job.lacks(record)):
                self._count(record)
            else:
                yield record, request
        if beyond := sum(number >= count for number in self._numbers):
            warn(
                f"This run ends after row {count - 1}, but {self.folder.path} holds {beyond} more "
                "from an earlier one, and its results include them. For this run's rows alone, "
                "choose a new folder."
            )

    def store(self, record: Record) -> None:
        if self._misread_from is not None:
            self.folder.set_aside(self._misread_from)
            self._misread_from = None
        self.folder.write(record)
        self._count(record)

    def _count(self, record: Record) -> None:
        self.done += 1
        found = (one for name, one in record.methods.items() if name in self.job.methods)
        self.has_succeeded = self.has_succeeded or any(one.attribution for one in found)
        if not self.first_failure:
            own = (why for name, _, why in record.reasons() if name in ("", *self.job.methods))
            self.first_failure = next((f"Row {record.row}: {why}" for why in own), "")

    def _fresh(self, number: int, row: Any) -> Entry:
        try:
            request = row if isinstance(row, Example) else self.job.task.request(row)
        except MechattrError as error:
            return Record(row=number, reading=READING, id=_id_of(row), error=str(error)), None
        label = request.label if isinstance(request, Request) else None
        record = Record(row=number, reading=READING, id=request.id, label=label)
        if record.id != request.id:
            record.error = f"The id '{record.id}' holds half of a character. Give valid text."
            return record, None
        record.digest = digest(request)
        if isinstance(request, Example) and not isinstance(request.readout, str):
            if self._last_readout[0] is not request.readout:
                self._last_readout = request.readout, fingerprint(request.readout)
            record.readout = self._last_readout[1]
        return record, request

    def _resumed(self, stored: Record, entry: Entry, row: Any) -> Entry:
        """The stored record, if it is this row's."""
        (record, request), out = entry, self.folder.path
        if stored.digest == record.digest:
            if record.readout:
                what = f"the readout of the rows of {out}"
                compared(stored.readout, record.readout, what, "Choose a new folder")
            return stored, request
        old, is_same_row = None, False
        if stored.reading < READING:
            old, is_same_row = self._version_1.request(stored.row, row)
        if old is None or digest(old) != stored.digest:
            raise MechattrError(
                f"Row {stored.row} is not the one stored in {out}: the data have changed. Choose a "
                "new folder."
            )
        if is_same_row:
            self._warn_of_reading(stored.row, old, entry)
            return stored, old
        warn(
            f"Version 1 split {self.rows.name} into other rows: its row {stored.row} was "
            f"{str(old.prompt)[:80]!r}. From there on they are computed again, and their old files "
            f"go to {self.folder.misread}."
        )
        self._misread_from = stored.row
        self._numbers = {number for number in self._numbers if number < stored.row}
        return entry

    def _warn_of_reading(self, number: int, old: Request, entry: Entry) -> None:
        if self._has_warned_of_reading:
            return
        self._has_warned_of_reading = True
        record, new = entry
        change = f"it is now refused ({record.error})"
        if new is not None:
            name = next(name for name, value in vars(old).items() if value != vars(new)[name])
            change = f"its {name} was {_short(vars(old)[name])}, and is {_short(vars(new)[name])}"
        warn(
            f"Version 1 read some rows of {self.rows.name} differently, first row {number}: "
            f"{change}. They keep their stored results. For today's reading of every row, choose a "
            "new folder."
        )


def _short(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 90 else f"{text[:40]} … {text[-40:]}"


def _id_of(row: Any) -> str | None:
    try:
        return row.id if isinstance(row, Cells) else None
    except MechattrError:
        return None
