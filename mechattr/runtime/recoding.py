"""Edits of a dictionary's features, its error or a direction, at one hook point.

The activation is encoded once, before all of them, and only the difference is decoded and added.
So the error term is kept, and ablating two features in turn is ablating both.
"""

import collections
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mechattr.core.address import Layout
from mechattr.core.basis import Basis
from mechattr.core.site import Site

Apply = Callable[..., Tensor | None]
"""From a batch's activation and the `features` to edit along its last axis, to the new one."""


class Recoding:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.steps: dict[Basis, list[tuple[list[int] | None, Apply]]] = collections.defaultdict(
            list
        )

    def add(self, site: Site, steps: Sequence[Apply]) -> None:
        assert site.basis is not None
        features = None if site.features is None else site.feature_indices(self.layout)
        self.steps[site.basis] += [(features, step) for step in steps]

    def __call__(self, x: Tensor) -> Tensor:
        owner = next(iter(self.steps)).owner
        vectors = owner.vectors(x)
        shifts = [self._shift(basis, vectors, x.shape[:2]) for basis in self.steps]
        return owner.shifted(x, torch.stack(shifts).sum(dim=0))

    def _shift(self, basis: Basis, vectors: Tensor, cells: torch.Size) -> Tensor:
        """Only the features that some edit names are held."""
        steps, chosen = self.steps[basis], None
        if all(features for features, _ in steps):
            named = [feature for features, _ in steps for feature in features or ()]
            chosen = torch.tensor(named).unique().to(vectors.device)
        new = old = basis.read(vectors, chosen).unflatten(0, cells)
        for features, step in steps:
            own = None if features is None else torch.tensor(features, device=vectors.device)
            if own is not None and chosen is not None:
                own = torch.searchsorted(chosen, own)
            edited = step(new, own)
            new = new if edited is None else edited
        return basis.shift(vectors, chosen, (new - old).flatten(0, 1))
