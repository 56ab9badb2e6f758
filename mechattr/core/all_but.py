"""Everything but some sites, for an edit."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from mechattr.core.address import Layout
from mechattr.core.basis import Basis
from mechattr.core.example import Example
from mechattr.core.site import Site, Sites, as_sites, one_site
from mechattr.support.errors import MechattrError


@dataclass(frozen=True, init=False, repr=False)
class AllBut(Site):
    """The whole of a kind, where an edit leaves the cells of some sites as they were."""

    spared: tuple[Site, ...]

    def __init__(self, spared: Sequence[Site]) -> None:
        super().__init__(spared[0].kind)
        basis = spared[0].basis
        layers = None if basis is None else spared[0].layers
        vars(self).update(spared=tuple(spared), basis=basis, layers=layers)

    def __repr__(self) -> str:
        return f"all_but({list(self.spared)})"

    def names(self, layout: Layout) -> dict[int, str]:
        for site in self.spared:
            site.names(layout)
        return super().names(layout)

    def require_block(self) -> None:
        raise MechattrError("ma.all_but is for edits, such as ma.ablate. Give a plain site here.")

    def is_spared(self, layout: Layout, layer: int, example: Example) -> Bool[Tensor, "pos ..."]:
        """As [pos, (head,) width]. The width is 1 unless some site names features."""
        n_heads = len(self.head_indices(layout)) if self.has_heads else 1
        width = self.width(layout) if any(site.features for site in self.spared) else 1
        spared = torch.zeros(len(example.tokens), n_heads, width, dtype=torch.bool)
        for site in self.spared:
            if layer in site.names(layout):
                heads = torch.tensor(site.head_indices(layout) if self.has_heads else [0])
                features = site.feature_indices(layout) if width > 1 else [0]
                spared[site.position_indices(example)[:, None, None], heads[:, None], features] = 1
        return spared if self.has_heads else spared[:, 0]


def all_but(sites: Sites) -> list[Site]:
    """For an edit: every layer, head and position of these sites' kinds, except those they name.

    `ma.ablate(ma.all_but(heads))` leaves only those heads, and a head that names positions only
    there. Other kinds, such as the MLPs, are left alone. For a dictionary's features it is the
    dictionary's other features, and not its error.
    """
    by_kind: dict[tuple[str, Basis | None], list[Site]] = {}
    for site in as_sites(sites):
        if site.basis is not None and not site.is_sparse:
            raise MechattrError(f"ma.all_but takes a dictionary's features, and not {site.label}.")
        by_kind.setdefault((one_site(site).kind, site.basis), []).append(site)
    return [AllBut(spared) for spared in by_kind.values()]
