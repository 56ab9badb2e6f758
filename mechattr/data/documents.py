"""Documents to cite from, by name: text files, the files of a folder, or the rows of a table."""

import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from mechattr.data import tables
from mechattr.data.cells import TEXT_COLUMNS, Cells, NeededColumns, usual_column
from mechattr.data.delimited import TextFile
from mechattr.support.errors import MechattrError, printable

MOST_CHARACTERS = 2**24
"""About four million tokens, which is past any model's context."""
_NAMING_COLUMNS = ("title", "name", "id")


def read_documents(
    paths: Sequence[Path], encoding: str, column: str | None = None, skip: Collection[Path] = ()
) -> dict[str, str]:
    """`column` holds a row's text. A folder's hidden files, and those in `skip`, are left out."""
    tables.require_encoding(encoding)
    files = [file for path in paths for file in _files(path, {one.resolve() for one in skip})]
    files = list({file.resolve(): file for file in files}.values())
    # Results are shared, so a name holds no more of its path than tells it apart.
    root = os.path.commonpath([file.absolute().parent for file in files])
    documents, size = dict[str, str](), 0
    for file in files:
        for name, text in _read(file, printable(os.path.relpath(file, root)), encoding, column):
            unique, copies = name, 1
            while unique in documents:
                copies += 1
                unique = f"{name} ({copies})"
            documents[unique], size = text, size + len(text)
            _require_few(size)
    return documents


def _files(path: Path, skip: Collection[Path]) -> list[Path]:
    if not path.is_dir():
        return [path]
    found = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and file.resolve() not in skip
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    if not found:
        raise MechattrError(f"The folder {path} holds no documents. Put text files into it.")
    return found


def _read(file: Path, name: str, encoding: str, column: str | None) -> Iterator[tuple[str, str]]:
    if tables.format_of(file) in (None, ".txt"):
        yield name, _text(file, encoding)
        return
    wanted, number = NeededColumns((column,), False) if column else NeededColumns(), 0
    for number, row in enumerate(tables.read_file(file, wanted, encoding), 1):
        try:
            yield _of_row(row, f"{name}, row {number}", column)
        except MechattrError as error:
            raise MechattrError(f"Row {number} of {file}: {error}") from error
    if not number:
        raise MechattrError(f"{file} has no rows. Leave it out.")


def _of_row(row: object, place: str, column: str | None) -> tuple[str, str]:
    if isinstance(row, MechattrError):
        raise row
    if isinstance(row, str):
        return place, row
    if not isinstance(row, Cells):
        raise MechattrError("A document is a text, or a row with a column of text.")
    title = next((row.text(name) for name in _NAMING_COLUMNS if row.is_filled(name)), place)
    if column is None and len(set(TEXT_COLUMNS) & set(row.names)) != 1:
        raise MechattrError(f"Which column is the text? Give --column, of {', '.join(row.names)}.")
    return title, row.text(column or usual_column(row.names))


def _text(file: Path, encoding: str) -> str:
    not_text = MechattrError(f"{file} is not plain text. Convert it to text, or leave it out.")
    if file.suffix.lower() in (".pdf", ".doc", ".docx", ".odt", ".rtf"):
        raise not_text
    lines, size = [], 0
    with tables.explained(file, encoding):
        for line in TextFile(file, encoding):
            lines.append(line)
            _require_few(size := size + len(line))
    if "\0" in (text := "".join(lines)):
        raise not_text
    if not text.strip():
        raise MechattrError(f"{file} is empty. Leave it out.")
    return text


def _require_few(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise MechattrError(
            f"The documents have over {MOST_CHARACTERS:,} characters, more than a model can read. "
            "Give only those that a search finds for the question."
        )
