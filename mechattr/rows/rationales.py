"""A cell that marks the words which matter: pieces of a text, their characters, or a word mask."""

import re
from typing import Any

from mechattr.core.example import Span
from mechattr.rows.cells import Cells, Number
from mechattr.support.errors import MechattrError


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
