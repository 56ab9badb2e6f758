"""A decoder as a graph: each head and MLP writes to the stream, and every later one reads it."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from jaxtyping import Bool, Int, Shaped
from torch import Tensor

from mechattr.core.address import Address, Layout
from mechattr.core.intervention import Intervention
from mechattr.core.site import Site, hook_name, mlp_input
from mechattr.support.errors import MechattrError

INPUT, LOGITS = "input", "logits"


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
