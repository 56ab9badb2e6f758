"""What methods and metrics return: an `Attribution`, a `Score`, and what each is about."""

import functools
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import pandas as pd
import regex
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core import storage
from mechattr.core.address import is_mask
from mechattr.core.example import Example, Span
from mechattr.core.units import Grouping, Units, group, output_rows, output_units, snapped, text_of
from mechattr.support.errors import MechattrError, warn
from mechattr.support.files import PathLike
from mechattr.support.numbers import stream, widen

_ZEROED = "scores on tokens that come after their target were set to 0"


Rows = int | str | tuple[int | str, ...] | None
"""Rows by number, by span name or by a piece of their text. None is the answer."""
_MARKUP = regex.compile(r"</\w+>|\\end\{[^}]*\}")
CUT_OFF = (
    "the output was cut off at max_tokens, so its last part is not an answer; generate more "
    "tokens, or choose the part to explain"
)


UNDEFINED = "is undefined here"


class Drawn:
    _view: ClassVar[str]
    """Its function in `ma.viz`, which is above every result in the layers and so goes by name."""

    def frame(self) -> Any:
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        print(repr(self))
        if not in_notebook():
            return
        from IPython.display import display

        try:
            display(getattr(sys.modules["mechattr"].viz, self._view)(self))
        except MechattrError:  # Such as a score with no curve.
            display(self.frame())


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
        visible = self.example.visible
        if visible.shape == (len(self.rows), len(self.columns)):  # Nothing is pooled.
            return visible
        return visible[[cut - 1 for cut in self.rows.cuts[1:]]][:, list(self.columns.cuts[:-1])]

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
        example = self.example
        is_blank = [label.isspace() for label in example.labels]
        columns = snapped(group(example, units), self.columns, is_blank)
        if rows is False:
            return self.pooled(columns, self.rows)
        alike = self.rows_of(columns) if rows is True else output_rows(example, rows)
        return self.pooled(columns, snapped(alike, self.rows, is_blank[example.n_prompt :]))

    def __sub__(self, other: "Attribution") -> "Attribution":
        """How much more each unit counts here than in `other`, such as another model's."""
        if not isinstance(other, Attribution):
            return NotImplemented
        if _question(self) != _question(other):
            raise MechattrError(
                "Only attributions of one example subtract: with the same tokens, target, foil and "
                "readout, and pooled alike. Make the example once, and give it to both models."
            )
        names, origin = _told_apart(self, other), None
        if self.origin and other.origin:
            origin = {**self.origin, "revision": None}
            if self.origin != other.origin or self.method == other.method:
                own, theirs = self.origin["edits"], other.origin["edits"]
                edits = [*own, *(edit for edit in theirs if edit not in own)]
                origin |= {"name": " less ".join(names), "edits": edits}
        return self._with(
            self.scores - other.scores,
            method=" less ".join(dict.fromkeys([self.method, other.method])),
            settings=self.settings if self.settings == other.settings else None,
            checks={"difference_of": names},
            flags=tuple(dict.fromkeys([*self.flags, *other.flags])),
            origin=origin,
        )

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


def _question(attribution: Attribution) -> tuple[Any, ...]:
    example = attribution.example
    asked = example.target_sets, example.foil_sets, example.whole_foil, example.readout
    return example.tokens.tolist(), *asked, attribution.rows.cuts, attribution.columns.cuts


def _told_apart(*attributions: Attribution) -> list[str]:
    """By their models, or else their methods, or else their order."""

    def model(one: Attribution) -> str:
        origin = one.origin or {}
        return (origin.get("name") or "a model") + " under edits" * bool(origin.get("edits"))

    for names in ([*map(model, attributions)], [one.method for one in attributions]):
        if len(set(names)) == len(names):
            return names
    return [f"{model(one)} ({n})" for one, n in zip(attributions, ("first", "second"), strict=True)]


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


def chosen_rows(attribution: Attribution, of: Rows | Sequence[int | str]) -> list[int]:
    """The answer is the last row with a word or a number, and not one that only closes markup."""
    return attribution.rows.owners[chosen_targets(attribution, of)].unique().tolist()


def chosen_targets(
    attribution: Attribution, of: Rows | Sequence[int | str]
) -> Bool[Tensor, "target"]:
    """All those of a row, but of a piece of the text only its own."""
    if of is None:
        of = _answer(attribution)
    listed = of if isinstance(of, list | tuple | range) else [of]
    if is_mask(listed):
        raise MechattrError("Choose parts of the output by their numbers, not by a mask.")
    if not listed:
        raise MechattrError("Choose at least one part of the output to explain.")
    chosen = torch.zeros(len(attribution.example.targets), dtype=torch.bool)
    for one in listed:
        chosen[slice(*_targets_at(attribution, one))] = True
    return chosen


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


def _targets_at(attribution: Attribution, where: Any) -> Span:
    example, rows = attribution.example, attribution.rows
    if isinstance(where, str):
        first, stop = example.spans.get(where) or example.locate_in_output(where)
        if first < example.n_prompt:
            raise MechattrError(f"The span {where!r} is in the prompt. Choose part of the output.")
        return first - example.n_prompt, stop - example.n_prompt
    try:
        return rows.runs[operator.index(where)]
    except (IndexError, TypeError):
        raise MechattrError(
            f"The output has no part {where!r}. They are 0 to {len(rows) - 1}."
        ) from None


@dataclass(frozen=True, eq=False)
class Subject:
    origin: Mapping[str, Any] | None = None
    """The model and its edits, if they were recorded."""
    example: Example | None = None
    """The first of `count`."""
    count: int = 1
    measure: str | None = None
    """What was measured, if that is not just the example's readout."""
    target: int | None = None
    """The one of the example's targets that it is about, if not all."""

    @classmethod
    def of(
        cls, origin: Mapping[str, Any], examples: Sequence[Example], measure: str | None = None
    ) -> "Subject":
        return cls(origin, examples[0], len(examples), measure)


UNKNOWN = Subject()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Score(Drawn):
    """A metric's verdict. `value` is NaN only where it is undefined, and that warns."""

    metric: str
    method: str
    value: float
    higher_is_better: bool | None = True
    """None for a figure that describes and does not rank."""
    steps: Mapping[int, float] = field(default_factory=dict)
    """The value at each target where it is defined; `value` is their mean."""
    draws: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """Where a step's value is an estimate, what each random draw gave. Intervals come from it."""
    undefined: int = 0
    """How many steps or comparisons were left out."""
    grid: Float[Tensor, "point"] | None = None
    """The x of `curve`: π, or the fraction of the text changed."""
    curve: Float[Tensor, "point"] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    subject: Subject = UNKNOWN
    _view = "curves"

    def __post_init__(self) -> None:
        if math.isnan(self.value):
            warn(f"{self.metric} {UNDEFINED}: {'; '.join(self.flags)}.")

    def __float__(self) -> float:
        return self.value

    def frame(self, curve: bool = False) -> pd.DataFrame:
        """A line for each target that was scored, or else one for the whole output.

        With `curve`, a line for each point of the curve, at that `share` of the text.
        """
        names = {"metric": self.metric, "method": self.method}
        if curve:
            if self.grid is None or self.curve is None:
                raise MechattrError(f"{self.metric} has no curve. Use frame().")
            return pd.DataFrame(names | {"share": self.grid.tolist(), "value": self.curve.tolist()})
        labels = dict(enumerate(self.subject.example.row_labels if self.subject.example else ()))
        steps: Mapping[Any, float] = self.steps or {None: self.value}
        return pd.DataFrame(
            names | {"row": step, "target": labels.get(step), "value": value}
            for step, value in steps.items()
        )

    def __repr__(self) -> str:
        flags = f", flags={self.flags}" if self.flags else ""
        return f"Score({self.metric} of {self.method} = {self.value:.4g}{flags})"


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]
