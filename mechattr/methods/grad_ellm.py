"""Grad-ELLM (arXiv 2601.03089): the gradient at the head outputs, weighted by key similarity."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import einops
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution, method, on_all_positions
from mechattr.core.checks import check
from mechattr.core.engine import finite
from mechattr.core.errors import MechattrError
from mechattr.core.example import Example, Readout
from mechattr.core.grid import Grid
from mechattr.core.model import Model
from mechattr.core.settings import Count, Settings, describe
from mechattr.core.site import Site, after_w_o, hook_name
from mechattr.methods.head_gradients import head_gradients


@dataclass(frozen=True)
class GradELLM(Settings):
    """The sum over the last `layers` layers (default: half) of ReLU(λ_i · w·v_i).

    w is the gradient of the target at the concatenated head outputs, and v_i token i's value. λ_i
    is the cosine of the query with token i's key, before rotary and with all heads concatenated,
    min-max scaled over the visible tokens; with `loosen=False`, the softmax of their dot product.

    The defaults take w before W_O, in the basis of v, and pair each query head with the key-value
    head that the model gives it. `published()` does what the authors' first code and Inseq do.
    """

    layers: Count | None = None
    loosen: bool = True
    gradient_at: Literal["before", "after"] = "before"
    kv_map: Literal["model", "tile"] = "model"
    readout: Readout | None = None

    @classmethod
    def published(cls) -> "GradELLM":
        """w after W_O, and keys and values tiled over the query heads."""
        return cls(gradient_at="after", kv_map="tile")

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        example, flags = example.reading(self.readout), []
        total = torch.zeros(())
        for layer, heads, constant in self._layers(model, example):
            total = total + heads.sum(dim=1).relu()
            flags += [layer] if constant else []
        note = f"some targets get 0 from layers {flags}, where all their keys are equally similar"
        return Attribution(example, on_all_positions(example, total), flags=[note] if flags else [])

    def by_layer(self, model: Model, example: Example) -> Grid:
        """[target, layer, pos], which sums over layers to the attribution."""
        return self._grid(model, example, by_head=False)

    def by_head(self, model: Model, example: Example) -> Grid:
        """[target, layer, head, pos]: each head's signed share, where its layer passes the ReLU."""
        if self.gradient_at == "after":
            raise MechattrError(
                "After W_O the gradient has no heads, so the sum does not split. Use by_layer, or "
                "gradient_at='before'."
            )
        return self._grid(model, example, by_head=True)

    def _grid(self, model: Model, example: Example, by_head: bool) -> Grid:
        check(model, example)
        example, scores = example.reading(self.readout), {}
        for layer, heads, _ in self._layers(model, example):
            total = heads.sum(dim=1)
            scores[layer] = on_all_positions(
                example, heads * (total > 0)[:, None] if by_head else total.relu()
            )
        axes = {"target": range(len(example.targets)), "layer": list(scores)}
        axes |= {"head": range(model.hooked.cfg.n_heads)} if by_head else {}
        axes |= {"pos": range(len(example.tokens))}
        stacked = finite(torch.stack(list(scores.values()), dim=1))
        return Grid(stacked, axes, Site("z"), example, describe(self))

    def _layers(self, model: Model, example: Example) -> Iterator[tuple[int, Tensor, bool]]:
        """Each layer's λ_i · w·v_i as [target, head, pos], and whether some λ is undefined."""
        cfg = model.hooked.cfg
        count = self.layers or math.ceil(cfg.n_layers / 2)
        if count > cfg.n_layers:
            raise MechattrError(f"layers={count}, but the model has {cfg.n_layers}. Lower it.")
        if self.gradient_at == "after" and cfg.n_heads * cfg.d_head != cfg.d_model:
            raise MechattrError(
                f"The gradient after W_O has {cfg.d_model} entries and the values "
                f"{cfg.n_heads * cfg.d_head}, so they cannot be multiplied. Use GradELLM()."
            )
        points = {
            layer: after_w_o(layer) if self.gradient_at == "after" else hook_name("z", layer)
            for layer in range(cfg.n_layers - count, cfg.n_layers)
        }
        pairing = (
            "pos kv d -> pos (kv n) d" if self.kv_map == "model" else "pos kv d -> pos (n kv) d"
        )
        for layer, q, k, v, w in head_gradients(model.engine, example, points):
            k, v = (einops.repeat(x, pairing, n=cfg.n_heads // x.shape[1]) for x in (k, v))
            visible = example.visible[:, : len(k)].to(k.device)
            weight, constant = self._similarity(q.flatten(1), k.flatten(1), visible)
            flow = einops.einsum(
                w.reshape(q.shape), v, "target head d, pos head d -> target head pos"
            )
            yield layer, (weight[:, None] * flow).cpu(), constant

    def _similarity(
        self,
        q: Float[Tensor, "target width"],
        k: Float[Tensor, "pos width"],
        visible: Bool[Tensor, "target pos"],
    ) -> tuple[Float[Tensor, "target pos"], bool]:
        if not self.loosen:
            return (q @ k.T / math.sqrt(q.shape[1])).where(visible, -math.inf).softmax(dim=1), False
        cosine = torch.nn.functional.normalize(q) @ torch.nn.functional.normalize(k).T
        low = cosine.where(visible, math.inf).amin(dim=1, keepdim=True)
        spread = cosine.where(visible, -math.inf).amax(dim=1, keepdim=True) - low
        constant = spread < 1e-6  # Equal but for rounding, which the scaling would blow up.
        return ((cosine - low) / spread).where(visible & ~constant, 0), bool(constant.any())
