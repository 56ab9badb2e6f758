"""Rows as version 1 read them, faults included, to recognise those in its folders."""

import csv
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mechattr.rows.cells import Cells
from mechattr.rows.columns import TEXT_COLUMNS, column_key
from mechattr.rows.files import TEXT_TABLES
from mechattr.rows.sources import Kind, Rows
from mechattr.runs.task import Request, Task
from mechattr.runs.templates import EXPLAIN, parts_of


class Reading:
    """Ask for rows in rising order."""

    def __init__(self, rows: Rows, task: Task) -> None:
        path = Path(rows.name)
        self._task = task
        self._splits_text = rows.kind is Kind.FILE and path.suffix.lower() in TEXT_TABLES
        self._old_rows = enumerate(_rows(path, task))

    def request(self, number: int, row: Any) -> tuple[Request | None, bool]:
        """What it made of the row of this number, and whether that was `row` or other lines."""
        old = now = row.given if isinstance(row, Cells) else row
        try:
            if self._splits_text:
                old = next(found for at, found in self._old_rows if at == number)
            if isinstance(now, Mapping) and self._splits_text:
                now = {name: cell and cell.strip() for name, cell in now.items()}
            return _request(self._task, old), not self._splits_text or old == now
        except (StopIteration, ValueError, TypeError, LookupError, csv.Error):
            return None, False


def _request(task: Task, row: Any) -> Request:
    if isinstance(row, str):
        row = {task.text_column or "text": row}
    cells = {column_key(name): value for name, value in dict(row).items()}
    if task.template:
        prompt, explained = _filled(task.template, cells)
    else:
        column = task.text_column or next(name for name in TEXT_COLUMNS if name in cells)
        prompt, explained = str(cells[column_key(column)]), ()
    templates = (task.target, task.foil, task.label, task.pair)
    target, foil, label, pair = (text and _filled(text, cells)[0] for text in templates)
    gold = ()
    if task.gold_column:
        gold = _gold(cells[column_key(task.gold_column)], explained[0][0] if explained else 0)
    id_ = None if cells.get("id") is None else str(cells["id"])
    return Request(prompt, explained, target, foil, gold, id_, label, pair=pair)


def _filled(template: str, cells: Mapping[str, Any]) -> tuple[str, Any]:
    text, explained = "", []
    for literal, name, mark in parts_of(template):
        start = len(text + literal)
        text += literal + (str(cells[name]) if name else "")
        if mark == EXPLAIN:
            explained.append((start, len(text)))
    return text, tuple(explained)


def _gold(value: Any, shift: int) -> Any:
    if not isinstance(value, list | tuple):
        value = json.loads(str(value)) if str(value).startswith("[") else [str(value)]
    pieces = [value] if value and isinstance(value[0], int) else value
    return tuple(p if isinstance(p, str) else (p[0] + shift, p[1] + shift) for p in pieces)


def _rows(path: Path, task: Task) -> Iterator[Any]:
    if path.suffix.lower() == ".txt":
        yield from (line.strip() for _, line in _lines(path))
        return
    skipped, separator, header = _header(path, task)

    def records(quoting: Any) -> Iterator[list[str]]:
        with path.open(encoding="utf-8-sig") as file:
            lines = itertools.islice(file, skipped, None)
            yield from csv.reader(
                lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True
            )

    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        try:
            sum(1 for _ in records(quoting))
        except csv.Error:
            quoting = csv.QUOTE_NONE
    for cells in ([cell.strip() for cell in record] for record in records(quoting)):
        own = cells[: len(header)]
        if any(cells[len(header) :]):
            yield None
        elif any(own) and not (len(header) > 1 and list(map(column_key, own)) == header):
            yield dict(itertools.zip_longest(header, own))


def _header(path: Path, task: Task) -> tuple[int, str, list[str]]:
    top = list(itertools.islice(_lines(path), 20))
    separators = "\t,;|" if path.suffix.lower() == ".tsv" else ",\t;|"
    found = []
    for (number, line), separator in itertools.product(top, separators):
        start = line[: csv.field_size_limit()]
        cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
        if task.is_header(cells):
            found.append((number, separator, [column_key(cell) for cell in cells]))
    numbers = [number for number, _ in top]
    near = numbers[numbers.index(found[0][0]) :][:2]
    candidates = [header for header in found if header[0] in near]
    number, separator, columns = max(candidates, key=lambda header: sum(map(bool, header[2])))
    while not columns[-1]:
        columns.pop()
    return number, separator, columns


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
