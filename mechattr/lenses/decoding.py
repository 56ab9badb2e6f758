"""How the next token of a reading is chosen: plainly, or by BALOR against a second prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.runtime.model import Stream
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import sample, widen
from mechattr.support.settings import Count, Settings, Share

_NotNegative = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class Decoding(Settings):
    """Greedy, or above a `temperature` of 0 sampled from the `top_k`. `ban` lists token ids."""

    temperature: _NotNegative = 0.0
    top_k: Count | None = None
    ban: tuple[pydantic.NonNegativeInt, ...] = ()
    seed: int = 0

    def choose(
        self, logits: Float[Tensor, "batch vocab"], rngs: Sequence[torch.Generator]
    ) -> Int[Tensor, "batch"]:
        if max(self.ban, default=0) >= logits.shape[1]:
            raise MechattrError(f"`ban` holds id {max(self.ban)}; ids are below {logits.shape[1]}.")
        logits = logits.index_fill(1, torch.tensor(self.ban, dtype=torch.long), -math.inf)
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits = logits.where(logits >= logits.topk(self.top_k).values[:, -1:], -math.inf)
        if logits.amax(dim=1).isinf().any():
            raise MechattrError("No token is left to choose. Ban fewer, or lower `plausible`.")
        return sample(logits, self.temperature, rngs)


@dataclass(frozen=True)
class BALOR(Decoding):
    """Decodes from (1 + α) z(T) - α z(T*), which takes the model's prior out (arXiv 2602.00300).

    T is the patched prompt, and T* the same with the plain word in place of the placeholder. In
    "shared" mode both go on with the chosen token. In "divided" mode T* goes on with its own, and
    counts no more once it has ended. With `plausible`, only tokens with at least that share of
    the top probability under T are allowed.

    `contrast="patched"` is our variant, and not the paper's. T* is then patched too, with the
    word's state from a source that gives it no context, so the effect of patching cancels as well.

    It pushes away from the prior whatever the state holds: see `ma.bias.two_way`.
    """

    alpha: _NotNegative = 1.0
    mode: Literal["shared", "divided"] = "shared"
    plausible: Share | None = None
    contrast: Literal["word", "patched"] = "word"

    def combine(
        self, patched: Float[Tensor, "batch vocab"], plain: Float[Tensor, "batch vocab"]
    ) -> Float[Tensor, "batch vocab"]:
        patched = widen(patched)
        combined = patched + self.alpha * (patched - widen(plain))
        if self.plausible is None:
            return combined
        least = patched.amax(dim=1, keepdim=True) + math.log(self.plausible)
        return combined.where(patched >= least, -math.inf)


def patches_its_contrast(decode: Decoding | None) -> bool:
    return isinstance(decode, BALOR) and decode.contrast == "patched"


def as_decoding(decode: object) -> Decoding:
    if not (decode is None or isinstance(decode, Decoding)):
        raise MechattrError(f"`decode` is ma.BALOR(...) or ma.Decoding(...), not {decode!r}.")
    return decode or Decoding()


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
