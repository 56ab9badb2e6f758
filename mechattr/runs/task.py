"""How a row of a data set becomes a prompt."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic

from mechattr.core import storage
from mechattr.core.example import Example, Span
from mechattr.core.readouts import AnyOf, Readout
from mechattr.rows.cells import Cells
from mechattr.rows.columns import Wanted, column_key, usual_column
from mechattr.rows.labels import as_label
from mechattr.rows.rationales import rationale
from mechattr.runs.templates import Slot, answer_from, columns_of, filled, text_from
from mechattr.support import defaults
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Count, Settings
from mechattr.text.chats import is_chat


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

    def __post_init__(self) -> None:
        super().__post_init__()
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
    def needs(self) -> Wanted:
        return Wanted(tuple(self.columns), usual_text=not (self.text_column or self.template))

    @property
    def wanted(self) -> str:
        return str(self.needs)

    def is_header(self, columns: Iterable[str]) -> bool:
        return self.needs.is_header(columns)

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
            slots = [Slot(column, (0, len(prompt)), False)] * isinstance(prompt, str)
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
