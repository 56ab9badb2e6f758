"""Blocks with our own hook points, for encoders and encoder-decoders.

They call the Hugging Face model's own layers, which stay untouched, with hook points between.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

Layer = Callable[[Tensor], Tensor]
Heads = Float[Tensor, "batch head _pos d_head"]


class Frame:
    """Where the positions of one stack lie among an example's. This one has them all."""

    def spread(self, x: Tensor, axis: int, fill: float = 0) -> Tensor:
        return x

    def gathered(self, x: Tensor, axis: int, padding: Tensor) -> Tensor:
        return x


class Shifted(Frame):
    """Each row has `counts` positions, from its `firsts` on. The example's others hold `fill`."""

    def __init__(
        self, firsts: Int[Tensor, "batch"], counts: Int[Tensor, "batch"], length: int
    ) -> None:
        self.firsts, self.counts, self.length = firsts[:, None], counts[:, None], length
        self.width = int(counts.max())

    @property
    def is_real(self) -> Bool[Tensor, "batch pos"]:
        return torch.arange(self.width) < self.counts

    def spread(self, x: Tensor, axis: int, fill: float = 0) -> Tensor:
        own = torch.arange(self.length) - self.firsts
        return _picked(x, axis, own, (own >= 0) & (own < self.counts), fill)

    def gathered(self, x: Tensor, axis: int, padding: Tensor) -> Tensor:
        return _picked(x, axis, self.firsts + torch.arange(self.width), self.is_real, padding)


def _picked(
    x: Tensor, axis: int, index: Int[Tensor, "batch n"], exists: Bool[Tensor, "batch n"], other: Any
) -> Tensor:
    rows = torch.arange(len(x))[:, None]
    picked = x.movedim(axis, 1)[rows, index.clamp(0, x.shape[axis] - 1)].movedim(1, axis)
    exists = exists.view(*exists.shape, *[1] * (x.ndim - 2)).movedim(1, axis)
    return picked.where(exists.to(x.device), other)


@dataclass(frozen=True)
class Context:
    """What every block of a stack needs in one pass."""

    visible: Bool[Tensor, "#batch 1 #query key"] | None = None
    frame: Frame = field(default_factory=Frame)
    positions: Any = None
    """Whatever the family's scores take of the positions, such as a bias."""
    source: "Source | None" = None

    def through(self, point: nn.Module, x: Tensor) -> Tensor:
        """Hooks see the example's positions."""
        if self._may_skip(point):
            return x
        return self.frame.gathered(point(self.frame.spread(x, 1)), 1, x)

    def between(self, keys: "Context", point: nn.Module, x: Tensor, fill: float) -> Tensor:
        """The same for [batch, head, query, key]."""
        if self._may_skip(point):
            return x
        by_key = keys.frame.spread(x, 3, fill)
        hooked = point(self.frame.spread(by_key, 2, fill))
        hooked = keys.frame.gathered(self.frame.gathered(hooked, 2, by_key), 3, x)
        # An edit cannot tell which of an example's positions a stack lets a query see.
        if keys.visible is None or not isinstance(self.frame, Shifted):
            return hooked
        return hooked.where(keys.visible.to(x.device), x)

    def _may_skip(self, point: nn.Module) -> bool:
        return isinstance(self.frame, Shifted) and not (
            point._forward_hooks or point._backward_hooks
        )


@dataclass(frozen=True)
class Source:
    """The encoder's output. While generating, it keeps each layer's keys and values."""

    states: Float[Tensor, "batch pos d_model"]
    context: Context
    projected: dict[nn.Module, Sequence[Tensor]] = field(default_factory=dict)


Scores = Callable[[Heads, Heads, Any], Tensor]
"""From queries, keys and a context's `positions`."""


def scaled_dot(q: Heads, k: Heads, positions: Any) -> Float[Tensor, "batch head query key"]:
    return q @ k.mT * q.shape[-1] ** -0.5


def apart(*layers: Layer) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda x: [layer(x) for layer in layers]


def fused(layer: Layer, parts: int) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda x: [part.contiguous() for part in layer(x).chunk(parts, dim=-1)]


@dataclass(frozen=True)
class AttentionParts:
    project: Callable[[Tensor], Sequence[Tensor]]
    """To q, k and v. In cross-attention it takes the source, and `query` gives q."""
    out: nn.Module
    norm: Layer
    scores: Scores = scaled_dot
    query: Layer | None = None
    window: int | None = None
    """How far to either side a query sees."""


@dataclass(frozen=True)
class MLPParts:
    project: Callable[[Tensor], Sequence[Tensor]]
    """To the activation's input, and if it is gated to what that multiplies."""
    activation: Layer
    out: Layer
    norm: Layer
    is_gated: bool = False


def _add_points(module: nn.Module, names: str) -> None:
    for name in names.split():
        module.add_module(f"hook_{name}", HookPoint())


class Attention(nn.Module):
    def __init__(self: Any, parts: AttentionParts, n_heads: int) -> None:
        super().__init__()
        self.parts, self.heads = parts, (n_heads, -1)
        _add_points(self, "q k v attn_scores pattern z out")

    def forward(self: Any, x: Tensor, context: Context) -> Tensor:
        parts, keys = self.parts, context
        if parts.query is None:
            q, k, v = parts.project(x)
        else:
            source = context.source
            assert source is not None
            if self not in source.projected:
                source.projected[self] = parts.project(source.states)
            q, (k, v), keys = parts.query(x), source.projected[self], source.context
        q = context.through(self.hook_q, q.unflatten(-1, self.heads)).transpose(1, 2)
        k = keys.through(self.hook_k, k.unflatten(-1, self.heads)).transpose(1, 2)
        v = keys.through(self.hook_v, v.unflatten(-1, self.heads)).transpose(1, 2)
        scores = parts.scores(q, k, None if parts.query else context.positions)
        hidden = torch.finfo(scores.dtype).min
        if keys.visible is not None:
            scores = scores.masked_fill(~keys.visible.to(scores.device), hidden)
        if parts.window is not None:
            at = torch.arange(scores.shape[-1], device=scores.device)
            scores = scores.masked_fill((at - at[:, None]).abs() > parts.window, hidden)
        scores = context.between(keys, self.hook_attn_scores, scores, hidden)
        pattern = context.between(keys, self.hook_pattern, scores.softmax(-1), 0)
        z = context.through(self.hook_z, (pattern @ v).transpose(1, 2))
        return context.through(self.hook_out, parts.out(z.flatten(-2)))


class MLP(nn.Module):
    def __init__(self: Any, parts: MLPParts) -> None:
        super().__init__()
        self.parts = parts
        _add_points(self, "pre pre_linear post" if parts.is_gated else "pre post")

    def forward(self: Any, x: Tensor, context: Context) -> Tensor:
        pre, *linear = self.parts.project(x)
        hidden = self.parts.activation(context.through(self.hook_pre, pre))
        if linear:
            hidden = hidden * context.through(self.hook_pre_linear, linear[0])
        return self.parts.out(context.through(self.hook_post, hidden))


class Block(nn.Module):
    """With `norms_after`, as in BERT, `hook_resid_mid` and `hook_resid_post` follow the norms."""

    def __init__(
        self: Any,
        n_heads: int,
        attention: AttentionParts,
        mlp: MLPParts,
        cross: AttentionParts | None = None,
        norms_after: bool = False,
    ) -> None:
        super().__init__()
        self.norms_after, self.attn, self.mlp = norms_after, Attention(attention, n_heads), MLP(mlp)
        self.cross_attn = cross and Attention(cross, n_heads)
        _add_points(self, "resid_pre attn_out resid_mid mlp_out resid_post")
        _add_points(self, "cross_attn_out" if cross else "")

    def forward(self: Any, x: Tensor, context: Context) -> Tensor:
        def added(x: Tensor, step: Any, point: nn.Module) -> Tensor:
            if self.norms_after:
                return step.parts.norm(x + context.through(point, step(x, context)))
            return x + context.through(point, step(step.parts.norm(x), context))

        # Under a device map, each block's weights say where it runs.
        x = x.to(next(self.attn.parts.out.parameters()).device)
        x = added(context.through(self.hook_resid_pre, x), self.attn, self.hook_attn_out)
        if self.cross_attn is not None:
            x = added(x, self.cross_attn, self.hook_cross_attn_out)
        x = added(context.through(self.hook_resid_mid, x), self.mlp, self.hook_mlp_out)
        return context.through(self.hook_resid_post, x)
