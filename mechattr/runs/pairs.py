"""From the rows of a file to examples that have counterfactuals."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mechattr.core.example import Example
from mechattr.core.readouts import Readout, any_of
from mechattr.runs import readers
from mechattr.runs.task import Task, column_key, columns_of, filled
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.text import annotations

Unequal = Literal["refuse", "align", "skip"]


@dataclass(frozen=True)
class Columns:
    """Templates over a row's columns. A `target` or `foil` of None is the column of that name."""

    task: Task
    counterfactual: str
    target: str | None
    foil: str | None

    def rows(self, source: str, limit: int | None) -> list[dict[str, Any]]:
        """The arguments of `model.example` for each row. It needs no model."""
        answers = [*columns_of(self.target), *columns_of(self.foil)]
        needed = [*columns_of(self.counterfactual), *answers]

        def is_header(names: Iterable[str]) -> bool:
            return self.task.is_header(names) and set(names).issuperset(needed)

        wanted = " and ".join([self.task.wanted, *map(repr, dict.fromkeys(needed))])
        spaced = {
            name for name in ("target", "foil") if getattr(self, name) in (None, f"{{{name}}}")
        }
        found, rows = [], readers.read(source, is_header, wanted, spaced)
        for number, row in enumerate(itertools.islice(rows, limit)):
            try:
                found.append(self._arguments(row))
            except MechattrError as error:
                raise MechattrError(f"Row {number} of {source}: {error}") from error
        return found

    def _arguments(self, row: Any) -> dict[str, Any]:
        request = self.task.request(row)
        if not isinstance(row, Mapping):
            raise MechattrError("A pair needs columns: a prompt and its counterfactual.")
        cells = {column_key(name): value for name, value in row.items()}
        arguments = {"prompt": request.prompt, "id": request.id}
        arguments["counterfactual"] = filled(self.counterfactual, cells)[0]
        for name, template in {"target": self.target, "foil": self.foil}.items():
            if template is not None:
                arguments[name] = filled(template, cells)[0]
            elif isinstance(cells.get(name), list):
                arguments[name] = any_of(cells[name])
            elif name in cells:
                arguments[name] = filled(f"{{{name}}}", cells)[0]
                _require_apart(request.prompt, arguments[name], name)
        return arguments


def _require_apart(prompt: str, answer: str, name: str) -> None:
    if re.fullmatch(r"[A-Za-z,.:;?!][A-Za-z]", prompt[-1:] + answer[:1]):
        raise MechattrError(
            f"The {name} {answer!r} would follow {prompt[-20:]!r} with no space. Give --{name} "
            f"' {{{name}}}' to add one, or --{name} '{{{name}}}' if that is meant."
        )


def usual_readout(row: Mapping[str, Any]) -> Readout:
    """The difference of two sets' probabilities, of two logits, or else the answer's log-odds."""
    if "foil" not in row:
        return "log_odds"
    is_text = all(isinstance(row.get(name, ""), str) for name in ("target", "foil"))
    return "logit" if is_text else "probability"


def pairs_of(
    model: Model, rows: list[dict[str, Any]], readout: Readout, unequal: Unequal
) -> list[Example]:
    """With "skip", pairs of unequal length are left out, and the caller says how many."""
    pairs = []
    for number, example in enumerate(model.examples(row | {"readout": readout} for row in rows)):
        if example.n_prompt == example.counterfactual.n_prompt:
            pairs.append(example)
        elif unequal == "align":
            pairs.append(_aligned(example))
        elif unequal == "refuse":
            other = example.counterfactual
            raise MechattrError(
                f"Row {number}: {example.prompt!r} has {example.n_prompt} tokens, but its "
                f"counterfactual {other.text!r} has {other.n_prompt}. Give --unequal skip to leave "
                "such pairs out, or --unequal align to align what differs at its end."
            )
    return pairs


def _aligned(example: Example) -> Example:
    """By a span from the first token that differs to the last."""
    other = example.counterfactual
    own, theirs = example.tokens[: example.n_prompt].tolist(), other.tokens.tolist()
    shortest = min(len(own), len(theirs))
    first = min(len(os.path.commonprefix([own, theirs])), shortest - 1)
    tail = min(len(os.path.commonprefix([own[::-1], theirs[::-1]])), shortest - first - 1)
    other = annotations.with_spans(other, {"difference": range(first, len(theirs) - tail)})
    example = annotations.with_spans(example, {"difference": range(first, len(own) - tail)})
    return dataclasses.replace(example, counterfactual=other)
