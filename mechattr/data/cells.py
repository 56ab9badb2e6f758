"""One row's cells, read as text, labels, lists, chats or rationales from any format."""

import ast
import contextlib
import datetime
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import regex

from mechattr.core.example import Span
from mechattr.core.readouts import AnyOf, any_of
from mechattr.core.units import UNSPACED
from mechattr.support.errors import MechattrError, printable, unknown

# Line breaks stay: a prompt that was templated by hand may end in one.
_LEADING_SPACES = regex.compile(r"[^\S\r\n]*")
_TRAILING_SPACES = regex.compile(r"(?r)[^\S\r\n]*")


_LETTER = rf"(?!{UNSPACED})[\p{{L}}\p{{M}}]"
# The bar is the join. A number may go on after a digit, with or without a mark: 17|32 or 3.|5.
_RUN_TOGETHER = regex.compile(
    rf"(?:{_LETTER}|(?<!\d)[,.:;?!])\|(?:{_LETTER}|\d)$|[\d,.:;?!]\|{_LETTER}$"
)


_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_UNNAMED_CLASS = re.compile(r"LABEL_\d+")


TEXT_COLUMNS = ("text", "prompt", "sentence", "review")
CHAT_COLUMN = "messages"


def require_apart(prompt: object, answer: object, name: str, remedy: str) -> None:
    """Raise if the answer would run into the prompt's last word. Tables often lose the space."""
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


def rationale(cells: Cells, name: str, of: str | None, shift: int = 0) -> tuple[str | Span, ...]:
    """Characters and words are those of the column `of`, which is at `shift` in the prompt."""
    listed = cells.listed(name)
    if listed is None:
        if (text := cells.text(name)).startswith("["):
            raise _unreadable(name, text)
        return (text,)
    if all(isinstance(piece, str) and not isinstance(piece, Number) for piece in listed):
        return tuple(listed)
    if of is None:
        raise MechattrError(
            f"The column {name!r} holds numbers, and it is not clear which text they count in. "
            "Mark that column in a template, as {column:explain}, or list the words themselves."
        )
    text, numbers = cells.text(of), [_whole(item) for item in listed]
    if None not in numbers:
        if (words := _masked_words(name, numbers, text)) is not None:
            return tuple((start + shift, end + shift) for start, end in words)
        listed = [listed]
    pieces = (p if isinstance(p, str) else _characters(cells, name, of, p) for p in listed)
    return tuple(p if isinstance(p, str) else (p[0] + shift, p[1] + shift) for p in pieces)


def _masked_words(name: str, numbers: list[Any], text: str) -> list[Span] | None:
    """None if the numbers are one [start, end]."""
    words = [word.span() for word in re.finditer(r"\S+", text)]
    is_mask = len(numbers) == len(words) and set(numbers) <= {0, 1}
    is_pair = len(numbers) == 2 and numbers[0] < numbers[1]
    if is_mask and is_pair:
        raise MechattrError(
            f"The column {name!r} holds [0, 1], which could be the second word or the first "
            "character. List the word itself, or write [[0, 1]] for the character."
        )
    if is_mask:
        return [word for word, marked in zip(words, numbers, strict=True) if marked]
    if is_pair:
        return None
    raise MechattrError(
        f"The column {name!r} holds {len(numbers)} numbers, and the text has {len(words)} words. "
        "Give a 0 or 1 for each word between spaces, or [start, end] pairs of characters."
    )


def _characters(cells: Cells, name: str, of: str, pair: Any) -> Span:
    """They count in the cell as it was saved, with its outer spaces."""
    numbers: list[Any] = [_whole(item) for item in pair] if isinstance(pair, list) else []
    if len(numbers) != 2 or None in numbers:
        raise _unreadable(name, pair)
    (start, end), saved = numbers, len(cells.text(of, spaced=True))
    if not 0 <= start < end <= saved:
        raise MechattrError(
            f"The column {name!r} holds [{start}, {end}], but {of!r} has the characters 0 to "
            f"{saved}. Count them in that cell alone."
        )
    indent = cells.indent(of)
    return max(0, start - indent), min(end - indent, len(cells.text(of)))


def _whole(item: Any) -> int | None:
    item = float(item) if isinstance(item, Number) else item
    return int(item) if isinstance(item, int | float) and item % 1 == 0 else None


def _unreadable(name: str, found: object) -> MechattrError:
    return MechattrError(
        f"The column {name!r} must list pieces of the text, [start, end] pairs, or a 0 or 1 for "
        f"each word, with commas between. It holds {str(found)[:80]}."
    )


class ClassName(str):
    """A label that has a number and a name, as in a Hugging Face `ClassLabel`."""

    number: int
    names: tuple[str, ...]

    @classmethod
    def of(cls, number: int, names: Sequence[str]) -> "ClassName":
        made = cls(names[number])
        made.number, made.names = number, tuple(names)
        return made


def as_label(text: str) -> str:
    """pandas writes the whole numbers of a column that has a gap as 1.0."""
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole and not isinstance(text, ClassName) else text


def class_index(classes: Sequence[str], label: Any) -> int:
    """By its name, in any letter case, or else by its number."""
    if isinstance(label, ClassName):
        return _of_data_set(classes, label)
    label = label.item() if hasattr(label, "item") else label
    text = str(int(label) if isinstance(label, bool) else label).strip()
    for spelling in (str(label), as_label(text)):
        if (index := _named(classes, spelling)) is not None:
            return index
    if as_label(text).isdecimal() and int(as_label(text)) < len(classes):
        return int(as_label(text))
    raise unknown("class", label, classes)


def _named(classes: Sequence[str], name: str) -> int | None:
    if name in classes:
        return list(classes).index(name)
    folded = [one.casefold() for one in classes]
    return folded.index(name.casefold()) if name.casefold() in folded else None


def _of_data_set(classes: Sequence[str], label: ClassName) -> int:
    """A model may number the same names otherwise, so numbers count only if it has no names."""
    found = [_named(classes, name) for name in label.names]
    if None not in found:
        return int(found[label.number] or 0)
    has_names = not all(map(_UNNAMED_CLASS.fullmatch, classes))
    if len(found) != len(classes) or has_names:
        raise MechattrError(
            f"The data's classes are {', '.join(label.names)}, and the model's are "
            f"{', '.join(classes)}. Map the labels to the model's names."
        )
    return label.number


def column_key(name: object) -> str:
    """Columns match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().split())


def usual_column(names: Iterable[str]) -> str:
    """The one that holds the prompt, where the user has named none."""
    names = list(names)
    found = [name for name in TEXT_COLUMNS if name in names]
    if not found and CHAT_COLUMN in names:
        return CHAT_COLUMN
    if len(found) != 1:
        raise MechattrError(
            f"Which column is the text? Name one of {', '.join(names)} as the text column."
        )
    return found[0]


@dataclass(frozen=True)
class NeededColumns:
    """What tells a table's header from a title above it."""

    names: tuple[str, ...] = ()
    usual_text: bool = True
    """Whether one of the usual columns of text is needed as well."""

    def __str__(self) -> str:
        named = list(map(repr, dict.fromkeys(self.names)))
        if self.usual_text:
            named.insert(0, f"one of {', '.join(TEXT_COLUMNS)} (or name the text column)")
        return " and ".join(named)

    def is_header(self, cells: Iterable[object]) -> bool:
        names = set(map(column_key, cells))
        has_text = not self.usual_text or names.intersection([*TEXT_COLUMNS, CHAT_COLUMN])
        return bool(has_text) and names.issuperset(self.names)
