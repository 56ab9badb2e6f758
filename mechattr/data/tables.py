"""Any source of data as rows: a file as people save it, a table in memory, or a hub data set.

`rows_of` tells which it is. A file goes by the ending of its name, and `delimited.py` reads those
that are plain text.
"""

import codecs
import contextlib
import enum
import functools
import itertools
import json
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mechattr.data import delimited
from mechattr.data.cells import CHAT_COLUMN, Cells, NeededColumns, Number, column_key
from mechattr.data.delimited import (
    HEADER_WITHIN,
    HeaderLine,
    Line,
    TextFile,
    chosen_header,
    filled_width,
    rows_under,
)
from mechattr.support.errors import MechattrError, printable

HUB = "hf:"


TEXT_TABLES = (".csv", ".tsv", ".txt")
_TEXT = (*TEXT_TABLES, ".json", ".jsonl", ".ndjson")
_BINARY = (".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_DAMAGE = (EOFError, RecursionError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


_FRAME_ROWS_AT_ONCE = 1024


class Kind(enum.Enum):
    FILE = enum.auto()
    TABLE = enum.auto()
    REMOTE = enum.auto()
    """A table that is downloaded each time that it is read."""
    LIST = enum.auto()
    ITERATOR = enum.auto()
    """It can be read once, and may be live."""


@dataclass(frozen=True)
class Rows:
    """Each is `Cells`, a text, a chat, ids, an example, or the error that reading it gave."""

    name: str
    kind: Kind
    read: Callable[[], Iterator[Any]]
    count: int | None = None

    def __iter__(self) -> Iterator[Any]:
        return self.read()


def rows_of(source: Any, wanted: NeededColumns, encoding: str = "utf-8") -> Rows:
    require_encoding(encoding)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if name.startswith(HUB):
            return Rows(printable(name), Kind.REMOTE, functools.partial(_hub, name))
        return Rows(printable(name), Kind.FILE, lambda: read_file(Path(name), wanted, encoding))
    if isinstance(source, pd.DataFrame):
        return Rows("a data frame", Kind.TABLE, lambda: of_frame(source), len(source))
    if isinstance(source, Mapping):
        return _of_dict(source)
    if _is_data_set(source):
        return _data_set(source)
    if hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns"):
        return Rows("a table", Kind.TABLE, functools.partial(_arrow, source), len(source))
    if not isinstance(source, Iterable | Sized) or isinstance(source, bytes):
        raise MechattrError(
            f"Cannot read rows from a {type(source).__name__}. Give a file, a table or a list."
        )
    items: Any = source
    if isinstance(source, Sized) and not isinstance(source, Iterator):
        return Rows("a list", Kind.LIST, lambda: map(as_row, items), len(source))
    return Rows("an iterator", Kind.ITERATOR, lambda: map(as_row, items))


def _of_dict(table: Mapping[Any, Any]) -> Rows:
    if any(map(_is_data_set, table.values())):
        raise MechattrError(
            f"This data set has the splits {', '.join(map(str, table))}. Choose one, as in "
            f"data[{next(iter(table))!r}]."
        )
    if not are_columns(table):
        raise MechattrError("A dict must have a list for each column. Put a single row in a list.")
    count = len(next(iter(table.values())))
    return Rows("a dict of columns", Kind.TABLE, lambda: of_columns(table), count)


def _is_data_set(source: Any) -> bool:
    """Without importing `datasets`, which is slow."""
    return hasattr(source, "with_format") and hasattr(source, "features")


def _data_set(data: Any) -> Rows:
    known = [str(part) for part in (data.info.dataset_name, data.split) if part]
    name = f"the data set {':'.join(known)}" if known else "a data set"
    read = functools.partial(of_data_set, data)
    if isinstance(data, Sized):
        return Rows(name, Kind.TABLE, read, len(data))
    return Rows(name, Kind.ITERATOR, read)


def _arrow(table: Any) -> Iterator[Any]:
    import pyarrow

    whole = pyarrow.table(table)
    return of_arrow(whole.schema, whole.to_batches(256))


def _hub(source: str) -> Iterator[Any]:
    import datasets

    _, *parts = source.split(":")
    if len(parts) not in (2, 3):
        raise MechattrError(f"Write {source} as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        data = datasets.load_dataset(*parts[:-1], split=parts[-1], streaming=True)
        yield from of_data_set(data)
    except (OSError, ValueError) as error:
        raise MechattrError(f"Cannot read {source}: {str(error).splitlines()[0]}") from error


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        inner = Path(path.stem).suffix.lower()
        return inner if inner in _TEXT else None
    return suffix if suffix in (*_TEXT, *_BINARY) else None


def read_file(path: Path, wanted: NeededColumns, encoding: str) -> Iterator[Any]:
    """Each row, or the reason why it cannot be read. Empty lines are not rows."""
    text = TextFile(path, encoding)
    with explained(path, encoding):
        match format_of(path):
            case ".csv":
                yield from delimited.table(text, wanted, ",")
            case ".tsv":
                yield from delimited.table(text, wanted, "\t")
            case ".txt":
                yield from delimited.plain_text(text, wanted)
            case ".jsonl" | ".ndjson":
                yield from itertools.starmap(_json_line, text.filled())
            case ".json":
                yield from _json(text, wanted)
            case ".parquet":
                yield from _parquet(path)
            case ".xlsx":
                yield from _workbook(path, wanted)
            case _:
                raise MechattrError(
                    f"Cannot tell the format of {path}. Give a .csv, .tsv, .txt, .json or .jsonl "
                    "file, which may be compressed, a .parquet or .xlsx file, or hf:NAME:SPLIT."
                )


def require_encoding(encoding: str) -> None:
    try:
        "".encode(codecs.lookup(encoding).name)
    except (LookupError, TypeError):
        raise MechattrError(
            f"There is no encoding {encoding!r}. Name one such as utf-8, cp1252 or utf-16."
        ) from None


@contextlib.contextmanager
def explained(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise MechattrError(
            f"{path} is not {encoding.upper()} text. Save it as UTF-8, or give its encoding, as in "
            "--encoding cp1252 or encoding='utf-16'."
        ) from None
    except OSError as error:
        raise MechattrError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, *_DAMAGE) as error:
        raise MechattrError(f"{path} is not a valid {path.suffix} file: {error}.") from None


def _json_line(number: int, line: str) -> Any:
    try:
        row = json.loads(line, parse_float=Number)
    except (ValueError, RecursionError) as error:
        return MechattrError(f"Line {number} is not JSON: {error}.")
    if isinstance(row, list) and any(isinstance(x, dict) and "role" not in x for x in row):
        return MechattrError(f"Line {number} holds a list of rows. Name such a file .json.")
    return as_row(row)


def _json(file: TextFile, wanted: NeededColumns) -> Iterator[Any]:
    """A list of rows, an object that holds them, or JSON Lines, as `datasets` writes them."""
    top = list(itertools.islice(file.filled(), 2))
    if len(top) == 2 and not isinstance(_json_line(*top[0]), MechattrError):
        return itertools.starmap(_json_line, file.filled())
    content = json.loads("".join(file), parse_float=Number)
    if isinstance(content, list):
        return map(as_row, content)
    if not isinstance(content, Mapping):
        raise MechattrError(f"{file.path} must hold a list of rows, not {str(content)[:40]!r}.")
    if not wanted.is_header(content) and (rows := _rows_inside(content)) is not None:
        return map(as_row, rows)
    return of_columns(content) if are_columns(content) else iter([Cells(content)])


def _rows_inside(content: Mapping[str, Any]) -> list[Any] | None:
    """As pandas writes with orient="split", "table" or "index", or under one key such as "data"."""
    lists = {key: value for key, value in content.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys() and all(isinstance(x, list) for x in lists["data"]):
        return [dict(zip(lists["columns"], row, strict=True)) for row in lists["data"]]
    held = [key for key, rows in lists.items() if rows and all(type(x) is dict for x in rows)]
    if len(held) > 1:
        raise MechattrError(f"It has rows under several keys: {', '.join(held)}. Save one alone.")
    if held:
        return lists[held[0]]
    is_by_index = content and all(isinstance(row, dict) for row in content.values())
    return list(content.values()) if is_by_index and all(map(str.isdecimal, content)) else None


def _parquet(path: Path) -> Iterator[Cells]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        yield from of_arrow(file.schema_arrow, file.iter_batches(256))


def _workbook(path: Path, wanted: NeededColumns) -> Iterator[Cells | MechattrError]:
    try:
        book = sheets(path)
    except (KeyError, SyntaxError) as error:  # A part is missing, or is not XML.
        raise ValueError(error) from None
    found = {}
    for name, lines in book.items():
        top = [line for line in lines if filled_width(line[1])][:HEADER_WITHIN]
        if candidates := [HeaderLine(*line) for line in top if wanted.is_header(line[1])]:
            found[name] = lines, candidates, [number for number, _ in top]
    if not found:
        raise MechattrError(f"{path} has no header with {wanted}, in any sheet.")
    if len(found) > 1:
        raise MechattrError(
            f"{path} has rows in several sheets: {', '.join(found)}. Save one on its own, or give "
            "pandas.read_excel(path, sheet_name=...)."
        )
    ((lines, candidates, filled),) = found.values()
    header = chosen_header(candidates, filled, path)
    return rows_under(header, lines[header.line :])


def sheets(path: Path) -> dict[str, list[Line]]:
    """An empty cell is "". One that shows an error, or has no value yet, is the error to raise."""
    values, formulas = _sheet_cells(path, data_only=True), _sheet_cells(path, data_only=False)
    return {
        name: [
            (number, list(map(_shown, *both)))
            for number, both in enumerate(zip(rows, formulas[name], strict=True), 1)
        ]
        for name, rows in values.items()
    }


def _sheet_cells(path: Path, data_only: bool) -> dict[str, list[Any]]:
    import openpyxl

    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)
        with contextlib.closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
            return {sheet.title: list(sheet.rows) for sheet in book.worksheets}


def _shown(cell: Any, written: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return MechattrError(f"The cell {cell.coordinate} shows the error {cell.value}. Fix it.")
    if cell.value is None and written.data_type == "f" and cell.data_type == "n":
        return MechattrError(
            f"The formula in {written.coordinate} has no value yet. Open the workbook in a "
            "spreadsheet program, and save it again."
        )
    if isinstance(cell.value, str):
        return unescape(cell.value).replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(cell.value, float) and cell.value.is_integer():
        return int(cell.value)
    return "" if cell.value is None else cell.value


def as_row(item: Any) -> Any:
    """A text, a chat, ids or an example stays as it is."""
    return Cells(item) if isinstance(item, Mapping) else item


def of_frame(frame: Any) -> Iterator[Cells]:
    if (repeated := frame.columns[frame.columns.duplicated()]).size:
        raise MechattrError(f"The frame has two columns named {repeated[0]!r}. Rename one.")
    for start in range(0, len(frame), _FRAME_ROWS_AT_ONCE):
        yield from map(Cells, frame.iloc[start : start + _FRAME_ROWS_AT_ONCE].to_dict("records"))


def are_columns(table: Mapping[Any, Any]) -> bool:
    """Whether a dict is a table of columns, and not one row of which some cells are lists."""
    for name, column in table.items():
        if isinstance(column, str | bytes) or not isinstance(column, Collection):
            return False
        if column_key(name) == CHAT_COLUMN and any(isinstance(x, Mapping) for x in column):
            return False
    return bool(table)


def of_columns(table: Mapping[Any, Any]) -> Iterator[Cells]:
    """Each is a list, or a dict by row, as `frame.to_dict()` and `frame.to_json()` give."""
    lengths = {name: len(column) for name, column in table.items()}
    if len(set(lengths.values())) > 1:
        raise MechattrError(f"The columns differ in length: {lengths}. Give each a cell a row.")
    keys = next((list(one) for one in table.values() if isinstance(one, Mapping)), [])
    columns = [map(one.get, keys) if isinstance(one, Mapping) else one for one in table.values()]
    for cells in zip(*columns, strict=True):
        yield Cells(dict(zip(table, cells, strict=True)))


def of_data_set(data: Any) -> Iterator[Cells]:
    """A Hugging Face `Dataset` or `IterableDataset`."""
    classes = _class_names(data.features)
    return (Cells(row, classes) for row in data.with_format(None))


def of_arrow(schema: Any, batches: Iterable[Any]) -> Iterator[Cells]:
    classes = {}
    if b"huggingface" in (schema.metadata or {}):
        import datasets

        classes = _class_names(datasets.Features.from_arrow_schema(schema))
    return (Cells(row, classes) for batch in batches for row in batch.to_pylist())


def _class_names(features: Mapping[str, Any] | None) -> dict[str, list[str]]:
    kinds = (features or {}).items()
    return {column_key(name): kind.names for name, kind in kinds if hasattr(kind, "int2str")}
