"""Activations, over many examples."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Hook
from mechattr.core.address import Indices
from mechattr.core.edits import Capability
from mechattr.core.example import Example
from mechattr.core.site import Site, hook_name, sparse_values
from mechattr.runtime import budget, long_texts, passes
from mechattr.runtime.checks import require_one_shape
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.state import ModelState
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite


def watch(
    model: ModelState, examples: Sequence[Example], site: Site, see: Callable[[int, Tensor], object]
) -> None:
    """One pass over a batch, up to each last target. `see` gets each layer and its activation."""
    _watch(model, _up_to_the_last_target(model, examples), site, see)


def watch_attention(
    model: ModelState,
    examples: Sequence[Example],
    site: Site,
    start: int,
    see: Callable[[slice, int, Float[Tensor, "batch head _query _key"]], object],
) -> None:
    """Show `see` some queries, a layer and their rows of its pattern, for all from `start` on.

    On a long text, the positions before are a cached prefix, and the rest run a few at a time.
    """
    whole = _up_to_the_last_target(model, examples)
    if not (long_texts.is_long(model, whole) and model.allows(Capability.PREFIX)):
        _watch(model, whole, site, functools.partial(see, slice(0, whole.stop)))
        return
    cache = (
        passes.prefix(model, examples, start) if start else model.adapter.new_cache(len(examples))
    )
    for first in range(start, whole.stop, model.long_from):
        queries = slice(first, min(first + model.long_from, whole.stop))
        parts = [Part(one.example, max(first, min(one.stop, queries.stop))) for one in whole.parts]
        own = functools.partial(see, queries)
        _watch(model, Batch(parts, first, cache), site, own, counted=first == start)


def _up_to_the_last_target(model: ModelState, examples: Sequence[Example]) -> Batch:
    return Batch([Part(example, model.stop(example)) for example in examples])


def _watch(
    model: ModelState,
    batch: Batch,
    site: Site,
    see: Callable[[int, Tensor], object],
    counted: bool = True,
) -> None:
    layers = {name: layer for layer, name in site.names(model.layout).items()}
    # TransformerLens 3 turns NaN attention into zeros, so only the stream shows an overflow.
    stream = hook_name("resid_post", max(layers.values()))

    def look(name: str, x: Tensor) -> None:
        if name in layers:
            see(layers[name], x)
        if name == stream:
            finite(x)

    passes.watch(model, batch, {*layers, stream}, look, counted=counted)


def record(
    model: ModelState,
    examples: Sequence[Example],
    sites: Sequence[Site],
    ids: Tensor | None = None,
    first: bool = False,
) -> dict[str, Tensor]:
    """The whole activations at the sites' hook points in one batch, after every edit.

    `ids` are rows to feed in the place of the one example.
    """
    names = {name: None for site in sites for name in site.names(model.layout).values()}
    reads = None if any(site.is_raw for site in sites) else ()
    variants = range(1 if ids is None else len(ids))
    parts = [Part(e, model.processor.input_length(e), reads, variants=variants) for e in examples]
    return passes.record(model, Batch(parts, ids=ids), names, first)


def logits(
    model: ModelState, example: Example, ids: Int[Tensor, "row pos"]
) -> Float[Tensor, "row _pos vocab"]:
    """At every position of `ids`. Sites are looked up in the example."""
    part = Part(example, ids.shape[1], None, variants=range(len(ids)))
    with torch.no_grad():
        found = finite(passes.run(model, Batch([part], ids=ids)))
    if not model.is_classifier:
        return found
    positions = [model.processor.class_position(row) for row in ids.tolist()]
    return found[range(len(ids)), positions, None]


def addressed(
    model: ModelState,
    examples: Sequence[Example],
    site: Site,
    layers: Sequence[Sequence[Tensor]],
    take: Callable[..., Tensor],
) -> list[Tensor]:
    """Each example's [layer, pos, (head,) width]: `take` of each layer's tensors for a batch."""
    positions = [model.fed_positions(example, site) for example in examples]
    # A batch stops at the last position read. Later ones have no gradient.
    fed = [own[own < site.by_position(layers[0][0]).shape[1]] for own in positions]
    counts = torch.tensor(list(map(len, fed)))
    cells = torch.arange(len(fed)).repeat_interleave(counts), torch.cat(fed)
    # All the examples at once, as a dictionary's weights are large.
    slices = ([site.by_position(x)[cells][None] for x in layer] for layer in layers)
    joined = torch.cat([take(*tensors).cpu() for tensors in slices])
    found, first = [], 0
    for example, own, count in zip(examples, positions, counts.tolist(), strict=True):
        shape = [len(layers), len(own), *joined.shape[2:]]
        if site.has_keys:
            shape[-1] = model.processor.input_length(example)
        found.append(_resized(joined.narrow_copy(1, first, count), shape))
        first += count
    return found


def read_each(
    model: ModelState,
    examples: Sequence[Example],
    site: Site,
    sparse: bool = False,
    first: bool = False,
) -> Iterator[tuple[int, Tensor]]:
    """Each example's index and its [layer, pos, (head,) width] slice, shortest example first.

    With `first`, it is taken before the edits at its own hook point.
    """
    model = model.reaching(site.least_reach)
    for example in examples:
        site.position_indices(example)

    take = functools.partial(sparse_values, model.layout, site) if sparse else site.values

    def values(batch: Sequence[Example]) -> list[Tensor]:
        layers = [[x] for x in record(model, batch, [site], first=first).values()]
        with torch.no_grad():
            return addressed(model, batch, site, layers, take)

    if site.is_sparse and not sparse:
        model = model.with_room_for(len(site.feature_indices(model.layout)))
    for attempt in budget.example_batches(model, examples, "kept"):
        with attempt as rows:
            yield from zip(rows, values([examples[row] for row in rows]), strict=True)


def attention_to(
    model: ModelState, examples: Sequence[Example], site: Site, keys: Indices | str, pad: bool
) -> Float[Tensor, "example layer pos head"]:
    if not site.kind.endswith("pattern"):
        raise MechattrError(f"{site.kind!r} is no attention to sum. Leave out `keys`.")
    if not pad:
        require_one_shape(model, examples, Site("embed", positions=site.positions))
    wanted = [model.fed_positions(example, Site("embed", positions=keys)) for example in examples]
    sums = {row: x[..., wanted[row]].sum(dim=-1) for row, x in read_each(model, examples, site)}
    return finite(stacked(in_order(sums)))


def active_features(model: ModelState, examples: Sequence[Example], site: Site) -> list[set[int]]:
    """For each example, those of a dictionary's site that are not 0, before or after its edits."""
    features = site.feature_indices(model.layout)
    active: list[set[int]] = [set() for _ in examples]
    for first in (False, True) if model.intervention.edits else (False,):
        for index, values in read_each(model, examples, site, sparse=True, first=first):
            columns = values.coalesce().indices()[-1].unique().tolist()
            active[index].update(features[column] for column in columns)
    return active


def stacked(slices: Sequence[Tensor]) -> Tensor:
    """Padded with zeros to the largest."""
    shape = [max(sizes) for sizes in zip(*(x.shape for x in slices), strict=True)]
    joined = torch.stack([_resized(x, shape) for x in slices])
    return joined.coalesce() if joined.is_sparse else joined


def _resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut, or padded with zeros, at the end of each axis. A sparse one is only padded."""
    if list(x.shape) == list(shape):
        return x
    if x.is_sparse:
        return x.sparse_resize_(list(shape), x.ndim, 0)
    changes = [amount for old, new in zip(x.shape, shape, strict=True) for amount in (new - old, 0)]
    return torch.nn.functional.pad(x, changes[::-1])


def unembed(
    model: ModelState,
    example: Example,
    states: Float[Tensor, "batch pos d_model"],
    positions: Int[Tensor, "pos"],
) -> Float[Tensor, "batch pos vocab"]:
    """The logits with each row of `states` in place of the last block's output.

    The blocks run once, whatever the batch, and the model's own code norms, unembeds and caps.
    """

    def replace(x: Tensor) -> Tensor:
        x = x.repeat(len(states), 1, 1)
        x[:, positions] = states.to(x)
        return x

    last = Hook(hook_name("resid_post", model.adapter.cfg.n_layers - 1), replace)
    part = Part(example, model.processor.input_length(example), positions.tolist())
    with torch.no_grad():
        return finite(passes.run(model, Batch([part]), [last]))
