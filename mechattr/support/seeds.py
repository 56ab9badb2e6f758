"""Random streams that depend on their name alone, never on batching or on global state."""

import hashlib
from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.support.numerics import widen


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
