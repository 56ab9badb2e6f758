"""Adding a direction to an activation."""

from typing import Any

import torch
from torch import Tensor

from mechattr.core.intervention import Intervention
from mechattr.core.site import Place, as_sites
from mechattr.support.errors import MechattrError


def steer(sites: Any, vector: Any) -> Intervention:
    """Add `vector` at every addressed position. It is [width], or [head, width] for its heads."""
    shift = torch.as_tensor(vector).detach().clone()
    if not shift.isfinite().all():
        raise MechattrError("The steering vector holds NaN or infinite values.")

    def add(x: Tensor, place: Place) -> Tensor:
        if shift.shape not in (x.shape[-1:], x.shape[2:]):
            raise MechattrError(
                f"The steering vector is {list(shift.shape)}, but {place.name} needs "
                f"{list(x.shape[2:])}."
            )
        return x + shift.to(x)

    listed = as_sites(sites)
    if any(site.has_keys for site in listed):
        raise MechattrError("Attention weights have no fixed width to steer. Use site.edit(fn).")
    return sum((site.rewrite("steer", lambda _: add) for site in listed), Intervention())
