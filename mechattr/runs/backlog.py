"""The rows of the data beside those of the folder: which are still to do."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from mechattr.core.example import Example
from mechattr.rows.cells import Cells
from mechattr.rows.sources import Rows
from mechattr.rows.task import Request, digest
from mechattr.runs.fingerprints import Fingerprint, fingerprint
from mechattr.runs.folder import Folder
from mechattr.runs.job import Job
from mechattr.runs.ledger import require_same
from mechattr.runs.records import Record
from mechattr.support.errors import MechattrError

Entry = tuple[Record, Request | Example | None]
"""With no request, the row cannot be read, and the record says why."""


class Backlog:
    """Reading it changes nothing in the folder. `store` does."""

    def __init__(
        self, job: Job, folder: Folder, rows: Rows, limit: int | None, resumes: bool
    ) -> None:
        self.job, self.folder, self.rows, self.limit = job, folder, rows, limit
        self.read = 0
        self.done = 0
        """How many rows so far need nothing more."""
        self.has_succeeded, self.first_failure = False, ""
        self._numbers = set(folder.numbers() if resumes else ())
        self._last_readout: tuple[Any, Fingerprint | None] = None, None

    def __iter__(self) -> Iterator[Entry]:
        prompts_seen = collections.Counter[str]()
        for number, row in enumerate(itertools.islice(self.rows, self.limit)):
            self.read = number + 1
            record, request = self._fresh(number, row)
            if self.job.task.temperature and isinstance(request, Request):
                prompt = digest(Request(request.prompt))
                request = dataclasses.replace(request, repeat=prompts_seen[prompt])
                prompts_seen[prompt] += 1
            stored = self.folder.record(record.row) if record.row in self._numbers else None
            if stored and stored.example:
                self._require_same_row(stored, record)
                record = stored
            is_known_fault = request is None and stored and stored.error == record.error
            if is_known_fault or (request is not None and not self.job.lacks(record)):
                self._count(record)
            else:
                yield record, request

    def store(self, record: Record) -> None:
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
            return Record(row=number, id=_id_of(row), error=str(error)), None
        label = request.label if isinstance(request, Request) else None
        record = Record(row=number, id=request.id, label=label)
        if record.id != request.id:
            record.error = f"The id '{record.id}' holds half of a character. Give valid text."
            return record, None
        record.digest = digest(request)
        if isinstance(request, Example) and not isinstance(request.readout, str):
            if self._last_readout[0] is not request.readout:
                self._last_readout = request.readout, fingerprint(request.readout)
            record.readout = self._last_readout[1]
        return record, request

    def _require_same_row(self, stored: Record, record: Record) -> None:
        out = self.folder.path
        if stored.digest != record.digest:
            raise MechattrError(
                f"Row {stored.row} is not the one stored in {out}: the data have changed. Choose a "
                "new folder."
            )
        if stored.readout and record.readout:
            what = f"the readout of the rows of {out}"
            require_same(stored.readout, record.readout, what, "Choose a new folder")


def _id_of(row: Any) -> str | None:
    try:
        return row.id if isinstance(row, Cells) else None
    except MechattrError:
        return None
