"""Other coordinates for an activation: a dictionary's features, its error, or a direction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.indices import within
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen

Role = Literal["features", "error", "direction"]
Chosen = Int[Tensor, "feature"] | None
"""None is all of them."""


class Basis:
    """It treats each position on its own, as one vector in which the heads lie side by side."""

    name: str
    role: Role
    heads: tuple[int, ...] | None = None

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def owner(self) -> "Basis":
        """The bases of one owner split a vector between them, and are edited together."""
        return self

    def digest(self) -> str | None:
        """Of all that decides its values, if that is known."""
        return None

    def size(self, width: int) -> int:
        """How many coordinates it has. Raises if vectors of this width do not fit it."""
        raise NotImplementedError

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        raise NotImplementedError

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell feature"]
    ) -> Float[Tensor, "cell width"]:
        """What is added to `x` when its coordinates change by this much."""
        raise NotImplementedError

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell feature"]:
        """The gradient by the coordinates, from that by `x`."""
        raise NotImplementedError

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        """Raise if it does not fit this model's activations."""

    def misfires_first(self, model: Any) -> bool:
        """Whether its coordinates mean nothing at this model's first position."""
        return False

    def vectors(self, x: Float[Tensor, "row pos ..."]) -> Float[Tensor, "cell width"]:
        if self.heads is not None:
            x = x[:, :, self._heads_of(x)]
        return widen(x).flatten(2).flatten(0, 1)

    def shifted(
        self, x: Float[Tensor, "row pos ..."], shift: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "row pos ..."]:
        if self.heads is None:
            return (x + shift.reshape(x.shape)).to(x.dtype)
        heads = torch.tensor(self._heads_of(x), device=x.device)
        by_head = shift.reshape(*x.shape[:2], len(heads), -1)
        return widen(x).index_add(2, heads, by_head).to(x.dtype)

    def _heads_of(self, x: Tensor) -> list[int]:
        return within("head", self.heads, x.shape[2], "The model has")


@dataclass(frozen=True, repr=False)
class StoredBasis(Basis):
    """What a file says of a dictionary or a direction, whose weights it does not hold."""

    name: str
    role: Role
    stored_digest: str | None

    def digest(self) -> str | None:
        return self.stored_digest

    def size(self, width: int) -> int:
        raise MechattrError(
            f"This site comes from a file, which holds only the name {self.name!r} and not the "
            "weights. Make it again from its dictionary or direction, as in "
            "`sae.features(site.features)` or `example.reading(site)`."
        )
