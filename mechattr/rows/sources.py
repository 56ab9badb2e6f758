"""Any source of data as rows."""

import enum
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mechattr.rows import files, tables
from mechattr.rows.columns import Wanted
from mechattr.support.errors import MechattrError, printable

HUB = "hf:"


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


def rows_of(source: Any, wanted: Wanted, encoding: str = "utf-8") -> Rows:
    files.require_encoding(encoding)
    if isinstance(source, str | os.PathLike):
        name = os.fspath(source)
        if name.startswith(HUB):
            return Rows(printable(name), Kind.REMOTE, functools.partial(_hub, name))
        return Rows(printable(name), Kind.FILE, lambda: files.read(Path(name), wanted, encoding))
    if isinstance(source, pd.DataFrame):
        return Rows("a data frame", Kind.TABLE, lambda: tables.of_frame(source), len(source))
    if isinstance(source, Mapping):
        return _columns(source)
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
        return Rows("a list", Kind.LIST, lambda: map(tables.as_row, items), len(source))
    return Rows("an iterator", Kind.ITERATOR, lambda: map(tables.as_row, items))


def _columns(table: Mapping[Any, Any]) -> Rows:
    if any(map(_is_data_set, table.values())):
        raise MechattrError(
            f"This data set has the splits {', '.join(map(str, table))}. Choose one, as in "
            f"data[{next(iter(table))!r}]."
        )
    if not tables.are_columns(table):
        raise MechattrError("A dict must have a list for each column. Put a single row in a list.")
    count = len(next(iter(table.values())))
    return Rows("a dict of columns", Kind.TABLE, lambda: tables.of_columns(table), count)


def _is_data_set(source: Any) -> bool:
    """Without importing `datasets`, which is slow."""
    return hasattr(source, "with_format") and hasattr(source, "features")


def _data_set(data: Any) -> Rows:
    known = [str(part) for part in (data.info.dataset_name, data.split) if part]
    name = f"the data set {':'.join(known)}" if known else "a data set"
    read = functools.partial(tables.of_data_set, data)
    if isinstance(data, Sized):
        return Rows(name, Kind.TABLE, read, len(data))
    return Rows(name, Kind.ITERATOR, read)


def _arrow(table: Any) -> Iterator[Any]:
    import pyarrow

    whole = pyarrow.table(table)
    return tables.of_arrow(whole.schema, whole.to_batches(256))


def _hub(source: str) -> Iterator[Any]:
    import datasets

    _, *parts = source.split(":")
    if len(parts) not in (2, 3):
        raise MechattrError(f"Write {source} as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT.")
    try:
        data = datasets.load_dataset(*parts[:-1], split=parts[-1], streaming=True)
        yield from tables.of_data_set(data)
    except (OSError, ValueError) as error:
        raise MechattrError(f"Cannot read {source}: {str(error).splitlines()[0]}") from error
