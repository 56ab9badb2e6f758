"""One pass over the data before the model loads, to count its rows and find its faults early."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from mechattr.core.example import Example
from mechattr.rows.labels import class_index
from mechattr.rows.sources import Kind, Rows
from mechattr.rows.task import Task
from mechattr.support.errors import MechattrError

_FIRST_ROWS = 20
_MOST_LABELS = 10_000


@dataclass(frozen=True)
class Survey:
    source: str
    count: int | None
    """Of the rows to run, or at most so many where the source streams."""
    labels: dict[str, int]
    """Each with the first row that has it."""

    def require_classes(self, classes: Sequence[str]) -> None:
        """One label that names no class puts the others in doubt, as 1 and 2 do for 0 and 1."""
        for label, row in self.labels.items():
            try:
                class_index(classes, label)
            except MechattrError as error:
                raise MechattrError(
                    f"The label in row {row} of {self.source} names no class. {error} Write the "
                    "labels as those names, or as their numbers from 0."
                ) from None


def survey(rows: Rows, task: Task, limit: int | None) -> Survey:
    if rows.count == 0:
        raise MechattrError("There are no examples to run.")
    count = min(filter(None, (rows.count, limit)), default=None)
    if rows.kind is Kind.ITERATOR or (rows.kind is Kind.LIST and not task.label):
        return Survey(rows.name, count, {})
    # Counting a hub data set would download it twice: its first rows must do.
    most = min(limit or _FIRST_ROWS, _FIRST_ROWS) if rows.kind is Kind.REMOTE else limit
    seen, is_usable, fault, labels = 0, False, "It has no rows.", dict[str, int]()
    for seen, row in enumerate(itertools.islice(rows, most), 1):
        try:
            label = None if isinstance(row, Example) else task.request(row).label
        except MechattrError as error:
            fault = str(error) if seen == 1 else fault
            continue
        is_usable = True
        if label is not None and len(labels) < _MOST_LABELS:
            labels.setdefault(label, seen - 1)
    if not is_usable and rows.kind is not Kind.LIST:
        raise MechattrError(f"No row of {rows.name} can be used. {fault}")
    return Survey(rows.name, count if rows.kind is Kind.REMOTE else seen, labels)
