"""From the rows of a file to examples that have counterfactuals."""

import dataclasses
import itertools
import os
from dataclasses import dataclass
from typing import Any, Literal

from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.rows.cells import Cells
from mechattr.rows.columns import Wanted
from mechattr.rows.sources import rows_of
from mechattr.runs.task import Task
from mechattr.runs.templates import answer_from, columns_of, filled, require_space, sole_column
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

    def rows(self, source: str, limit: int | None, encoding: str) -> list[dict[str, Any]]:
        """The arguments of `model.example` for each row. It needs no model."""
        templates = (self.counterfactual, self.target, self.foil)
        own = self.task.needs
        needed = (*own.names, *(name for template in templates for name in columns_of(template)))
        found, rows = [], rows_of(source, Wanted(needed, own.usual_text), encoding)
        for number, row in enumerate(itertools.islice(rows, limit)):
            try:
                found.append(self._arguments(row))
            except MechattrError as error:
                raise MechattrError(f"Row {number} of {source}: {error}") from error
        for name in ("target", "foil"):
            if lacking := [n for n, row in enumerate(found) if (name in row) != (name in found[0])]:
                raise MechattrError(
                    f"Of rows 0 and {lacking[0]} of {source}, only one has a {name}, so their "
                    "scores cannot be averaged. Give one to every row, or to none."
                )
        return found

    def _arguments(self, cells: Any) -> dict[str, Any]:
        request = self.task.request(cells)
        if not isinstance(cells, Cells):
            raise MechattrError("A pair needs columns: a prompt and its counterfactual.")
        arguments = {"prompt": request.prompt, "id": request.id}
        column = sole_column(self.counterfactual)
        other = cells.prompt(column) if column else filled(self.counterfactual, cells)[0]
        arguments["counterfactual"] = other
        for name, template in {"target": self.target, "foil": self.foil}.items():
            if template is None and name in cells:
                template = f"{{{name}}}"
            if template is not None:
                arguments[name] = answer_from(template, cells)
                require_space(template, request.prompt, arguments[name], name)
        return arguments


def pairs_of(
    model: Model, rows: list[dict[str, Any]], readout: Readout | None, unequal: Unequal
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
