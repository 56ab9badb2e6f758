"""How the next token of a reading is chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.support.seeds import sample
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
