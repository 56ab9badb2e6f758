"""A decoder as a graph: each head and MLP writes to the stream, and every later one reads it.

`EdgeGraph` names the edges. `Wiring` has the weights through which they are read and written.
"""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn

from mechattr.core.address import Address, Layout
from mechattr.core.edits import Intervention
from mechattr.core.site import Site, hook_name, kind_of, layer_of, mlp_input
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen

INPUT, LOGITS = "input", "logits"


_EPS_NAMES = ("eps", "variance_epsilon")
_CENTRES = weakref.WeakKeyDictionary[nn.Module, bool]()
"""Whether each norm takes the mean off. Finding that out makes a GPU wait."""


BETWEEN_ENDS = ("result", "attn_out", "resid_pre", "resid_mid", "resid_post")
"""The kinds of site that lie on an edge, after its source and before its destination."""


@dataclass(frozen=True)
class Stage:
    """The destinations that read the stream at one point: a layer's heads, its MLP, the logits."""

    kind: Literal["attention", "mlp", "logits"]
    layer: int
    destinations: range
    n_sources: int
    """The first so many feed it."""
    stream: str
    """The hook point of what it reads."""
    inputs: tuple[str, ...]
    """The hook points of what it makes of that: q, k and v, the MLP's input, or the stream."""

    @property
    def columns(self) -> slice:
        return slice(self.destinations.start, self.destinations.stop)


@dataclass(frozen=True)
class EdgeGraph:
    """Sources are "input", "a9.h9" and "m0"; destinations "a9.h9<q>", "m0" and "logits".

    Under grouped queries the heads of <k> and <v> are the key-value heads.
    """

    n_layers: int
    n_heads: int
    n_kv_heads: int
    d_model: int
    parallel: bool
    """Whether an MLP reads the stream before its own layer's heads have written to it."""
    has_mlps: bool = True

    def require_same(self, other: "EdgeGraph") -> None:
        if self != other:
            raise MechattrError(
                f"This circuit is for a model of another shape: {self}, and not {other}. Find one "
                "on this model."
            )

    @functools.cached_property
    def sources(self) -> list[str]:
        names = [INPUT]
        for layer in range(self.n_layers):
            names += [f"a{layer}.h{head}" for head in range(self.n_heads)]
            if self.has_mlps:
                names.append(f"m{layer}")
        return names

    @functools.cached_property
    def destinations(self) -> list[str]:
        names = []
        for layer in range(self.n_layers):
            for letter, count in zip("qkv", self.head_counts, strict=True):
                names += [f"a{layer}.h{head}<{letter}>" for head in range(count)]
            if self.has_mlps:
                names.append(f"m{layer}")
        return [*names, LOGITS]

    @property
    def head_counts(self) -> list[int]:
        """Of q, k and v."""
        return [self.n_heads, self.n_kv_heads, self.n_kv_heads]

    @functools.cached_property
    def source_points(self) -> dict[str, int]:
        """Each hook point that holds outputs, with the first of their sources.

        The input is all that enters the first block, so it includes position embeddings.
        """
        points, per_layer = {hook_name("resid_pre", 0): 0}, self.n_heads + int(self.has_mlps)
        for layer in range(self.n_layers):
            points[hook_name("z", layer)] = 1 + layer * per_layer
            if self.has_mlps:
                points[hook_name("mlp_out", layer)] = 1 + layer * per_layer + self.n_heads
        return points

    @functools.cached_property
    def stages(self) -> list[Stage]:
        stages, first = [], 0
        for layer in range(self.n_layers):
            below, stream = self.source_points[hook_name("z", layer)], hook_name("resid_pre", layer)
            heads = range(first, first + sum(self.head_counts))
            inputs = tuple(hook_name(letter, layer) for letter in "qkv")
            stages.append(Stage("attention", layer, heads, below, stream, inputs))
            first = heads.stop
            if self.has_mlps:
                if not self.parallel:
                    below, stream = below + self.n_heads, hook_name("resid_mid", layer)
                mlp = range(first, first + 1)
                stages.append(Stage("mlp", layer, mlp, below, stream, (mlp_input(layer),)))
                first = mlp.stop
        last, stream = self.n_layers - 1, hook_name("resid_post", self.n_layers - 1)
        logits = range(first, first + 1)
        return [*stages, Stage("logits", last, logits, len(self.sources), stream, (stream,))]

    @functools.cached_property
    def is_edge(self) -> Bool[Tensor, "source destination"]:
        counts = [stage.n_sources for stage in self.stages for _ in stage.destinations]
        return torch.arange(len(self.sources))[:, None] < torch.tensor(counts)

    @functools.cached_property
    def ends(self) -> Int[Tensor, "edge 2"]:
        """Each edge's source and destination, in the order of every list of edges."""
        with torch.inference_mode(False):  # It indexes masks that are trained.
            return self.is_edge.nonzero()

    @functools.cached_property
    def feeds(self) -> Bool[Tensor, "destination source"]:
        """Whose input each destination is. A key-value head is that of all its queries."""
        feeds = torch.zeros(len(self.destinations), len(self.sources), dtype=torch.bool)
        heads = torch.arange(self.n_heads)
        shared = heads // (self.n_heads // self.n_kv_heads)
        for stage in self.stages[:-1]:
            first, source = (
                stage.destinations.start,
                self.source_points[hook_name("z", stage.layer)],
            )
            if stage.kind == "mlp":
                feeds[first, source + self.n_heads] = True
                continue
            keys = self.n_heads + shared
            for own in (heads, keys, keys + self.n_kv_heads):
                feeds[first + own, source + heads] = True
        return feeds

    def matrix(self, values: Shaped[Tensor, "*batch edge"]) -> Shaped[Tensor, "*batch _from _to"]:
        """[source, destination], with zeros where there is no edge."""
        matrix = values.new_zeros(*values.shape[:-1], *self.is_edge.shape)
        matrix[..., self.ends[:, 0], self.ends[:, 1]] = values
        return matrix

    def names(self, edges: Bool[Tensor, "edge"]) -> list[tuple[str, str]]:
        ends = self.ends[edges].tolist()
        return [(self.sources[source], self.destinations[end]) for source, end in ends]

    def chosen(self, edges: Iterable[str | tuple[str, str]]) -> Bool[Tensor, "edge"]:
        """From (source, destination) pairs, or names such as "a9.h9->logits"."""
        sources = {name: index for index, name in enumerate(self.sources)}
        destinations = {name: index for index, name in enumerate(self.destinations)}
        matrix = torch.zeros_like(self.is_edge)
        for edge in [edges] if isinstance(edges, str) else edges:
            match edge.split("->") if isinstance(edge, str) else edge:
                case (source, end) if source in sources and end in destinations:
                    cell = sources[source], destinations[end]
                case _:
                    raise MechattrError(
                        f"{edge!r} is no edge of this model. Write one as 'input->a0.h0<q>', or "
                        f"'{self.sources[-1]}->logits'."
                    )
            if not self.is_edge[cell]:
                raise MechattrError(f"{edge!r} is no edge: its source does not come first.")
            matrix[cell] = True
        return matrix[self.is_edge]

    def pruned(self, kept: Bool[Tensor, "edge"]) -> Bool[Tensor, "edge"]:
        """Those on some path from the input to the logits."""
        while True:
            matrix = self.matrix(kept)
            is_fed = self.feeds[matrix.any(dim=0)].any(dim=0)
            is_fed[0] = True
            is_read = self.feeds[:, matrix.any(dim=1)].any(dim=1)
            is_read[-1] = True
            left = kept & is_fed[self.ends[:, 0]] & is_read[self.ends[:, 1]]
            if left.equal(kept):
                return kept
            kept = left

    def site(self, source: int) -> Site:
        """Where a source's output is."""
        if not source:
            return Site("resid_pre", 0)
        layer, unit = divmod(source - 1, self.n_heads + int(self.has_mlps))
        return Site("z", layer, unit) if unit < self.n_heads else Site("mlp_out", layer)


@dataclass(frozen=True)
class Rerouting(Address):
    """The address of an edit that changes what destinations read, and leaves the stream alone."""

    graph: EdgeGraph


@dataclass(frozen=True)
class Edges(Rerouting):
    """Its edit's value is a [variant, source, destination] mask, of the edges that are kept."""

    def __repr__(self) -> str:
        return "every edge"

    def names(self, layout: Layout) -> dict[int, str]:
        """What is needed of the counterfactual."""
        return dict(enumerate([*self.graph.source_points, self.graph.stages[-1].stream]))


@dataclass(frozen=True)
class Destinations(Rerouting):
    """For each stage, its edit gives a [variant, pos, d_model] shift of what is read, and a
    [variant, pos, destination] mask of who reads it. A place's layer is the stage's number."""

    stages: tuple[int, ...]

    def names(self, layout: Layout) -> dict[int, str]:
        return {stage: self.graph.stages[stage].stream for stage in self.stages}

    def first_layer(self, layout: Layout) -> int:
        return min(self.graph.stages[stage].layer for stage in self.stages)


def has_circuit(intervention: Intervention) -> bool:
    return any(isinstance(edit.site, Edges) for edit in intervention.edits)


@dataclass(frozen=True, eq=False)
class Norm:
    """`gain * unit(x) + bias`. With no `eps` there is no norm, and `unit` is the identity."""

    gain: Float[Tensor, "d_model"]
    bias: Float[Tensor, "d_model"]
    centres: bool
    eps: float | None

    @classmethod
    def measured(cls, module: nn.Module | None, embedding: Tensor) -> "Norm":
        """From what it does, since families store the gain in different ways."""
        ones = widen(embedding.new_ones(embedding.shape[-1]))
        eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
        if module is None or eps is None:
            return cls(ones, torch.zeros_like(ones), False, None)
        weight = next(module.parameters(), embedding)
        signs = torch.ones_like(ones).to(weight)
        signs[::2] = -1
        with torch.no_grad():
            up, down, lifted = widen(module.forward(torch.stack([signs, -signs, signs + 4])))
        if module not in _CENTRES:
            _CENTRES[module] = bool((lifted - up).norm() < 0.1 * (up - down).norm())
        centres = _CENTRES[module]
        unit, _ = cls(ones, ones, centres, eps).unit(widen(signs))
        return cls((up - down) / (2 * unit), (up + down) / 2, centres, eps)

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(dim=-1, keepdim=True) if self.centres else x

    def unit(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised vectors, and what each was multiplied by."""
        if self.eps is None:
            return x, torch.ones_like(x[..., :1])
        x = self.centred(x)
        scale = (x.square().mean(dim=-1, keepdim=True) + self.eps).rsqrt()
        return x * scale, scale

    def __call__(self, x: Tensor) -> Tensor:
        """Without the bias."""
        if self.centres and self.eps is not None:  # The same, in one operation.
            return nn.functional.layer_norm(x, x.shape[-1:], self.gain.to(x), None, self.eps)
        return self.unit(x)[0] * self.gain.to(x)


@dataclass(frozen=True, eq=False)
class Block:
    w_qkv: Sequence[Float[Tensor, "_head d_model d_head"]]
    w_o: Float[Tensor, "head d_head d_model"]
    b_o: Float[Tensor, "d_model"]
    attn_norm: Norm
    mlp_norm: Norm
    post_norm: Norm
    """Of the heads' sum, before it joins the stream, as in Gemma-2."""

    def post_scale(self, z: Float[Tensor, "row pos head d_head"]) -> Float[Tensor, "row pos 1"]:
        """What the norm of the heads' sum multiplies it by."""
        if self.post_norm.eps is None:
            return z.new_ones(*z.shape[:2], 1)
        return self.post_norm.unit(z.flatten(2) @ self.w_o.flatten(0, 1).to(z) + self.b_o.to(z))[1]


@dataclass(frozen=True, eq=False)
class Output:
    """What one layer's heads, an MLP or the input write. Heads stay at their own small width."""

    first: int
    """The number of its first source."""
    x: Float[Tensor, "row pos unit width"]
    block: Block | None = None

    @property
    def sources(self) -> slice:
        return slice(self.first, self.first + self.x.shape[2])

    def holding(self, x: Tensor) -> "Output":
        return dataclasses.replace(self, x=x)

    def total(self) -> Float[Tensor, "row pos d_model"]:
        if self.block is None:
            return self.x[:, :, 0]
        return self._gained(self.x.flatten(2) @ self.block.w_o.flatten(0, 1).to(self.x))

    def each(self, units: Sequence[int]) -> Float[Tensor, "unit row pos d_model"]:
        x = self.x.movedim(2, 0)
        if self.block is None:
            return x
        w_o = self.block.w_o
        if len(units) < len(w_o):
            x, w_o = x[list(units)], w_o[list(units)]
        return self._gained((x.flatten(1, 2) @ w_o.to(x)).unflatten(1, x.shape[1:3]))

    def along(self, direction: Float[Tensor, "row pos d_model"]) -> Float[Tensor, "row pos unit"]:
        direction = direction.to(self.x)
        if self.block is None:
            return (self.x * direction[:, :, None]).sum(dim=-1)
        w_o = self.block.w_o.to(self.x)
        return (self.x * torch.einsum("rpd,hkd->rphk", self._gained(direction), w_o)).sum(dim=-1)

    def _gained(self, x: Tensor) -> Tensor:
        assert self.block is not None
        norm = self.block.post_norm
        return x if norm.eps is None else x * norm.gain.to(x)


@dataclass(frozen=True, eq=False)
class Wiring:
    graph: EdgeGraph
    blocks: Sequence[Block]
    final_norm: Norm
    w_u: Float[Tensor, "d_model vocab"]
    b_u: Float[Tensor, "vocab"]
    cap: float | None
    """The soft cap of the logits."""

    @classmethod
    def of(
        cls,
        graph: EdgeGraph,
        blocks: list[Block],
        final_norm: Norm,
        w_u: Tensor,
        b_u: Tensor,
        cfg: Any,
        scale: float = 1,
    ) -> "Wiring":
        """The logits are multiplied by `scale`."""
        cap = getattr(cfg, "output_logits_soft_cap", None) or 0
        gain, bias = scale * final_norm.gain, scale * final_norm.bias
        final_norm = dataclasses.replace(final_norm, gain=gain, bias=bias)
        return cls(graph, blocks, final_norm, w_u, scale * b_u, cap if cap > 0 else None)

    def output(self, name: str, x: Tensor) -> Output:
        """From the activation at one of the graph's `source_points`.

        Where the heads' sum is normed, each head is scaled as that sum is, so that they add up.
        """
        first, x, layer = self.graph.source_points[name], widen(x), layer_of(name)
        if kind_of(name) != "z":
            return Output(first, x[:, :, None])
        assert layer is not None
        block = self.blocks[layer]
        return Output(first, x * block.post_scale(x)[..., None], block)

    def norm(self, stage: Stage) -> Norm:
        if stage.kind == "logits":
            return self.final_norm
        block = self.blocks[stage.layer]
        return block.attn_norm if stage.kind == "attention" else block.mlp_norm

    def read(self, stage: Stage, x: Float[Tensor, "row _reader pos d_model"]) -> list[Tensor]:
        """What normed vectors become at `stage.inputs`: one for each destination, or for all."""
        if stage.kind != "attention":
            return [x[:, 0]]
        weights = [w.to(x) for w in self.blocks[stage.layer].w_qkv]
        if x.shape[1] == 1:
            return [torch.einsum("rpd,hdk->rphk", x[:, 0], w) for w in weights]
        pairs = zip(x.split(self.graph.head_counts, dim=1), weights, strict=True)
        return [torch.einsum("rhpd,hdk->rphk", own, w) for own, w in pairs]

    def logits(self, stream: Tensor, ids: Sequence[int]) -> Tensor:
        """Before any cap."""
        normed = self.final_norm(stream) + self.final_norm.bias.to(stream)
        return normed @ self.w_u[:, list(ids)].to(stream) + self.b_u[list(ids)].to(stream)

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else self.cap * (logits / self.cap).tanh()


def in_pieces(
    outputs: Sequence[Output], wanted: Bool[Tensor, "source"], size: int, like: Tensor
) -> Iterator[tuple[list[int], Tensor]]:
    """About `size` of the wanted sources at a time, with their [source, row, pos, d_model]."""
    sources: list[int] = []
    written: list[Tensor] = []
    for output in outputs:
        if units := wanted[output.sources].nonzero()[:, 0].tolist():
            sources += [output.first + unit for unit in units]
            written.append(output.each(units).to(like))
        if sources and (len(sources) >= size or output is outputs[-1]):
            yield sources, torch.cat(written)
            sources, written = [], []


def mixed(
    outputs: Sequence[Output], weights: Float[Tensor, "variant source"]
) -> Float[Tensor, "variant pos d_model"]:
    """Weighted sums of the outputs of one row."""
    total = torch.zeros_like(outputs[0].total()).expand(len(weights), -1, -1)
    for output in outputs:
        own = weights[:, output.sources]
        if own.any():
            weighted = output.x * own[:, None, :, None].to(output.x)
            total = total + output.holding(weighted).total().to(total)
    return total


def require_additive(written: Tensor, stream: Tensor, other_stream: Tensor) -> None:
    """Two runs' final streams must differ by what their sources wrote differently."""
    share = max(1e-3, 8 * torch.finfo(stream.dtype).eps)
    stream, other_stream = widen(stream.detach()), widen(other_stream.detach())
    error = (stream - other_stream - written.detach().to(stream)).norm(dim=-1)
    if (error > share * (stream.norm(dim=-1) + other_stream.norm(dim=-1))).any():
        raise cut_edges()


def cut_edges() -> MechattrError:
    return MechattrError(
        "An edit overwrites the residual stream or a layer's attention output, which cuts the "
        "edges across it. Edit 'z', 'mlp_out' or 'embed' instead, or add with ma.steer."
    )


def in_words(name: str) -> str:
    """As views name it: `a9.h6<q>` is the query of head 9.6."""
    node, _, letter = name.removesuffix(">").partition("<")
    if node in (INPUT, LOGITS):
        return f"the {node}"
    owner = f"head {node[1:].replace('h', '')}" if ".h" in node else f"MLP {node[1:]}"
    part = {"q": "query", "k": "key", "v": "value"}.get(letter)
    return f"the {part} of {owner}" if part else owner
