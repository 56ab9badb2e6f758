"""The cells of an .xlsx file, as a spreadsheet shows them."""

import contextlib
from pathlib import Path
from typing import Any

from mechattr.rows.headers import Line
from mechattr.support.errors import MechattrError


def sheets(path: Path) -> dict[str, list[Line]]:
    """An empty cell is "". One that shows an error, or has no value yet, is the error to raise."""
    values, formulas = _cells(path, data_only=True), _cells(path, data_only=False)
    return {
        name: [
            (number, list(map(_shown, *both)))
            for number, both in enumerate(zip(rows, formulas[name], strict=True), 1)
        ]
        for name, rows in values.items()
    }


def _cells(path: Path, data_only: bool) -> dict[str, list[Any]]:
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
