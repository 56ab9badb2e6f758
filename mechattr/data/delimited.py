"""Text files of rows: CSV, TSV, and one prompt on each line. The header may be below a title.

pandas opens them. Its parsers mend a stray quote or drop its line, so `csv` splits the cells.
"""

import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pandas.io.common import get_handle

from mechattr.data.cells import Cells, NeededColumns, column_key
from mechattr.support.errors import MechattrError, warn

_SEPARATORS = ",\t;|"
_MARK = "\ufeff"


HEADER_WITHIN = 20
Line = tuple[int, Sequence[Any]]
"""Its number from 1, and its cells."""


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def __iter__(self) -> Iterator[str]:
        """Its lines, with no byte-order mark: files that were joined may have several."""
        return (line.removeprefix(_MARK) for line in self.marked())

    def marked(self) -> Iterator[str]:
        """Its lines as they are, decompressed."""
        with get_handle(self.path.absolute(), "rb", compression="infer", is_text=False) as opened:
            yield from io.TextIOWrapper(opened.handle, self.encoding)

    def filled(self) -> Iterator[tuple[int, str]]:
        return ((number, line) for number, line in enumerate(self, 1) if line.strip())


def table(file: TextFile, wanted: NeededColumns, usual: str) -> Iterator[Cells | MechattrError]:
    top = _top(file)
    candidates = _candidates(top, wanted, usual)
    if not candidates:
        first = top[0][1].strip()[:200] if top else ""
        raise MechattrError(f"{file.path} has no header with {wanted}. It begins {first!r}.")
    return _rows_below(file, top, candidates)


def plain_text(file: TextFile, wanted: NeededColumns) -> Iterator[Any]:
    """A prompt on each line, unless it has a header, as a spreadsheet's "Text" export does."""
    top = _top(file)
    candidates = _candidates(top, wanted, "\t")
    if tables := [header for header in candidates if _is_no_sentence(header)]:
        return _rows_below(file, top, tables)
    lines = (line.strip() for _, line in file.filled())
    if top and wanted.is_header([top[0][1]]):
        warn(f"{file.path}: the first line, {next(lines)!r}, is a header and not a row.")
        return (line for line in lines if line != top[0][1].strip())
    elif len(top) > 1 and all("\t" in line.strip() for _, line in top):
        warn(
            f"{file.path} has tabs, but no header with {wanted}, so each whole line is a prompt. "
            "If it is a table, name its columns in the first line."
        )
    return lines


@dataclass(frozen=True)
class HeaderLine:
    line: int
    cells: Sequence[Any]
    separator: str = ""

    @property
    def names(self) -> list[str]:
        return [column_key(cell) for cell in self.cells[: filled_width(self.cells)]]


def _is_no_sentence(header: HeaderLine) -> bool:
    names = header.names
    are_single_words = all(str(cell).isidentifier() for cell in header.cells if cell)
    return len(names) > 1 and (header.separator == "\t" or are_single_words)


def _top(file: TextFile) -> list[tuple[int, str]]:
    filled = (line for line in file.filled() if line[1].strip(f'{_SEPARATORS} \n"'))
    return list(itertools.islice(filled, HEADER_WITHIN))


def _candidates(
    top: Sequence[tuple[int, str]], wanted: NeededColumns, usual: str
) -> list[HeaderLine]:
    found = []
    for (number, line), separator in itertools.product(top, dict.fromkeys(usual + _SEPARATORS)):
        start = line[: csv.field_size_limit()]
        cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
        if wanted.is_header(cells):
            found.append(HeaderLine(number, cells, separator))
    return found


def _rows_below(
    file: TextFile, top: Sequence[tuple[int, str]], candidates: Sequence[HeaderLine]
) -> Iterator[Cells | MechattrError]:
    header = chosen_header(candidates, [number for number, _ in top], file.path)
    # Where the header has a space after a separator, that is layout and no part of a cell.
    is_padded = f"{header.separator} " in dict(top)[header.line].rstrip()
    is_quoted = header.separator != "\t" or _is_quoted(file, header, is_padded)
    return rows_under(header, _split(file, header, is_padded, is_quoted))


def _split(file: TextFile, header: HeaderLine, is_padded: bool, is_quoted: bool) -> Iterator[Line]:
    records = functools.partial(_records, file, header, is_padded, is_quoted)
    spans_lines = functools.cache(lambda: any(_is_proof(*one[1:], header) for one in records()))
    for number, cells, lines in records():
        if _may_be_rows(lines, header) and not spans_lines():
            raise MechattrError(
                f"{file.path}: a quote on line {number} makes one cell of {len(lines)} lines that "
                "look like rows. If they are, double the quotes inside cells. If it is one cell, "
                "save the data as .jsonl, or give pandas.read_csv(path)."
            )
        yield number, cells


def _may_be_rows(lines: Sequence[str], header: HeaderLine) -> bool:
    are_rows = _are_rows(lines, header)
    if header.separator == "\t" and len(header.cells) > 1:  # Prose has commas, and seldom tabs.
        return sum(are_rows) > 1
    return len(are_rows) > 1 and (len(header.cells) == 1 or all(are_rows))


def _is_proof(cells: Sequence[str], lines: Sequence[str], header: HeaderLine) -> bool:
    """Whether this record proves that the file's quotes are meant, and are not stray ones."""
    if len(header.cells) > 1:
        return header.separator != "\t" and len(lines) > 1 and not all(_are_rows(lines, header))
    is_needed = len(lines) == 1 and len(cells) == 1 and header.separator in cells[0]
    return is_needed or (lines[0].startswith('"') and '""' in "".join(lines).strip()[1:-1])


def _records(
    file: TextFile, header: HeaderLine, is_padded: bool, is_quoted: bool
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each with its first line's number, its cells and its lines."""
    record: list[str] = []

    def lines() -> Iterator[str]:
        for at, line in itertools.islice(enumerate(file.marked(), 1), header.line, None):
            before, mark, after = line.rpartition(_MARK)
            if mark and _is_header(after, header):  # Here another file was joined on.
                if before:
                    raise MechattrError(
                        f"{file.path}, line {at}: another file's header follows a row. Put a line "
                        "break between them."
                    )
                line = "\n"
            record.append(line.removeprefix(_MARK))
            yield record[-1]

    dialect: Any = {"delimiter": header.separator, "strict": True}
    dialect["quoting"] = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    number = header.line + 1
    try:
        # A quote after spaces opens a cell. Other spaces are the cell's, as in `The sky is, blue`.
        for cells in csv.reader(lines(), skipinitialspace=True, **dialect):
            if not is_padded:
                cells = _with_spaces(cells, record, dialect)
            yield number, cells, record.copy()
            number += len(record)
            record.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise MechattrError(
                f"{file.path}, line {number}: a cell is longer than {csv.field_size_limit():,} "
                "characters. Save such long texts as .jsonl; or if none is, close its quote."
            ) from None
        raise MechattrError(
            f"{file.path}, line {number}: {error}. Put a cell that holds a quote in quotes, and "
            "double the ones inside."
        ) from None


def _is_header(line: str, header: HeaderLine) -> bool:
    cells = next(csv.reader([line], delimiter=header.separator, skipinitialspace=True), [])
    return HeaderLine(0, cells).names == header.names


def _with_spaces(cells: list[str], record: list[str], dialect: dict[str, Any]) -> list[str]:
    try:
        spaced = next(csv.reader(record, **dialect), [])
    except csv.Error:
        return cells
    if len(spaced) != len(cells):
        return cells
    pairs = zip(cells, spaced, strict=True)
    return [whole if whole.lstrip(" ") == cell else cell for cell, whole in pairs]


def _are_rows(lines: Sequence[str], header: HeaderLine) -> list[bool]:
    """For each filled line, whether it has as many cells as the header."""
    separators = len(header.cells) - 1
    return [0 < separators == line.count(header.separator) for line in lines if line.strip()]


def _is_quoted(file: TextFile, header: HeaderLine, is_padded: bool) -> bool:
    """Tab-separated files come with and without quoting, and no mark says which."""
    first, are_all_rows = None, True
    try:
        for number, _, lines in _records(file, header, is_padded, is_quoted=True):
            if len(lines) > 1:
                first = first or number
                are_all_rows = are_all_rows and all(_are_rows(lines, header))
    except MechattrError:
        return False
    if first and len(header.cells) == 1:
        raise MechattrError(
            f"{file.path}, line {first}: a quote joins several lines, which may be one cell or "
            "several rows. Name the file .csv for the first, or .txt for the second."
        )
    if first and are_all_rows:
        warn(
            f"{file.path}: a quote on line {first} would join lines that each look like a row, so "
            "quotes are read as text. If cells do span lines, save the file as .csv or .jsonl."
        )
    return not (first and are_all_rows)


def filled_width(cells: Sequence[Any]) -> int:
    """How many cells there are, without the empty ones at the end."""
    return max((at + 1 for at, cell in enumerate(cells) if str(cell).strip()), default=0)


def chosen_header(
    candidates: Sequence[HeaderLine], filled_lines: Sequence[int], where: object
) -> HeaderLine:
    """Choose among the lines that have the needed names, as a title such as "Review" may."""

    def size(header: HeaderLine) -> int:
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


def rows_under(header: HeaderLine, lines: Iterable[Line]) -> Iterator[Cells | MechattrError]:
    """The rows below the header. Empty ones are not rows."""
    names = header.names
    for line, cells in lines:
        own = cells[: len(names)]
        if any(str(cell).strip() for cell in cells[len(names) :]):
            remedy = f"Put a cell that holds {header.separator!r} in quotes."
            yield MechattrError(
                f"Line {line} has {filled_width(cells)} cells, and the header {len(names)}. "
                + (remedy if header.separator else "Name every column.")
            )
        elif len(names) > 1 and list(map(column_key, own)) == names:
            continue  # The header again, where two files were joined.
        elif len(names) > 1 and sorted(map(column_key, own)) == sorted(names):
            raise MechattrError(
                f"Line {line} is the header again, in another order. Give both parts the same."
            )
        elif filled_width(own):
            yield Cells(dict(itertools.zip_longest(names, own)))
