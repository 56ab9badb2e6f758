"""How a row of a data set becomes a question: for a run, `model.examples` and `mechattr circuit`.

A `Task` has templates over the columns, such as "Review: {text:explain} Sentiment:". It is the one
reader of a row's cells, and gives a `Request`, which is plain data and needs no model.
"""

import dataclasses
import difflib
import hashlib
import itertools
import json
import os
import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from mechattr.core import storage
from mechattr.core.example import Example, Span, is_chat
from mechattr.core.readouts import AnyOf, Readout
from mechattr.data import tables
from mechattr.data.cells import (
    Cells,
    NeededColumns,
    as_label,
    column_key,
    rationale,
    require_apart,
    usual_column,
)
from mechattr.data.tables import HUB, Kind, rows_of
from mechattr.support import defaults
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Count, Settings

EXPLAIN, JOINED = "explain", "joined"


_FILE_ENDING = re.compile(r"\w\.[A-Za-z]\w{1,6}$")
_ASKING = ("target", "foil", "counterfactual", "pair", "readout", "gold", "spans")


@dataclass(frozen=True)
class Request:
    """All that one row asks for, as plain data."""

    prompt: Any
    explained: tuple[Span, ...] = ()
    target: str | AnyOf | None = None
    foil: str | AnyOf | None = None
    gold: tuple[Any, ...] = ()
    id: str | None = None
    label: str | None = None
    repeat: int = 0
    """How many earlier rows have this prompt, so that each is sampled afresh."""
    pair: str | None = None


def digest(request: Request | Example) -> str:
    if isinstance(request, Example):
        content = storage.example_content(request)
    else:
        content = {key: value for key, value in vars(request).items() if key != "repeat"}
    text = json.dumps(content, sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


class Slot(NamedTuple):
    column: str
    characters: Span
    is_explained: bool


@dataclass(frozen=True, kw_only=True)
class Task(Settings):
    """What to ask the model about each row.

    The prompt is `text_column`, or a `template` over the columns, such as "Review: {text:explain}
    Sentiment:". If a column is marked `:explain`, the rest is treated like a chat template and
    never perturbed. `target` and `foil` are templates too; with no target, the model's own answer
    is explained. `gold_column` holds a rationale: pieces of the explained text, their characters,
    or a 0 or 1 for each word. `label` is a template for the right answer, and `reply` the words
    that a chat's answer begins with. `pair` is a template for a classifier's second sentence. The
    `readout` has the default of `model.example`.
    """

    text_column: str | None = None
    template: str | None = None
    target: str | None = None
    foil: str | None = None
    gold_column: str | None = None
    label: str | None = None
    chat: bool = False
    reply: str | None = None
    max_tokens: Count = defaults.SHORT_ANSWER
    temperature: Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)] = 0.0
    readout: Readout | None = None
    seed: int = 0
    pair: str | None = None
    top_k: Count | None = None
    top_p: Annotated[float, pydantic.Field(gt=0, le=1)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.temperature and (self.top_k or self.top_p):
            raise MechattrError("top_k and top_p are for sampling. Give a temperature above 0 too.")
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
    def needs(self) -> NeededColumns:
        return NeededColumns(
            tuple(self.columns), usual_text=not (self.text_column or self.template)
        )

    def request(self, row: Any) -> Request:
        if isinstance(row, MechattrError):
            raise row
        if isinstance(row, str):
            row = Cells({self.text_column or "text": row}, exact=True)
        cells = Cells(row) if isinstance(row, Mapping) else row
        slots: list[Slot] = []
        if not isinstance(cells, Cells):
            prompt, cells = self._bare(row), Cells({})
        elif self.template:
            prompt, slots = filled(self.template, cells)
        else:
            column = self.text_column or usual_column(cells.names)
            prompt = self._with_reply(cells.prompt(column))
            if isinstance(prompt, str):
                slots = [Slot(column, (0, len(prompt)), False)]
        return Request(
            prompt,
            explained=tuple(slot.characters for slot in slots if slot.is_explained),
            target=self.target and answer_from(self.target, cells),
            foil=self.foil and answer_from(self.foil, cells),
            gold=self._gold(cells, slots),
            id=cells.id,
            label=self.label and as_label(text_from(self.label, cells)),
            pair=self.pair and filled(self.pair, cells)[0],
        )

    def _bare(self, row: Any) -> Any:
        if self.reply or set(self.columns) - {column_key(self.text_column)}:
            raise MechattrError(
                "A row of ids or messages has no columns and takes no reply. Give a dict of "
                "columns, or an example from model.example."
            )
        return row.tolist() if hasattr(row, "tolist") else row

    def _with_reply(self, prompt: Any) -> Any:
        """Text gets its reply when it is made a chat."""
        if not self.reply or isinstance(prompt, str):
            return prompt
        if not is_chat(prompt) or prompt[-1]["role"] == "assistant":
            raise MechattrError("A reply follows a user's message, and this row ends in none.")
        return [*prompt, {"role": "assistant", "content": self.reply}]

    def _gold(self, cells: Cells, slots: list[Slot]) -> tuple[Any, ...]:
        if self.gold_column is None:
            return ()
        counted_in = [slot for slot in slots if slot.is_explained or len(slots) == 1]
        if not counted_in:
            return rationale(cells, self.gold_column, None)
        return rationale(cells, self.gold_column, counted_in[0].column, counted_in[0].characters[0])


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
    """As `require_apart`, unless the target's or foil's template says how it joins the prompt."""
    literal, column, mark = next(iter(parts_of(template or "")), ("", None, None))
    if column and not literal and mark != JOINED:
        remedy = (
            f"Give --{name} ' {{{column}}}' to add one, or --{name} '{{{column}:{JOINED}}}' if "
            f"that is meant. In ma.Task, it is `{name}`."
        )
        require_apart(prompt, answer, name, remedy)


def each_row(source: Any, encoding: str) -> Iterator[Any]:
    """A dict in a list holds arguments as they are meant. A table holds cells to be read."""
    if isinstance(source, str) and not _names_data(source):
        source = [source]
    rows = rows_of(source, NeededColumns(), encoding)
    is_table = rows.kind not in (Kind.LIST, Kind.ITERATOR) or hasattr(source, "features")
    return (row.given if isinstance(row, Cells) and not is_table else row for row in rows)


def arguments_of(row: Any, continues_the_prompt: bool) -> Mapping[str, Any]:
    """For `model.examples`, where a column stands for the argument of the same name."""
    if isinstance(row, MechattrError):
        raise row
    if not isinstance(row, Cells):
        return row if isinstance(row, Mapping) else {"prompt": row}
    column = usual_column(row.names)
    _require_spelled_right(row)
    task = _with_columns(Task(gold_column="gold" if "gold" in row else None), row, "pair")
    found = _arguments(task, row, "{counterfactual}" if "counterfactual" in row else None)
    if "readout" in row:
        found["readout"] = row.text("readout")
    if "spans" in row:
        found["spans"] = _spans(row, column if isinstance(found["prompt"], str) else None)
    for name in ("target", "foil") if continues_the_prompt else ():
        remedy = "Begin the cell with a space; or if that is meant, give a list of dicts."
        require_apart(found["prompt"], found[name], name, remedy)
    return found


def read_pairs(
    source: str, task: Task, counterfactual: str, limit: int | None, encoding: str
) -> list[dict[str, Any]]:
    """The arguments of `model.example` for each row. `counterfactual` is a template too."""
    wanted = NeededColumns((*task.columns, *columns_of(counterfactual)), task.needs.usual_text)
    found = []
    for number, row in enumerate(itertools.islice(rows_of(source, wanted, encoding), limit)):
        try:
            found.append(_pair(task, row, counterfactual))
        except MechattrError as error:
            raise MechattrError(f"Row {number} of {source}: {error}") from error
    for name in ("target", "foil"):
        has_one = [row[name] is not None for row in found]
        if len(set(has_one)) > 1:
            raise MechattrError(
                f"Of rows 0 and {has_one.index(not has_one[0])} of {source}, only one has a "
                f"{name}, so their scores cannot be averaged. Give one to every row, or to none."
            )
    return found


def _pair(task: Task, row: Any, counterfactual: str) -> dict[str, Any]:
    if isinstance(row, MechattrError):
        raise row
    if not isinstance(row, Cells):
        raise MechattrError("A pair needs columns: a prompt and its counterfactual.")
    task = _with_columns(task, row)
    found = _arguments(task, row, counterfactual)
    require_space(task.target, found["prompt"], found["target"], "target")
    require_space(task.foil, found["prompt"], found["foil"], "foil")
    return found


def _with_columns(task: Task, cells: Cells, *more: str) -> Task:
    """Where the task has no target, foil or the like, a column of that name is one."""
    names = (name for name in ("target", "foil", *more) if getattr(task, name) is None)
    templates: dict[str, Any] = {name: f"{{{name}}}" for name in names if name in cells}
    return dataclasses.replace(task, **templates)


def _arguments(task: Task, cells: Cells, counterfactual: str | None) -> dict[str, Any]:
    request = task.request(cells)
    names = ("prompt", "target", "foil", "gold", "id", "pair")
    found = {name: getattr(request, name) for name in names}
    if counterfactual is not None:
        column = sole_column(counterfactual)
        other = cells.prompt(column) if column else filled(counterfactual, cells)[0]
        found["counterfactual"] = other
    return found


def _names_data(text: str) -> bool:
    """Whether a string names a file or a hub data set. Any other is a prompt."""
    is_one_word = len(text.split()) == 1
    if text.startswith(HUB) and is_one_word:
        return True
    if "\0" in text or "\n" in text or len(text) > 255:
        return False
    if os.path.isfile(text):
        return True
    if tables.format_of(Path(text)) or (is_one_word and _FILE_ENDING.search(text)):
        raise MechattrError(f"There is no file {text}. If that is a prompt, put it in a list.")
    return False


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
