"""Adding to an activation, or holding it at a value."""

from collections.abc import Callable

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.intervention import Edit, Intervention, Place
from mechattr.core.site import Sites, as_sites
from mechattr.support.errors import MechattrError


def steer(sites: Sites, vector: Tensor | ArrayLike) -> Intervention:
    """Add `vector` at every addressed position. It is [width], or [head, width] for its heads.

    For a direction, or a site that names features, it may be one number. It is copied, unless it
    requires a gradient: then `model.score(..., grad=True)` can train it.
    """
    return _with_vector("steer", _add, sites, vector)


def clamp(sites: Sites, value: Tensor | ArrayLike) -> Intervention:
    """Hold neurons, features or a direction at `value`: one number, or a vector as in `steer`."""
    return _with_vector("clamp", _hold, sites, value)


def _with_vector(
    kind: str, change: Callable[..., Tensor], sites: Sites, given: Tensor | ArrayLike
) -> Intervention:
    try:
        vector = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise MechattrError(f"ma.{kind} takes a site and then numbers, not {given!r}.") from None
    if not vector.requires_grad:
        vector = vector.clone()
    if not vector.isfinite().all():
        raise MechattrError("The steering vector holds NaN or infinite values.")
    listed = as_sites(sites)
    if any(site.has_keys for site in listed):
        raise MechattrError("Attention weights have no fixed width to steer. Use site.edit(fn).")
    for site in listed:
        is_direction = site.basis is not None and site.basis.role == "direction"
        if not (vector.ndim or site.features or is_direction):
            raise MechattrError(
                f"One number would go to every entry of {site}. Give a vector, or name features."
            )

    def values(place: Place) -> list[Tensor]:
        return [vector[None, None]]

    edits = (
        Edit(kind, site, change, values, site.least_reach, tensors=[vector]) for site in listed
    )
    return Intervention(tuple(edits))


def _add(x: Tensor, hook: NamedPoint, shift: Tensor) -> Tensor:
    return x + _hold(x, hook, shift)


def _hold(x: Tensor, hook: NamedPoint, value: Tensor) -> Tensor:
    shape = value.shape[2:]
    if shape not in ((), x.shape[-1:], x.shape[2:]):
        raise MechattrError(
            f"The steering vector is {list(shape)}, but {hook.name} needs {list(x.shape[2:])}."
        )
    return value.reshape(*value.shape[:2], *[1] * (x.ndim - value.ndim), *shape)
