"""Layers, heads, positions and players, as users write them."""

import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

from mechattr.support.errors import MechattrError

Indices = SupportsIndex | Iterable[SupportsIndex] | None
"""One whole number, several, or a boolean mask. None is all of them."""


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
