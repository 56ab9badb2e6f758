"""One row's cells, read as text, labels, lists or chats whatever format they came in."""

import ast
import contextlib
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import regex

from mechattr.core.readouts import AnyOf, any_of
from mechattr.core.units import UNSPACED
from mechattr.rows.columns import column_key
from mechattr.rows.labels import ClassName
from mechattr.support.errors import MechattrError, printable, unknown

# Line breaks stay: a prompt that was templated by hand may end in one.
_LEADING_SPACES = regex.compile(r"[^\S\r\n]*")
_TRAILING_SPACES = regex.compile(r"(?r)[^\S\r\n]*")


_LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{M}}]"
# The bar is the join. A number may go on after a digit, with or without a mark: 17|32 or 3.|5.
_RUN_TOGETHER = regex.compile(
    rf"(?:{_LETTER}|(?<!\d)[,.:;?!])\|(?:{_LETTER}|\d)$|[\d,.:;?!]\|{_LETTER}$"
)


def require_apart(prompt: object, answer: object, name: str, remedy: str) -> None:
    """A table seldom has the space that a word needs before it, and the model would get neither."""
    if not (isinstance(prompt, str) and isinstance(answer, str)):
        return
    if _RUN_TOGETHER.search(f"{prompt[-2:]}|{answer[:1]}"):
        raise MechattrError(
            f"The {name} {answer!r} would follow {prompt[-20:]!r} with no space. {remedy}"
        )


class Number(str):
    """A fraction in a JSON file, spelled as it is there."""


class Cells:
    """`classes` has the names of each column of class numbers. `exact` text keeps its spaces."""

    def __init__(
        self,
        given: Mapping[Any, Any],
        classes: Mapping[str, Sequence[str]] | None = None,
        exact: bool = False,
    ) -> None:
        self.given, self._classes, self._exact = given, classes or {}, exact
        self.names = [column_key(name) for name in given]

    def __contains__(self, name: str) -> bool:
        return column_key(name) in self.names

    def is_filled(self, name: str) -> bool:
        return name in self and not _is_empty(self._cell(name))

    @property
    def id(self) -> str | None:
        return self.text("id") if self.is_filled("id") and self._string("id").strip() else None

    def value(self, name: str) -> Any:
        """As plain Python data."""
        if _is_empty(value := self._cell(name)):
            raise MechattrError(f"The column {name!r} is empty.")
        names = self._classes.get(column_key(name))
        if names is None:
            return _plain(value)
        if not 0 <= value < len(names):
            raise MechattrError(f"The column {name!r} holds {value}, which marks no label.")
        return ClassName.of(value, names)

    def text(self, name: str, spaced: bool = False) -> str:
        """Without its outer spaces, unless it is `spaced`."""
        value = self.value(name)
        if isinstance(value, list | dict | bytes):
            raise MechattrError(f"The column {name!r} holds a {type(value).__name__}, not text.")
        if isinstance(value, ClassName):
            return value
        text = self._string(name)
        if printable(text) != text:
            raise MechattrError(
                f"The column {name!r} holds half of a character, in '{printable(text)[:80]}'. "
                "Save it again as valid UTF-8."
            )
        if spaced or self._exact:
            return text
        if not text.strip():
            raise MechattrError(f"The column {name!r} is empty.")
        return text[self.indent(name) : _TRAILING_SPACES.match(text).start()]

    def indent(self, name: str) -> int:
        """How many characters `text` takes off the start."""
        return 0 if self._exact else _LEADING_SPACES.match(self._string(name)).end()

    def listed(self, name: str) -> list[Any] | None:
        """A list, or one that was written into the cell as JSON or by pandas."""
        value = self.value(name)
        if isinstance(value, str) and not self._exact and value.lstrip().startswith("["):
            value = _plain(_parsed(value.strip()))
        return value if isinstance(value, list) else None

    def prompt(self, name: str) -> Any:
        """Text, a chat's messages, or ids."""
        listed = self.listed(name)
        if listed and all(isinstance(one, dict) and "role" in one for one in listed):
            # Parquet gives every message the fields that any has.
            return [{k: v for k, v in one.items() if v is not None} for one in listed]
        if listed and listed == self.value(name) and all(type(one) is int for one in listed):
            return listed
        return self.text(name)

    def answer(self, name: str) -> str | AnyOf:
        """A target or a foil: text with its spaces, or a list of tokens of which any will do."""
        listed = self.listed(name)
        is_set = listed and (listed == self.value(name) or all(type(x) is str for x in listed))
        return any_of(listed) if listed and is_set else self.text(name, spaced=True)

    def _string(self, name: str) -> str:
        value = self._cell(name)
        is_moment = isinstance(value, datetime.datetime)  # As a spreadsheet holds a date.
        return str(value).removesuffix(" 00:00:00") if is_moment else str(value)

    def _cell(self, name: str) -> Any:
        key = column_key(name)
        found = [
            cell for own, cell in zip(self.names, self.given.values(), strict=True) if own == key
        ]
        if not found:
            raise unknown("column", name, self.names)
        if len(found) > 1:
            raise MechattrError(f"There are two columns named {key!r}. Rename one.")
        if isinstance(found[0], MechattrError):  # A workbook's cell that shows no value.
            raise found[0]
        return found[0]


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value
    return pd.api.types.is_scalar(value) and pd.isna(value)


def _plain(value: Any) -> Any:
    """Arrays, tensors and tuples become lists, at any depth."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value


def _parsed(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = ast.literal_eval(text)
        # NumPy prints ['a' 'b'], which Python would read as ['ab'].
        if repr(value).replace(" ", "") == text.replace(" ", ""):
            return value
    return None
