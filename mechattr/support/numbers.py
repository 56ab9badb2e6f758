"""Precision, random streams, hashes, gradients, and the limits on sizes."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.support.errors import MechattrError

MOST_CELLS = 2**28
"""The most masks times players. Fits hold them in float64, so this is 2 GiB."""
FEATURES_AT_ONCE = 2**23
"""Positions times features, in one call of a dictionary's encoder."""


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
    of which only the `spread` is compared. What they share is rounded just once.
    """
    found, expected = (widen(x.detach()).cpu() for x in (found, expected))
    rounded = roundings * expected.norm()
    if scale is None:
        rounded = roundings * spread(expected).norm() + expected.norm() / 2
        found, expected = spread(found), spread(expected)
        scale = expected
    size, gap = widen(scale.detach()).norm().cpu(), (found - expected).norm()
    rounding = torch.finfo(dtype).eps * rounded
    return 0.0 if gap <= share * size + rounding else float(gap / size)


def spread(logits: Tensor) -> Tensor:
    """Rival logits may share a large shift, which rounds coarsely and says nothing."""
    return logits if logits.shape[-1] == 1 else logits - logits.mean(dim=-1, keepdim=True)


@contextlib.contextmanager
def differentiable() -> Iterator[None]:
    """Gradients on, even in a script that has turned them off."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def pull_back(outputs: Tensor, inputs: Sequence[Tensor], weights: Tensor) -> list[Tensor]:
    """The vector-Jacobian product, which is zero where edits have cut every path."""
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if outputs.requires_grad:
        found = torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True)
    return [
        widen(torch.zeros_like(x) if gradient is None else gradient)
        for x, gradient in zip(inputs, found, strict=True)
    ]


def stream(*key: object) -> torch.Generator:
    """A CPU generator, so that every device draws the same numbers."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


def sample(
    logits: Float[Tensor, "batch vocab"], temperature: float, rngs: Sequence[torch.Generator]
) -> Int[Tensor, "batch"]:
    if temperature == 0:
        return logits.argmax(dim=1)
    weights = ((widen(logits) - logits.amax(dim=1, keepdim=True)) / temperature).softmax(-1)
    drawn = zip(weights, rngs, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=rng) for row, rng in drawn])


def require_few_masks(count: int, players: int, setting: str) -> None:
    if count * players > MOST_CELLS:
        raise MechattrError(
            f"{count} masks of {players} players are more than the {MOST_CELLS} entries that can "
            f"be held. Lower `{setting}` to give {MOST_CELLS // players} masks or fewer, or group "
            "the players."
        )
