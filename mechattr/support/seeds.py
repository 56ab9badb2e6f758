"""Random streams that depend on their name alone, never on batching or on global state."""

import hashlib

import torch


def stream(*key: object) -> torch.Generator:
    """A CPU generator, so that every device draws the same numbers."""
    digest = hashlib.sha256(repr(key).encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:7]))
