"""Rows from files as people save them, by the ending of the name."""

import codecs
import contextlib
import itertools
import json
import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mechattr.rows import delimited, headers, tables, workbooks
from mechattr.rows.cells import Cells, Number
from mechattr.rows.columns import Wanted
from mechattr.rows.delimited import TextFile
from mechattr.rows.headers import HEADER_WITHIN, Header
from mechattr.support.errors import MechattrError

TEXT_TABLES = (".csv", ".tsv", ".txt")
_TEXT = (*TEXT_TABLES, ".json", ".jsonl", ".ndjson")
_BINARY = (".parquet", ".xlsx")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
_DAMAGE = (EOFError, RecursionError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def format_of(path: Path) -> str | None:
    suffix = path.suffix.lower()
    if suffix in _COMPRESSED:
        inner = Path(path.stem).suffix.lower()
        return inner if inner in _TEXT else None
    return suffix if suffix in (*_TEXT, *_BINARY) else None


def read(path: Path, wanted: Wanted, encoding: str) -> Iterator[Any]:
    """Each row, or the reason why it cannot be read. Empty lines are not rows."""
    text = TextFile(path, encoding)
    with _explained(path, encoding):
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
def _explained(path: Path, encoding: str) -> Iterator[None]:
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
    return tables.as_row(row)


def _json(file: TextFile, wanted: Wanted) -> Iterator[Any]:
    """A list of rows, an object that holds them, or JSON Lines, as `datasets` writes them."""
    top = list(itertools.islice(file.filled(), 2))
    if len(top) == 2 and not isinstance(_json_line(*top[0]), MechattrError):
        return itertools.starmap(_json_line, file.filled())
    content = json.loads("".join(file), parse_float=Number)
    if isinstance(content, list):
        return map(tables.as_row, content)
    if not isinstance(content, Mapping):
        raise MechattrError(f"{file.path} must hold a list of rows, not {str(content)[:40]!r}.")
    if not wanted.is_header(content) and (rows := _rows_inside(content)) is not None:
        return map(tables.as_row, rows)
    return tables.of_columns(content) if tables.are_columns(content) else iter([Cells(content)])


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
        yield from tables.of_arrow(file.schema_arrow, file.iter_batches(256))


def _workbook(path: Path, wanted: Wanted) -> Iterator[Cells | MechattrError]:
    try:
        sheets = workbooks.sheets(path)
    except (KeyError, SyntaxError) as error:  # A part is missing, or is not XML.
        raise ValueError(error) from None
    found = {}
    for name, lines in sheets.items():
        top = [line for line in lines if headers.width(line[1])][:HEADER_WITHIN]
        if candidates := [Header(*line) for line in top if wanted.is_header(line[1])]:
            found[name] = lines, candidates, [number for number, _ in top]
    if not found:
        raise MechattrError(f"{path} has no header with {wanted}, in any sheet.")
    if len(found) > 1:
        raise MechattrError(
            f"{path} has rows in several sheets: {', '.join(found)}. Save one on its own, or give "
            "pandas.read_excel(path, sheet_name=...)."
        )
    ((lines, candidates, filled),) = found.values()
    header = headers.chosen(candidates, filled, path)
    return headers.under(header, lines[header.line :])
