"""BALOR's second prompt, T*, which runs beside the patched one."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.lenses.decoding import BALOR, Decoding
from mechattr.runtime.model import Stream
from mechattr.support.numerics import widen


class Contrast:
    """Each stream is T* for the listed rows of a batch. Other rows are left as they are."""

    def __init__(
        self,
        decode: Decoding,
        streams: Sequence[tuple[list[int], Stream]],
        rngs: Sequence[torch.Generator],
    ) -> None:
        self.decode, self.streams, self.rngs = decode, streams, rngs
        self.ended = torch.zeros(len(rngs), 1, dtype=torch.bool)
        self.priors: list[Tensor] = []

    def apply(self, logits: Float[Tensor, "batch vocab"]) -> Float[Tensor, "batch vocab"]:
        """The patched prompt's logits, with the prior taken out. Call it once for each token."""
        logits = widen(logits)
        if not isinstance(self.decode, BALOR):
            return logits
        self.priors = [stream.logits() for _, stream in self.streams]
        for (rows, _), prior in zip(self.streams, self.priors, strict=True):
            prior_unless_ended = logits[rows].where(self.ended[rows], prior)
            logits[rows] = self.decode.combine(logits[rows], prior_unless_ended)
        return logits

    def follow(self, chosen: Int[Tensor, "batch"]) -> None:
        """Go on with the patched prompt's tokens, or in divided mode with T*'s own."""
        for (rows, stream), prior in zip(self.streams, self.priors, strict=True):
            ids = chosen[rows]
            if isinstance(self.decode, BALOR) and self.decode.mode == "divided":
                ids = self.decode.choose(prior, [self.rngs[row] for row in rows])
                self.ended[rows] |= stream.is_stop(ids)[:, None]
            stream.append(ids)
