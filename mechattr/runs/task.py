"""How a row of a data set becomes a prompt."""

import json
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from mechattr.core.readouts import DEFAULT_READOUT, Readout, UnnamedReadout
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.settings import Count, Settings

_TEXT_COLUMNS = ("text", "prompt", "sentence", "review")
_EXPLAIN = "explain"


def column_key(name: object) -> str:
    """Columns match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().split())


@dataclass(frozen=True)
class Request:
    """All that one row asks for, as plain data."""

    prompt: Any
    explained: tuple[tuple[int, int], ...] = ()
    target: str | None = None
    foil: str | None = None
    gold: tuple[Any, ...] = ()
    id: str | None = None
    label: str | None = None
    repeat: int = 0
    """How many earlier rows have this prompt, so that each is sampled afresh."""
    pair: str | None = None


@dataclass(frozen=True, kw_only=True)
class Task(Settings):
    """What to ask the model about each row.

    The prompt is `text_column`, or a `template` over the columns, such as "Review: {text:explain}
    Sentiment:". If a column is marked `:explain`, the rest is treated like a chat template and
    never perturbed. `target` and `foil` are templates too; with no target, the model's own answer
    is explained. `gold_column` holds a rationale: a list of pieces of the explained text.
    `label` is a template for the right answer, and `reply` the words that a chat's answer begins
    with. `pair` is a template for a classifier's second sentence.
    """

    text_column: str | None = None
    template: str | None = None
    target: str | None = None
    foil: str | None = None
    gold_column: str | None = None
    label: str | None = None
    chat: bool = False
    reply: str | None = None
    max_tokens: Count = 4
    temperature: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0.0
    readout: Readout = DEFAULT_READOUT
    seed: int = 0
    pair: str | None = None

    def __post_init__(self) -> None:
        is_unnamed = isinstance(self.readout, UnnamedReadout)
        super().__post_init__()
        if is_unnamed:  # Validation has made it a plain string.
            object.__setattr__(self, "readout", DEFAULT_READOUT)
        if self.text_column and self.template:
            raise MechattrError("Give a text column or a template, not both.")
        if self.template is not None and not columns_of(self.template):
            raise MechattrError("The template names no column. Write one in braces: {text}.")
        if self.label and self.target:
            raise MechattrError("A label judges the model's own answer. Give it or a target.")
        if self.pair is not None and (self.chat or not columns_of(self.pair)):
            raise MechattrError("A pair is no chat, and names its column in braces: {hypothesis}.")
        if self.reply and not self.chat:
            raise MechattrError("Only a chat has a reply. Set chat, or end the template with it.")
        _ = self.columns  # Reads every template, to refuse a bad one now.

    @property
    def columns(self) -> list[str]:
        named = [column_key(name) for name in (self.text_column, self.gold_column) if name]
        templates = (self.template, self.target, self.foil, self.label, self.pair)
        return named + [column for text in templates for column in columns_of(text)]

    @property
    def wanted(self) -> str:
        usual = (
            []
            if self.text_column or self.template
            else [f"one of {', '.join(_TEXT_COLUMNS)} (or name the text column)"]
        )
        return " and ".join([*usual, *map(repr, dict.fromkeys(self.columns))])

    def is_header(self, columns: Iterable[str]) -> bool:
        names = set(columns)
        has_text = self.text_column or self.template or names.intersection(_TEXT_COLUMNS)
        return bool(has_text) and names.issuperset(self.columns)

    def request(self, row: Any) -> Request:
        if isinstance(row, MechattrError):
            raise row
        if isinstance(row, str):
            row = {self.text_column or "text": row}
        cells: dict[str, Any] = {}
        explained: tuple[tuple[int, int], ...] = ()
        if isinstance(row, Mapping):
            cells = {column_key(name): value for name, value in row.items()}
            if self.template:
                prompt, explained = filled(self.template, cells)
            else:
                prompt = _cell(cells, self.text_column or _usual_column(cells))
        elif self.reply or set(self.columns) - {column_key(self.text_column)}:
            raise MechattrError(
                "A row of ids or messages has no columns and takes no reply. Give a dict of "
                "columns, or an example from model.example."
            )
        else:
            prompt = row.tolist() if hasattr(row, "tolist") else row
        templates = (self.target, self.foil, self.label, self.pair)
        target, foil, label, pair = (text and filled(text, cells)[0] for text in templates)
        gold = _gold(cells, self.gold_column, explained[0][0] if explained else 0)
        return Request(prompt, explained, target, foil, gold, row_id(row), label, pair=pair)


def row_id(row: object) -> str | None:
    cells = row.items() if isinstance(row, Mapping) else ()
    return next(
        (str(cell) for name, cell in cells if column_key(name) == "id" and cell is not None), None
    )


def _parts(template: str) -> list[tuple[str, str | None, str | None, str | None]]:
    try:
        parts = list(string.Formatter().parse(template))
        if all(
            name is None or (name and mark in ("", _EXPLAIN) and not c)
            for _, name, mark, c in parts
        ):
            return parts
    except ValueError:
        pass
    raise MechattrError(
        f"Cannot read the template {template!r}. Write {{column}} or {{column:{_EXPLAIN}}}, and "
        "double any other brace."
    )


def columns_of(template: str | None) -> list[str]:
    return [column_key(name) for _, name, _, _ in _parts(template or "") if name]


def _usual_column(cells: Mapping[str, Any]) -> str:
    found = [name for name in _TEXT_COLUMNS if name in cells]
    if len(found) != 1:
        raise MechattrError(
            f"Which column is the text? Name one of {', '.join(cells)} as the text column."
        )
    return found[0]


def _cell(cells: Mapping[str, Any], name: str) -> str:
    if column_key(name) not in cells:
        raise unknown("column", name, cells)
    value = cells[column_key(name)]
    if value is None or value != value or value == "":  # A data frame's empty cell is NaN.
        raise MechattrError(f"The column {name!r} is empty.")
    if isinstance(value, list | dict | bytes):
        raise MechattrError(f"The column {name!r} holds a {type(value).__name__}, not text.")
    return str(value)


def filled(template: str, cells: Mapping[str, Any]) -> tuple[str, tuple[tuple[int, int], ...]]:
    text, explained = "", []
    for literal, name, mark, _ in _parts(template):
        start = len(text + literal)
        text += literal + (_cell(cells, name) if name else "")
        if mark == _EXPLAIN:
            explained.append((start, len(text)))
    return text, tuple(explained)


def _gold(cells: Mapping[str, Any], name: str | None, shift: int) -> tuple[Any, ...]:
    """A list, or its JSON, of substrings or [start, end] pairs; one of those alone will do."""
    if name is None:
        return ()
    value = cells.get(column_key(name))
    try:
        if not isinstance(value, list | tuple):
            text = _cell(cells, name)
            value = json.loads(text) if text.startswith("[") else [text]
        pieces = [value] if value and isinstance(value[0], int) else value
        return tuple(p if isinstance(p, str) else (p[0] + shift, p[1] + shift) for p in pieces)
    except (ValueError, TypeError, LookupError):
        raise MechattrError(
            f"The column {name!r} must list pieces of the text or [start, end] pairs."
        ) from None
