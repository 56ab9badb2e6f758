"""A dictionary that is two functions, such as the methods of a SAELens object."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechattr.core.basis import Chosen
from mechattr.core.site import Site
from mechattr.features.coder import Coder
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import differentiable, pull_back

Function = Callable[..., Any]


def owner_of(function: Function) -> Any:
    """The object whose method it is, or else the function."""
    return getattr(function, "__self__", function)


class FunctionCoder(Coder):
    """Each call of `decode` follows one of `encode`, as autoencoders that normalise need."""

    def __init__(
        self, name: str, site: Site, encode: Function, decode: Function, centre: bool
    ) -> None:
        super().__init__(name, site, centre)
        self._encode, self._decode = encode, decode
        self._sizes: dict[int, int] = {}

    @property
    def functions(self) -> tuple[Function, Function]:
        return self._encode, self._decode

    def size(self, width: int) -> int:
        if width not in self._sizes:
            self._sizes[width] = self._tried(width)
        return self._sizes[width]

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        given = _as_its_weights(self._encode, self.centred(x))
        if self._joins_heads:
            given = given[:, None]
        code = self._encode(given)
        if not isinstance(code, Tensor) or code.shape[:-1] != x.shape[:1]:
            got = list(code.shape) if isinstance(code, Tensor) else f"a {type(code).__name__}"
            raise MechattrError(
                f"`encode` gave {got} for {list(x.shape)}, and must give [row, feature]. For a "
                "sparsify model, use ma.Dictionary.load on its folder."
            )
        return code.to_dense().to(x)

    def rebuilt(
        self, x: Float[Tensor, "cell width"], chosen: Chosen = None, change: Tensor | None = None
    ) -> Float[Tensor, "cell width"]:
        code = self.encode(x)
        if change is not None:
            code = code + change if chosen is None else code.index_add(1, chosen, change)
        decoded = self._decode(_as_its_weights(self._decode, code))
        if not isinstance(decoded, Tensor) or decoded.numel() != x.numel():
            raise MechattrError(
                f"`decode` must give a tensor like the one that was encoded, {list(x.shape)}. A "
                "transcoder has no one site, and cannot be used."
            )
        return decoded.reshape(x.shape).to(x)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell feature"]
    ) -> Float[Tensor, "cell width"]:
        pairs = zip(self.pieces(x), self.pieces(x, of=change), strict=True)
        return torch.cat(
            [self.rebuilt(some, chosen, by) - self.rebuilt(some) for some, by in pairs]
        )

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell feature"]:
        count, found = self.size(x.shape[1]) if chosen is None else len(chosen), []
        for some, slope in zip(self.pieces(x), self.pieces(x, of=gradient), strict=True):
            with differentiable():
                change = some.new_zeros(len(some), count).requires_grad_()
                rebuilt = self.rebuilt(some.clone(), chosen, change)
                if not rebuilt.requires_grad:
                    raise MechattrError(
                        f"The decoder of {self} has no gradient. Write it in torch."
                    )
                found += pull_back(rebuilt, [change], slope)
        return torch.cat(found)

    @property
    def _joins_heads(self) -> bool:
        """SAELens does so itself at `z`. Its encoder is shown the joined heads as one."""
        return bool(getattr(owner_of(self._encode), "hook_z_reshaping_mode", False))

    def _tried(self, width: int) -> int:
        """The number of features, from two made-up vectors."""
        x, failures = torch.linspace(-1, 1, 2 * width).view(2, width), []
        # A plain function does not say where its weights are, or of what type.
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            for dtype in (torch.float32, torch.float64):
                try:
                    with torch.no_grad():
                        count = self.encode(x.to(device, dtype)).shape[1]
                        self.rebuilt(x.to(device, dtype))
                    return count
                except (RuntimeError, ValueError, TypeError, IndexError) as error:
                    failures.append(error)
        raise MechattrError(
            f"The dictionary {self} does not take the vectors of {self.site}, which have {width} "
            f"entries here ({failures[0]}). Check its site and its model."
        ) from failures[0]


def _as_its_weights(function: Function, x: Tensor) -> Tensor:
    owner = owner_of(function)
    weight = next(owner.parameters(), None) if isinstance(owner, nn.Module) else None
    return x if weight is None else x.to(weight)
