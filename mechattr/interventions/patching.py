"""Putting another run's activations in place."""

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.core.batches import record_each
from mechattr.core.engine import Engine
from mechattr.core.example import Example
from mechattr.core.intervention import Frame, Intervention
from mechattr.core.site import Change, Place, Site, as_sites
from mechattr.support.errors import MechattrError, QuestionWarning, unknown, warn


def patch(sites: Any, cache: Any = None) -> Intervention:
    """Overwrite a site, or each of a list, from a recorded run or each example's counterfactual.

    From a `cache`, each position takes the value recorded at the same position; a site with no
    positions covers as many as were recorded, and tokens generated past them run freely. With no
    cache, the counterfactual prompts are run without this view's edits, and the site's positions
    are looked up in them afresh: a span may lie elsewhere there, but must be as long.
    """
    one = _from_counterfactual if cache is None else lambda site: _from_cache(site, cache)
    return sum(map(one, as_sites(sites)), Intervention())


def _from_cache(site: Site, cache: Any) -> Intervention:
    if not hasattr(cache, "keys"):
        raise MechattrError("Patch from a cache, as from model.record(tokens, site).")

    def source(name: str) -> Tensor:
        if name not in set(cache.keys()):
            raise unknown("activation in the cache", name, cache.keys())
        recorded = cache[name] if getattr(cache, "has_batch_dim", True) else cache[name][None]
        if len(recorded) != 1:
            raise MechattrError(
                f"The cache holds {len(recorded)} sequences. Record one, or give each example a "
                "counterfactual and call ma.patch(site)."
            )
        return recorded.detach()

    def bind(frame: Frame) -> Change:
        sources = {name: source(name) for name in site.names(frame.backend).values()}

        def change(x: Tensor, place: Place) -> Tensor:
            _require_same_keys(site, place)
            recorded = sources[place.name]
            length, n_prompt = site.by_position(recorded).shape[1], place.example.n_prompt
            needed = n_prompt if site.positions is None else int(place.positions[-1]) + 1
            if needed > length or (
                frame.backend.is_classifier and site.has_keys and length != n_prompt
            ):
                raise MechattrError(
                    f"The cache holds {length} positions of {place.name}, but this input needs "
                    f"{max(needed, n_prompt)}. Record a run of the same length, or name positions."
                )
            _warn_if_ends_differ(site, getattr(cache, "n_prompt", length), n_prompt)
            return _overwrite(site, x, recorded, place.positions[place.positions < length])

        return change

    return site.rewrite("patch", bind)


def _from_counterfactual(site: Site) -> Intervention:
    site = on_the_prompt(site)

    def bind(frame: Frame) -> Change:
        positions = [source_positions(site, example.whole) for example in frame.examples]
        others = [example.whole.counterfactual for example in frame.examples]
        sources = dict(record_each(Engine(frame.backend), others, site))
        layers = list(site.names(frame.backend).values())

        def change(x: Tensor, place: Place) -> Tensor:
            _require_same_keys(site, place)
            recorded = sources[place.row][layers.index(place.name), None]
            return _overwrite(site, x, recorded, positions[place.row][place.order])

        return change

    return site.rewrite("patch", bind)


def _require_same_keys(site: Site, place: Place) -> None:
    if site.has_keys and place.has_deletions:
        raise MechattrError(
            f"Recorded {site.kind!r} has a column for each token, so it does not fit a text with "
            "some deleted. Use a baseline other than 'delete', or patch 'z'."
        )


def _warn_if_ends_differ(site: Site, recorded: int, n_prompt: int) -> None:
    counts_back = isinstance(site.positions, tuple) and min(site.positions) < 0
    if counts_back and recorded != n_prompt:
        warn(
            f"{site} counts from the end of a prompt of {n_prompt} tokens, but the cache was "
            f"recorded on {recorded}. It takes the same index there, and not that run's last "
            "token. To pair the ends, give the example a counterfactual and call ma.patch(site).",
            QuestionWarning,
        )


def on_the_prompt(site: Site) -> Site:
    """A counterfactual is a prompt, so it has no values for a target's positions."""
    return (
        site if site.positions is not None else Site(site.kind, site.layers, site.heads, "prompt")
    )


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
    if len(own) != len(theirs) or (site.has_keys and not own.equal(theirs)):
        raise MechattrError(
            f"{site} is at positions {own.tolist()} of {example.prompt!r}, but at "
            f"{theirs.tolist()} of its counterfactual {other.text!r}. Choose words with as many "
            "tokens, or a span that has."
        )
    return theirs


def fit_keys(site: Site, recorded: Tensor, keys: int) -> Tensor:
    """Cut or extend the key axis of recorded attention. No query attends to the keys added."""
    if not site.has_keys:
        return recorded
    unattended = 0.0 if site.kind == "pattern" else torch.finfo(recorded.dtype).min
    return torch.nn.functional.pad(recorded, (0, keys - recorded.shape[-1]), value=unattended)


def _overwrite(site: Site, x: Tensor, recorded: Tensor, positions: Int[Tensor, "pos"]) -> Tensor:
    """`x` with its leading positions replaced by those of the recorded run."""
    if not len(positions):
        return x
    new = fit_keys(site, site.take(recorded, positions), x.shape[-1]).to(x)
    rest = site.by_position(x)[:, len(positions) :]
    if not rest.numel():
        return new
    lead = site.by_position(new).expand(len(x), *[-1] * (x.ndim - 1))
    return site.by_position(torch.cat([lead, rest], dim=1))
