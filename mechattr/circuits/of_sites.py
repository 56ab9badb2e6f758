"""Heads, neurons, features or subspaces as a circuit: they stay, and the rest of their kind goes.

What goes is patched from the counterfactual (Marks et al., arXiv 2403.19647).
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from mechattr.core.address import Layout
from mechattr.core.edits import Intervention
from mechattr.core.example import Example
from mechattr.core.site import NEURONS, Site, all_but, one_site
from mechattr.features.subspace import Complement, Span, Subspace
from mechattr.interventions.edits import patch
from mechattr.runtime.checks import check_site
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError


class KeptSites:
    def __init__(self, model: Model, sites: Sequence[Site], examples: Sequence[Example]) -> None:
        self.model, layout = model, model.layout
        listed = [one_site(site) for site in sites]
        self.spaces = _joined_spaces(layout, [one for one in listed if isinstance(one.basis, Span)])
        self.others = _merged(layout, (one for one in listed if not isinstance(one.basis, Span)))
        for site in (*self.spaces, *self.others):
            check_site(model, examples, site)
        _require_apart(self.spaces, examples[0])

    def nothing(self) -> Intervention:
        wholes = {site.plain() for site in self.spaces}
        for rest in all_but(self.others) if self.others else ():
            whole = Site(rest.kind, rest.layers)
            wholes.add(whole if rest.basis is None else whole.in_basis(rest.basis))
        return patch(sorted(wholes, key=repr))

    def alone(self) -> Intervention:
        return _only(self.spaces, self.others)

    def random(self, example: Example, rng: torch.Generator) -> Intervention:
        """As many, in the same layers. A dictionary's are those active in this pair, if enough."""
        spaces = [
            Subspace(one.plain(), torch.randn(one.vectors.shape, generator=rng))
            for one in self.spaces
        ]
        shuffle = _Shuffle(self.model, example, rng)
        return _only(spaces, [shuffle.moved(site) for site in self.others])

    @property
    def counts(self) -> dict[str, int]:
        """How many of each thing, by its name in the singular."""
        layout, counts = self.model.layout, collections.Counter[str]()
        for space in self.spaces:
            counts["direction"] += space.rank
        units = collections.defaultdict[str, set[Any]](set)
        for site in self.others:
            heads = site.head_indices(layout) if site.has_heads else [None]
            features = site.feature_indices(layout) if site.names_features else [None]
            own = {(site.kind, site.basis, site.layers, h, f) for h in heads for f in features}
            units[_noun(site)] |= own
        return {**{noun: len(own) for noun, own in units.items()}, **counts}


def _noun(site: Site) -> str:
    if site.names_features:
        return "neuron" if site.kind in NEURONS and site.basis is None else "feature"
    return "head" if site.has_heads else "layer"


def _only(spaces: Sequence[Subspace], others: Sequence[Site]) -> Intervention:
    rests = [space.plain().in_basis(Complement(space.basis)) for space in spaces]
    return patch([*rests, *(all_but(others) if others else ())])


def _by_layer(layout: Layout, sites: Iterable[Site]) -> Iterator[Site]:
    return (site.in_layer(layer) for site in sites for layer in site.names(layout))


def _merged(layout: Layout, sites: Iterable[Site]) -> list[Site]:
    """Each in one layer. A thousand neurons become a few sites."""
    features: dict[Site, set[int] | None] = {}
    for site in _by_layer(layout, sites):
        place = site.narrowed(features=None)
        own = features.setdefault(place, set())
        if own is None or site.features is None:
            features[place] = None
        else:
            own.update(site.feature_indices(layout))
    return [place.narrowed(features=own and sorted(own)) for place, own in features.items()]


def _joined_spaces(layout: Layout, sites: Iterable[Any]) -> list[Subspace]:
    """One for each place, which spans all that were given there."""
    vectors = collections.defaultdict(list)
    for site in _by_layer(layout, sites):
        units = site.basis.units.detach().cpu()  # type: ignore[union-attr]
        vectors[site.plain()].append(units[site.feature_indices(layout)])
    spaces = []
    for place, own in vectors.items():
        _, sizes, axes = torch.linalg.svd(torch.cat(own), full_matrices=False)
        spaces.append(Subspace(place, axes[sizes > 1e-4]))
    return spaces


def _require_apart(spaces: Sequence[Subspace], example: Example) -> None:
    cells = collections.Counter(
        (one.kind, one.layers, position)
        for one in spaces
        for position in one.position_indices(example).tolist()
    )
    if cells and max(cells.values()) > 1:
        raise MechattrError(
            "Two of these subspaces share some positions of a layer, but not all. Give them the "
            "same site there, or positions that do not overlap."
        )


class _Shuffle:
    """Moves each site along the finest axis that it narrows. Sites that differed still do."""

    def __init__(self, model: Model, example: Example, rng: torch.Generator) -> None:
        self.model, self.example, self.rng = model, example, rng
        self.moves: dict[Site, dict[int, int]] = {}

    def moved(self, site: Site) -> Site:
        layout = self.model.layout
        if site.features is not None:
            whole = site.narrowed(features=None, positions=None, heads=None)
            pool = whole.feature_indices(layout)
            return site.narrowed(features=self._drawn(whole, site.features, pool))
        if site.heads is not None:
            whole = Site(site.kind, site.layers)
            heads = self._drawn(whole, site.head_indices(layout), whole.head_indices(layout))
            return site.narrowed(heads=heads)
        if site.basis is not None or site.layers is None:
            return site
        whole = Site(site.kind)
        return site.narrowed(layers=self._drawn(whole, site.layers, list(whole.names(layout))))

    def _drawn(self, whole: Site, indices: Sequence[int], pool: list[int]) -> list[int]:
        if whole not in self.moves:
            mixed = [pool[at] for at in torch.randperm(len(pool), generator=self.rng).tolist()]
            if whole.is_sparse:
                both = [self.example, self.example.counterfactual]
                active = set[int]().union(*self.model.active_features(both, whole))
                mixed.sort(key=lambda feature: feature not in active)
            self.moves[whole] = collections.defaultdict(iter(mixed).__next__)
        return [self.moves[whole][index] for index in indices]
