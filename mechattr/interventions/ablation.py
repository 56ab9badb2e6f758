"""Removing what a site carries, by zeros, its mean or another example's value."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.example import Example
from mechattr.core.intervention import Edit, Intervention, Place, as_intervention, overwrite
from mechattr.core.site import Site, Sites, as_sites
from mechattr.interventions.means import Mean, at_site, mean, references
from mechattr.runtime.checks import require_room
from mechattr.runtime.model import Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.seeds import stream

Fill = Callable[[Site], Intervention]


def ablate(sites: Sites, fill: Fill | None = None) -> Intervention:
    """Replace a site, or each of a list, by zeros, `ma.mean(...)` or `ma.resample(...)`."""
    if fill in (mean, resample) or not (fill is None or callable(fill)):
        raise MechattrError(
            "To ablate with other than zeros, pass ma.mean(model, examples) or "
            "ma.resample(model, examples)."
        )
    if isinstance(fill, Mean):
        return fill.over(as_sites(sites))
    return as_intervention([(fill or _zero)(site) for site in as_sites(sites)])


def _zero(site: Site) -> Intervention:
    edit = Edit("zero", site, _nothing, reach=site.least_reach, keeps_mask=True, tensors=())
    return as_intervention(edit)


def _nothing(x: Tensor, hook: NamedPoint) -> float:
    return 0.0


def resample(model: Model, examples: Iterable[Example], seed: int = 0) -> Fill:
    """Fill from one of `examples`, chosen by `seed` and the prompt, and never that prompt itself.

    The site's k-th position gets the donor's k-th, starting over if the donor has fewer.
    """
    pool = sorted(references(examples), key=lambda example: len(example.tokens))

    def fill(site: Site) -> Intervention:
        require_room(model, pool, site, "Name features, or give fewer examples.")
        donors = in_order(dict(at_site(model, pool, site)))
        names = list(site.names(model.layout).values())
        prompts = [example.tokens[: example.n_prompt].tolist() for example in pool]

        def drawn(place: Place) -> list[Tensor]:
            prompt = place.example.tokens[: place.example.n_prompt].tolist()
            others = [index for index, other in enumerate(prompts) if other != prompt]
            if not others:
                raise MechattrError("Resampling needs an example with another prompt to draw from.")
            draw = int(torch.randint(len(others), (), generator=stream("resample", seed, prompt)))
            donor = donors[others[draw]][names.index(place.name)]
            return [donor[None, place.order % len(donor)]]

        choice = torch.tensor(stream("resample", seed, prompts).initial_seed())
        edit = Edit("resample", site, overwrite, drawn, site.least_reach, tensors=[choice, *donors])
        return as_intervention(edit)

    return fill
