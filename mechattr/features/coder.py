"""A dictionary's features and its error as bases, a few positions at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.basis import Basis, Chosen
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.features import fit
from mechattr.support.limits import FEATURES_AT_ONCE


class Coder(Basis):
    role = "features"
    may_fit_poorly = False

    def __init__(self, name: str, site: Site, centre: bool) -> None:
        self.name, self.site, self.heads, self.centre = name, site, site.heads, centre

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        raise NotImplementedError

    def rebuilt(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        raise NotImplementedError

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        codes = (self.encode(some) for some in self.pieces(x))
        return torch.cat([code if chosen is None else code[:, chosen] for code in codes])

    def residue(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return torch.cat([some - self.rebuilt(some) for some in self.pieces(x)])

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        fit.vet(model, self, examples)

    def misfires_first(self, model: Any) -> bool:
        return fit.misfires_first(model, self)

    def pieces(self, x: Tensor, of: Tensor | None = None) -> Sequence[Tensor]:
        """The rows of `x`, or `of` another with as many, as few as can be encoded densely."""
        return (x if of is None else of).split(max(1, FEATURES_AT_ONCE // self.size(x.shape[1])))

    def centred(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return x - x.mean(dim=1, keepdim=True) if self.centre else x


class ErrorTerm(Basis):
    """What the features leave out: x - decode(encode(x))."""

    role = "error"

    def __init__(self, coder: Coder) -> None:
        self.coder, self.name, self.heads = coder, f"{coder.name}.error", coder.heads

    @property
    def owner(self) -> Basis:
        return self.coder

    def digest(self) -> str | None:
        return self.coder.digest()

    def size(self, width: int) -> int:
        self.coder.size(width)
        return width

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell width"]:
        return self.coder.residue(x)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return change

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return gradient

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        self.coder.vet(model, examples)

    def misfires_first(self, model: Any) -> bool:
        return self.coder.misfires_first(model)
