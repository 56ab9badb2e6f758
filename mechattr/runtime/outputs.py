"""Sums over what sources write, which never hold all of them at full width."""

from collections.abc import Iterator, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.adapters.wiring import Output
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen

BETWEEN_ENDS = ("result", "attn_out", "resid_pre", "resid_mid", "resid_post")
"""The kinds of site that lie on an edge, after its source and before its destination."""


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
