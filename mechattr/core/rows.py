"""Choosing which parts of an output are explained."""

import operator
from collections.abc import Sequence
from typing import Any

import regex

from mechattr.core.attribution import Attribution
from mechattr.core.indices import is_mask
from mechattr.core.units import text_of
from mechattr.support.errors import MechattrError

Rows = int | str | tuple[int | str, ...] | None
"""Rows by number, by span name or by a piece of their text. None is the answer."""
_MARKUP = regex.compile(r"</\w+>|\\end\{[^}]*\}")
CUT_OFF = (
    "the output was cut off at max_tokens, so its last part is not an answer; generate more "
    "tokens, or choose the part to explain"
)


def chosen_rows(attribution: Attribution, of: Rows | Sequence[int | str]) -> list[int]:
    """The answer is the last row with a word or a number, and not one that only closes markup."""
    if of is None:
        return [_answer(attribution)]
    listed = of if isinstance(of, list | tuple | range) else [of]
    if is_mask(listed):
        raise MechattrError("Choose parts of the output by their numbers, not by a mask.")
    if not listed:
        raise MechattrError("Choose at least one part of the output to explain.")
    return sorted({row for one in listed for row in _rows(attribution, one)})


def _answer(attribution: Attribution) -> int:
    example, last = attribution.example, len(attribution.rows) - 1
    if example.is_classification:
        return last
    start = example.n_prompt
    texts = {
        row: text_of(example, (start + first, start + stop))
        for row, (first, stop) in enumerate(attribution.rows.runs)
        if not example.special[start + first : start + stop].all()
    }
    written = [row for row, text in texts.items() if text.strip()]
    wordy = [row for row in written if any(map(str.isalnum, _MARKUP.sub("", texts[row])))]
    return max(wordy or written, default=last)


def _rows(attribution: Attribution, where: Any) -> list[int]:
    example, rows = attribution.example, attribution.rows
    if isinstance(where, str):
        if where in example.spans:
            first, stop = example.spans[where]
        elif example.output.count(where) == 1:
            # Reasoning often quotes the prompt, so look in the output alone.
            start = len(example.text) - len(example.output) + example.output.index(where)
            first, stop = example.locate((start, start + len(where)))
        else:
            raise MechattrError(
                f"{where!r} occurs {example.output.count(where)} times in the output. Give a "
                "piece that occurs once, or a row's number."
            )
        if first < example.n_prompt:
            raise MechattrError(f"The span {where!r} is in the prompt. Choose part of the output.")
        return rows.owners[first - example.n_prompt : stop - example.n_prompt].tolist()
    try:
        return [range(len(rows))[operator.index(where)]]
    except (IndexError, TypeError):
        raise MechattrError(
            f"The output has no part {where!r}. They are 0 to {len(rows) - 1}."
        ) from None
