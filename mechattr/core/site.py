"""Places inside a model. Only this file knows hook names and the order of their axes.

A `Site` is a kind of activation, narrowed to some layers, heads, positions and features. With a
`Basis`, its features are those of a dictionary or a direction. `all_but` turns sites inside out.
"""

import copy
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.address import (
    Address,
    Indices,
    Layout,
    NamedPoint,
    as_indices,
    require_mask_fits,
    within,
)
from mechattr.core.edits import Edit, Intervention, Reach
from mechattr.core.example import Example
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import FEATURES_AT_ONCE, widen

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
    "router": "blocks.{}.mlp.hook_router",
    "mlp_out": "blocks.{}.hook_mlp_out",
    "resid_post": "blocks.{}.hook_resid_post",
}
KINDS = tuple(_NAMES)
_ATTENTION = ("q", "k", "v", "attn_scores", "pattern", "z")
_NAMES |= {f"cross_{kind}": "blocks.{}.cross_attn.hook_" + kind for kind in _ATTENTION}
_NAMES["cross_attn_out"] = "blocks.{}.hook_cross_attn_out"
CROSS_KINDS = tuple(kind for kind in _NAMES if kind not in KINDS)
"""In the layers of an encoder-decoder's decoder."""
_QUERY_BY_KEY = ("attn_scores", "pattern", "cross_attn_scores", "cross_pattern")
"""[batch, head, query, key]"""
_PER_HEAD = ("q", "k", "v", "z", "result", "cross_q", "cross_k", "cross_v", "cross_z")
"""[batch, pos, head, d]. The rest are [batch, pos, d]."""
IN_THE_STREAM = (
    "cross_attn_out",
    "attn_out",
    "mlp_out",
    "embed",
    "resid_pre",
    "resid_mid",
    "resid_post",
)
"""The residual stream, and what is added to it as it is."""
NEURONS = ("pre", "pre_linear", "post")
EMBED = _NAMES["embed"]
UNEMBED_INPUT = "unembed.hook_in"


Role = Literal["features", "error", "direction"]
Chosen = Int[Tensor, "feature"] | None
"""None is all of them."""


def hook_name(kind: str, layer: int) -> str:
    return _NAMES[kind].format(layer)


def layer_of(name: str) -> int | None:
    """None for a hook point outside the blocks."""
    return int(name.split(".")[1]) if name.startswith("blocks.") else None


def kind_of(name: str) -> str:
    """The name itself, for a hook point of no known kind."""
    template = re.sub(r"(?<=^blocks\.)\d+", "{}", name)
    return next((kind for kind, own in _NAMES.items() if own == template), name)


def after_w_o(layer: int, attention: str = "attn") -> str:
    """The output of W_O itself; in Gemma `attn_out` has been through a norm."""
    return f"blocks.{layer}.{attention}.hook_out"


def mlp_input(layer: int) -> str:
    """After the MLP's norm."""
    return f"blocks.{layer}.mlp.hook_in"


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
        """A hash of its weights and settings, or None if they are not known."""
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


@dataclass(frozen=True, init=False)
class Site(Address):
    """A kind of activation, or a raw hook name, narrowed to some layers, heads and positions.

    Positions are indices or the name of a span: one of the example's own, "prompt", "target" or
    "after_first". They count each example's real tokens from 0, and -1 is the last token of its
    *prompt*, so they mean the same in a batch, in generation and under teacher forcing. In a
    pattern they are the queries. Under grouped-query attention the heads of `k` and `v` are the
    key-value heads. A boolean mask may stand for any of the indices.

    `features` are entries of the last axis: at "post" the MLP's neurons. `ma.Dictionary` and
    `ma.Direction` give sites whose last axis is their own.
    """

    kind: str
    layers: tuple[int, ...] | None
    heads: tuple[int, ...] | None
    positions: tuple[int, ...] | str | None
    features: tuple[int, ...] | None
    basis: Basis | None

    def __init__(
        self,
        kind: str,
        layers: Indices = None,
        heads: Indices = None,
        positions: Indices | str = None,
        features: Indices = None,
    ) -> None:
        if kind not in _NAMES:
            if "hook_" not in kind:
                raise unknown("site", kind, _NAMES)
            if layers is not None:
                raise MechattrError(f"{kind} already names its layer; leave out `layers`.")
            if kind_of(kind) != kind:
                kind, layers = kind_of(kind), layer_of(kind)
        if heads is not None and kind not in _PER_HEAD + _QUERY_BY_KEY:
            kinds = ", ".join(_PER_HEAD + _QUERY_BY_KEY)
            raise MechattrError(f"{kind!r} has no heads. These kinds do: {kinds}.")
        if layers is not None and kind == "embed":
            raise MechattrError("'embed' comes before every layer; leave out `layers`.")
        if features is not None and (kind in _QUERY_BY_KEY or kind not in _NAMES):
            raise MechattrError(
                f"The last axis of {kind!r} is not one of features. Leave out `features`, and "
                "choose along it in site.edit(fn)."
            )
        chosen = _chosen(layers=layers, heads=heads, positions=positions, features=features)
        vars(self).update(kind=kind, basis=None, **chosen)

    def __repr__(self) -> str:
        parts = [repr(self.kind)]
        for axis in ("layers", "heads", "positions", "features", "basis"):
            if (value := getattr(self, axis)) is not None:
                parts.append(f"{axis}={list(value) if isinstance(value, tuple) else value!r}")
        return f"Site({', '.join(parts)})"

    @property
    def label(self) -> str:
        """A short name. A head, an MLP and the input have those that they have in a circuit."""
        role = self.basis and self.basis.role
        match role, self.kind, self.layers, self.heads, self.features:
            case None, "z", (layer,), (head,), None:
                name = f"a{layer}.h{head}"
            case None, "mlp_out", (layer,), None, None:
                name = f"m{layer}"
            case None, "post", (layer,), None, (neuron,):
                name = f"m{layer}.n{neuron}"
            case None, "resid_pre", (0,), None, None:
                name = "input"
            case "features", _, _, _, (feature,) if self.basis:
                name = f"{self.basis.name}.f{feature}"
            case (("error" | "direction"), _, ((_,) | None), _, _) if self.basis:
                name = self.basis.name
            case _:
                return repr(self)
        if self.positions in (None, "after_first"):
            return name
        positions = self.positions or ()
        return f"{name} at {positions if isinstance(positions, str) else list(positions)}"

    def edit(self, fn: Callable[..., Any], *, pointwise: bool = False) -> Intervention:
        """Replace the addressed slice `x` by `fn(x)` or `fn(x, hook)`, in the hook point's axes.

        `pointwise=True` promises that `fn` treats each position on its own. That allows padded
        batches, cached prefixes and Grad-ELLM's single backward pass. In attention, what `fn`
        gives for keys that a query cannot see has no effect.

        An `fn` with the parameter `spans` gets its example's, as a dict from names to slices of
        the positions. It is then called for one example at a time.
        """
        try:
            parameters = set(inspect.signature(fn).parameters)
        except ValueError:  # torch's own functions have no signature.
            parameters = set()
        takes_hook, asks_spans = "hook" in parameters, "spans" in parameters

        def change(x: Tensor, hook: NamedPoint, **asked: Any) -> Tensor:
            x = self.by_position(x).clone()
            result = fn(x, hook=hook, **asked) if takes_hook else fn(x, **asked)
            return self.by_position(x if result is None else fit(result, x, hook.name))

        reach = Reach.BATCH if takes_hook else Reach.SEQUENCE
        if pointwise:
            reach = Reach.SEQUENCE if asks_spans else self.least_reach
        edit = Edit(
            "function", self, change, reach=reach, keeps_mask=pointwise, asks_spans=asks_spans
        )
        return Intervention((edit,))

    @property
    def least_reach(self) -> Reach:
        """Nothing is known about the axes of a raw point, so it needs the whole sequence."""
        return Reach.SEQUENCE if self.is_raw else Reach.POSITION

    @property
    def is_raw(self) -> bool:
        return self.kind not in _NAMES

    @property
    def has_heads(self) -> bool:
        return self.basis is None and self.kind in _PER_HEAD + _QUERY_BY_KEY

    @property
    def is_sparse(self) -> bool:
        """Whether it is a dictionary's features, most of which are 0 at any position."""
        return self.basis is not None and self.basis.role == "features"

    @property
    def names_features(self) -> bool:
        """Whether it is about features one by one, so that a grid gets an axis of them."""
        return self.features is not None or self.is_sparse

    @property
    def axes(self) -> list[str]:
        """Those of a grid that keeps all its entries apart."""
        has = {"layer": True, "head": self.has_heads, "pos": True, "feature": self.names_features}
        return [axis for axis in has if has[axis]]

    @property
    def is_scores(self) -> bool:
        """Whether the keys that a query cannot see hold the lowest number there is."""
        return self.kind.endswith("attn_scores")

    @property
    def has_keys(self) -> bool:
        return self.kind in _QUERY_BY_KEY

    def names(self, layout: Layout) -> dict[int, str]:
        """The hook name in each layer. Raises, saying what exists, if anything is not there."""
        if self.is_raw:
            if self.kind not in layout.points:
                first_block = (n for n in layout.points if not re.match(r"blocks\.[1-9]", n))
                raise unknown("hook name", self.kind, first_block)
            return {0: self.kind}
        n_layers = 1 if self.kind == "embed" else layout.n_layers
        layers = within("layer", self.layers, n_layers, "The model has")
        if self.kind in CROSS_KINDS and self.layers is None:
            layers = layers[layout.n_encoder_layers :]
        names = {layer: hook_name(self.kind, layer) for layer in layers}
        if lacking := [layer for layer, name in names.items() if name not in layout.points]:
            raise self._absent(layout, lacking[0])
        self.head_indices(layout)
        if self.features is not None or self.basis is not None:
            self._among(self.width(layout))
        return names

    def _absent(self, layout: Layout, layer: int) -> MechattrError:
        having = [n for n in range(layout.n_layers) if hook_name(self.kind, n) in layout.points]
        where = f" in layer {layer}, only in layers {having}" if having else ""
        reasons = (why for name, why in layout.withheld.items() if kind_of(name) == self.kind)
        reason = next(reasons, None)
        kinds = ", ".join(kind for kind in _NAMES if hook_name(kind, layer) in layout.points)
        return MechattrError(
            f"This model has no {self.kind!r} site{where}{f', as {reason}' if reason else ''}. "
            f"{f'Layer {layer}' if having else 'It'} has: {kinds}."
        )

    def narrowed(self, **axes: Indices | str) -> Self:
        """A copy with other layers, heads, positions or features."""
        if self.is_raw or self.kind == "embed":
            axes.pop("layers", None)
        site = copy.copy(self)
        vars(site).update(_chosen(**axes))
        return site

    def in_layer(self, layer: int) -> "Site":
        return self.narrowed(layers=layer)

    def at_positions(self, positions: str) -> "Site":
        return self.narrowed(positions=positions)

    def in_basis(self, basis: Basis) -> "Site":
        """The same place, read in that basis. The basis holds the choice of heads."""
        site = Site(self.kind, self.layers, None, self.positions, self.features)
        vars(site).update(basis=basis)
        return site

    def plain(self) -> "Site":
        """The activations that its features are read from."""
        heads = self.heads if self.basis is None else self.basis.heads
        return Site(self.kind, self.layers, heads, self.positions)

    def require_whole_width(self, who: str) -> None:
        if self.features is not None or self.basis is not None:
            raise MechattrError(
                f"{who} cannot tell neurons, directions or features apart, so it does not take "
                f"{self}. Use ma.attribution_patching or ma.activation_patching."
            )

    def require_block(self) -> None:
        """Raise unless it is every combination of some layers, heads and positions."""

    def first_layer(self, layout: Layout) -> int:
        return min(self.names(layout))

    def head_indices(self, layout: Layout) -> list[int]:
        if self.kind in ("k", "v") and layout.n_kv_heads != layout.n_heads:
            size = layout.n_heads // layout.n_kv_heads
            owner = f"Query head h reads key-value head h // {size}, so {self.kind!r} has"
            return within("head", self.heads, layout.n_kv_heads, owner)
        return within("head", self.heads, layout.n_heads, "The model has")

    def width(self, layout: Layout) -> int:
        """The length of the last axis, before `features` chooses along it."""
        if self.basis is not None:
            plain = self.plain()
            heads = len(plain.head_indices(layout)) if plain.has_heads else 1
            return self.basis.size(heads * plain.width(layout))
        if self.kind in NEURONS:
            return layout.d_mlp
        if self.kind == "embed":
            return layout.d_embed
        if self.kind == "router":
            return layout.n_experts
        return (
            layout.d_head
            if self.kind.removeprefix("cross_") in ("q", "k", "v", "z")
            else layout.d_model
        )

    def feature_indices(self, layout: Layout) -> list[int]:
        width = self.width(layout)
        return self._among(width) or list(range(width))

    def _among(self, width: int) -> list[int] | None:
        if self.features is None:
            return None
        owner = f"{self.kind!r} has" if self.basis is None else f"{self.basis} has"
        return within("feature", self.features, width, owner)

    def _chosen_of(self, vectors: Tensor) -> Chosen:
        assert self.basis is not None
        chosen = self._among(self.basis.size(vectors.shape[-1]))
        return None if chosen is None else torch.tensor(chosen, device=vectors.device)

    def position_indices(self, example: Example) -> Int[Tensor, "pos"]:
        length, n_prompt = len(example.tokens), example.n_prompt
        if self.positions is None:
            return torch.arange(length)
        if isinstance(self.positions, str):
            spans = {"prompt": (0, n_prompt), "target": (n_prompt, length)}
            spans |= {"after_first": (1, length), "prompt_after_first": (1, n_prompt)}
            spans |= example.spans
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
        """What it addresses of an activation at `positions`, as [batch, pos, (head,) width]."""
        return self.values(self.by_position(x)[:, positions])

    def values(self, x: Float[Tensor, "batch pos ..."]) -> Float[Tensor, "batch pos ..."]:
        """Its heads and features, at every position of `x`."""
        if self.basis is not None:
            vectors = self.basis.vectors(x)
            return self.basis.read(vectors, self._chosen_of(vectors)).unflatten(0, x.shape[:2])
        if self.heads is not None:
            x = x[:, :, within("head", self.heads, x.shape[2], "The model has")]
        return x if self.features is None else x[..., self._among(x.shape[-1])]

    def slopes(
        self, x: Float[Tensor, "batch pos ..."], gradient: Float[Tensor, "batch pos ..."]
    ) -> Float[Tensor, "batch pos ..."]:
        """The gradient by `values(x)`, from that by `x`."""
        if self.basis is None:
            return self.values(gradient)
        vectors = self.basis.vectors(x)
        found = self.basis.slopes(vectors, self._chosen_of(vectors), self.basis.vectors(gradient))
        return found.unflatten(0, x.shape[:2])

    def require_readable(self, example: Example) -> None:
        """Raise unless it can be the example's readout."""
        self.require_block()
        if self.is_raw or self.has_keys:
            raise MechattrError(
                f"A readout is the sum over a site's last axis, which for {self.kind!r} is not one "
                "of features. Read a site such as 'z', 'post' or 'resid_post'."
            )
        if self.positions is None or not example.targets:
            return
        if len(example.targets) > 1 or self.position_indices(example)[-1] >= example.n_prompt:
            raise MechattrError(
                f"The readout {self} names positions, so they must be in the prompt and the "
                "example must have one target token. Give the whole text as the prompt."
            )

    def skips_first_position(self, model: Any) -> bool:
        """Whether to leave out position 0: it is not named, and the dictionary misfires there."""
        is_unnamed = self.positions in (None, "prompt")
        return is_unnamed and self.basis is not None and self.basis.misfires_first(model)

    def require_seen(self, example: Example) -> None:
        last_read = int(example.read_positions[-1])
        if not example.visible[-1, self.position_indices(example)[0]]:
            raise MechattrError(
                f"An edit at {self} cannot act: the last target is read at position {last_read}, "
                "before it. Position -1 predicts the first target."
            )


Sites = Site | str | Iterable[Site | str]


def as_sites(sites: Sites) -> list[Site]:
    """One site, one name, or several of either."""
    given = sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    listed = [Site(site) if isinstance(site, str) else site for site in given]
    if not listed or not all(isinstance(site, Site) for site in listed):
        raise MechattrError(f"Expected a Site or a list of them, not {sites!r}.")
    return listed


def one_site(site: Site | str) -> Site:
    first, *others = as_sites(site)
    if others or first.is_raw:
        raise MechattrError("This needs one site of a known kind, such as ma.Site('z').")
    first.require_block()
    return first


def _chosen(**axes: Indices | str) -> dict[str, Any]:
    return {
        axis: given if axis == "positions" and isinstance(given, str) else as_indices(axis, given)  # type: ignore[arg-type]
        for axis, given in axes.items()
    }


def fit(new: Any, old: Tensor, name: str) -> Tensor:
    """What an edit gave, in the shape and type of the slice that it replaces."""
    try:
        return torch.as_tensor(new).to(old).expand_as(old)
    except (RuntimeError, TypeError) as error:
        got = list(new.shape) if hasattr(new, "shape") else type(new).__name__
        raise MechattrError(
            f"The edit at {name} gave {got}, which does not fit its slice, {list(old.shape)}."
        ) from error


def sparse_values(layout: Layout, site: Site, x: Float[Tensor, "1 pos ..."]) -> Tensor:
    """`site.values(x)`, with only a few positions held densely at a time."""
    at_once = max(1, FEATURES_AT_ONCE // site.width(layout))
    return torch.cat([site.values(some).to_sparse() for some in x.split(at_once, dim=1)], dim=1)


@dataclass(frozen=True, init=False, repr=False)
class AllBut(Site):
    """The whole of a kind, where an edit leaves the cells of some sites as they were."""

    spared: tuple[Site, ...]

    def __init__(self, spared: Sequence[Site]) -> None:
        super().__init__(spared[0].kind)
        basis = spared[0].basis
        layers = None if basis is None else spared[0].layers
        vars(self).update(spared=tuple(spared), basis=basis, layers=layers)

    def __repr__(self) -> str:
        return f"all_but({list(self.spared)})"

    def names(self, layout: Layout) -> dict[int, str]:
        for site in self.spared:
            site.names(layout)
        return super().names(layout)

    def require_block(self) -> None:
        raise MechattrError("ma.all_but is for edits, such as ma.ablate. Give a plain site here.")

    def is_spared(self, layout: Layout, layer: int, example: Example) -> Bool[Tensor, "pos ..."]:
        """As [pos, (head,) width]. The width is 1 unless some site names features."""
        n_heads = len(self.head_indices(layout)) if self.has_heads else 1
        width = self.width(layout) if any(site.features for site in self.spared) else 1
        spared = torch.zeros(len(example.tokens), n_heads, width, dtype=torch.bool)
        for site in self.spared:
            if layer in site.names(layout):
                heads = torch.tensor(site.head_indices(layout) if self.has_heads else [0])
                features = site.feature_indices(layout) if width > 1 else [0]
                spared[site.position_indices(example)[:, None, None], heads[:, None], features] = 1
        return spared if self.has_heads else spared[:, 0]


def all_but(sites: Sites) -> list[Site]:
    """For an edit: every layer, head and position of these sites' kinds, except those they name.

    `ma.ablate(ma.all_but(heads))` leaves only those heads, and a head that names positions only
    there. Other kinds, such as the MLPs, are left alone. For a dictionary's features it is the
    dictionary's other features, and not its error.
    """
    by_kind: dict[tuple[str, Basis | None], list[Site]] = {}
    for site in as_sites(sites):
        if site.basis is not None and not site.is_sparse:
            raise MechattrError(f"ma.all_but takes a dictionary's features, and not {site.label}.")
        by_kind.setdefault((one_site(site).kind, site.basis), []).append(site)
    return [AllBut(spared) for spared in by_kind.values()]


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
