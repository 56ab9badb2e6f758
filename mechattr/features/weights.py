"""A dictionary whose weights we hold, so that only the features named are computed."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.basis import Chosen
from mechattr.core.intervention import digest_of
from mechattr.core.site import Site
from mechattr.features.coder import Coder
from mechattr.support.errors import MechattrError

Selection = Literal["all", "topk", "abstopk", "groupmax"]
Scaling = Literal["none", "constant_norm_rescale", "layer_norm"]


@dataclass(frozen=True)
class Weights:
    """With p = (x - `offset`) `W_enc`, a feature is ReLU(`gain` p + `b_enc`) if p + `b_gate` is
    above `threshold`. `selection` then keeps `k` of them. `scaling` is undone after decoding.
    """

    W_enc: Tensor
    b_enc: Tensor
    W_dec: Tensor
    b_dec: Tensor
    offset: Tensor
    gain: Tensor
    b_gate: Tensor
    threshold: Tensor
    selection: Selection = "all"
    k: int = 0
    scaling: Scaling = "none"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def check(self) -> "Weights":
        if self.W_enc.ndim != 2:
            raise MechattrError("its encoder is not a matrix")
        width, count = self.W_enc.shape
        shapes = {"W_enc": [width, count], "W_dec": [count, width], "b_dec": [width]}
        for name, tensor in self.tensors.items():
            wanted = [width] if name == "offset" else shapes.get(name, [count])
            if list(tensor.shape) != wanted:
                raise MechattrError(f"its {name} is {list(tensor.shape)}, and not {wanted}")
            if tensor.isnan().any():
                raise MechattrError(f"its {name} holds NaN")
        fits = 0 < self.k <= count and not (self.selection == "groupmax" and count % self.k)
        if self.selection != "all" and not fits:
            raise MechattrError(f"k={self.k} does not fit its {count} features")
        return self


class WeightCoder(Coder):
    def __init__(self, name: str, site: Site, weights: Weights, centre: bool) -> None:
        super().__init__(name, site, centre)
        self.weights = weights
        self._copies: dict[tuple[torch.device, torch.dtype], Weights] = {}

    def digest(self) -> str | None:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str | None:
        own = self.weights
        settings = f"{own.selection} {own.k} {own.scaling} {self.centre} {self.heads}".encode()
        return digest_of([*own.tensors.values(), torch.tensor(list(settings))])

    def size(self, width: int) -> int:
        expected, count = self.weights.W_enc.shape
        if width != expected:
            raise MechattrError(
                f"The dictionary {self} is for vectors of {expected} entries, but {self.site} has "
                f"{width} in this model. Load the model that it was trained on, or give its `site`."
            )
        return count

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        if chosen is None or self.weights.selection != "all":
            return super().read(x, chosen)
        return self._features(self._scaled(x)[0], chosen)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell feature"]
    ) -> Float[Tensor, "cell width"]:
        return change @ self._rows(x, chosen) * self._scaled(x)[1]

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell feature"]:
        return gradient @ self._rows(x, chosen).T * self._scaled(x)[1]

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        return self._features(self._scaled(x)[0], slice(None))

    def rebuilt(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        own, (scaled, scale, mean) = self._like(x), self._scaled(x)
        return (self._features(scaled, slice(None)) @ own.W_dec + own.b_dec) * scale + mean

    def _features(self, x: Tensor, chosen: Tensor | slice) -> Tensor:
        own = self._like(x)
        p = (x - own.offset) @ own.W_enc[:, chosen]
        values = (p * own.gain[chosen]).add_(own.b_enc[chosen])
        if own.selection == "all":
            return values.relu() * (p + own.b_gate[chosen] > own.threshold[chosen])
        if own.selection == "groupmax":
            best = values.unflatten(1, (own.k, -1)).argmax(dim=2)
            kept = best + torch.arange(0, values.shape[1], values.shape[1] // own.k).to(best)
        else:
            ranked = values.abs() if own.selection == "abstopk" else values
            kept = ranked.detach().topk(own.k, sorted=False).indices
        top = values.gather(1, kept)
        top = top if own.selection == "abstopk" else top.relu()
        return torch.zeros_like(values).scatter_(1, kept, top)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """What is encoded, and the factor and the term that take a decoded vector back."""
        x = self.centred(x)
        if self.weights.scaling == "constant_norm_rescale":
            scale = x.norm(dim=1, keepdim=True) / x.shape[1] ** 0.5
            scale = scale.masked_fill(scale == 0, 1)
            return x / scale, scale, 0.0
        if self.weights.scaling == "layer_norm":
            mean, spread = x.mean(dim=1, keepdim=True), x.std(dim=1, keepdim=True)
            return (x - mean) / (spread + 1e-5), spread, mean
        return x, 1.0, 0.0

    def _rows(self, x: Tensor, chosen: Chosen) -> Tensor:
        return self._like(x).W_dec if chosen is None else self._like(x).W_dec[chosen]

    def _like(self, x: Tensor) -> Weights:
        if (x.device, x.dtype) not in self._copies:
            with torch.inference_mode(False):
                moved = {name: one.to(x) for name, one in self.weights.tensors.items()}
            self._copies[x.device, x.dtype] = dataclasses.replace(self.weights, **moved)  # type: ignore[arg-type]
        return self._copies[x.device, x.dtype]
