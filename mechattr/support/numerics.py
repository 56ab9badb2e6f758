"""Precision, and numbers that are not numbers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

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


def hash_tensors(tensors: Iterable[Tensor], algorithm: Callable[[], Any]) -> str:
    digest = algorithm()
    for tensor in tensors:
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        dense = tensor.detach().to_dense().cpu().contiguous()
        digest.update(dense.view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def mismatch(
    found: Tensor,
    expected: Tensor,
    dtype: torch.dtype,
    scale: Tensor | None = None,
    share: float = 5e-3,
    roundings: int = 16,
) -> float:
    """How far apart two results are, as a share of `scale`, or 0 if they count as the same.

    They do within that `share`, beyond so many `roundings` in `dtype`. By default they are logits,
    and the scale is their `spread`.
    """
    found, expected = (widen(x.detach()).cpu() for x in (found, expected))
    scale = spread(expected) if scale is None else scale
    size, gap = widen(scale.detach()).norm().cpu(), (found - expected).norm()
    rounding = roundings * torch.finfo(dtype).eps * expected.norm()
    return 0.0 if gap <= share * size + rounding else float(gap / size)


def spread(logits: Tensor) -> Tensor:
    """Rival logits may share a large shift, which rounds coarsely and says nothing."""
    return logits if logits.shape[-1] == 1 else logits - logits.mean(dim=-1, keepdim=True)


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    """Gradients on, even in a script that has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def pull_back(
    outputs: Tensor, inputs: Sequence[Tensor], weights: Tensor, batched: bool = False
) -> list[Tensor]:
    """The vector-Jacobian product, which is zero where edits have cut every path."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if outputs.requires_grad:
        found = torch.autograd.grad(
            outputs, inputs, weights, retain_graph=True, allow_unused=True, is_grads_batched=batched
        )
    lead = weights.shape[:1] if batched else ()
    return [
        widen(x.new_zeros(*lead, *x.shape) if gradient is None else gradient)
        for x, gradient in zip(inputs, found, strict=True)
    ]
