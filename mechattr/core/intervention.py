"""Edits of a model's activations, as values that add."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from mechattr.core.backend import Backend, Hook
from mechattr.core.example import Example
from mechattr.support.errors import MechattrError


class Reach(enum.IntEnum):
    """How much of an activation an edit may look at, which decides the shortcuts that are safe."""

    POSITION = 0
    """Each position on its own: padding, cached prefixes and sliced outputs change nothing."""
    SEQUENCE = 1
    """Needs the whole unpadded sequence."""
    BATCH = 2
    """May also index the batch, so it gets one sequence at a time."""


@dataclass(frozen=True)
class Frame:
    """What one pass feeds: positions `offset:offset + width` of its examples."""

    backend: Backend
    examples: Sequence[Example] = ()
    """One for each row, or one that all rows share. Empty when an edit is only being checked."""
    offset: int = 0
    width: int = 0


@dataclass(frozen=True)
class Edit:
    bind: Callable[[Frame], list[Hook]]
    reach: Reach
    kind: str
    sites: tuple[str, ...]
    """With `kind`, what a result records of the edit."""
    check: Callable[[Example], None] = lambda _: None
    """Raises if the edit cannot act on this example's targets."""


@dataclass(frozen=True)
class Intervention:
    """Edits that are joined with `+` and applied left to right.

    A TransformerLens `(name, fn(tensor, hook))` pair, or a list of them, can be added as it is.
    """

    edits: tuple[Edit, ...] = ()

    def __add__(self, other: Any) -> "Intervention":
        return Intervention(self.edits + as_intervention(other).edits)

    def __radd__(self, other: Any) -> "Intervention":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else as_intervention(other) + self

    @property
    def reach(self) -> Reach:
        return max((edit.reach for edit in self.edits), default=Reach.POSITION)

    def bind(self, frame: Frame) -> list[Hook]:
        return [hook for edit in self.edits for hook in edit.bind(frame)]


def as_intervention(thing: Any) -> Intervention:
    match thing:
        case Intervention():
            return thing
        case (name, fn) if callable(fn) and (isinstance(name, str) or callable(name)):
            return _raw_hook(name, fn)
        case [*parts]:
            return sum(map(as_intervention, parts), Intervention())
    raise MechattrError(
        f"{thing!r} is not an intervention. Use ma.ablate, ma.patch, ma.steer, site.edit(fn), "
        "or a (hook name, fn(tensor, hook)) pair."
    )


def _raw_hook(where: str | Callable[[str], bool], fn: Callable[..., Any]) -> Intervention:
    def bind(frame: Frame) -> list[Hook]:
        points = frame.backend.points
        names = [where] if isinstance(where, str) else list(filter(where, points))
        # A bridge lists most points under two names.
        unique = {frame.backend.point(name): name for name in names}
        if not unique:
            raise MechattrError("The name filter matches nothing in model.hooked.hook_dict.")

        def hook(name: str) -> Hook:
            def call(x: Tensor) -> Tensor:
                x = x.clone()  # Hooks often write in place.
                result = fn(x, hook=NamedPoint(name, points[name]))
                return x if result is None else result

            return Hook(name, call)

        return [hook(name) for name in unique.values()]

    sites = (where,) if isinstance(where, str) else ()
    return Intervention((Edit(bind, Reach.BATCH, "hook", sites),))


@dataclass(frozen=True)
class NamedPoint:
    """A hook point under the name that it was asked for by, as `cache[hook.name]` expects."""

    name: str
    point: Any

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.point, attribute)
