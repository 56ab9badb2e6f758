"""Edits of a dictionary's features, its error or a direction, at one hook point.

The activation is encoded once, before all of them, and only the difference is decoded and added.
So the error term is kept, and ablating two features in turn is ablating both. Directions
that are set to values are solved for together, since a shift along one moves any that leans on it.
"""

import collections
from collections.abc import Callable, Hashable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import Layout
from mechattr.core.basis import Basis
from mechattr.core.intervention import Edit
from mechattr.core.site import Site

Apply = Callable[..., Tensor | None]
"""From a batch's activation and the `features` to edit along its last axis, to the new one."""


def owner_of(edit: Edit) -> Hashable:
    """Neighbouring edits with the same owner share one `Recoding`. None is an edit of no basis."""
    if (basis := getattr(edit.site, "basis", None)) is None:
        return None
    sets_a_direction = basis.role == "direction" and edit.kind not in ("steer", "function")
    return ("directions", basis.heads) if sets_a_direction else basis.owner, edit.comes_first


class Recoding:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.steps: dict[Basis, list[tuple[list[int] | None, Apply]]] = collections.defaultdict(
            list
        )

    def add(self, site: Site, steps: Sequence[Apply]) -> None:
        assert site.basis is not None
        features = None if site.features is None else site.feature_indices(self.layout)
        basis = site.basis
        if basis.role == "direction":  # `Direction.at` makes copies, whose edits follow in turn.
            basis = next((own for own in self.steps if own.digest() == basis.digest()), basis)
        self.steps[basis] += [(features, step) for step in steps]

    def __call__(self, x: Tensor) -> Tensor:
        owner = next(iter(self.steps)).owner
        vectors = owner.vectors(x)
        shifts = [self._shift(basis, vectors, x.shape[:2]) for basis in self.steps]
        if owner.role == "direction" and len(shifts) > 1:
            one = vectors.new_ones(1, 1)
            units = torch.cat([basis.shift(vectors[:1], None, one) for basis in self.steps])
            changes = (torch.stack(shifts) * units[:, None]).sum(dim=2).T
            return owner.shifted(x, _along_each(units, changes) @ units)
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


def _along_each(
    units: Float[Tensor, "direction width"], changes: Float[Tensor, "cell direction"]
) -> Float[Tensor, "cell direction"]:
    """How far to move along each direction, so that those edited at a cell change as asked."""
    gram = units @ units.T
    patterns, which = (changes != 0).unique(dim=0, return_inverse=True)
    both = patterns[:, :, None] & patterns[:, None]
    inverses = torch.linalg.pinv(gram.where(both, torch.eye(len(gram)).to(gram)), hermitian=True)
    return (inverses[which] @ changes[..., None])[..., 0]
