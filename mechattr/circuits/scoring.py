"""Methods that score every edge: `(model, examples) -> EdgeScores`."""

import functools
import hashlib
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit, EdgeScores
from mechattr.circuits.edge_gradients import edge_slopes
from mechattr.circuits.pairs import Pair, aligned_pairs, drops, wiring_of
from mechattr.core.alignment import aligned
from mechattr.core.edges import Destinations, EdgeGraph
from mechattr.core.example import Example
from mechattr.core.intervention import Edit, Intervention, Place, overwrite
from mechattr.core.wiring import Wiring, mixed
from mechattr.methods.cells import first_difference, to_patch
from mechattr.runtime.model import Examples, Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Settings, describe

MOST_PASSES = 2**21
"""Of `EdgePatching`: edges times examples."""


def digest(example: Example) -> str:
    return hashlib.sha256(repr(example.tokens[: example.n_prompt].tolist()).encode()).hexdigest()[
        :12
    ]


@dataclass(frozen=True, kw_only=True)
class EdgeMethod(Settings):
    """It scores the fall of `model.score` when an edge carries the counterfactual. With `restore`,
    the rise of the counterfactual's score when the edge is clean."""

    restore: bool = False

    def __call__(self, model: Model, examples: Examples) -> EdgeScores:
        wiring, listed = wiring_of(model), aligned_pairs(model, examples)
        graph, chosen = wiring.graph, self._chosen(wiring.graph)
        scores = self._total(model, wiring, listed, chosen) / len(listed)
        found_on = tuple(map(digest, listed))
        return EdgeScores(
            graph, scores, chosen, describe(self), model.origin(), found_on, listed[0]
        )

    def _chosen(self, graph: EdgeGraph) -> Bool[Tensor, "edge"]:
        return torch.ones(len(graph.ends), dtype=torch.bool)

    def _total(
        self, model: Model, wiring: Wiring, examples: list[Example], chosen: Bool[Tensor, "edge"]
    ) -> Float[Tensor, "edge"]:
        total, points = torch.zeros(()), self._points()
        # The gaps, the path's streams and one layer's readers take as much room as the graph.
        for attempt in model.batches(examples, "backward", copies=2):
            with attempt as rows:
                batch = [to_patch(model, examples[row], self.restore) for row in rows]
                total = total + edge_slopes(model, wiring, batch, points)[wiring.graph.is_edge]
        return -total if self.restore else total

    def _points(self) -> list[float] | None:
        return None


@dataclass(frozen=True, kw_only=True)
class EAP(EdgeMethod):
    """Edge attribution patching (Syed et al., arXiv 2310.10348): each source's gap to its
    counterfactual, times the gradient at each destination. It takes one backward pass."""


@dataclass(frozen=True)
class EAPIG(EdgeMethod):
    """EAP with integrated gradients (Hanna et al., arXiv 2403.17806), along the inputs.

    The gradient is the mean over `steps` points between the counterfactual's embeddings and the
    example's. `rule="left"` starts at the counterfactual's, as the authors' code does.
    """

    steps: Annotated[int, pydantic.Field(ge=1, le=20_000)] = defaults.EAP_IG_STEPS
    rule: Literal["midpoint", "left", "right"] = "midpoint"

    def _points(self) -> list[float]:
        offset = {"left": 0, "midpoint": 0.5, "right": 1}[self.rule]
        points = [(step + offset) / self.steps for step in range(self.steps)]
        return [1 - point for point in points] if self.restore else points


@dataclass(frozen=True, kw_only=True)
class EdgePatching(EdgeMethod):
    """The exact effect, with a batched pass for each edge and example.

    On a real model give it `edges`: a circuit, or names such as "a9.h9->logits".
    """

    edges: Any = field(default=None, repr=False)

    def _chosen(self, graph: EdgeGraph) -> Bool[Tensor, "edge"]:
        if self.edges is None:
            return super()._chosen(graph)
        if isinstance(self.edges, Circuit):
            self.edges.graph.require_same(graph)
        chosen = self.edges.is_kept if isinstance(self.edges, Circuit) else graph.chosen(self.edges)
        if not chosen.any():
            raise MechattrError("`edges` is empty. Name some, or leave it out to score them all.")
        return chosen

    def _total(
        self, model: Model, wiring: Wiring, examples: list[Example], chosen: Bool[Tensor, "edge"]
    ) -> Float[Tensor, "edge"]:
        graph, edges = wiring.graph, chosen.nonzero()[:, 0]
        if len(edges) * len(examples) > MOST_PASSES:
            raise MechattrError(
                f"{len(edges)} edges on {len(examples)} pairs take more than {MOST_PASSES} passes. "
                "Rank them with ma.EAPIG, and give the strongest as `edges`."
            )
        ends, by_stage = graph.ends[edges, 1], {}
        for number, stage in enumerate(graph.stages):
            own = edges[(ends >= stage.destinations.start) & (ends < stage.destinations.stop)]
            if len(own):
                by_stage[number] = own
        edits_for = functools.partial(_each_edge, graph, by_stage)
        found = (drop for _, drop in drops(model, wiring, examples, self.restore, edits_for))
        total = functools.reduce(torch.add, found)
        return total.new_zeros(len(chosen)).index_put((torch.cat([*by_stage.values()]),), total)


def _each_edge(graph: EdgeGraph, by_stage: dict[int, Tensor], pair: Pair) -> list[Intervention]:
    """A sweep for each stage, which starts there."""
    sequence, model = pair.sequence, pair.model
    stop = model.stop(sequence)
    gaps = pair.gaps(torch.arange(stop), aligned(sequence)[:stop])

    def sweep(number: int, edges: Tensor) -> Intervention:
        stage, (sources, destinations) = graph.stages[number], graph.ends[edges].T

        def values(place: Place) -> list[Tensor]:
            weights = torch.nn.functional.one_hot(sources[place.variants], len(graph.sources))
            here = [gap.holding(gap.x[:, place.positions]) for gap in gaps]
            who = destinations[place.variants, None, None] == torch.tensor(stage.destinations)
            return [mixed(here, weights.float()), who]

        start = sequence.n_prompt - 1 if stage.kind == "logits" else late_start(model, sequence)
        address, starts = Destinations(graph, (number,)), torch.tensor([start])
        edit = Edit("edge", address, overwrite, values, variants=len(edges), starts=starts)
        return Intervention((edit,))

    return [sweep(number, edges) for number, edges in by_stage.items()]


def late_start(model: Model, example: Example) -> int:
    """No edge carries anything new before this position."""
    is_moved = aligned(example) != torch.arange(len(example.tokens))
    first_moved = int(is_moved.nonzero()[0]) if is_moved.any() else len(example.tokens)
    return min(first_difference(model, example), first_moved)
