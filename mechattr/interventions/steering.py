"""Adding a direction to an activation."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.intervention import Edit, Intervention, Place
from mechattr.core.site import Sites, as_sites
from mechattr.support.errors import MechattrError


def steer(sites: Sites, vector: Tensor | ArrayLike) -> Intervention:
    """Add `vector` at every addressed position. It is [width], or [head, width] for its heads.

    It is copied, unless it requires a gradient: then `model.score(..., grad=True)` can train it.
    """
    shift = torch.as_tensor(vector)
    if not shift.requires_grad:
        shift = shift.clone()
    if not shift.isfinite().all():
        raise MechattrError("The steering vector holds NaN or infinite values.")
    listed = as_sites(sites)
    if any(site.has_keys for site in listed):
        raise MechattrError("Attention weights have no fixed width to steer. Use site.edit(fn).")

    def values(place: Place) -> list[Tensor]:
        return [shift[None, None]]

    edits = (
        Edit("steer", site, _add, values, site.least_reach, tensors=[shift]) for site in listed
    )
    return Intervention(tuple(edits))


def _add(x: Tensor, hook: NamedPoint, shift: Tensor) -> Tensor:
    shape = shift.shape[2:]
    if shape not in (x.shape[-1:], x.shape[2:]):
        raise MechattrError(
            f"The steering vector is {list(shape)}, but {hook.name} needs {list(x.shape[2:])}."
        )
    is_for_every_head = shift.ndim < x.ndim
    return x + (shift[:, :, None] if is_for_every_head else shift)
