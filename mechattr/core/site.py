"""Addresses inside a model. Only this file knows hook names and the order of their axes."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.backend import Backend, Hook
from mechattr.core.example import Example, Shortened
from mechattr.core.indices import as_indices, require_mask_fits, within
from mechattr.core.intervention import Edit, Frame, Intervention, NamedPoint, Reach
from mechattr.support.errors import MechattrError, unknown

_NAMES = {
    "embed": "hook_embed",
    "resid_pre": "blocks.{}.hook_resid_pre",
    "q": "blocks.{}.attn.hook_q",
    "k": "blocks.{}.attn.hook_k",
    "v": "blocks.{}.attn.hook_v",
    "attn_scores": "blocks.{}.attn.hook_attn_scores",
    "pattern": "blocks.{}.attn.hook_pattern",
    "z": "blocks.{}.attn.hook_z",
    "result": "blocks.{}.attn.hook_result",
    "attn_out": "blocks.{}.hook_attn_out",
    "resid_mid": "blocks.{}.hook_resid_mid",
    "pre": "blocks.{}.mlp.hook_pre",
    "pre_linear": "blocks.{}.mlp.hook_pre_linear",
    "post": "blocks.{}.mlp.hook_post",
    "mlp_out": "blocks.{}.hook_mlp_out",
    "resid_post": "blocks.{}.hook_resid_post",
}
_QUERY_BY_KEY = ("attn_scores", "pattern")  # [batch, head, query, key]
_PER_HEAD = ("q", "k", "v", "z", "result")  # [batch, pos, head, d]; the rest are [batch, pos, d]
EMBED = _NAMES["embed"]
UNEMBED_INPUT = "unembed.hook_in"


def hook_name(kind: str, layer: int) -> str:
    return _NAMES[kind].format(layer)


def after_w_o(layer: int) -> str:
    """The output of W_O itself; in Gemma `attn_out` has been through a norm."""
    return f"blocks.{layer}.attn.hook_out"


@dataclass(frozen=True)
class Place:
    """Where the slice that an edit is handed comes from."""

    name: str
    row: int
    example: Example
    positions: Int[Tensor, "pos"]
    """In `example`, which is whole even where the pass has some of its tokens deleted."""
    fed_at: Int[Tensor, "pos"]
    """Where those tokens are in the pass."""
    order: Int[Tensor, "pos"]
    """The rank of each of those positions among all that the site names in this example."""
    has_deletions: bool


Change = Callable[[Tensor, Place], Any]


@dataclass(frozen=True, init=False)
class Site:
    """A kind of activation, or a raw hook name, narrowed to some layers, heads and positions.

    Positions are indices or the name of a span: one of the example's own, "prompt" or "target".
    They count each example's real tokens from 0, and -1 is the last token of its *prompt*, so they
    mean the same in a batch, in generation and under teacher forcing. In a pattern they are the
    queries. Under grouped-query attention the heads of `k` and `v` are the key-value heads. A
    boolean mask may stand for any of the indices.
    """

    kind: str
    layers: tuple[int, ...] | None
    heads: tuple[int, ...] | None
    positions: tuple[int, ...] | str | None

    def __init__(
        self, kind: str, layers: Any = None, heads: Any = None, positions: Any = None
    ) -> None:
        if kind not in _NAMES:
            if "hook_" not in kind:
                raise unknown("site", kind, _NAMES)
            if layers is not None:
                raise MechattrError(f"{kind} already names its layer; leave out `layers`.")
            template = re.sub(r"(?<=^blocks\.)\d+", "{}", kind)
            if template in _NAMES.values():
                layers = int(kind.split(".")[1]) if template != kind else None
                kind = next(short for short, name in _NAMES.items() if name == template)
        if heads is not None and kind not in _PER_HEAD + _QUERY_BY_KEY:
            kinds = ", ".join(_PER_HEAD + _QUERY_BY_KEY)
            raise MechattrError(f"{kind!r} has no heads. These kinds do: {kinds}.")
        if layers is not None and kind == "embed":
            raise MechattrError("'embed' comes before every layer; leave out `layers`.")
        if not isinstance(positions, str):
            positions = as_indices("positions", positions)
        vars(self).update(
            kind=kind,
            layers=as_indices("layers", layers),
            heads=as_indices("heads", heads),
            positions=positions,
        )

    def __repr__(self) -> str:
        parts = [repr(self.kind)]
        for axis in ("layers", "heads", "positions"):
            if (value := getattr(self, axis)) is not None:
                parts.append(f"{axis}={value if isinstance(value, str) else list(value)!r}")
        return f"Site({', '.join(parts)})"

    def edit(self, fn: Callable[..., Any], *, pointwise: bool = False) -> Intervention:
        """Replace the addressed slice `x` by `fn(x)` or `fn(x, hook)`, in the hook point's axes.

        `pointwise=True` promises that `fn` treats each position on its own. That allows padded
        batches, cached prefixes and Grad-ELLM's single backward pass.
        """

        try:
            takes_hook = "hook" in inspect.signature(fn).parameters
        except ValueError:  # torch's own functions have no signature.
            takes_hook = False

        def bind(frame: Frame) -> Change:
            def change(x: Tensor, place: Place) -> Any:
                x, point = x.clone(), NamedPoint(place.name, frame.backend.points[place.name])
                result = fn(x, hook=point) if takes_hook else fn(x)
                return x if result is None else result

            return change

        unknown_reach = Reach.BATCH if takes_hook else Reach.SEQUENCE
        return self.rewrite("function", bind, Reach.POSITION if pointwise else unknown_reach)

    @property
    def is_raw(self) -> bool:
        return self.kind not in _NAMES

    @property
    def has_heads(self) -> bool:
        return self.kind in _PER_HEAD + _QUERY_BY_KEY

    @property
    def has_keys(self) -> bool:
        return self.kind in _QUERY_BY_KEY

    def names(self, backend: Backend) -> dict[int, str]:
        """The hook name in each layer. Raises, saying what exists, if anything is not there."""
        if self.is_raw:
            if self.kind not in backend.points:
                first_block = (n for n in backend.points if not re.match(r"blocks\.[1-9]", n))
                raise unknown("hook name", self.kind, first_block)
            return {0: self.kind}
        n_layers = 1 if self.kind == "embed" else backend.cfg.n_layers
        layers = within("layer", self.layers, n_layers, "The model has")
        names = {layer: hook_name(self.kind, layer) for layer in layers}
        if not backend.points.keys() >= set(names.values()):
            kinds = ", ".join(kind for kind in _NAMES if hook_name(kind, 0) in backend.points)
            raise MechattrError(f"This model has no {self.kind!r} site. It has: {kinds}.")
        self.head_indices(backend)
        return names

    def head_indices(self, backend: Backend) -> list[int]:
        if self.kind in ("k", "v") and backend.n_kv_heads != backend.cfg.n_heads:
            size = backend.cfg.n_heads // backend.n_kv_heads
            owner = f"Query head h reads key-value head h // {size}, so {self.kind!r} has"
            return within("head", self.heads, backend.n_kv_heads, owner)
        return within("head", self.heads, backend.cfg.n_heads, "The model has")

    def position_indices(self, example: Example) -> Int[Tensor, "pos"]:
        length, n_prompt = len(example.tokens), example.n_prompt
        if self.positions is None:
            return torch.arange(length)
        if isinstance(self.positions, str):
            spans = {"prompt": (0, n_prompt), "target": (n_prompt, length), **example.spans}
            spans = {name: run for name, run in spans.items() if run[0] < run[1]}
            if self.positions not in spans:
                error = unknown("span", self.positions, spans)
                raise MechattrError(f"{error} Spans belong to an example; its bare ids have none.")
            return torch.arange(*spans[self.positions])
        require_mask_fits("position", self.positions, length, n_prompt)
        for position in self.positions:
            if not -n_prompt <= position < length:
                raise MechattrError(
                    f"There is no position {position}: the input has {length} tokens, "
                    f"{n_prompt} of them in the prompt."
                )
        return torch.tensor(sorted({p if p >= 0 else n_prompt + p for p in self.positions}))

    def by_position(self, x: Float[Tensor, "..."]) -> Float[Tensor, "..."]:
        """To [batch, pos, head, ...] from the hook point's own order, and back again."""
        return x.transpose(1, 2) if self.has_keys else x

    def take(self, x: Float[Tensor, "..."], positions: Int[Tensor, "pos"]) -> Float[Tensor, "..."]:
        """The slice of a whole activation at `positions` and this site's heads."""
        return x[self._index(slice(None), positions, x)]

    def rewrite(
        self, kind: str, bind: Callable[[Frame], Change], reach: Reach = Reach.POSITION
    ) -> Intervention:
        """The general edit: `bind` runs before each pass and gives the function for its slices."""

        def hooks(frame: Frame) -> list[Hook]:
            names = self.names(frame.backend).values()
            picks = []
            for row, example in enumerate(frame.examples):
                positions, moved = self._followed(example)
                fed = (moved >= frame.offset) & (moved < frame.offset + frame.width)
                if fed.any():
                    where = positions[fed], moved[fed] - frame.offset, fed.nonzero()[:, 0]
                    picks.append((row, example.whole, *where, isinstance(example, Shortened)))
            if frame.examples and not picks:
                return []
            change = bind(frame)
            return [
                self._hook(name, frame, [Place(name, *p) for p in picks], change) for name in names
            ]

        # Nothing is known about the axes of a raw point, so it gets the whole sequence.
        reach = max(reach, Reach.SEQUENCE) if self.is_raw else reach
        return Intervention((Edit(hooks, reach, kind, (repr(self),), self.require_seen),))

    def _followed(self, example: Example) -> tuple[Int[Tensor, "pos"], Int[Tensor, "pos"]]:
        """The positions that the site names, and where deletions have left them: -1 if gone."""
        positions = self.position_indices(example.whole)
        if not isinstance(example, Shortened):
            return positions, positions
        moved = example.moved_to[positions]
        if self.positions is None and example.has_stand_in:
            moved[0] = 0  # A site at every position also covers the BOS of an emptied prompt.
        return positions, moved

    def require_seen(self, example: Example) -> None:
        last_read = int(example.read_positions[-1])
        if not example.is_classification and self.position_indices(example)[0] > last_read:
            raise MechattrError(
                f"An edit at {self} cannot act: the last target is read at position {last_read}, "
                "before it. Position -1 predicts the first target."
            )

    def _hook(self, name: str, frame: Frame, places: list[Place], change: Change) -> Hook:
        def apply(x: Tensor) -> Tensor:
            if self.is_raw and self.positions is not None and x.shape[1] != frame.width:
                raise MechattrError(f"{name} is {list(x.shape)}: its second axis is not positions.")
            edited = x.clone()
            for place in places:
                rows = slice(place.row, place.row + 1) if len(frame.examples) > 1 else slice(None)
                index = self._index(rows, place.fed_at, x)
                if self.is_raw and self.positions is None:
                    index = (...,)
                old = x[index]
                edited[index] = _fit(change(old, place), old, name)
            return edited

        return Hook(name, apply)

    def _index(self, rows: slice, positions: Int[Tensor, "pos"], x: Tensor) -> tuple[Any, ...]:
        pos: Any = positions
        if bool((positions.diff() == 1).all()):
            pos = slice(int(positions[0]), int(positions[-1]) + 1)
        if not self.has_heads:
            return rows, pos
        heads: Any = slice(None)
        if self.heads is not None:
            n_heads = x.shape[1 if self.has_keys else 2]
            heads = torch.tensor(within("head", self.heads, n_heads, "The model has"))
        outer, inner = (heads, pos) if self.has_keys else (pos, heads)
        if isinstance(outer, Tensor) and isinstance(inner, Tensor):
            outer = outer[:, None]
        return rows, outer, inner


def as_sites(sites: Any) -> list[Site]:
    """One site, one name, or several of either."""
    several = isinstance(sites, Iterable) and not isinstance(sites, str)
    listed = [Site(s) if isinstance(s, str) else s for s in (sites if several else [sites])]
    if not listed or not all(isinstance(site, Site) for site in listed):
        raise MechattrError(f"Expected a Site or a list of them, not {sites!r}.")
    return listed


def _fit(new: Any, old: Tensor, name: str) -> Tensor:
    try:
        return torch.as_tensor(new).to(old).expand_as(old)
    except (RuntimeError, TypeError) as error:
        got = list(new.shape) if hasattr(new, "shape") else type(new).__name__
        raise MechattrError(
            f"The edit at {name} gave {got}, which does not fit its slice, {list(old.shape)}."
        ) from error
