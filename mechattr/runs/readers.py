"""Rows from files as people save them. Every cell stays text."""

import contextlib
import csv
import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mechattr.runs.task import column_key
from mechattr.support.errors import MechattrError, warn

Row = Mapping[str, Any] | MechattrError
"""Cells by column, or why this row cannot be read."""
IsHeader = Callable[[Iterable[str]], bool]
_HEADER_WITHIN = 20
_SEPARATORS = ",\t;|"


def read(
    source: str | Path, is_header: IsHeader, wanted: str, spaced: Collection[str] = ()
) -> Iterator[Any]:
    """Stream the rows of a file, or of `hf:NAME[:CONFIG]:SPLIT`. Empty rows are not rows.

    `is_header` knows the header by its column names, and `wanted` says in words what they are.
    The cells of a table lose their outer spaces, except in the `spaced` columns.
    """
    if str(source).startswith("hf:"):
        yield from _hub(str(source))
        return
    path = Path(source)
    with _explained(path):
        match path.suffix.lower():
            case ".csv" | ".tsv":
                yield from _delimited(path, is_header, wanted, spaced)
            case ".jsonl" | ".ndjson":
                yield from itertools.starmap(_json_line, _lines(path))
            case ".json":
                yield from _json(path)
            case ".parquet":
                yield from _parquet(path)
            case ".txt":
                yield from (line.strip() for _, line in _lines(path))
            case _:
                raise MechattrError(
                    f"Cannot tell the format of {path}. Give a .csv, .tsv, .json, .jsonl, .parquet "
                    "or .txt file, or hf:NAME:SPLIT."
                )


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise MechattrError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise MechattrError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, RecursionError) as error:
        raise MechattrError(f"{path} is not a valid {path.suffix} file: {error}.") from None


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    with path.open(encoding="utf-8-sig") as file:
        yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())


def _json_line(number: int, line: str) -> Any:
    try:
        return json.loads(line, parse_float=str)
    except (ValueError, RecursionError) as error:
        return MechattrError(f"Line {number} is not JSON: {error}.")


def _json(path: Path) -> list[Any]:
    rows = json.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
    if not isinstance(rows, list):
        raise MechattrError(f"{path} must hold a list of rows, not a {type(rows).__name__}.")
    return rows


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        for batch in file.iter_batches(256):
            yield from batch.to_pylist()


def _hub(source: str) -> Iterator[Row]:
    import datasets

    _, *parts = source.split(":")
    if len(parts) not in (2, 3):
        raise MechattrError(f"Write {source} as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        yield from datasets.load_dataset(*parts[:-1], split=parts[-1], streaming=True)
    except (OSError, ValueError) as error:
        raise MechattrError(f"Cannot read {source}: {str(error).splitlines()[0]}") from error


def _delimited(
    path: Path, is_header: IsHeader, wanted: str, spaced: Collection[str]
) -> Iterator[Row]:
    skipped, separator, header = _header(path, is_header, wanted)
    kept = {index for index, name in enumerate(header) if name in spaced}
    # Where the header has a space after each separator, that is layout and no part of a cell.
    is_padded = (
        not kept or f"{separator} " in dict(itertools.islice(_lines(path), skipped))[skipped]
    )

    def trimmed(cells: list[str]) -> list[str]:
        return [
            cell if at in kept and cell.strip() else cell.strip() for at, cell in enumerate(cells)
        ]

    def records(quoting: Any) -> Iterator[tuple[int, list[str]]]:
        with path.open(encoding="utf-8-sig") as file:
            lines = itertools.islice(file, skipped, None)
            reader = csv.reader(
                lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=is_padded
            )
            line = skipped + 1
            try:
                for cells in reader:
                    yield line, trimmed(cells)
                    line = skipped + reader.line_num + 1
            except csv.Error as error:
                raise MechattrError(
                    f"{path}, line {line}: {error}. Put a cell that holds a quote in quotes, and "
                    "double the ones inside."
                ) from None

    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        # Tab-separated files come with and without quoting. Only the first kind parses as quoted.
        try:
            sum(1 for _ in records(quoting))
        except MechattrError:
            quoting = csv.QUOTE_NONE
    for line, cells in records(quoting):
        if any(cells[len(header) :]):
            yield MechattrError(
                f"Line {line} has {len(cells)} cells, and the header {len(header)}. Put a cell "
                f"that holds {separator!r} in quotes."
            )
        elif len(header) > 1 and list(map(column_key, cells[: len(header)])) == header:
            continue  # The header again, where two files were joined.
        elif any(cells):
            yield dict(itertools.zip_longest(header, cells[: len(header)]))


def _header(path: Path, is_header: IsHeader, wanted: str) -> tuple[int, str, list[str]]:
    """The header's line, its separator and its columns. Titles may come before it."""
    top = list(itertools.islice(_lines(path), _HEADER_WITHIN))
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    found = []
    for number, line in top:
        for separator in dict.fromkeys(usual + _SEPARATORS):
            cells = next(
                csv.reader(
                    [line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True
                )
            )
            columns = [column_key(cell) for cell in cells]
            if is_header(columns):
                found.append((number, separator, columns))
    if not found:
        first = top[0][1].strip()[:200] if top else ""
        raise MechattrError(f"{path} has no header with {wanted}. It begins {first!r}.")
    # A one-word title just above the header may be a column's name too: the header has more cells.
    numbers = [number for number, _ in top]
    near = numbers[numbers.index(found[0][0]) :][:2]
    candidates = [header for header in found if header[0] in near]
    number, separator, columns = max(candidates, key=lambda header: sum(map(bool, header[2])))
    if any(line.strip(f"{_SEPARATORS} \n") for at, line in top if at < number):
        warn(f"{path}: the header is on line {number}, so the lines above it are not rows.")
    while not columns[-1]:
        columns.pop()
    if repeated := [name for name in columns if name and columns.count(name) > 1]:
        raise MechattrError(f"{path} has two columns named {repeated[0]!r}. Rename one.")
    return number, separator, columns
