"""A batch is rows of (example, variant), padded on the right."""

import functools
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.adapters.adapter import Cache
from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS, Intervention
from mechattr.core.site import Site

Sources = dict[tuple[Hashable, str], Tensor]
"""The activation at a hook point, in one run of a counterfactual."""


@dataclass(frozen=True, eq=False)
class Part:
    """The neighbouring rows of a batch that are variants of one example."""

    example: Example
    stop: int
    """Its tokens from here on are not fed."""
    reads: Sequence[int] | None = ()
    """The positions whose logits are wanted, rising. None is all of them."""
    edits: Intervention = NO_EDITS
    """They follow the view's."""
    variants: Sequence[int] = (0,)
    site: Site | None = None
    """What is read in place of the logits. None of its positions may be before the offset."""


@dataclass(frozen=True, eq=False)
class Batch:
    parts: Sequence[Part]
    offset: int = 0
    """The first position fed. The keys and values before it are in `cache`."""
    cache: Cache = None
    first_layer: int = 0
    """The first block run. Its input is `residual`."""
    residual: Tensor | None = None
    ids: Tensor | None = None
    """[row, pos] ids from position 0 on, in place of the examples' own."""
    sources: Sources = field(default_factory=dict)
    """Those that have been recorded already."""

    @functools.cached_property
    def stop(self) -> int:
        return max(part.stop for part in self.parts)

    @functools.cached_property
    def sizes(self) -> list[int]:
        return [len(part.variants) for part in self.parts]

    @functools.cached_property
    def rows(self) -> list[slice]:
        """Each part's."""
        cuts = itertools.accumulate(self.sizes, initial=0)
        return [slice(*pair) for pair in itertools.pairwise(cuts)]

    @property
    def lengths(self) -> list[int]:
        return [part.stop for part in self.parts for _ in part.variants]

    def tokens(self) -> Int[Tensor, "row pos"]:
        if self.ids is not None:
            return self.ids[:, self.offset :]
        fed = [part.example.tokens[self.offset : part.stop] for part in self.parts]
        return self._for_each_row(torch.nn.utils.rnn.pad_sequence(fed, batch_first=True))

    def reads(self) -> Int[Tensor, "row read"] | None:
        """Counted from `offset`. A row with fewer than the others is padded with 0."""
        if any(part.reads is None for part in self.parts):
            return None
        own = [self._own_reads(part) for part in self.parts]
        most = max(map(len, own))
        padded = [reads + [0] * (most - len(reads)) for reads in own]
        return self._for_each_row(torch.tensor(padded, dtype=torch.long))

    def split(self, logits: Tensor) -> list[Tensor]:
        """[row, read, vocab] logits, as each part's [variant, read, vocab] without the padding."""
        # Unlike a slice for each part, a split is one operation on the way back.
        pieces = zip(self.parts, logits.split(self.sizes), strict=True)
        return [piece[:, : len(self._own_reads(part))] for part, piece in pieces]

    def _own_reads(self, part: Part) -> list[int]:
        return [read - self.offset for read in part.reads or () if read >= self.offset]

    def _for_each_row(self, by_part: Tensor) -> Tensor:
        return by_part.repeat_interleave(torch.tensor(self.sizes), dim=0)
