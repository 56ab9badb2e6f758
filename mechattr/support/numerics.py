"""Precision, and numbers that are not numbers."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.support.errors import MechattrError


def widen(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    """At least float32: nothing is summed or normalised in half precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def to_host(tensors: Iterable[Tensor]) -> list[Tensor]:
    """In one transfer, since a GPU waits at each."""
    listed = list(tensors)
    if len({(x.device, x.dtype) for x in listed}) != 1:
        return [x.cpu() for x in listed]
    pieces = torch.cat([x.flatten() for x in listed]).cpu().split([x.numel() for x in listed])
    return [piece.view(x.shape) for piece, x in zip(pieces, listed, strict=True)]


def finite(x: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    # The extremes show any NaN, in a fraction of the time that testing each number takes.
    if x.numel() and not torch.stack(x.detach().aminmax()).isfinite().all():
        raise MechattrError(
            "The model gave NaN or infinite values. If it runs in float16, load it in bfloat16 or "
            "float32; otherwise check the hooks and edits."
        )
    return x
