"""The game whose players are neurons, features or any other sites."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.example import Example, require_one_question
from mechattr.core.intervention import Edit, Intervention, Place
from mechattr.core.site import Site, Sites, as_sites, fit, one_site
from mechattr.core.subject import Subject
from mechattr.core.sweeps import totals
from mechattr.games.game import Game
from mechattr.games.index import resolve
from mechattr.interventions.ablation import Fill, ablate
from mechattr.runtime.checks import check, check_site, where_it_fits
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.support.errors import MechattrError


def feature_game(
    model: Model, examples: Examples, sites: Sites, fill: Fill | None = None
) -> "FeatureGame":
    """The mean score of some examples when only some neurons, features or other sites are present.

    Each site is a player, and so is each feature that a site names: give `grid.top(20)`, or
    `sae.features()` for all that are active in the examples. An absent one is ablated, by zeros or
    by `fill`. A dictionary's error stays, unless `sae.error()` is among the sites.
    """
    listed = as_examples(examples)
    if not listed:
        raise MechattrError("A feature game needs an example, or a list of them.")
    players: list[Site] = []
    for example in listed:
        check(model, example)
    for site in map(one_site, as_sites(sites)):
        check_site(model, listed, site)
        for example in listed:
            site.require_seen(example)
        if not site.names_features:
            players.append(site)
            continue
        features: Iterable[int] = site.feature_indices(model.layout)
        if site.features is None:
            features = sorted(
                set().union(*model.active_features(listed, where_it_fits(model, site)))
            )
        players += [site.narrowed(features=feature) for feature in features]
    require_one_question(listed)
    players = list(dict.fromkeys(players))
    return FeatureGame(model, listed, players, _ablations(players, fill))


Ablations = list[tuple[list[int], Edit]]
"""Each edit, with the players that it removes."""


def _ablations(sites: Sequence[Site], fill: Fill | None) -> Ablations:
    """Players that differ only in their feature share an edit."""
    alike = collections.defaultdict(list)
    for player, site in enumerate(sites):
        alike[site.narrowed(features=None), site.features is None].append(player)
    found = []
    for (site, is_whole), players in alike.items():
        features = [feature for player in players for feature in sites[player].features or ()]
        edits = ablate(site if is_whole else site.narrowed(features=features), fill).edits
        found += [(players, edit) for edit in edits]
    return found


class FeatureGame(Game):
    """Players are named as in a grid: "m3.n17" is a neuron, and "resid_post3.f17" a feature."""

    def __init__(
        self, model: Model, examples: Sequence[Example], sites: list[Site], ablations: Ablations
    ) -> None:
        super().__init__(self._values, [site.label for site in sites])
        self.model, self.examples, self._sites = model, examples, sites
        self._ablations = ablations

    @property
    def subject(self) -> Subject:
        return Subject.of(self.model.origin(), self.examples)

    def sites(self, players: Any) -> list[Site]:
        """For `ma.ablate`: an interaction, a selection, or players by name or index."""
        chosen = resolve(self.players, getattr(players, "players", players))
        return [self._sites[player] for player in chosen]

    def _values(self, masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch"]:
        edits = tuple(_only_where(edit, ~masks[:, players]) for players, edit in self._ablations)
        waiting = (totals(example, Intervention(edits)) for example in self.examples)
        return torch.stack(list(self.model.run_each(waiting))).cpu().double().mean(dim=0)


def _only_where(edit: Edit, absent: Bool[Tensor, "variant feature"]) -> Edit:
    own_values: Callable[[Place], Sequence[Tensor]] = edit.values or (lambda place: [])

    def values(place: Place) -> list[Tensor]:
        return [absent[place.variants, None], *own_values(place)]

    def change(x: Tensor, hook: NamedPoint, where: Tensor, *given: Tensor) -> Tensor:
        new = fit(edit.change(x, hook, *given), x, hook.name)
        return new.where(where if where.ndim == x.ndim else where[:, :, None], x)

    return dataclasses.replace(edit, change=change, values=values, variants=len(absent))
