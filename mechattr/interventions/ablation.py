"""Removing what a site carries: by zeros, another example's value, or its mean over examples."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.edits import Edit, Intervention, Place, as_intervention, overwrite
from mechattr.core.example import Example
from mechattr.core.site import Site, Sites, as_sites
from mechattr.core.units import prompt_spans, stretches
from mechattr.runtime.checks import check_site, require_room
from mechattr.runtime.model import Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import stream, widen

Fill = Callable[[Site], Intervention]


By = Literal["position", "length and position", "span", "pooled"]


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


def mean(
    model: Model,
    examples: Iterable[Example],
    *,
    by_position: bool | None = None,
    by_span: bool = False,
) -> "Mean":
    """Fill each position with its own mean over `examples`, for each layer and head.

    The site must have as many positions in every prompt. Where lengths differ, say how to match
    them: with `by_span`, each span takes its own mean, and so does the stretch after it; with
    `by_position=True`, a prompt takes the means of the examples of its own length; and
    `by_position=False` pools all the site's positions.
    """
    if by_position and by_span:
        raise MechattrError("A mean is by position or by span. Choose one.")
    kinds: dict[bool | None, By] = {None: "position", True: "length and position", False: "pooled"}
    return Mean(model, references(examples), "span" if by_span else kinds[by_position])


@dataclass(frozen=True, eq=False)
class Mean:
    model: Model
    examples: list[Example]
    by: By

    def __call__(self, site: Site) -> Intervention:
        return self.over([site])

    def over(self, sites: Sequence[Site]) -> Intervention:
        """Sites that differ only in layers, heads and features share a pass over the examples."""
        layout, alike = self.model.layout, collections.defaultdict(list)
        for site in sites:
            alike[site.kind, site.positions, site.basis].append(site)
        edits = {}
        for group in alike.values():
            layers = sorted({layer for site in group for layer in site.names(layout)})
            features = None
            if all(site.features for site in group):
                features = sorted({one for site in group for one in site.feature_indices(layout)})
            slots, means = self._means(
                group[0].narrowed(layers=layers, heads=None, features=features)
            )
            by_layer = dict(zip(layers, means, strict=True))
            edits.update({site: self._edit(site, slots, by_layer, features) for site in group})
        return Intervention(tuple(edits[site] for site in sites))

    def _require_one_length(self, site: Site) -> None:
        if len(sizes := sorted({_size(site, example) for example in self.examples})) > 1:
            raise MechattrError(
                f"A mean by position needs examples of one length, and at {site} these have "
                f"{sizes} positions. Give ma.mean by_span=True; by_position=True, to match each "
                "prompt with those of its length; or by_position=False, to pool all positions."
            )

    def _slots(self, site: Site, example: Example) -> list[Hashable]:
        """For each of the site's positions, a name for the positions that share its mean."""
        positions = site.position_indices(example).tolist()
        if self.by == "pooled":
            return [None] * len(positions)
        if self.by != "span":
            size = _size(site, example)
            return [(size, rank) for rank in range(len(positions))]
        if not (names := prompt_spans(example)):
            raise MechattrError(
                f"{example.prompt!r} has no spans to take a mean by. Name some in model.example."
            )
        runs = stretches(example, set(names))
        owners = {at: stretch for stretch, run in runs.items() for at in range(*run)}
        return [owners.get(position, ("in", "target")) for position in positions]

    def _means(self, site: Site) -> tuple[dict[Hashable, int], Tensor]:
        """The number of each slot, and [layer, slot, (head,) width]."""
        if self.by == "position":
            self._require_one_length(site)
        totals: dict[Hashable, Tensor] = {}
        counts = collections.Counter[Hashable]()
        for index, values in at_site(self.model, self.examples, site):
            slots = self._slots(site, self.examples[index])[: values.shape[1]]
            counts.update(slots)
            for slot in dict.fromkeys(slots):
                ranks = [rank for rank, own in enumerate(slots) if own == slot]
                totals[slot] = totals.get(slot, 0) + widen(values[:, ranks]).sum(dim=1)
        means = torch.stack([total / counts[slot] for slot, total in totals.items()], dim=1)
        return {slot: number for number, slot in enumerate(totals)}, means

    def _edit(
        self,
        site: Site,
        slots: dict[Hashable, int],
        by_layer: dict[int, Tensor],
        features: list[int] | None,
    ) -> Edit:
        """`by_layer` has the means of `features`, or of all."""
        layout = self.model.layout
        means = {layer: by_layer[layer] for layer in site.names(layout)}
        if site.heads is not None:
            means = {layer: own[:, site.head_indices(layout)] for layer, own in means.items()}
        if site.features is not None:
            columns = torch.tensor(site.feature_indices(layout))
            if features is not None:
                columns = torch.searchsorted(torch.tensor(features), columns)
            means = {layer: own[..., columns] for layer, own in means.items()}

        def values(place: Place) -> list[Tensor]:
            if self.by == "pooled":
                return [means[place.layer][None]]
            example = place.example
            every = self._slots(site, example)
            own = [every[rank] for rank in place.order.tolist()]
            is_known = torch.tensor([slot in slots for slot in own])
            new = means[place.layer][None, [slots.get(slot, 0) for slot in own]]
            if is_known.all():
                return [new]
            is_unread = len(example.tokens) > example.n_prompt
            missing = int(place.positions[~is_known][0])
            if not (is_unread and missing == len(example.tokens) - 1):
                raise self._nothing_for(example, missing)
            return [new, is_known.view(1, -1, *[1] * (new.ndim - 2))]

        kind = "mean" if self.by == "pooled" else f"mean by {self.by.split()[-1]}"
        return Edit(kind, site, overwrite, values, site.least_reach, tensors=[*means.values()])

    def _nothing_for(self, example: Example, position: int) -> MechattrError:
        lengths = sorted({one.n_prompt for one in self.examples})
        return MechattrError(
            f"The mean by {self.by.split()[-1]} has no example to take position {position} of "
            f"{example.text!r} from. That prompt has {example.n_prompt} tokens, and the mean's "
            f"have {lengths}. Add examples of the same length and spans, with as long a target, "
            "or pool all positions with by_position=False."
        )


def _size(site: Site, example: Example) -> int:
    """Examples that agree in this have the site's positions in common, up to the shorter's end."""
    if site.positions in (None, "after_first"):
        return example.n_prompt
    return len(site.position_indices(example))


def at_site(model: Model, examples: Sequence[Example], site: Site) -> Iterator[tuple[int, Tensor]]:
    if site.has_keys:
        raise MechattrError(
            f"{site.kind!r} has a column for each key, so it cannot be filled from other examples. "
            "Ablate 'z' instead, or use ma.patch."
        )
    check_site(model, examples, site)
    return model.read_each(examples, site)


def references(examples: Iterable[Example]) -> list[Example]:
    listed = list(examples) if isinstance(examples, Iterable) else []
    if not listed or not all(isinstance(example, Example) for example in listed):
        raise MechattrError(
            "Give a list of examples to fill from, as from model.examples(prompts)."
        )
    return listed
