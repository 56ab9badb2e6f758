"""How much attention mixes each token in. None of these methods depends on the target."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.edits import Edit, Intervention, Place, overwrite
from mechattr.core.example import Example
from mechattr.core.results import Attribution, on_all_positions
from mechattr.core.site import Site, hook_name, layer_of
from mechattr.core.sweeps import Sweep, pending, whole_logits
from mechattr.methods.base import BatchedMethod, method
from mechattr.runtime.model import Model
from mechattr.support.numbers import finite, widen
from mechattr.support.settings import Settings


@dataclass(frozen=True)
class Attention(BatchedMethod):
    """The pattern's row at the position read, averaged over heads, and layers or the last only.

    In an encoder-decoder it is the cross-attention.
    """

    last_layer: bool = False

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        model.require_one_reader("Attention")
        site = Site(model.layout.attending("pattern"), layers=-1 if self.last_layer else None)
        paid = attention_paid(model, batch, site, list(map(predicting_queries, batch)))
        return [Attribution(example, own) for example, own in zip(batch, paid, strict=True)]


@dataclass(frozen=True)
class Rollout(BatchedMethod):
    """The row read of B_L ... B_1, where B_l is the mean of layer l's head-mean pattern and I.

    Abnar and Zuidema (arXiv 2005.00928). In a deep causal model it piles onto position 0.
    """

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        model.require_one_stack("Rollout")
        model.require_one_reader("Rollout")
        flow = None

        def mix(layer: int, pattern: Tensor) -> None:
            nonlocal flow
            mean = _over_heads(pattern)
            before = (torch.eye(mean.shape[-1]) if flow is None else flow).to(mean)
            flow = (mean @ before + before) / 2

        model.watch(batch, Site("pattern"), mix)
        assert flow is not None
        return _rows_read(batch, flow.cpu())


def predicting_queries(example: Example) -> Float[Tensor, "target pos"]:
    return (torch.arange(len(example.tokens)) == example.read_positions[:, None]).float()


def attention_paid(
    model: Model,
    examples: Sequence[Example],
    site: Site,
    queries: Sequence[Float[Tensor, "_row _pos"]],
    heads: Float[Tensor, "layer head"] | None = None,
) -> list[Tensor]:
    """For one batch, each example's [row, pos]: its `queries`' weighted sums of the patterns' rows.

    They are averaged over the heads and the site's layers, or summed with the weights `heads`.
    """
    n_rows, length = (max(own.shape[axis] for own in queries) for axis in (0, 1))
    weights = torch.zeros(len(examples), n_rows, length)
    for padded, own in zip(weights, queries, strict=True):
        padded[: len(own), : own.shape[1]] = own
    start = int(weights.flatten(0, 1).any(dim=0).nonzero()[0])
    total = widen(torch.zeros_like(weights, dtype=model.dtype, device=model.device))
    weights, n_layers = weights.to(total), len(site.names(model.layout))

    def add(some: slice, layer: int, pattern: Tensor) -> None:
        if heads is None:
            mixed = _over_heads(pattern).to(total) / n_layers
        else:
            mixed = torch.einsum("h,bhqk->bqk", heads[layer].to(total), pattern.to(total))
        total[:, :, : mixed.shape[-1]] += weights[:, :, some] @ mixed

    model.watch_attention(examples, site, start, add)
    pairs = zip(total.cpu(), queries, strict=True)
    return [paid[: len(own), : own.shape[1]] for paid, own in pairs]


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


@dataclass(frozen=True)
class ValueZeroing(Settings):
    """How far each block's output turns when one token's value is zeroed, averaged over blocks.

    C_l[i, j] = 1 - cosine of block l's outputs at i, on its clean input, with and without v_j.
    Entries below 1e-5 become 0 and rows are scaled to sum 1. `rollout=True` takes the row read of
    C_L ... C_1 instead of the mean. It does not depend on the target.
    """

    rollout: bool = False

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        model.require_one_stack("Value Zeroing")
        model.require_one_reader("Value Zeroing")
        length = model.stop(example)
        mixing = _mixing(
            model, example, torch.arange(length) if self.rollout else example.read_positions
        )
        mixing = mixing.where(mixing >= 1e-5, 0)
        mixing = torch.nn.functional.normalize(mixing, p=1, dim=-1)
        scores = mixing.mean(dim=0)
        if self.rollout:
            scores = mixing[-1, example.read_positions]
            for earlier in mixing.flip(0)[1:]:
                scores = scores @ earlier
        return Attribution(example, on_all_positions(example, scores) * example.visible)


def _mixing(model: Model, example: Example, queries: Tensor) -> Float[Tensor, "layer query key"]:
    """One pass per key serves all blocks, each of which is handed its clean input again.

    With the pattern unchanged, zeroing v_j takes A[i, j] v_j from z_i. Doing that at z leaves the
    keys and values alone, so the positions before j and the first query are a cached prefix.
    """
    length, cfg = model.stop(example), model.hooked.cfg
    clean = model.record([example], [Site("v"), Site("resid_post")])
    shape = cfg.n_layers, len(queries), length
    turns = widen(torch.zeros(shape, dtype=model.dtype, device=model.device))
    weights: list[Tensor] = []

    def key(place: Place) -> list[Tensor]:
        return [place.variants[:, None, None, None]]

    def keep_weight(pattern: Tensor, hook: NamedPoint, keys: Tensor) -> None:
        weights.append(pattern.take_along_dim(keys, dim=-1))

    def value(place: Place) -> list[Tensor]:
        v = clean[hook_name("v", place.layer)][0, place.variants, None]
        return [v.repeat_interleave(cfg.n_heads // v.shape[2], dim=2)]

    def take_out(z: Tensor, hook: NamedPoint, v: Tensor) -> Tensor:
        return z - weights.pop() * v

    def output(place: Place) -> list[Tensor]:
        return [clean[place.name][:, place.positions]]

    def output_and_cells(place: Place) -> list[Tensor]:
        return [*output(place), place.order[None], place.variants[:, None]]

    def measure(x: Tensor, hook: NamedPoint, plain: Tensor, query: Tensor, key: Tensor) -> None:
        a, b = (torch.nn.functional.normalize(widen(y), dim=-1) for y in (x, plain))
        turn = (a - b).square().sum(dim=-1) / 2  # 1 - cosine, without the cancellation.
        turns[layer_of(hook.name), query.to(turns.device), key.to(turns.device)] = turn.to(turns)

    starts = torch.arange(length).clamp(min=int(queries[0]))
    edit = functools.partial(Edit, "value zeroing", variants=length, starts=starts)

    def zeroing(layer: int | None) -> Intervention:
        return Intervention(
            (
                edit(Site("pattern", layer), keep_weight, key),
                edit(Site("z", layer), take_out, value, comes_first=True),
                edit(Site("resid_post", layer, positions=queries), measure, output_and_cells),
            )
        )

    sweeps = [zeroing(None) + edit(Site("resid_post"), overwrite, output)]
    if model.has_circuit:  # A block then reads more than the stream, so each needs its own pass.
        sweeps = [zeroing(layer) for layer in range(cfg.n_layers)]
    for edits in sweeps:
        model.run(pending(Sweep(example, edits, whole_logits, at=[])))
    return finite(turns.cpu())
