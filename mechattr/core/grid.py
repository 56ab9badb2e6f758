"""Scores over layers, heads, positions and features. `docs/formats.md` describes their file."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import numpy as np
import pandas as pd
import pydantic
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.results import Drawn
from mechattr.core.site import Site
from mechattr.core.storage import StoredSite, site_content
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.files import PathLike
from mechattr.support.intervals import cell_intervals, numbered

Entry = int | str | Site


FORMAT, VERSION = "mechattr.grid", 2
T = TypeVar("T")
_Axis = Literal["target", "layer", "head", "pos", "span", "feature", "site"]


@dataclass(frozen=True, eq=False, repr=False)
class Grid(Drawn):
    """Signed scores over some of "target", "layer", "head", "pos", "span", "feature" and "site".

    `axes` maps each axis, in order, to its entries: indices in the model or the example, the names
    of spans, or sites. A sweep's scores are the mean of `each`, which has a row for each of
    `prompts`. Grids with the same axes subtract, example by example if those are the same.
    """

    scores: Float[Tensor, "..."]
    axes: Mapping[str, Sequence[Any]]
    site: Site
    example: Example | None
    method: str
    each: Float[Tensor, "example ..."] | None = None
    prompts: tuple[str, ...] = ()
    origin: Mapping[str, Any] | None = None
    """The model and the edits that made it, if they were recorded."""
    settings: str | None = None
    """The method with every one of its settings, if it has any."""
    _view = "grid"

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={len(index)}" for axis, index in self.axes.items())
        return f"Grid({self.method}, {self.site.kind!r}, {sizes})"

    def __sub__(self, other: "Grid") -> "Grid":
        if not isinstance(other, Grid):
            return NotImplemented
        own, theirs = ([(a, list(e)) for a, e in grid.axes.items()] for grid in (self, other))
        if own != theirs:
            raise MechattrError(
                f"{self} and {other} differ in their axes or in the entries of one. Sweep the "
                "same cells in both."
            )
        each, prompts = None, tuple[str, ...]()
        if self.each is not None and other.each is not None and self.prompts == other.prompts:
            each, prompts = self.each - other.each, self.prompts
        origin = self.origin if self.origin == other.origin else None
        scores, method = self.scores - other.scores, f"{self.method} less {other.method}"
        return Grid(scores, self.axes, self.site, self.example, method, each, prompts, origin)

    def sum(self, *axes: str) -> "Grid":
        dims = [self._dim(axis) for axis in axes]
        return self._without(axes, lambda x: x.sum(dims) if dims else x)

    def at(self, **entries: Entry) -> "Grid":
        """Fix axes, as in `grid.at(target=0, layer=9)`."""
        grid = self
        for axis, entry in entries.items():
            grid = grid._fixed(axis, entry)
        return grid

    def top(self, k: int = 5) -> list[Site]:
        """The sites of the `k` highest scores (summed over targets), ready for `ma.ablate`."""
        return self._ranked(k, highest=True)

    def bottom(self, k: int = 5) -> list[Site]:
        """The sites of the `k` lowest scores, the most negative first."""
        return self._ranked(k, highest=False)

    def interval(self) -> tuple[Float[Tensor, "..."], Float[Tensor, "..."]]:
        """The two ends of each score's 95% interval, from resampling the examples."""
        if self.each is None or not (groups := self._groups()).any():
            raise MechattrError(
                "An interval needs the values of two or more different examples. Sweep a list of "
                "them, and subtract only grids of the same examples."
            )
        low, high = cell_intervals(self.each.numpy(), groups)
        return torch.as_tensor(low).to(self.scores), torch.as_tensor(high).to(self.scores)

    @property
    def has_interval(self) -> bool:
        return bool(self._groups().any())

    def _groups(self) -> np.ndarray:
        """A number for each example. Copies, with the same prompt and values, share theirs."""
        if self.each is None:
            return np.zeros(0, dtype=int)
        groups, rounding = [], 1e-4 * float(self.each.abs().max())
        firsts: dict[str, list[int]] = collections.defaultdict(list)
        for index, (prompt, own) in enumerate(itertools.zip_longest(self.prompts, self.each)):
            alike = (at for at in firsts[prompt] if (self.each[at] - own).abs().max() <= rounding)
            groups.append(next(alike, index))
            if groups[-1] == index:
                firsts[prompt].append(index)
        return numbered(groups)

    def frame(self, by_example: bool = False) -> pd.DataFrame:
        """A row for each cell, with its interval if it has one; or for each example and cell."""
        labels = [[label(entry) for entry in entries] for entries in self.axes.values()]
        cells = pd.DataFrame(itertools.product(*labels), columns=list(self.axes))
        if by_example:
            if self.each is None:
                raise MechattrError("This grid has no values for each example. Use frame().")
            examples = pd.DataFrame(enumerate(self.prompts), columns=["example", "prompt"])
            return examples.merge(cells, how="cross").assign(score=self.each.flatten().numpy())
        if "pos" in self.axes and self.example is not None and len(self.prompts) < 2:
            cells["token"] = [self.example.labels[position] for position in cells["pos"]]
        cells["score"] = self.scores.flatten().numpy()
        if self.has_interval:
            cells["low"], cells["high"] = (end.flatten().numpy() for end in self.interval())
        return cells

    def save(self, path: PathLike) -> None:
        """As versioned JSON, whole or not at all."""
        _save(path, vars(self))

    @classmethod
    def load(cls, path: PathLike) -> "Grid":
        """It needs no model."""
        return _load(path, cls)

    def _ranked(self, k: int, highest: bool) -> list[Site]:
        """Entries that are not sites, such as "biases", are left out."""
        grid = self.sum("target") if "target" in self.axes else self
        order = grid.scores.flatten().argsort(descending=highest, stable=True)
        indices = (np.unravel_index(at, grid.scores.shape) for at in order.numpy())
        cells = (
            {axis: own[int(i)] for (axis, own), i in zip(grid.axes.items(), index, strict=True)}
            for index in indices
        )
        at_sites = (cell for cell in cells if not isinstance(cell.get("site"), str))
        best = list(itertools.islice(at_sites, max(k, 0)))
        if not 1 <= k <= len(best):
            end = "top" if highest else "bottom"
            raise MechattrError(f"Cannot take the {end} {k} of {len(order)} entries.")
        return [grid._narrowed(cell) for cell in best]

    def _fixed(self, axis: str, entry: Entry) -> "Grid":
        dim, known = self._dim(axis), list(self.axes[axis])
        labels = [label(one) for one in known]
        if label(entry) not in labels:
            held = labels if len(labels) <= 200 else f"the {len(labels)} in grid.axes[{axis!r}]"
            raise MechattrError(f"This grid has no {axis} {entry}. It has {held}.")
        index = labels.index(label(entry))
        grid = self._without([axis], lambda x: x.select(dim, index))
        return dataclasses.replace(grid, site=self._narrowed({axis: known[index]}))

    def _narrowed(self, cell: Mapping[str, Any]) -> Site:
        site = cell["site"] if isinstance(cell.get("site"), Site) else self.site
        return site.narrowed(
            layers=cell.get("layer", site.layers),
            heads=cell.get("head", site.heads),
            positions=cell.get("pos", cell.get("span", site.positions)),
            features=cell.get("feature", site.features),
        )

    def _dim(self, axis: str) -> int:
        """Counted from the end, so that it fits `each` too, which has one more axis in front."""
        if axis not in self.axes:
            raise unknown("axis", axis, self.axes)
        return list(self.axes).index(axis) - len(self.axes)

    def _without(self, axes: Sequence[str], reduce: Callable[[Tensor], Tensor]) -> "Grid":
        kept = {axis: index for axis, index in self.axes.items() if axis not in axes}
        each = None if self.each is None else reduce(self.each)
        return dataclasses.replace(self, scores=reduce(self.scores), axes=kept, each=each)


def label(entry: Entry) -> int | str:
    return entry.label if isinstance(entry, Site) else entry


class _Grid(pydantic.BaseModel):
    format: str
    version: int
    method: str
    settings: str | None
    site: StoredSite
    axes: dict[_Axis, list[int | str | StoredSite]]
    dtype: Literal["float32", "float64"]
    scores: list[pydantic.FiniteFloat]
    prompts: list[str]
    each: list[list[pydantic.FiniteFloat]] | None
    example: dict[str, Any] | None
    origin: storage.Origin | None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrated(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("version") != 1:
            return data
        return data | {
            "settings": storage.earlier_settings(data.get("method"), data.get("example"))
        }


def _save(path: PathLike, grid: Mapping[str, Any]) -> None:
    scores, each, example = grid["scores"], grid["each"], grid["example"]
    axes = {
        axis: [site_content(entry) if isinstance(entry, Site) else entry for entry in entries]
        for axis, entries in grid["axes"].items()
    }
    content = {
        **grid,
        "site": site_content(grid["site"]),
        "axes": axes,
        "dtype": "float64" if scores.dtype == torch.float64 else "float32",
        "scores": storage.short(scores.flatten()),
        "each": None if each is None else storage.short(each.reshape(len(each), -1)),
        "example": example and storage.example_content(example),
    }
    storage.save(path, storage.checked("grid", _Grid, format=FORMAT, version=VERSION, **content))


def _load(path: PathLike, build: Callable[..., T]) -> T:
    return storage.load(path, FORMAT, VERSION, lambda data: build(**_fields(data)))


def _fields(data: Any) -> dict[str, Any]:
    stored = _Grid.model_validate(data)
    axes = {
        axis: [entry.site() if isinstance(entry, StoredSite) else entry for entry in entries]
        for axis, entries in stored.axes.items()
    }
    shape, dtype = torch.Size(map(len, axes.values())), getattr(torch, stored.dtype)
    rows = stored.each or []
    if any(len(row) != shape.numel() for row in [stored.scores, *rows]):
        raise MechattrError("its scores do not fill its axes")
    if len(rows) != len(stored.prompts):
        raise MechattrError("it has not one row for each prompt")
    return {
        "scores": torch.tensor(stored.scores, dtype=dtype).view(shape),
        "axes": axes,
        "site": stored.site.site(),
        "example": stored.example and storage.example_from(stored.example),
        "method": stored.method,
        "settings": stored.settings,
        "each": torch.tensor(rows, dtype=dtype).view(len(rows), *shape) if rows else None,
        "prompts": tuple(stored.prompts),
        "origin": stored.origin and stored.origin.model_dump(),
    }
