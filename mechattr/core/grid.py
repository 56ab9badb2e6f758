"""Scores over layers and heads."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.support.errors import MechattrError, unknown


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """Signed scores whose axes are some of "target", "layer", "head" and "pos".

    `axes` maps each axis, in order, to the index in the model or the example of each entry.
    """

    scores: Float[Tensor, "..."]
    axes: Mapping[str, Sequence[int]]
    site: Site
    example: Example | None
    method: str

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}={len(index)}" for axis, index in self.axes.items())
        return f"Grid({self.method}, {self.site.kind!r}, {sizes})"

    def sum(self, *axes: str) -> "Grid":
        dims = [self._dim(axis) for axis in axes]
        return self._without(axes, self.scores.sum(dims) if dims else self.scores)

    def at(self, **indices: int) -> "Grid":
        """Fix axes, as in `grid.at(target=0, layer=9)`."""
        grid = self
        for axis, index in indices.items():
            dim, known = grid._dim(axis), list(grid.axes[axis])
            if index not in known:
                raise MechattrError(f"This grid has no {axis} {index}. It has {known}.")
            site = grid._narrowed({axis: index})
            grid = grid._without([axis], grid.scores.select(dim, known.index(index)))
            grid = dataclasses.replace(grid, site=site)
        return grid

    def top(self, k: int = 5) -> list[Site]:
        """The sites of the `k` highest scores (summed over targets), ready for `ma.ablate`."""
        grid = self.sum("target") if "target" in self.axes else self
        if not 1 <= k <= grid.scores.numel():
            raise MechattrError(f"Cannot take the top {k} of {grid.scores.numel()} entries.")
        best = grid.scores.flatten().argsort(descending=True, stable=True)[:k]
        cells = torch.stack(torch.unravel_index(best, grid.scores.shape or (1,)), dim=1).tolist()
        axes = grid.axes.items()
        return [
            grid._narrowed({axis: index[i] for (axis, index), i in zip(axes, cell, strict=False)})
            for cell in cells
        ]

    def _narrowed(self, cell: Mapping[str, int]) -> Site:
        site = self.site
        layered = not site.is_raw and site.kind != "embed"
        return Site(
            site.kind,
            layers=cell.get("layer", site.layers) if layered else None,
            heads=cell.get("head", site.heads),
            positions=cell.get("pos", site.positions),
        )

    def _dim(self, axis: str) -> int:
        if axis not in self.axes:
            raise unknown("axis", axis, self.axes)
        return list(self.axes).index(axis)

    def _without(self, axes: Sequence[str], scores: Tensor) -> "Grid":
        kept = {axis: index for axis, index in self.axes.items() if axis not in axes}
        return dataclasses.replace(self, scores=scores, axes=kept)
