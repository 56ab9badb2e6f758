"""What an address is looked up in, the plainest kind of address, and indices along an axis."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

from torch import nn

from mechattr.support.errors import MechattrError

Indices = SupportsIndex | Iterable[SupportsIndex] | None
"""One whole number, several, or a boolean mask. None is all of them."""


@dataclass(frozen=True, eq=False)
class Layout:
    """A model's sizes and hook points."""

    n_layers: int
    n_heads: int
    n_kv_heads: int
    points: Mapping[str, nn.Module]
    d_model: int
    d_embed: int
    """Narrower than the stream in OPT-350m."""
    d_head: int
    d_mlp: int
    n_experts: int
    withheld: Mapping[str, str]
    """Points that do not hold what their names say, each with the reason."""
    n_encoder_layers: int = 0
    """So many of an encoder-decoder's layers are its encoder's. They come first."""

    def attending(self, kind: str) -> str:
        """That kind of site in the attention by which the answer reads the prompt."""
        return f"cross_{kind}" if self.n_encoder_layers else kind

    def point(self, name: str) -> nn.Module:
        if name not in self.points:
            reason = f", as {self.withheld[name]}" if name in self.withheld else ""
            raise MechattrError(
                f"This needs the hook point {name}, which this model does not have{reason}. "
                "InputXGradient, IntegratedGradients and Occlusion need none inside the blocks."
            )
        return self.points[name]


class Address:
    """Some hook points, whole. A `Site` also knows their axes."""

    def names(self, layout: Layout) -> dict[int, str]:
        raise NotImplementedError

    def first_layer(self, layout: Layout) -> int:
        """No block below this one holds any of the points."""
        return 0

    @property
    def label(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class HookNames(Address):
    """A TransformerLens hook name, or a filter of names."""

    wanted: str | Callable[[str], bool]

    def __repr__(self) -> str:
        return self.wanted if isinstance(self.wanted, str) else "a filter of hook names"

    def names(self, layout: Layout) -> dict[int, str]:
        wanted = self.wanted
        matches = [wanted] if isinstance(wanted, str) else list(filter(wanted, layout.points))
        # A bridge lists most points under two names.
        unique = {layout.point(name): name for name in matches}
        if not unique:
            raise MechattrError("The name filter matches nothing in model.hooked.hook_dict.")
        return dict(enumerate(unique.values()))


@dataclass(frozen=True)
class NamedPoint:
    """A hook point under the name that it was asked for by, as `cache[hook.name]` expects."""

    name: str
    point: nn.Module

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.point, attribute)


class FromMask(tuple[int, ...]):
    """The indices at which a boolean mask is true. The mask must be as long as its axis."""

    size: int


def as_indices(axis: str, given: Indices) -> tuple[int, ...] | None:
    if given is None:
        return None
    value = _plain(given)
    is_several = isinstance(value, Iterable)
    listed = [_plain(one) for one in value] if is_several else [value]
    if any(isinstance(one, bool) for one in listed):
        indices: tuple[int, ...] = _from_mask(axis, listed, is_several)
    else:
        try:
            indices = tuple(map(operator.index, listed))
        except TypeError:
            raise MechattrError(f"`{axis}` takes whole numbers, not {value!r}.") from None
    if not indices:
        raise MechattrError(f"`{axis}` is empty, so the site matches nothing. Use None for all.")
    return indices


def is_mask(value: object) -> bool:
    value = _plain(value)
    listed = value if isinstance(value, list | tuple) else []
    return bool(listed) and all(isinstance(_plain(one), bool) for one in listed)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _from_mask(axis: str, listed: list[Any], is_several: bool) -> FromMask:
    if not (is_several and is_mask(listed)):
        raise MechattrError(
            f"`{axis}` takes whole numbers, or a mask with a boolean for each, not {listed!r}."
        )
    indices = FromMask(index for index, is_chosen in enumerate(listed) if is_chosen)
    indices.size = len(listed)
    return indices


def require_mask_fits(axis: str, chosen: tuple[int, ...] | None, *sizes: int) -> None:
    if isinstance(chosen, FromMask) and chosen.size not in sizes:
        raise MechattrError(
            f"The mask has {chosen.size} entries for {sizes[0]} {axis}s. Give one for each, or "
            "give indices."
        )


def within(axis: str, chosen: tuple[int, ...] | None, size: int, owner: str) -> list[int]:
    """Distinct indices from 0, or all of them for None. `owner` begins the error's last words."""
    require_mask_fits(axis, chosen, size)
    for index in chosen or ():
        if not -size <= index < size:
            raise MechattrError(f"There is no {axis} {index}. {owner} {axis}s 0 to {size - 1}.")
    return list(range(size) if chosen is None else dict.fromkeys(i % size for i in chosen))
