"""Signed scores for each target and each unit of the input."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.units import Grouping, Units, group, output_units
from mechattr.support.display import Drawn
from mechattr.support.errors import MechattrError, warn
from mechattr.support.files import PathLike
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream

_ZEROED = "scores on tokens that come after their target were set to 0"


class Attribution(Drawn):
    """`scores[row, column]`: how much a unit of the input counted for a target.

    Both axes are tokens unless pooled, so the user's own scores are [target, pos]. They are raw:
    pooling and normalising are explicit steps. `checks` holds the method's figures about itself
    (passes, completeness gap), and `flags` whatever it found doubtful. `origin` names the model and
    the edits that made it, and is None where they were not recorded. `method` is a short name, and
    `settings` the same with every setting, defaults too.
    """

    _view = "tokens"

    def __init__(
        self,
        example: Example,
        scores: Tensor | ArrayLike,
        *,
        columns: Units | None = None,
        rows: Units | None = None,
        method: str = "custom",
        checks: Mapping[str, Any] | None = None,
        flags: Sequence[str] = (),
        origin: Mapping[str, Any] | None = None,
        settings: str | None = None,
    ) -> None:
        if not isinstance(example, Example) or not example.targets:
            raise MechattrError("Scores belong to an example: call Attribution(example, scores).")
        self.example, self.method, self.origin = example, method, origin
        self.settings = settings
        self.columns = columns or Units.each(example.labels)
        self.rows = rows or Units.each(example.row_labels)
        self.checks, self.flags = dict(checks or {}), tuple(flags)
        self.scores: Float[Tensor, "row column"] = _as_scores(
            scores, len(self.rows), len(self.columns)
        )
        if self.scores[~self.visible].any():
            warn(f"This attribution's {_ZEROED}.")
            self.flags = tuple(dict.fromkeys([*self.flags, _ZEROED]))
            self.scores = self.scores * self.visible

    def __repr__(self) -> str:
        return f"Attribution({self.method}, {list(self.scores.shape)}, {self.example!r})"

    @property
    def labels(self) -> list[str]:
        return list(self.columns.labels)

    @property
    def target_labels(self) -> list[str]:
        return list(self.rows.labels)

    @property
    def visible(self) -> Bool[Tensor, "row column"]:
        """Whether a row's last target can see a column's first token."""
        last_targets = [cut - 1 for cut in self.rows.cuts[1:]]
        return self.example.visible[last_targets][:, list(self.columns.cuts[:-1])]

    def frame(self) -> pd.DataFrame:
        """A line for each target and each unit of the input that it can see."""
        rows, columns = self.visible.nonzero().T.tolist()
        return pd.DataFrame(
            {
                "row": rows,
                "target": [self.rows.labels[row] for row in rows],
                "column": columns,
                "unit": [self.columns.labels[column] for column in columns],
                "score": self.scores[self.visible].numpy(),
            }
        )

    def by(self, units: Grouping, *, rows: Grouping | bool = True) -> "Attribution":
        """Sum into `ma.words`, `ma.sentences` or named spans. The total is kept.

        Named spans are a list of the example's span names, or a dict from names to pieces of the
        text. The targets are grouped alike, by other units if `rows` gives some, or not at all if
        it is False.
        """
        columns = group(self.example, units)
        if rows is False:
            return self.pooled(columns, self.rows)
        alike = columns if rows is True else group(self.example, rows)
        return self.pooled(columns, self.rows_of(alike))

    def normalised(self) -> "Attribution":
        """Each row scaled so that its absolute values sum to 1. A row of zeros stays zero."""
        total = self.scores.abs().sum(dim=1, keepdim=True)
        return self._with(self.scores / total.masked_fill(total == 0, 1))

    def shuffled(self, seed: int = 0) -> "Attribution":
        """The control: each row's own scores, permuted over the user's text."""
        rng = stream("shuffle", seed, self.example.tokens.tolist())
        scores = torch.stack([self.permuted(row, rng) for row in self.scores])
        return self._with(scores, method=f"{self.method}, shuffled")

    def permuted(
        self, row: Float[Tensor, "column"], rng: torch.Generator
    ) -> Float[Tensor, "column"]:
        movable = self.columns.any(self.example.user_text).nonzero()[:, 0]
        order = movable[torch.randperm(len(movable), generator=rng)]
        return row.index_copy(0, movable, row[order])

    def save(self, path: PathLike) -> None:
        """Write versioned JSON, which loads without the model."""
        storage.save(path, storage.content(vars(self)))

    @classmethod
    def load(cls, path: PathLike) -> "Attribution":
        build = functools.partial(storage.from_content, build=cls)
        return storage.load(path, storage.FORMAT, storage.VERSION, build)

    def rows_of(self, units: Units) -> Units:
        """The part of a partition of the positions that covers the targets."""
        return output_units(self.example, units)

    def pooled(self, columns: Units, rows: Units) -> "Attribution":
        scores = self.scores
        for axis, (old, new) in enumerate([(self.rows, rows), (self.columns, columns)]):
            if not set(new.cuts) <= set(old.cuts):
                raise MechattrError(
                    "These units would split units that are already pooled. Start from scores "
                    "by token."
                )
            shape = [len(new) if index == axis else size for index, size in enumerate(scores.shape)]
            scores = scores.new_zeros(shape).index_add(
                axis, new.owners[list(old.cuts[:-1])], scores
            )
        return self._with(scores, columns=columns, rows=rows)

    def by_token(self) -> Float[Tensor, "target pos"]:
        """Each token with the score of its unit, as metrics need it."""
        return self.scores[self.rows.owners][:, self.columns.owners] * self.example.visible

    def _with(self, scores: Tensor, **changes: Any) -> "Attribution":
        return Attribution(**{**vars(self), "scores": scores, **changes})


def on_all_positions(
    example: Example, scores: Float[Tensor, "*axes fed"]
) -> Float[Tensor, "*axes pos"]:
    """Pad scores on the positions fed with zeros for the rest of the example."""
    return torch.nn.functional.pad(scores.cpu(), (0, len(example.tokens) - scores.shape[-1]))


def _as_scores(scores: Any, rows: int, columns: int) -> Float[Tensor, "row column"]:
    try:
        tensor = (
            torch.as_tensor(scores.copy() if hasattr(scores, "copy") else scores).detach().cpu()
        )
    except (TypeError, ValueError, RuntimeError) as error:
        raise MechattrError(f"Scores must be a rectangular array of numbers: {error}.") from None
    if tensor.shape != (rows, columns):
        raise MechattrError(
            f"Scores have shape {list(tensor.shape)}, but this example needs [{rows}, {columns}]: "
            "a row for each target, and a column for each token of the prompt and the target."
        )
    if not tensor.isfinite().all():
        row, column = (~tensor.isfinite()).nonzero()[0].tolist()
        raise MechattrError(
            f"Scores must be finite, but [{row}, {column}] is NaN or infinite. If the model "
            "runs in float16, load it in bfloat16 or float32."
        )
    return widen(tensor if tensor.is_floating_point() else tensor.float()).clone()
