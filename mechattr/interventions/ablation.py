"""Removing what a site carries, by zeros, its mean or another example's value."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from mechattr.core.batches import record_each
from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.model import Model
from mechattr.core.site import Place, Site, as_sites
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream

Fill = Callable[[Site], Intervention]


def ablate(sites: Any, fill: Fill | None = None) -> Intervention:
    """Replace a site, or each of a list, by zeros, `ma.mean(...)` or `ma.resample(...)`."""
    if fill in (mean, resample) or not (fill is None or callable(fill)):
        raise MechattrError(
            "To ablate with other than zeros, pass ma.mean(model, examples) or "
            "ma.resample(model, examples)."
        )
    return sum(map(fill or _zero, as_sites(sites)), Intervention())


def _zero(site: Site) -> Intervention:
    return site.rewrite("zero", lambda _: lambda x, _: 0)


def mean(model: Model, examples: Iterable[Example]) -> Fill:
    """Fill with the mean over the site's positions in `examples`, for each layer and head."""
    listed = _listed(examples)

    def fill(site: Site) -> Intervention:
        total: Any = 0
        count = 0
        for values in _at_site(model, listed, site):
            total, count = total + widen(values).sum(dim=1), count + values.shape[1]
        means = dict(zip(site.names(model.engine.backend).values(), total / count, strict=True))
        return site.rewrite("mean", lambda _: lambda x, place: means[place.name])

    return fill


def resample(model: Model, examples: Iterable[Example], seed: int = 0) -> Fill:
    """Fill from one of `examples`, chosen by `seed` and the prompt, and never that prompt itself.

    The site's k-th position gets the donor's k-th, starting over if the donor has fewer.
    """
    pool = sorted(_listed(examples), key=lambda example: len(example.tokens))

    def fill(site: Site) -> Intervention:
        values = list(_at_site(model, pool, site))
        layers = list(site.names(model.engine.backend).values())
        prompts = [example.tokens[: example.n_prompt].tolist() for example in pool]

        def change(_: Tensor, place: Place) -> Tensor:
            prompt = place.example.tokens[: place.example.n_prompt].tolist()
            others = [index for index, other in enumerate(prompts) if other != prompt]
            if not others:
                raise MechattrError("Resampling needs an example with another prompt to draw from.")
            draw = int(torch.randint(len(others), (), generator=stream("resample", seed, prompt)))
            donor = values[others[draw]][layers.index(place.name)]
            return donor[place.order % len(donor)]

        return site.rewrite("resample", lambda _: change)

    return fill


def _at_site(model: Model, examples: Sequence[Example], site: Site) -> Iterator[Tensor]:
    """Each example's [layer, pos, ...] slice at the site, shortest example first."""
    if site.has_keys:
        raise MechattrError(
            f"{site.kind!r} has a column for each key, so it cannot be filled from other examples. "
            "Ablate 'z' instead, or use ma.patch."
        )
    for index, layers in record_each(model.engine, examples, site):
        positions = site.position_indices(examples[index])
        yield site.take(layers, positions[positions < model.hooked.cfg.n_ctx])


def _listed(examples: Iterable[Example]) -> list[Example]:
    listed = list(examples) if isinstance(examples, Iterable) else []
    if not listed or not all(isinstance(example, Example) for example in listed):
        raise MechattrError(
            "Give a list of examples to fill from, as from model.examples(prompts)."
        )
    return listed
