"""The weights through which heads and MLPs read the residual stream and write to it.

Sums over what the sources write never hold all of them at full width.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from mechattr.core.edges import EdgeGraph, Stage
from mechattr.core.site import kind_of, layer_of
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen

_EPS_NAMES = ("eps", "variance_epsilon")


BETWEEN_ENDS = ("result", "attn_out", "resid_pre", "resid_mid", "resid_post")
"""The kinds of site that lie on an edge, after its source and before its destination."""


@dataclass(frozen=True, eq=False)
class Norm:
    """`gain * unit(x) + bias`. With no `eps` there is no norm, and `unit` is the identity."""

    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]
    centres: bool
    eps: float | None

    @classmethod
    def measured(cls, module: nn.Module | None, embedding: Tensor) -> "Norm":
        """From what it does, since families store the gain in different ways."""
        ones = widen(embedding.new_ones(embedding.shape[-1]))
        eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
        if module is None or eps is None:
            return cls(ones, torch.zeros_like(ones), False, None)
        weight = next(module.parameters(), embedding)
        signs = torch.ones_like(ones).to(weight)
        signs[::2] = -1
        with torch.no_grad():
            up, down, lifted = widen(module.forward(torch.stack([signs, -signs, signs + 4])))
        centres = bool((lifted - up).norm() < 0.1 * (up - down).norm())
        unit, _ = cls(ones, ones, centres, eps).unit(widen(signs))
        return cls((up - down) / (2 * unit), (up + down) / 2, centres, eps)

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(dim=-1, keepdim=True) if self.centres else x

    def unit(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised vectors, and what each was multiplied by."""
        if self.eps is None:
            return x, torch.ones_like(x[..., :1])
        x = self.centred(x)
        scale = (x.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()
        return x * scale, scale

    def __call__(self, x: Tensor) -> Tensor:
        """Without the bias."""
        if self.centres and self.eps is not None:  # The same, in one operation.
            return nn.functional.layer_norm(x, x.shape[-1:], self.gain.to(x), None, self.eps)
        return self.unit(x)[0] * self.gain.to(x)


@dataclass(frozen=True, eq=False)
class Block:
    w_qkv: Sequence[Float[Tensor, "_head d_model d_head"]]
    w_o: Float[Tensor, "head d_head d_model"]
    b_o: Float[Tensor, "d_model"]
    attn_norm: Norm
    mlp_norm: Norm
    post_norm: Norm
    """Of the heads' sum, before it joins the stream, as in Gemma-2."""

    @classmethod
    def of(
        cls,
        attn: Any,
        w_qkv: Sequence[Tensor],
        attn_norm: Norm,
        mlp_norm: Norm,
        post_norm: Norm,
        scale: float = 1.0,
    ) -> "Block":
        """What the heads write is multiplied by `scale`."""
        w_o, b_o = attn.W_O.detach(), attn.b_O
        b_o = w_o.new_zeros(w_o.shape[-1]) if b_o is None else b_o.detach()
        if scale != 1:
            w_o, b_o = scale * w_o, scale * b_o
        return cls([w.detach() for w in w_qkv], w_o, b_o, attn_norm, mlp_norm, post_norm)

    def post_scale(self, z: Float[Tensor, "row pos head d_head"]) -> Float[Tensor, "row pos 1"]:
        """What the norm of the heads' sum multiplies it by."""
        if self.post_norm.eps is None:
            return z.new_ones(*z.shape[:2], 1)
        return self.post_norm.unit(z.flatten(2) @ self.w_o.flatten(0, 1).to(z) + self.b_o.to(z))[1]


@dataclass(frozen=True, eq=False)
class Output:
    """What one layer's heads, an MLP or the input write. Heads stay at their own small width."""

    first: int
    """The number of its first source."""
    x: Float[Tensor, "row pos unit width"]
    block: Block | None = None

    @property
    def sources(self) -> slice:
        return slice(self.first, self.first + self.x.shape[2])

    def holding(self, x: Tensor) -> "Output":
        return dataclasses.replace(self, x=x)

    def total(self) -> Float[Tensor, "row pos d_model"]:
        if self.block is None:
            return self.x[:, :, 0]
        return self._gained(self.x.flatten(2) @ self.block.w_o.flatten(0, 1).to(self.x))

    def each(self, units: Sequence[int]) -> Float[Tensor, "unit row pos d_model"]:
        x = self.x.movedim(2, 0)
        if self.block is None:
            return x
        w_o = self.block.w_o
        if len(units) < len(w_o):
            x, w_o = x[list(units)], w_o[list(units)]
        return self._gained((x.flatten(1, 2) @ w_o.to(x)).unflatten(1, x.shape[1:3]))

    def along(self, direction: Float[Tensor, "row pos d_model"]) -> Float[Tensor, "row pos unit"]:
        direction = direction.to(self.x)
        if self.block is None:
            return (self.x * direction[:, :, None]).sum(dim=-1)
        w_o = self.block.w_o.to(self.x)
        return (self.x * torch.einsum("rpd,hkd->rphk", self._gained(direction), w_o)).sum(dim=-1)

    def _gained(self, x: Tensor) -> Tensor:
        assert self.block is not None
        norm = self.block.post_norm
        return x if norm.eps is None else x * norm.gain.to(x)


@dataclass(frozen=True, eq=False)
class Wiring:
    graph: EdgeGraph
    blocks: Sequence[Block]
    final_norm: Norm
    w_u: Float[Tensor, "d_model vocab"]
    b_u: Float[Tensor, "vocab"]
    cap: float | None
    """The soft cap of the logits."""

    @classmethod
    def of(
        cls, graph: EdgeGraph, blocks: list[Block], final_norm: Norm, hooked: Any, scale: float = 1
    ) -> "Wiring":
        """The logits are multiplied by `scale`."""
        cap = getattr(hooked.cfg, "output_logits_soft_cap", None) or 0
        w_u, b_u = hooked.unembed.W_U.detach(), hooked.unembed.b_U.detach()
        gain, bias = scale * final_norm.gain, scale * final_norm.bias
        final_norm = dataclasses.replace(final_norm, gain=gain, bias=bias)
        return cls(graph, blocks, final_norm, w_u, scale * b_u, cap if cap > 0 else None)

    def output(self, name: str, x: Tensor) -> Output:
        """From the activation at one of the graph's `source_points`.

        Where the heads' sum is normed, each head is scaled as that sum is, so that they add up.
        """
        first, x, layer = self.graph.source_points[name], widen(x), layer_of(name)
        if kind_of(name) != "z":
            return Output(first, x[:, :, None])
        assert layer is not None
        block = self.blocks[layer]
        return Output(first, x * block.post_scale(x)[..., None], block)

    def norm(self, stage: Stage) -> Norm:
        if stage.kind == "logits":
            return self.final_norm
        block = self.blocks[stage.layer]
        return block.attn_norm if stage.kind == "attention" else block.mlp_norm

    def read(self, stage: Stage, x: Float[Tensor, "row _reader pos d_model"]) -> list[Tensor]:
        """What normed vectors become at `stage.inputs`: one for each destination, or for all."""
        if stage.kind != "attention":
            return [x[:, 0]]
        weights = [w.to(x) for w in self.blocks[stage.layer].w_qkv]
        if x.shape[1] == 1:
            return [torch.einsum("rpd,hdk->rphk", x[:, 0], w) for w in weights]
        pairs = zip(x.split(self.graph.head_counts, dim=1), weights, strict=True)
        return [torch.einsum("rhpd,hdk->rphk", own, w) for own, w in pairs]

    def logits(self, stream: Tensor, ids: Sequence[int]) -> Tensor:
        """Before any cap."""
        normed = self.final_norm(stream) + self.final_norm.bias.to(stream)
        return normed @ self.w_u[:, list(ids)].to(stream) + self.b_u[list(ids)].to(stream)

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()


def in_pieces(
    outputs: Sequence[Output], wanted: Bool[Tensor, "source"], size: int, like: Tensor
) -> Iterator[tuple[list[int], Tensor]]:
    """About `size` of the wanted sources at a time, with their [source, row, pos, d_model]."""
    sources: list[int] = []
    written: list[Tensor] = []
    for output in outputs:
        if units := wanted[output.sources].nonzero()[:, 0].tolist():
            sources += [output.first + unit for unit in units]
            written.append(output.each(units).to(like))
        if sources and (len(sources) >= size or output is outputs[-1]):
            yield sources, torch.cat(written)
            sources, written = [], []


def mixed(
    outputs: Sequence[Output], weights: Float[Tensor, "variant source"]
) -> Float[Tensor, "variant pos d_model"]:
    """Weighted sums of the outputs of one row."""
    total = torch.zeros_like(outputs[0].total()).expand(len(weights), -1, -1)
    for output in outputs:
        own = weights[:, output.sources]
        if own.any():
            weighted = output.x * own[:, None, :, None].to(output.x)
            total = total + output.holding(weighted).total().to(total)
    return total


def require_additive(written: Tensor, stream: Tensor, other_stream: Tensor) -> None:
    """Two runs' final streams must differ by what their sources wrote differently."""
    share = max(1e-3, 8 * torch.finfo(stream.dtype).eps)
    stream, other_stream = widen(stream.detach()), widen(other_stream.detach())
    error = (stream - other_stream - written.detach().to(stream)).norm(dim=-1)
    if (error > share * (stream.norm(dim=-1) + other_stream.norm(dim=-1))).any():
        raise cut_edges()


def cut_edges() -> MechattrError:
    return MechattrError(
        "An edit overwrites the residual stream or a layer's attention output, which cuts the "
        "edges across it. Edit 'z', 'mlp_out' or 'embed' instead, or add with ma.steer."
    )
