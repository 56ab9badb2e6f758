"""Attention weights as explanations. Neither depends on the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution, on_all_positions
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.methods.base import BatchedMethod
from mechattr.runtime.model import Model


@dataclass(frozen=True)
class Attention(BatchedMethod):
    """The pattern's row at the position read, averaged over heads, and layers or the last only."""

    last_layer: bool = False

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        site = Site("pattern", layers=-1 if self.last_layer else None)
        return _rows_read(batch, mean_pattern(model, batch, site))


@dataclass(frozen=True)
class Rollout(BatchedMethod):
    """The row read of B_L ... B_1, where B_l is the mean of layer l's head-mean pattern and I.

    Abnar and Zuidema (arXiv 2005.00928). In a deep causal model it piles onto position 0.
    """

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        flow = torch.eye(max(map(model.stop, batch)))

        def mix(layer: int, pattern: Tensor) -> None:
            nonlocal flow
            mean = _over_heads(pattern)
            flow = (mean @ flow.to(mean) + flow.to(mean)) / 2

        model.watch(batch, Site("pattern"), mix)
        return _rows_read(batch, flow.cpu())


def mean_pattern(
    model: Model, examples: Sequence[Example], site: Site
) -> Float[Tensor, "example query key"]:
    """Over the heads and the site's layers, for one batch."""
    total = torch.zeros(())

    def add(layer: int, pattern: Tensor) -> None:
        nonlocal total
        total = total.to(pattern.device) + _over_heads(pattern)

    model.watch(examples, site, add)
    return total.cpu() / len(site.names(model.layout))


def _over_heads(pattern: Float[Tensor, "batch head query key"]) -> Float[Tensor, "batch query key"]:
    return pattern.mean(dim=1, dtype=torch.promote_types(pattern.dtype, torch.float32))


def _rows_read(
    examples: Sequence[Example], weights: Float[Tensor, "example query key"]
) -> list[Attribution]:
    results = []
    for example, own in zip(examples, weights, strict=True):
        rows = own[example.read_positions, : len(example.tokens)]
        results.append(Attribution(example, on_all_positions(example, rows)))
    return results
