"""Choosing which parts of an output are explained."""

import operator
from collections.abc import Sequence
from typing import Any

from mechattr.core.attribution import Attribution
from mechattr.core.indices import is_mask
from mechattr.support.errors import MechattrError

Rows = int | str | tuple[int | str, ...] | None
"""Rows by number, by span name or by a piece of their text. None is the answer."""
CUT_OFF = (
    "the output was cut off at max_tokens, so its last part is not an answer; generate more "
    "tokens, or choose the part to explain"
)


def chosen_rows(attribution: Attribution, of: Rows | Sequence[int | str]) -> list[int]:
    """The answer is the last row that is neither EOS nor white space."""
    example, rows = attribution.example, attribution.rows
    if of is None:
        written = [
            target
            for target, label in enumerate(example.labels[example.n_prompt :])
            if label.strip() and not example.special[example.n_prompt + target]
        ]
        return [int(rows.owners[written[-1]]) if written else len(rows) - 1]
    listed = of if isinstance(of, list | tuple | range) else [of]
    if is_mask(listed):
        raise MechattrError("Choose parts of the output by their numbers, not by a mask.")
    if not listed:
        raise MechattrError("Choose at least one part of the output to explain.")
    return sorted({row for one in listed for row in _rows(attribution, one)})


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
