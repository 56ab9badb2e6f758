"""Variants that begin alike, as the masks of a removal curve do, share their first positions.

Sorted by their masks, each variant shares the most with the one before it. It starts where the two
differ, from the keys and values of an earlier variant in place of the clean run's.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

CLEAN = -1


@dataclass(frozen=True)
class Forks:
    starts: list[int]
    parents: list[int]
    """For each variant, one that starts earlier and is the same up to its start, or `CLEAN`."""

    @classmethod
    def of(cls, changed: Bool[Tensor, "variant pos"], clean_starts: list[int]) -> "Forks":
        """`changed` stops at the first position read, since a variant's logits are not kept."""
        rows = [tuple(row) for row in changed.tolist()]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        in_order = changed[order]
        before = torch.cat([torch.zeros_like(in_order[:1]), in_order[:-1]])
        shared = (in_order == before).cumprod(dim=1).sum(dim=1).tolist()
        starts, parents = list(clean_starts), [CLEAN] * len(rows)
        ancestors: list[int] = []
        for variant, length in zip(order, shared, strict=True):
            while ancestors and starts[ancestors[-1]] >= length:
                ancestors.pop()
            if length > clean_starts[variant]:
                starts[variant], parents[variant] = length, ancestors[-1]
            ancestors.append(variant)
        return cls(starts, parents)

    @property
    def kept(self) -> set[int]:
        """The variants whose keys and values others need."""
        return set(self.parents) - {CLEAN}

    def origin(self, variant: int, offset: int) -> int:
        """The one that has run the positions before `offset`, which is its start or earlier."""
        while variant != CLEAN and self.starts[variant] >= offset:
            variant = self.parents[variant]
        return variant
