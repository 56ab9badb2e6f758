"""Templates over a row's columns, such as "Review: {text:explain} Sentiment:"."""

import string
from typing import Any, NamedTuple

from mechattr.core.example import Span
from mechattr.rows.cells import Cells, require_apart
from mechattr.rows.columns import column_key
from mechattr.support.errors import MechattrError

EXPLAIN, JOINED = "explain", "joined"


class Slot(NamedTuple):
    column: str
    characters: Span
    is_explained: bool


def parts_of(template: str) -> list[tuple[str, str | None, str | None]]:
    """Each literal text, with the column and the mark that follow it."""
    try:
        parts = list(string.Formatter().parse(template))
        marks = ("", EXPLAIN, JOINED)
        if all(name is None or (name and mark in marks and not c) for _, name, mark, c in parts):
            return [(literal, name and column_key(name), mark) for literal, name, mark, _ in parts]
    except ValueError:
        pass
    raise MechattrError(
        f"Cannot read the template {template!r}. Write {{column}} or {{column:{EXPLAIN}}}, and "
        "double any other brace."
    )


def columns_of(template: str | None) -> list[str]:
    return [name for _, name, _ in parts_of(template or "") if name]


def sole_column(template: str) -> str | None:
    """The column, if the template is nothing else."""
    parts = parts_of(template)
    return parts[0][1] if len(parts) == 1 and not parts[0][0] else None


def filled(template: str, cells: Cells) -> tuple[str, list[Slot]]:
    text, slots = "", []
    for literal, name, mark in parts_of(template):
        text += literal
        if name:
            start, text = len(text), text + cells.text(name)
            slots.append(Slot(name, (start, len(text)), mark == EXPLAIN))
    return text, slots


def text_from(template: str, cells: Cells) -> str:
    """A cell that stands alone stays what it is, such as the name of a class."""
    column = sole_column(template)
    return cells.text(column) if column else filled(template, cells)[0]


def answer_from(template: str, cells: Cells) -> Any:
    """A cell that stands alone keeps its spaces. Any other template has spaces of its own."""
    column = sole_column(template)
    return cells.answer(column) if column else filled(template, cells)[0]


def require_space(template: str | None, prompt: object, answer: object, name: str) -> None:
    """Unless the template of a target or a foil says how it joins the prompt."""
    literal, column, mark = next(iter(parts_of(template or "")), ("", None, None))
    if column and not literal and mark != JOINED:
        remedy = (
            f"Give --{name} ' {{{column}}}' to add one, or --{name} '{{{column}:{JOINED}}}' if "
            f"that is meant. In ma.Task, it is `{name}`."
        )
        require_apart(prompt, answer, name, remedy)
