"""A site as JSON data, inside a grid or a readout."""

from typing import Any

import pydantic

from mechattr.core.basis import Role, StoredBasis
from mechattr.core.site import Site


class _Basis(pydantic.BaseModel):
    name: str
    role: Role
    digest: str | None


class StoredSite(pydantic.BaseModel):
    """A grid of version 1 has neither `features` nor `basis`."""

    model_config = pydantic.ConfigDict(extra="forbid")

    kind: str
    layers: list[int] | None
    heads: list[int] | None
    positions: list[int] | str | None
    features: list[int] | None = None
    basis: _Basis | None = None

    def site(self) -> Site:
        site = Site(self.kind, self.layers, self.heads, self.positions, self.features)
        if self.basis is None:
            return site
        return site.in_basis(StoredBasis(self.basis.name, self.basis.role, self.basis.digest))


def site_content(site: Site) -> dict[str, Any]:
    fields = {name: getattr(site, name) for name in StoredSite.model_fields}
    if (basis := site.basis) is not None:
        fields["basis"] = _Basis(name=basis.name, role=basis.role, digest=basis.digest())
    return StoredSite(**fields).model_dump(mode="json")
