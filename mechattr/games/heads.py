"""The game whose players are attention heads."""

import functools
import math
import re
from collections.abc import Iterable
from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example, require_one_question
from mechattr.core.indices import Indices
from mechattr.core.intervention import Edit, Intervention, Place, multiply
from mechattr.core.readouts import as_rivals, membership
from mechattr.core.site import Site
from mechattr.core.subject import Subject
from mechattr.core.sweeps import Pending, Sweep, pending, totals
from mechattr.games.game import Game, as_masks
from mechattr.games.index import resolve
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen

Value = Literal["score", "margin", "accuracy"]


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
