"""Attention that never holds a whole pattern, inside the model's own attention code.

That code multiplies queries by keys, scales, caps, masks, takes a softmax and multiplies by the
values. We hand it a tensor of no size in place of the scores, note what it does to that, and do the
same in one kernel when it comes to the values. So rotary, norms, caches and hook points stay its
own. A step that we do not know raises, which fails the trial, and the model then stays eager.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mechattr.support.numbers import widen

IMPLEMENTATION = "mechattr"
"""While a config names this attention, `transformers` gives each layer a `Mask`."""
SDPA = "mechattr_kernel"
"""torch's fused kernel for short texts, under the mask that a bridge's wrappers take too."""
QUERIES_AT_ONCE = 256
_CHANGE_NO_WEIGHT = ("softmax", "to", "type", "float", "contiguous", "dropout")

Heads = Float[Tensor, "batch head _pos _d_head"]


class Mask:
    """The causal or sliding mask that `transformers` would have built, a few rows at a time."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments
        self.n_queries, self.n_keys = arguments["q_length"], arguments["kv_length"]

    def rows(self, first: int, stop: int) -> Float[Tensor, "batch 1 query key"]:
        own = {"q_length": stop - first, "q_offset": self.arguments["q_offset"] + first}
        return masking_utils.eager_mask(**self.arguments | own)

    @functools.cached_property
    def is_triangle(self) -> bool:
        """If a window hides any key, it hides one from the last query."""
        last = self.n_queries - 1
        return self.n_queries == self.n_keys and not self.rows(last, last + 1).any()


masking_utils.AttentionMaskInterface.register(IMPLEMENTATION, Mask)
masking_utils.AttentionMaskInterface.register(SDPA, masking_utils.eager_mask)
AttentionInterface.register(SDPA, sdpa_attention_forward)


@dataclass(frozen=True)
class Attention:
    """One layer's. Its scores are `scale` q·k, or with a cap, `cap` tanh(`scale` q·k)."""

    mask: Mask
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Attention":
        """With all its scores multiplied."""
        if self.cap is None:
            return replace(self, scale=self.scale * factor)
        return replace(self, cap=self.cap * factor)

    def eager(self, q: Heads, k: Heads, v: Heads, mask: Tensor) -> Heads:
        scores = q @ k.transpose(2, 3) * self.scale
        if self.cap is not None:
            scores = scores.tanh() * self.cap
        return widen(scores + mask).softmax(dim=-1).to(v.dtype) @ v

    def by_rows(
        self, fn: Callable[..., Tensor], of_queries: Sequence[Tensor], of_keys: Sequence[Tensor]
    ) -> Heads:
        """`fn(*of_queries, *of_keys, mask)` for a few queries at a time, and again going back."""
        mask = self.mask

        def some(first: int, stop: int) -> Tensor:
            seen = mask.n_keys - mask.n_queries + stop
            queries = (x[:, :, first:stop] for x in of_queries)
            keys = (x[:, :, :seen] for x in of_keys)
            return fn(*queries, *keys, mask.rows(first, stop)[..., :seen].to(of_queries[0]))

        pieces = []
        # The largest first, so that each piece fits into the memory that the one before it freed.
        for first in reversed(range(0, mask.n_queries, QUERIES_AT_ONCE)):
            stop = min(first + QUERIES_AT_ONCE, mask.n_queries)
            pieces.append(checkpoint(some, first, stop, use_reentrant=False))
        return torch.cat(pieces[::-1], dim=2)


def attend(attention: Attention, q: Heads, k: Heads, v: Heads) -> Heads:
    """To a gradient rule this is one operation, like any of torch's."""
    if has_torch_function((q, k, v)):
        return handle_torch_function(attend, (q, k, v), attention, q, k, v)
    if attention.cap is not None:
        return attention.by_rows(attention.eager, [q], [k, v])
    kernel = torch.nn.functional.scaled_dot_product_attention
    if attention.mask.is_triangle:
        return kernel(q, k, v, is_causal=True, scale=attention.scale)
    return attention.by_rows(functools.partial(kernel, scale=attention.scale), [q], [k, v])


class _Deferring(TorchFunctionMode):
    """Active for one call of one attention module."""

    def __init__(self, mask: Mask) -> None:
        super().__init__()
        self.attention = Attention(mask)
        self.scores: Tensor | None = None
        self.is_masked = self.is_done = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if self.scores is None and name == "matmul" and self._are_queries_and_keys(*args):
            self.q, self.k = args[0], args[1].transpose(2, 3)
            self.scores = _of_no_size(self.q, *self.q.shape[:3], self.k.shape[2])
            return self.scores
        is_deferred = self.scores is not None and any(x is self.scores for x in args)
        if self.is_done or not is_deferred or name in ("__get__", "size", "dim"):
            return func(*args, **(kwargs or {}))
        if name == "matmul" and self.is_masked:
            self.is_done, v = True, args[1]
            return attend(self.attention, self.q, self.k, v.to(self.q.dtype)).to(v.dtype)
        self._note(name, args[1] if len(args) > 1 else None)
        return self.scores

    def _are_queries_and_keys(self, q: Tensor, k: Tensor) -> bool:
        mask = self.attention.mask
        return q.ndim == k.ndim == 4 and (q.shape[2], k.shape[3]) == (mask.n_queries, mask.n_keys)

    def _note(self, name: str, other: Any) -> None:
        if name in ("mul", "div") and isinstance(other, int | float):
            self.attention = self.attention.times(other if name == "mul" else 1 / other)
        elif name == "tanh" and self.attention.cap is None:
            self.attention = replace(self.attention, cap=1.0)
        elif name == "add" and isinstance(other, Tensor) and not any(other.stride()[2:]):
            self.is_masked = True
        elif name not in _CHANGE_NO_WEIGHT:
            raise NotImplementedError(f"its attention applies `{name}` to the scores")


def _of_no_size(like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(()).expand(shape)


def in_linear_memory(forward: Callable[..., Any], mask: Mask, like: Tensor) -> Any:
    """Call an attention module's `forward`, which takes a mask and has its other arguments."""
    with _Deferring(mask) as deferring:
        output = forward(_of_no_size(like, 1, 1, mask.n_queries, mask.n_keys))
    if not deferring.is_done:
        raise NotImplementedError("its attention is not two matrix products")
    return output
