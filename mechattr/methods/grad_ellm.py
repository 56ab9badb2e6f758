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
from mechattr.core.checks import check, explained
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.model import Model
from mechattr.core.readouts import Readout
from mechattr.core.site import Site, after_w_o, hook_name
from mechattr.interventions.rules import ConstantNorms, lrp_hooks
from mechattr.methods.head_gradients import Rules, head_gradients
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite
from mechattr.support.settings import Count, Settings, Share, describe


@dataclass(frozen=True)
class GradELLM(Settings):
    """The sum over the last `layers` layers, or their last share `depth`, of ReLU(λ_i · w·v_i).

    w is the gradient of the target at the concatenated head outputs, and v_i token i's value. λ_i
    is the cosine of the query with token i's key, before rotary and with all heads concatenated,
    min-max scaled over the visible tokens; with `loosen=False`, the softmax of their dot product.

    The defaults take w before W_O, in the basis of v, and pair each query head with the key-value
    head that the model gives it. `published()` does what the authors' first code and Inseq do.

    Two settings are ours. `similarity="attention"` gives each head its own λ: the square root of
    its attention, or with `loosen=False` the attention itself. `rules="lrp"` takes w under the
    backward rules of `AttnLRP`, still in one pass.
    """

    layers: Count | None = None
    loosen: bool = True
    gradient_at: Literal["before", "after"] = "before"
    kv_map: Literal["model", "tile"] = "model"
    readout: Readout | None = None
    depth: Share = 0.5
    similarity: Literal["cosine", "attention"] = "cosine"
    rules: Literal["gradient", "lrp"] = "gradient"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.similarity == "attention" and self.gradient_at == "after":
            raise MechattrError(
                "After W_O the gradient has no heads to weight by their attention. Use "
                "gradient_at='before', or similarity='cosine'."
            )

    @classmethod
    def recommended(cls) -> "GradELLM":
        """The setting that found known causes most often. Explain "log_odds" or a foil with it."""
        return cls(depth=0.25, similarity="attention", rules="lrp")

    @classmethod
    def published(cls) -> "GradELLM":
        """w after W_O, and keys and values tiled over the query heads."""
        return cls(gradient_at="after", kv_map="tile")

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        example, flat = explained(model, example, self.readout), []
        total = torch.zeros(())
        for layer, heads, constant in self._layers(model, example):
            total = total + heads.sum(dim=1).relu()
            flat += [layer] if constant else []
        flags = []
        if flat:
            flags.append(
                f"some targets get 0 from layers {flat}, where all their keys are equally similar"
            )
        if self.rules == "lrp" and not model.engine.backend.is_tested:
            flags.append("LRP's rule for MLPs is untested on this family, and was left out")
        return Attribution(example, on_all_positions(example, total), flags=flags)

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
        example, scores = explained(model, example, self.readout), {}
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
        count = self.layers or math.ceil(round(cfg.n_layers * self.depth, 6))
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
        by_attention, rules = self.similarity == "attention", self._rules(model)
        for heads in head_gradients(model.engine, example, points, by_attention, rules):
            group = cfg.n_heads // heads.k.shape[1]
            k, v = (einops.repeat(x, pairing, n=group) for x in (heads.k, heads.v))
            if heads.pattern is None:
                visible = example.visible[:, : len(k)].to(k.device)
                weight, constant = self._similarity(heads.q.flatten(1), k.flatten(1), visible)
                weight = weight[:, None]
            else:
                # The user's edit may have made a weight negative.
                root = heads.pattern.abs().sqrt().copysign(heads.pattern)
                weight, constant = root if self.loosen else heads.pattern, False
            w = heads.gradient.reshape(heads.q.shape)
            flow = einops.einsum(w, v, "target head d, pos head d -> target head pos")
            yield heads.layer, (weight * flow).cpu(), constant

    def _rules(self, model: Model) -> Rules:
        if self.rules == "gradient":
            return Rules()
        backend = model.engine.backend
        hooks = lrp_hooks(backend, conservative=False, mlps=backend.is_tested)
        return Rules(hooks, ConstantNorms(head_activation=backend.is_classifier))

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
