"""A gradient method's terms at an inner site, entry by entry of its last axis."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.address import Layout
from mechattr.core.site import Site, sparse_values
from mechattr.methods.terms import Terms


class SiteScores:
    """At the hook point `name` of a pass on one example. `slope` is the method's gradient there."""

    def __init__(
        self, layout: Layout, terms: Terms, name: str, slope: Tensor, fed: Int[Tensor, "pos"]
    ) -> None:
        self.layout, self.terms, self.name, self.slope, self.fed = layout, terms, name, slope, fed

    def active(self, site: Site) -> Site:
        """All of a dictionary's features, as those that are not 0 in the input or the baseline."""
        if not site.is_sparse or site.features is not None:
            return site
        ends = (sparse_values(self.layout, site, x) for x in self._ends(site))
        found = torch.cat([end.coalesce().indices()[-1] for end in ends]).unique().tolist()
        return site.narrowed(features=found or [0])

    def each(self, site: Site) -> Float[Tensor, "pos ... feature"]:
        if site.basis is None:
            # Masked attention scores are infinite, with no gradient: they count for nothing.
            product = (self.slope * self.terms.gaps[self.name]).where(self.slope != 0, 0)
            return site.take(product, self.fed)[0]
        actual, *baseline = self._ends(site)
        slopes = site.slopes(actual, self.slope[:, self.fed])[0]
        if self.terms.is_slope_alone:
            return slopes
        return slopes * (site.values(actual) - sum(map(site.values, baseline)))[0]

    def total(self, site: Site) -> Float[Tensor, "pos ..."]:
        """An error's is all that its features leave, so it takes in the decoder's bias."""
        if site.basis is None or site.basis.role != "error" or self.terms.is_slope_alone:
            return self.each(site).sum(dim=-1)
        features = self.active(site.in_basis(site.basis.owner))
        return self.each(site.plain()).flatten(1).sum(dim=1) - self.total(features)

    def _ends(self, site: Site) -> list[Tensor]:
        return [end[self.name][:, self.fed] for end in self.terms.ends]
