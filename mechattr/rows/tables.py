"""Rows from tables in memory. Iterating over most of them would give their columns' names."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from mechattr.rows.cells import Cells
from mechattr.rows.columns import CHAT_COLUMN, column_key
from mechattr.support.errors import MechattrError

_FRAME_ROWS_AT_ONCE = 1024


def as_row(item: Any) -> Any:
    """A text, a chat, ids or an example stays as it is."""
    return Cells(item) if isinstance(item, Mapping) else item


def of_frame(frame: Any) -> Iterator[Cells]:
    if (repeated := frame.columns[frame.columns.duplicated()]).size:
        raise MechattrError(f"The frame has two columns named {repeated[0]!r}. Rename one.")
    for start in range(0, len(frame), _FRAME_ROWS_AT_ONCE):
        yield from map(Cells, frame.iloc[start : start + _FRAME_ROWS_AT_ONCE].to_dict("records"))


def are_columns(table: Mapping[Any, Any]) -> bool:
    """As against the cells of one row, of which some may be lists."""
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
