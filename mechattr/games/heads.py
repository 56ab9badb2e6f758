"""The game whose players are attention heads."""

import math
import re
from collections.abc import Callable, Iterable
from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.backend import Hook
from mechattr.core.checks import check, explained
from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.model import Model
from mechattr.core.readouts import membership
from mechattr.core.site import Site, hook_name
from mechattr.games.game import Game, as_masks
from mechattr.games.index import resolve
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen

Value = Literal["score", "margin", "accuracy"]


def head_game(
    model: Model,
    examples: Example | Iterable[Example],
    layers: Any = None,
    *,
    positions: Any = None,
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
        listed = [explained(model, example) for example in listed]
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
        self.engine, self.examples, self.site = model.engine, examples, site
        self.layers = layers = sorted(site.names(model.engine.backend))
        self.value, self.rescale = value, rescale
        heads = range(model.hooked.cfg.n_heads)
        super().__init__(self._values, [f"{layer}.{head}" for layer in layers for head in heads])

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
        scales = self._scales(as_masks(mask[None], len(self.players)))[0]

        def edit(layer: int, scale: Tensor) -> Intervention:
            site = Site("z", layer, positions=self.site.positions)
            return site.edit(lambda z: z * scale[:, None].to(z), pointwise=True)

        return sum(map(edit, self.layers, scales), Intervention())

    def _scales(self, masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch layer head"]:
        kept = masks.unflatten(1, (len(self.layers), -1)).double()
        share = kept.mean(dim=-1, keepdim=True)
        return kept / share.masked_fill(share == 0, 1) if self.rescale else kept

    def _values(self, masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch"]:
        scales = self._scales(masks)

        def of(example: Example) -> Tensor:
            positions, read = self.site.position_indices(example), self._reader(example)

            def hook(layer: int, scale: Tensor, fed: slice) -> Hook:
                inside = torch.isin(torch.arange(fed.start, fed.stop), positions)[:, None]
                factor = scale[:, None].where(inside, 1)[..., None]
                return Hook(hook_name("z", layer), lambda z: z * factor.to(z))

            return self.engine.sweep(
                example,
                len(masks),
                lambda rows, fed: [
                    hook(n, scales[rows, i], fed) for i, n in enumerate(self.layers)
                ],
                lambda logits, _: read(logits),
                start=int(positions[0]),
            )

        return torch.stack([of(example) for example in self.examples]).double().mean(dim=0)

    def _reader(self, example: Example) -> Callable[[Tensor], Tensor]:
        if self.value == "margin":
            return lambda logits: _margin(example, logits)
        if self.value == "accuracy":
            return lambda logits: (_margin(example, logits) > 0).float()
        read = self.engine.reader(example)
        return lambda logits: example.total(read(logits))


def _margin(
    example: Example, logits: Float[Tensor, "batch target vocab"]
) -> Float[Tensor, "batch"]:
    """The least, over the targets, of the best own logit less the best other."""
    logits, is_own = widen(logits), membership(example.target_sets, logits)
    own = logits.masked_fill(~is_own, -math.inf).amax(dim=-1)
    others = logits.masked_fill(is_own, -math.inf).amax(dim=-1)
    return (own - others).amin(dim=-1)
