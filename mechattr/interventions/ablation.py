"""Removing what a site carries, by zeros, its mean or another example's value."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.example import Example
from mechattr.core.intervention import Edit, Intervention, Place, as_intervention, overwrite
from mechattr.core.site import Site, Sites, as_sites
from mechattr.runtime.budget import in_order
from mechattr.runtime.model import Model
from mechattr.runtime.reading import read_each
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream

Fill = Callable[[Site], Intervention]


def ablate(sites: Sites, fill: Fill | None = None) -> Intervention:
    """Replace a site, or each of a list, by zeros, `ma.mean(...)` or `ma.resample(...)`."""
    if fill in (mean, resample) or not (fill is None or callable(fill)):
        raise MechattrError(
            "To ablate with other than zeros, pass ma.mean(model, examples) or "
            "ma.resample(model, examples)."
        )
    return as_intervention([(fill or _zero)(site) for site in as_sites(sites)])


def _zero(site: Site) -> Intervention:
    return as_intervention(Edit("zero", site, _nothing, reach=site.least_reach, tensors=()))


def _nothing(x: Tensor, hook: NamedPoint) -> float:
    return 0.0


def mean(model: Model, examples: Iterable[Example]) -> Fill:
    """Fill with the mean over the site's positions in `examples`, for each layer and head."""
    listed = _listed(examples)

    def fill(site: Site) -> Intervention:
        total, count = torch.zeros(()), 0
        for _, values in _at_site(model, listed, site):
            total = total + widen(values).sum(dim=1)
            count += values.shape[1]
        means = dict(zip(site.names(model.adapter.layout).values(), total / count, strict=True))
        return _filling("mean", site, lambda place: means[place.name][None], [*means.values()])

    return fill


def resample(model: Model, examples: Iterable[Example], seed: int = 0) -> Fill:
    """Fill from one of `examples`, chosen by `seed` and the prompt, and never that prompt itself.

    The site's k-th position gets the donor's k-th, starting over if the donor has fewer.
    """
    pool = sorted(_listed(examples), key=lambda example: len(example.tokens))

    def fill(site: Site) -> Intervention:
        donors = in_order(_at_site(model, pool, site))
        names = list(site.names(model.adapter.layout).values())
        prompts = [example.tokens[: example.n_prompt].tolist() for example in pool]

        def drawn(place: Place) -> Tensor:
            prompt = place.example.tokens[: place.example.n_prompt].tolist()
            others = [index for index, other in enumerate(prompts) if other != prompt]
            if not others:
                raise MechattrError("Resampling needs an example with another prompt to draw from.")
            draw = int(torch.randint(len(others), (), generator=stream("resample", seed, prompt)))
            donor = donors[others[draw]][names.index(place.name)]
            return donor[place.order % len(donor)]

        choice = torch.tensor(stream("resample", seed, prompts).initial_seed())
        return _filling("resample", site, drawn, [choice, *donors])

    return fill


def _filling(
    kind: str, site: Site, at_positions: Callable[[Place], Tensor], tensors: Sequence[Tensor]
) -> Intervention:
    def values(place: Place) -> list[Tensor]:
        return [at_positions(place)[None]]

    return as_intervention(Edit(kind, site, overwrite, values, site.least_reach, tensors=tensors))


def _at_site(model: Model, examples: Sequence[Example], site: Site) -> Iterator[tuple[int, Tensor]]:
    if site.has_keys:
        raise MechattrError(
            f"{site.kind!r} has a column for each key, so it cannot be filled from other examples. "
            "Ablate 'z' instead, or use ma.patch."
        )
    return read_each(model, examples, site)


def _listed(examples: Iterable[Example]) -> list[Example]:
    listed = list(examples) if isinstance(examples, Iterable) else []
    if not listed or not all(isinstance(example, Example) for example in listed):
        raise MechattrError(
            "Give a list of examples to fill from, as from model.examples(prompts)."
        )
    return listed
