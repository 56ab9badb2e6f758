"""Rows as the arguments of `model.example`."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mechattr.rows import files
from mechattr.rows.cells import Cells, require_apart
from mechattr.rows.columns import Wanted, usual_column
from mechattr.rows.rationales import rationale
from mechattr.rows.sources import HUB, Kind, rows_of
from mechattr.support.errors import MechattrError

_FILE_ENDING = re.compile(r"\w\.[A-Za-z]\w{1,6}$")
_ASKING = ("target", "foil", "counterfactual", "pair", "readout", "gold", "spans")


def each_row(source: Any, encoding: str) -> Iterator[Any]:
    """A dict in a list holds arguments as they are meant. A table holds cells to be read."""
    if isinstance(source, str) and not _names_data(source):
        source = [source]
    rows = rows_of(source, Wanted(), encoding)
    is_table = rows.kind not in (Kind.LIST, Kind.ITERATOR) or hasattr(source, "features")
    return (row.given if isinstance(row, Cells) and not is_table else row for row in rows)


def arguments_of(row: Any, is_classifier: bool) -> Mapping[str, Any]:
    if isinstance(row, MechattrError):
        raise row
    if isinstance(row, Cells):
        found = _from_cells(row)
        for name in () if is_classifier else ("target", "foil"):
            remedy = "Begin the cell with a space; or if that is meant, give a list of dicts."
            require_apart(found["prompt"], found.get(name), name, remedy)
        return found
    return row if isinstance(row, Mapping) else {"prompt": row}


def _names_data(text: str) -> bool:
    """Any other string is a prompt."""
    is_one_word = len(text.split()) == 1
    if text.startswith(HUB) and is_one_word:
        return True
    if "\0" in text or "\n" in text or len(text) > 255:
        return False
    if os.path.isfile(text):
        return True
    if files.format_of(Path(text)) or (is_one_word and _FILE_ENDING.search(text)):
        raise MechattrError(f"There is no file {text}. If that is a prompt, put it in a list.")
    return False


def _from_cells(cells: Cells) -> dict[str, Any]:
    column = usual_column(cells.names)
    _require_spelled_right(cells)
    found: dict[str, Any] = {"prompt": cells.prompt(column), "id": cells.id}
    readers = {
        "target": cells.answer,
        "foil": cells.answer,
        "counterfactual": cells.prompt,
        "pair": cells.text,
        "readout": cells.text,
    }
    found |= {name: read(name) for name, read in readers.items() if name in cells}
    counted_in = column if isinstance(found["prompt"], str) else None
    if "gold" in cells:
        found["gold"] = rationale(cells, "gold", counted_in)
    if "spans" in cells:
        found["spans"] = _spans(cells, counted_in)
    return found


def _spans(cells: Cells, counted_in: str | None) -> dict[str, Any]:
    spans = cells.value("spans")
    if not isinstance(spans, dict):
        raise MechattrError("The column 'spans' must hold a dict from names to pieces of the text.")
    own = {counted_in: cells.value(counted_in)} if counted_in else {}
    return {
        name: rationale(Cells({**own, "spans": [piece]}), "spans", counted_in)[0]
        for name, piece in spans.items()
        if piece is not None
    }


def _require_spelled_right(cells: Cells) -> None:
    """Other columns are passed over, so a misspelt one would change the question in silence."""
    absent = [name for name in _ASKING if name not in cells]
    for name in cells.names:
        if close := difflib.get_close_matches(name, absent, n=1, cutoff=0.85):
            raise MechattrError(f"Is the column {name!r} meant as {close[0]!r}? Rename or drop it.")
