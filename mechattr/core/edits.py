"""Edits of a model's activations, as values that add. Users and our own methods share them."""

import enum
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, Union

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechattr.core.address import Address, HookNames, NamedPoint
from mechattr.core.example import Example
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import hash_tensors

Source = Literal["plain", "edited"]
"""Whether a counterfactual is run without the view's edits, or under them."""
SOURCE: Final = "edited"


HookPair = tuple[str | Callable[[str], bool], Callable[..., Any]]


class Reach(enum.IntEnum):
    """How much of an activation an edit may look at, which decides the shortcuts that are safe."""

    POSITION = 0
    """Each position on its own: padding, cached prefixes and sliced outputs change nothing."""
    SEQUENCE = 1
    """Needs the whole unpadded sequence."""
    BATCH = 2
    """May also index the batch, so it gets one sequence at a time."""


@dataclass(frozen=True)
class Place:
    """One example's share of a pass, at one hook point: what an edit gives values for."""

    name: str
    layer: int
    example: Example
    """Whole, even where the pass has some of its tokens deleted."""
    variants: Int[Tensor, "variant"]
    positions: Int[Tensor, "pos"]
    """Those of the site's positions in `example` that the pass feeds."""
    order: Int[Tensor, "pos"]
    """The rank of each of them among all that the site names."""
    keys: int
    """How many keys a query has in this pass."""
    is_causal: bool
    moved_to: Int[Tensor, "original_pos"] | None
    """If the pass has tokens deleted, each of the example's positions in it, or -1."""
    source: Tensor | None
    """The counterfactual's whole activation here, if the edit asks for it."""


@dataclass(frozen=True, eq=False)
class Edit:
    """Replace the slice `x` at a site by `change(x, hook, *values(place))`.

    `x` is [variant, pos, (head,) width], and each value broadcasts to it. Where a batch holds
    several examples, all their positions and values are laid side by side as one row, so `change`
    runs once. Edits with equal sites and the same `change` are joined in this way too. A `change`
    that returns None only watches.
    """

    kind: str
    site: Address
    change: Callable[..., Any]
    values: Callable[[Place], Sequence[Tensor]] | None = None
    reach: Reach = Reach.POSITION
    variants: int | None = None
    """How many variants it has values for. None is an edit that is the same in all of them."""
    starts: Int[Tensor, "#variant"] | None = None
    """The first position that each variant changes, if that is later than the site's first."""
    changed: Bool[Tensor, "variant pos"] | None = None
    """Where each variant acts. Set it only if variants that act at a position all do the same."""
    comes_first: bool = False
    """It acts before the other edits and the user's hooks at its points, and not after them."""
    of_tokens: bool = False
    """Its values stand for the example's own tokens, so a foil's tokens are left alone."""
    keeps_mask: bool = False
    """In attention, the keys that a query cannot see stay hidden, whatever it gives for them."""
    asks_spans: bool = False
    """`change` also gets `spans`. Its reach must keep other examples out of the batch."""
    source: Source | None = None
    tensors: Sequence[Tensor] | None = None
    """The tensors that its values come from, for its digest. None if they are not known."""
    require: Callable[[str], object] | None = None
    """Raises if it cannot act at the hook point of this name."""

    def record(self) -> dict[str, Any]:
        """What a result stores of the edit."""
        is_trained = any(tensor.requires_grad for tensor in self.tensors or ())
        digest = digest_of(self.tensors) if is_trained else self._lasting_digest
        if digest and (basis := getattr(self.site, "basis", None)):
            digest = basis.digest() and f"{digest}-{basis.digest()}"
        return {"kind": self.kind, "sites": [repr(self.site)], "digest": digest}

    @functools.cached_property
    def _lasting_digest(self) -> str | None:
        return digest_of(self.tensors)


@dataclass(frozen=True)
class Intervention:
    """Edits that are joined with `+` and applied left to right.

    A TransformerLens `(name, fn(tensor, hook))` pair, or a list of them, can be added as it is.
    """

    edits: tuple[Edit, ...] = ()

    def __add__(self, other: "Edits") -> "Intervention":
        return Intervention(self.edits + as_intervention(other).edits)

    def __radd__(self, other: "Edits | int") -> "Intervention":
        if isinstance(other, int) and other == 0:  # sum() starts from 0.
            return self
        return as_intervention(other) + self

    @property
    def reach(self) -> Reach:
        return max((edit.reach for edit in self.edits), default=Reach.POSITION)

    @property
    def variants(self) -> int:
        return max((edit.variants or 1 for edit in self.edits), default=1)


Edits = Union[Intervention, Edit, HookPair, Sequence["Edits"]]  # noqa: UP007
NO_EDITS = Intervention()


def as_intervention(thing: object) -> Intervention:
    match thing:
        case Intervention():
            return thing
        case Edit():
            return Intervention((thing,))
        case (name, fn) if callable(fn) and (isinstance(name, str) or callable(name)):
            return _raw_hook(name, fn)
        case [*parts]:
            return Intervention(tuple(e for part in parts for e in as_intervention(part).edits))
    raise MechattrError(
        f"{thing!r} is not an intervention. Use ma.ablate, ma.patch, ma.steer, site.edit(fn), "
        "or a (hook name, fn(tensor, hook)) pair."
    )


def overwrite(x: Tensor, hook: NamedPoint, new: Tensor, where: Tensor | None = None) -> Tensor:
    """A `change` that puts `new` in place, everywhere or only `where`."""
    return new if where is None else torch.where(where, new, x)


def multiply(x: Tensor, hook: NamedPoint, factor: Tensor) -> Tensor:
    return x * factor


def _raw_hook(where: str | Callable[[str], bool], fn: Callable[..., Any]) -> Intervention:
    def change(x: Tensor, hook: NamedPoint) -> Tensor:
        x = x.clone()  # Hooks often write in place.
        result = fn(x, hook=hook)
        return x if result is None else result

    return Intervention((Edit("hook", HookNames(where), change, reach=Reach.BATCH),))


def digest_of(tensors: Sequence[Tensor] | None) -> str | None:
    if tensors is None:
        return None
    return hash_tensors(tensors, hashlib.sha256)[:32]


class Capability(enum.Enum):
    UNWRAPPED = "plain modules"
    """Where no hook needs a bridge's wrapper, the module of `transformers` runs alone."""
    PADDING = "padding"
    """Texts of unequal length share a batch, and each ends at the last position that is read."""
    UNEMBEDDING = "unembedding"
    """Only the positions that are read are unembedded."""
    LAST_MLP = "last MLP"
    """The last MLP runs only at the positions that are read."""
    PREFIX = "prefix"
    """The positions before the first that a variant changes come from a cache."""
    LAYERS = "layers"
    """The blocks below the first that a variant changes are skipped."""
    ONE_BACKWARD = "one backward pass"
    """One backward pass gives Grad-ELLM every target's gradient."""
    FUSED = "fused attention"
    """On a long text, a layer whose pattern nothing reads or edits never holds it."""
    CHECKPOINTS = "checkpoints"
    """Where a graph would not fit, each block runs again on the way back."""
    NEURONS = "neurons"
    """`pre` and `post` are the two sides of the MLP's activation. LRP's rule needs that."""
    EDGES = "edges"
    """Heads and MLPs add to one stream, and read it through a norm. Circuits need that."""
