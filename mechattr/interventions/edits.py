"""Edits that put given values in place.

Those are another run's (`patch`), a vector (`steer`, `clamp`), the clean run's attention (`fixed`),
or other token embeddings, of which the variants of an example are made.
"""

import dataclasses
from collections.abc import Callable, KeysView, Sequence
from typing import Protocol, get_args

import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.address import Indices, NamedPoint
from mechattr.core.edits import SOURCE, Edit, Intervention, Place, Source, overwrite
from mechattr.core.example import Example
from mechattr.core.site import Site, Sites, as_sites, hook_name, kind_of
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown

Routing = Callable[[Model, Example], Intervention]


Replacement = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""From the variants and positions of one batch to their new embeddings, and perhaps a mask of where
those go. Both broadcast to [variant, pos, d_model]."""


class Recording(Protocol):
    """An `ActivationCache`, or a dict from hook names to activations."""

    def keys(self) -> KeysView[str]: ...
    def __getitem__(self, name: str, /) -> Tensor: ...


def patch(sites: Sites, cache: Recording | None = None, *, source: Source = SOURCE) -> Intervention:
    """Overwrite a site, or each of a list, from a recorded run or each example's counterfactual.

    From a `cache`, each position takes the value recorded at the same position, and -1 that at the
    cache's own last prompt token. A site with no positions covers as many as were recorded, and
    tokens generated past them run freely. With no cache, the site's positions are looked up afresh
    in the counterfactual: a span may lie elsewhere there, but must be as long. That prompt is run
    under the view's edits, or with `source="plain"` without them.
    """
    if cache is None:
        return Intervention(tuple(from_counterfactual(site, source) for site in as_sites(sites)))
    if source != SOURCE:
        raise MechattrError("A cache has been run already. Leave out `source`, or the cache.")
    if not hasattr(cache, "keys"):
        raise MechattrError("Patch from a cache, as from model.record(tokens, site).")
    return Intervention(tuple(_from_cache(site, cache) for site in as_sites(sites)))


def from_counterfactual(site: Site, source: Source) -> Edit:
    if source not in get_args(Source):
        raise unknown("source", source, get_args(Source))
    site = on_the_prompt(site)

    def values(place: Place) -> list[Tensor]:
        positions = source_positions(site, place.example)[place.order]
        assert place.source is not None
        if site.has_keys and not place.is_causal:
            source_positions(site.at_positions("prompt"), place.example)  # Every key must pair.
        return [_taken(site, place, place.source, positions)]

    return Edit(
        "patch" if source == "plain" else "patch under the edits",
        site,
        overwrite,
        values,
        site.least_reach,
        comes_first=source == "edited",
        source=source,
        tensors=(),
    )


def _from_cache(site: Site, cache: Recording) -> Edit:
    def recorded_at(name: str) -> Tensor:
        if name not in set(cache.keys()):
            raise unknown("activation in the cache", name, cache.keys())
        recorded = cache[name] if getattr(cache, "has_batch_dim", True) else cache[name][None]
        if len(recorded) != 1:
            raise MechattrError(
                f"The cache holds {len(recorded)} sequences. Record one, or give each example a "
                "counterfactual and call ma.patch(site)."
            )
        return recorded.detach()

    def values(place: Place) -> list[Tensor]:
        recorded = recorded_at(place.name)
        length = site.by_position(recorded).shape[1]
        recorded_prompt = getattr(cache, "n_prompt", length)
        positions = _recorded_positions(site, place, recorded_prompt)
        _require_length(site, place, positions, length, recorded_prompt)
        new = _taken(site, place, recorded, positions.clamp(max=length - 1))
        is_recorded = positions < length
        if is_recorded.all():
            return [new]
        return [new, is_recorded.view(1, -1, *[1] * (new.ndim - 2))]

    names = sorted(cache.keys())
    tensors = [cache[name] for name in names if kind_of(name) == site.kind]
    return Edit(
        "patch", site, overwrite, values, site.least_reach, tensors=tensors, require=recorded_at
    )


def _taken(site: Site, place: Place, recorded: Tensor, positions: Int[Tensor, "pos"]) -> Tensor:
    """Recorded attention is cut or extended to the pass's keys. No query attends to those added."""
    new = site.take(recorded, positions)
    if not site.has_keys:
        return new
    if place.moved_to is not None:
        raise MechattrError(
            f"Recorded {site.kind!r} has a column for each token, so it does not fit a text with "
            "some deleted. Use a baseline other than 'delete', or patch 'z'."
        )
    unattended = torch.finfo(new.dtype).min if site.is_scores else 0.0
    return torch.nn.functional.pad(new, (0, place.keys - new.shape[-1]), value=unattended)


def _require_length(
    site: Site, place: Place, positions: Int[Tensor, "pos"], length: int, recorded_prompt: int
) -> None:
    n_prompt = place.example.n_prompt
    needed = n_prompt if site.positions is None else int(positions.max()) + 1
    has_other_keys = site.has_keys and not place.is_causal and recorded_prompt != n_prompt
    if needed > length or has_other_keys:
        raise MechattrError(
            f"The cache holds {length} positions of {place.name}, but this input needs "
            f"{max(needed, n_prompt)}. Record a run of the same length, or name positions."
        )


def _recorded_positions(site: Site, place: Place, recorded_prompt: int) -> Int[Tensor, "pos"]:
    """One that counts back from the prompt's end does so in the recorded run too."""
    n_prompt = place.example.n_prompt
    if not isinstance(site.positions, tuple) or recorded_prompt == n_prompt:
        return place.positions
    counts_back = torch.isin(place.positions - n_prompt, torch.tensor(site.positions))
    counts_back &= place.positions < n_prompt
    positions = place.positions + counts_back * (recorded_prompt - n_prompt)
    if positions.min() < 0 or (site.has_keys and counts_back.any()):
        raise MechattrError(
            f"{site} counts back from the end of a prompt of {n_prompt} tokens, and does not fit a "
            f"cache of {recorded_prompt}. Record a prompt of the same length."
        )
    return positions


def on_the_prompt(site: Site) -> Site:
    """A counterfactual is a prompt, so it has no values for a target's positions."""
    if site.positions == "after_first":
        return site.at_positions("prompt_after_first")
    return site if site.positions is not None else site.at_positions("prompt")


def source_positions(site: Site, example: Example) -> Int[Tensor, "pos"]:
    """The positions in the counterfactual that answer to the site's in the example."""
    other = example.counterfactual
    if other is None:
        raise MechattrError(
            "The input has no counterfactual to patch from. Pass an example made with "
            "model.example(..., counterfactual=...), or give ma.patch a cache."
        )
    if site.positions in example.spans and site.positions not in other.spans:
        raise MechattrError(
            f"Cannot tell where the span {site.positions!r} is in {other.text!r}. Pass the "
            "counterfactual as an example with spans of its own."
        )
    own, theirs = site.position_indices(example), site.position_indices(other)
    if site.positions == "prompt" and len(own) != len(theirs):
        raise MechattrError(
            f"{example.prompt!r} has {len(own)} tokens, but its counterfactual {other.text!r} has "
            f"{len(theirs)}. Choose words with as many tokens, or patch at a span that has."
        )
    if len(own) != len(theirs) or (site.has_keys and not own.equal(theirs)):
        raise MechattrError(
            f"{site} is at positions {own.tolist()} of {example.prompt!r}, but at "
            f"{theirs.tolist()} of its counterfactual {other.text!r}. Choose words with as many "
            "tokens, or a span that has."
        )
    return theirs


def steer(sites: Sites, vector: Tensor | ArrayLike) -> Intervention:
    """Add `vector` at every addressed position. It is [width], or [head, width] for its heads.

    For a direction, or a site that names features, it may be one number. It is copied, unless it
    requires a gradient: then `model.score(..., grad=True)` can train it.
    """
    return _with_vector("steer", _add, sites, vector)


def clamp(sites: Sites, value: Tensor | ArrayLike) -> Intervention:
    """Hold neurons, features or a direction at `value`: one number, or a vector as in `steer`."""
    return _with_vector("clamp", _hold, sites, value)


def _with_vector(
    kind: str, change: Callable[..., Tensor], sites: Sites, given: Tensor | ArrayLike
) -> Intervention:
    try:
        vector = torch.as_tensor(given)
    except (TypeError, ValueError, RuntimeError):
        raise MechattrError(f"ma.{kind} takes a site and then numbers, not {given!r}.") from None
    if not vector.requires_grad:
        vector = vector.clone()
    if not vector.isfinite().all():
        raise MechattrError("The steering vector holds NaN or infinite values.")
    listed = as_sites(sites)
    if any(site.has_keys for site in listed):
        raise MechattrError("Attention weights have no fixed width to steer. Use site.edit(fn).")
    for site in listed:
        is_direction = site.basis is not None and site.basis.role == "direction"
        if not (vector.ndim or site.features or is_direction):
            raise MechattrError(
                f"One number would go to every entry of {site}. Give a vector, or name features."
            )

    def values(place: Place) -> list[Tensor]:
        return [vector[None, None]]

    edits = (
        Edit(kind, site, change, values, site.least_reach, tensors=[vector]) for site in listed
    )
    return Intervention(tuple(edits))


def _add(x: Tensor, hook: NamedPoint, shift: Tensor) -> Tensor:
    return x + _hold(x, hook, shift)


def _hold(x: Tensor, hook: NamedPoint, value: Tensor) -> Tensor:
    shape = value.shape[2:]
    if shape not in ((), x.shape[-1:], x.shape[2:]):
        raise MechattrError(
            f"The steering vector is {list(shape)}, but {hook.name} needs {list(x.shape[2:])}."
        )
    return value.reshape(*value.shape[:2], *[1] * (x.ndim - value.ndim), *shape)


def knock_out(sites: Sites, keys: Indices | str) -> Intervention:
    """Cut the attention from the sites' heads and positions to `keys`: a span, or positions.

    It acts before the softmax, so each row still sums to 1 (Geva et al., arXiv 2304.14767).
    """
    wanted = Site("embed", positions=keys)
    if keys is None:
        raise MechattrError("Name the keys to cut: a span, or positions.")

    def values(place: Place) -> list[Tensor]:
        positions = wanted.position_indices(place.example)
        positions = positions if place.moved_to is None else place.moved_to[positions]
        return [torch.isin(torch.arange(place.keys), positions)[None, None, None]]

    edits, named = [], [torch.tensor(list(repr(wanted.positions).encode()))]
    for site in as_sites(sites):
        site.require_block()
        if not site.has_heads or site.kind.removeprefix("cross_") in ("k", "v"):
            raise MechattrError(f"{site} names no heads' queries. Give ma.Site('pattern', ...).")
        kind = "cross_attn_scores" if site.kind.startswith("cross_") else "attn_scores"
        scores = Site(kind, site.layers, site.heads, site.positions)
        edits.append(Edit(f"knockout of {wanted.positions}", scores, _cut, values, tensors=named))
    return Intervention(tuple(edits))


def _cut(scores: Tensor, hook: NamedPoint, is_cut: Tensor) -> Tensor:
    lowest = torch.finfo(scores.dtype).min
    is_seen = scores > lowest / 2
    if (is_seen.any(dim=-1) & ~(is_seen & ~is_cut).any(dim=-1)).any():
        raise MechattrError(
            f"This knockout leaves a query at {hook.name} nothing to attend to. Give the site "
            "positions that come after the keys, such as -1."
        )
    return scores.masked_fill(is_cut, lowest)


def dynamic(model: Model, example: Example) -> Intervention:
    """An ordinary forward pass: attention is recomputed."""
    return Intervention()


def fixed(model: Model, example: Example) -> Intervention:
    """Every head keeps the pattern that it has on the clean example (arXiv 2601.03089).

    Values, norms and MLPs are recomputed. One copy serves a whole batch; where the patterns would
    pass the memory budget, the clean queries and keys are kept instead, which give the same.
    """
    layout = model.layout
    Site("pattern").names(layout)
    size = layout.n_layers * layout.n_heads * len(example.tokens) ** 2 * model.dtype.itemsize
    kinds = ["pattern"] if size <= model.memory_budget() else ["q", "k"]
    kinds += map(layout.attending, list(kinds))
    return _held(model, example, list(map(Site, dict.fromkeys(kinds))))


def fixed_experts(model: Model, example: Example) -> Intervention:
    """As `fixed`, and each router keeps its logits: tokens keep their experts and weights."""
    layout = model.layout
    layers = [n for n in range(layout.n_layers) if hook_name("router", n) in layout.points]
    return fixed(model, example) + _held(model, example, [Site("router", layers or None)])


def _held(model: Model, example: Example, sites: list[Site]) -> Intervention:
    edits = patch(sites, model.record(example, sites)).edits
    return Intervention(tuple(dataclasses.replace(edit, of_tokens=True) for edit in edits))


def replace_embeddings(
    replacement: Replacement, variants: int, starts: Int[Tensor, "#variant"] | None = None
) -> Intervention:
    """It stands for another input, so the view's edits and the user's hooks act on the result."""
    edit = Edit(
        "embeddings",
        Site("embed"),
        overwrite,
        lambda place: replacement(place.variants, place.positions),
        variants=variants,
        starts=starts,
        comes_first=True,
        of_tokens=True,
    )
    return Intervention((edit,))


def fill_tokens(
    fill: Float[Tensor, "pos d_model"], replaced: Bool[Tensor, "variant pos"]
) -> Intervention:
    def replacement(variants: Tensor, positions: Tensor) -> Sequence[Tensor]:
        return fill[None, positions], replaced[variants[:, None], positions, None]

    (edit,) = replace_embeddings(replacement, len(replaced), first_true(replaced)).edits
    return Intervention((dataclasses.replace(edit, changed=replaced),))


def feed(embeddings: Float[Tensor, "pos d_model"]) -> Intervention:
    return fill_tokens(embeddings, torch.ones(1, len(embeddings), dtype=torch.bool))


def first_true(mask: Bool[Tensor, "*batch pos"]) -> Int[Tensor, "*batch"]:
    """The length, where there is none."""
    return (~mask).cumprod(dim=-1).sum(dim=-1)
