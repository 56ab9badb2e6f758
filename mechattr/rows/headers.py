"""A sheet of cells to rows by column: finding the header, which may be below a title."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mechattr.rows.cells import Cells
from mechattr.rows.columns import column_key
from mechattr.support.errors import MechattrError, warn

HEADER_WITHIN = 20
Line = tuple[int, Sequence[Any]]
"""Its number from 1, and its cells."""


@dataclass(frozen=True)
class Header:
    line: int
    cells: Sequence[Any]
    separator: str = ""

    @property
    def names(self) -> list[str]:
        return [column_key(cell) for cell in self.cells[: width(self.cells)]]


def width(cells: Sequence[Any]) -> int:
    """Up to the last that is filled."""
    return max((at + 1 for at, cell in enumerate(cells) if str(cell).strip()), default=0)


def chosen(candidates: Sequence[Header], filled_lines: Sequence[int], where: object) -> Header:
    """Among lines that have the wanted names. A title, such as "Review", may have them too."""

    def size(header: Header) -> int:
        return sum(map(bool, header.names))

    first = candidates[0]
    next_line = min((line for line in filled_lines if line > first.line), default=first.line)
    # A spreadsheet fills a title out with empty cells.
    is_title = size(first) == 1 and any(
        other.line == first.line and len(other.cells) > 1 for other in candidates
    )
    header = max((one for one in candidates if is_title or one.line <= next_line), key=size)
    if header.line > filled_lines[0]:
        warn(f"{where}: the header is on line {header.line}, so the lines above it are not rows.")
    names = header.names
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise MechattrError(f"{where} has two columns named {repeated[0]!r}. Rename one.")
    return header


def under(header: Header, lines: Iterable[Line]) -> Iterator[Cells | MechattrError]:
    """The rows below the header. Empty ones are not rows."""
    names = header.names
    for line, cells in lines:
        own = cells[: len(names)]
        if any(str(cell).strip() for cell in cells[len(names) :]):
            remedy = f"Put a cell that holds {header.separator!r} in quotes."
            yield MechattrError(
                f"Line {line} has {width(cells)} cells, and the header {len(names)}. "
                + (remedy if header.separator else "Name every column.")
            )
        elif len(names) > 1 and list(map(column_key, own)) == names:
            continue  # The header again, where two files were joined.
        elif len(names) > 1 and sorted(map(column_key, own)) == sorted(names):
            raise MechattrError(
                f"Line {line} is the header again, in another order. Give both parts the same."
            )
        elif width(own):
            yield Cells(dict(itertools.zip_longest(names, own)))
