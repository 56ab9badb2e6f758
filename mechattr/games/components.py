"""Games whose players are what a model is made of: heads, features, or training examples."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, get_args

import numpy as np
import sklearn.base
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.address import Indices, NamedPoint
from mechattr.core.edits import Edit, Intervention, Place, multiply
from mechattr.core.example import Example, require_one_question
from mechattr.core.readouts import as_rivals, membership
from mechattr.core.results import Subject
from mechattr.core.site import Site, Sites, as_sites, fit, one_site
from mechattr.core.sweeps import Pending, Sweep, pending, totals
from mechattr.games.game import Game, as_masks, resolve
from mechattr.interventions.ablation import Fill, ablate
from mechattr.runtime.checks import check, check_site, where_it_fits
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import widen

Value = Literal["score", "margin", "accuracy"]


Ablations = list[tuple[list[int], Edit]]
"""Each edit, with the players that it removes."""


_LEAST_PROBABILITY = 1e-9


def head_game(
    model: Model,
    examples: Example | Iterable[Example],
    layers: Indices = None,
    *,
    positions: Indices | str = None,
    value: Value = "score",
    rescale: bool = True,
) -> "HeadGame":
    """The mean value of some examples when only some heads of `layers` are present.

    A head that is absent has its `z` zeroed, at `positions` if they are given. With `rescale`, as
    in ProxySPEX (arXiv 2505.17495), the rest of its layer is multiplied by heads / kept heads.
    `value` is `model.score`, the targets' least logit "margin" over every other token or class, or
    "accuracy": a margin above 0.
    """
    listed = list(examples) if isinstance(examples, Iterable) else [examples]
    if not listed:
        raise MechattrError("A head game needs an example, or a list of them.")
    site = Site("z", layers, positions=positions)
    for example in listed:
        check(model, example)
        site.require_seen(example)
    if value not in get_args(Value):
        raise unknown("value", value, get_args(Value))
    if value == "score":
        require_one_question(listed)
    return HeadGame(model, listed, site, value, rescale)


def head_of(name: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)\.(\d+)", name)):
        raise MechattrError(f"{name!r} is not a head. Use the spectrum of an ma.head_game.")
    return int(match[1]), int(match[2])


class HeadGame(Game):
    """Players are named "layer.head"."""

    def __init__(
        self, model: Model, examples: list[Example], site: Site, value: Value, rescale: bool
    ) -> None:
        self.model, self.examples, self.site = model, examples, site
        self.layers = layers = sorted(site.names(model.layout))
        self.value, self.rescale = value, rescale
        heads = range(model.hooked.cfg.n_heads)
        super().__init__(self._values, [f"{layer}.{head}" for layer in layers for head in heads])

    @property
    def subject(self) -> Subject:
        measure = None if self.value == "score" else f"the target's {self.value} over every rival"
        return Subject.of(self.model.origin(), self.examples, measure)

    @property
    def player_layers(self) -> list[int]:
        """The groups for `Spectrum.energy`."""
        return [head_of(name)[0] for name in self.players]

    def sites(self, heads: Any) -> list[Site]:
        """For `ma.ablate`: an interaction, a selection, or players by name or index."""
        chosen = resolve(self.players, getattr(heads, "players", heads))
        return [Site("z", *head_of(self.players[player]), self.site.positions) for player in chosen]

    def prune(self, keep: Any) -> Intervention:
        """The edit that a mask or a selection stands for, rescaling included, for `model.under`."""
        mask = torch.as_tensor(getattr(keep, "mask", keep))
        return self._scaling(as_masks(mask[None], len(self.players)), variants=None)

    def _scaling(self, masks: Bool[Tensor, "batch player"], variants: int | None) -> Intervention:
        scales = masks.unflatten(1, (len(self.layers), -1)).double()
        if self.rescale:
            share = scales.mean(dim=-1, keepdim=True)
            scales = scales / share.masked_fill(share == 0, 1)

        def values(place: Place) -> list[Tensor]:
            own = scales if variants is None else scales[place.variants]
            return [own[:, None, self.layers.index(place.layer), :, None]]

        edit = Edit("prune", self.site, multiply, values, variants=variants, tensors=[scales])
        return Intervention((edit,))

    def _values(self, masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch"]:
        scaling = self._scaling(masks, len(masks))

        def of(example: Example) -> Pending[Tensor]:
            if self.value == "score":
                return totals(example, scaling)
            margins = pending(Sweep(example, scaling, functools.partial(_margin, example)))
            return margins if self.value == "margin" else margins.then(lambda margin: margin > 0)

        found = self.model.run_each(map(of, self.examples))
        return torch.stack(list(found)).cpu().double().mean(dim=0)


def _margin(
    example: Example, logits: Float[Tensor, "batch target vocab"]
) -> Float[Tensor, "batch"]:
    """The least, over the targets, of the best own logit less the best other."""
    if example.head != "softmax":
        return as_rivals(widen(logits[:, 0, example.targets[0]]), example.head)[:, 0]
    logits, is_own = widen(logits), membership(example.target_sets, logits)
    own = logits.masked_fill(~is_own, -math.inf).amax(dim=-1)
    others = logits.masked_fill(is_own, -math.inf).amax(dim=-1)
    return (own - others).amin(dim=-1)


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


def data_game(
    learner: Any,
    inputs: Any,
    labels: Any,
    test_inputs: Any,
    test_labels: Any,
    names: Sequence[str] | None = None,
) -> "DataGame":
    """Each test point's margin, its own class's logit less the best other's, after training.

    `learner` is a scikit-learn classifier with `predict_proba`, which is cloned for each subset,
    or a function `(inputs, labels, test_inputs) -> [test, class]` logits, with the classes sorted.
    A function must fix its own randomness and accept any subset, the empty one included.
    """
    rows, test = (x if hasattr(x, "shape") else np.array(x) for x in (inputs, test_inputs))
    labels, test_labels = np.asarray(labels), np.asarray(test_labels)
    if (
        labels.shape != rows.shape[:1]
        or test_labels.shape != test.shape[:1]
        or not test_labels.size
    ):
        raise MechattrError("Give a label for each input, and test points as a list, even of one.")
    if names is not None and len(names) != len(labels):
        raise MechattrError(f"There are {len(names)} names for {len(labels)} training examples.")
    if len(classes := np.unique(labels)) < 2 or not np.isin(test_labels, classes).all():
        raise MechattrError("The training labels need two classes or more, and every test label.")
    if isinstance(learner, type) or not (callable(learner) or hasattr(learner, "predict_proba")):
        raise MechattrError(
            "The learner must be an object with `predict_proba`, such as LogisticRegression(), or "
            "a function (inputs, labels, test_inputs) that trains and gives [test, class] logits."
        )
    learner = learner if callable(learner) else _log_probabilities(learner, classes)
    own = test_labels[:, None] == classes

    def margins(masks: Bool[Tensor, "batch player"]) -> Float[np.ndarray, "batch test"]:
        found = []
        for mask in progress("training", masks.numpy()):
            logits = np.asarray(learner(rows[mask], labels[mask], test), dtype=float)
            if logits.shape != own.shape:
                raise MechattrError(
                    f"The learner gave {list(logits.shape)}, not [test, class] = {list(own.shape)}."
                )
            found.append(logits[own] - np.where(own, -np.inf, logits).max(axis=1))
        return np.array(found)

    game = DataGame(margins, len(labels) if names is None else names)
    game.same_class = test_labels[:, None] == labels
    return game


class DataGame(Game):
    same_class: Bool[np.ndarray, "test player"]
    """A row of it is `helpful` in `Spectrum.strongest`."""


def _log_probabilities(estimator: Any, classes: np.ndarray) -> Callable[..., np.ndarray]:
    """A class that is missing from the subset gets the least probability."""
    unseeded = [name for name, value in estimator.get_params().items() if value is None]
    seeds = {name: 0 for name in unseeded if name.endswith("random_state")}

    def learn(inputs: Any, labels: np.ndarray, test: Any) -> np.ndarray:
        found, present = np.zeros((test.shape[0], len(classes))), np.isin(classes, labels)
        found[:, present] = 1
        if present.sum() > 1:
            fitted = sklearn.base.clone(estimator).set_params(**seeds).fit(inputs, labels)
            found[:, present] = fitted.predict_proba(test)
        return np.log(found.clip(_LEAST_PROBABILITY))

    return learn
