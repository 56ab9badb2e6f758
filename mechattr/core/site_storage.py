"""A site as JSON data, inside a grid or a readout."""

from collections.abc import Callable
from typing import Any

import pydantic

from mechattr.core.basis import Role, StoredBasis
from mechattr.core.site import Site


class _Basis(pydantic.BaseModel):
    name: str
    role: Role
    digest: str | None


class StoredSite(pydantic.BaseModel):
    """`features` and `basis` are written only where a site has them."""

    model_config = pydantic.ConfigDict(extra="forbid")

    kind: str
    layers: list[int] | None
    heads: list[int] | None
    positions: list[int] | str | None
    features: list[int] | None = None
    basis: _Basis | None = None

    @pydantic.model_serializer(mode="wrap")
    def _without_absent(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        optional = ("features", "basis")
        return {k: v for k, v in dump(self).items() if k not in optional or v is not None}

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
