"""What `ma.neuron_graph` returns: its pruning, its file and its export to Neuronpedia's format."""

import dataclasses
import functools
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.results import Drawn
from mechattr.core.site import Site
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike

FORMAT, VERSION = "mechattr.neuron-graph", 1
COLUMNS = "kind layer position index score activation through_dropped promotes".split()
NODES, EDGES = 0.8, 0.98
"""The shares of the influence that pruning keeps, as in circuit-tracer."""
_TYPES = {
    "embedding": "embedding",
    "neuron": "cross layer transcoder",
    "error": "mlp reconstruction error",
    "logit": "logit",
}


@dataclass(frozen=True)
class NeuronTest:
    """The real model's `score`, and that score without some of the graph's neurons.

    They are "patched" from the counterfactual, or "zeroed". `n_for` of them should count for the
    answer. Each of `without_random` removes as many others, from the same layers and positions.
    """

    how: Literal["patched", "zeroed"]
    n_for: int
    score: pydantic.FiniteFloat
    without_those_for: pydantic.FiniteFloat
    without_those_against: pydantic.FiniteFloat
    without_all: pydantic.FiniteFloat
    without_random: pydantic.conlist(pydantic.FiniteFloat, min_length=1)  # type: ignore[valid-type]

    @property
    def holds(self) -> bool:
        """Whether the score falls at least twice as far as any random set moves it."""
        by_chance = max(abs(self.score - one) for one in self.without_random)
        return self.score - self.without_those_for > 2 * by_chance

    def __str__(self) -> str:
        verb = "Patching" if self.how == "patched" else "Zeroing"
        said = "holds" if self.holds else "does not hold"
        return (
            f"The graph {said}: {verb.lower()} its {self.n_for} supporting neurons moves the score "
            f"from {self.score:z.2f} to {self.without_those_for:z.2f}, and as many random ones to "
            f"{statistics.fmean(self.without_random):z.2f}."
        )

    def frame(self) -> pd.DataFrame:
        names = ["none", "those for", "those against", "all"]
        names += ["random"] * len(self.without_random)
        own = self.score, self.without_those_for, self.without_those_against, self.without_all
        return pd.DataFrame({"removed": names, "score": [*own, *self.without_random]})


class NeuronGraph(Drawn):
    """`nodes` is a frame, and `frame()` has the edges between its rows.

    A node's `score` is its share of the example's score. An "error" node stands for the neurons
    that were dropped at its layer and position, or at layer -1 for the biases. The edges into a
    neuron or the logit add up to its `activation`. A node's flows, with `through_dropped`, add up
    to its score. `influence` is the share of the graph that pruning must keep to show the node.
    """

    _view = "neurons"

    def __init__(
        self,
        example: Example,
        nodes: pd.DataFrame,
        weights: Float[Tensor, "destination source"],
        test: NeuronTest,
        origin: Mapping[str, Any] | None,
    ) -> None:
        self.example, self.test, self.origin, self._weights = example, test, origin, weights
        self._ends = torch.tensor(nodes.index[nodes.kind.isin(["neuron", "logit"])].tolist())
        influence = [*_cumulative(self._influence[:-1]).tolist(), 0.0]
        self.nodes = nodes[COLUMNS].assign(influence=influence)
        self.nodes["name"] = [self._name(node) for node in self.nodes.itertuples(index=False)]

    def __repr__(self) -> str:
        count = int((self.nodes.kind == "neuron").sum())
        return f"NeuronGraph({count} neurons, {self.example!r})\n{self.test}"

    def frame(self, keep: float | None = None) -> pd.DataFrame:
        """The edges' source, destination and `weight`, and the `flow` that they carry to the score.

        With `keep`, only those among the nodes that have that share of the influence.
        """
        ends, sources = (self._weights != 0 if keep is None else self.pruned(keep)).nonzero().T
        destinations, weights = self.nodes.iloc[self._ends[ends]], self._weights[ends, sources]
        slopes = (destinations.score / destinations.activation).where(
            destinations.activation != 0, 0
        )
        slopes = slopes.where(destinations.kind != "logit", 1)
        return pd.DataFrame(
            {
                "source": sources.numpy(),
                "destination": destinations.index,
                "weight": weights.numpy(),
                "flow": weights.numpy() * slopes.to_numpy(),
            }
        )

    def site(self, node: int) -> Site:
        """Where a neuron or an embedding is, to ablate, patch or read."""
        kind, layer, position, index = self.nodes.loc[node, COLUMNS[:4]]
        if kind == "embedding":
            return Site("resid_pre", 0, positions=position)
        if kind != "neuron":
            raise MechattrError(f"Node {node} is of the kind {kind!r}. Choose a neuron or a token.")
        return Site("post", layer, positions=position, features=index)

    def top(self, k: int = 5) -> list[Site]:
        """The sites of the `k` neurons with the highest scores."""
        neurons = self.nodes[self.nodes.kind == "neuron"]
        if not 1 <= k <= len(neurons):
            raise MechattrError(f"Cannot take the top {k} of {len(neurons)} neurons.")
        return [self.site(node) for node in neurons.score.nlargest(k).index]

    @property
    def replacement(self) -> float:
        """The share of the influence that runs from the tokens, and not from errors or biases."""
        is_token, is_error = (
            torch.tensor((self.nodes.kind == k).tolist()) for k in ("embedding", "error")
        )
        return float(self._influence[is_token].sum() / self._influence[is_token | is_error].sum())

    def pruned(self, keep: float = NODES) -> Bool[Tensor, "destination source"]:
        """The edges that stay, as in circuit-tracer (Ameisen et al. 2025)."""
        if not 0 < keep <= 1:
            raise MechattrError(f"Keep a share of the influence above 0 and up to 1, not {keep}.")
        nodes = self.nodes
        is_in = torch.tensor(((nodes.influence < keep) | (nodes.kind == "embedding")).tolist())
        strengths = self._shares * self._influence[self._ends, None]
        strengths = strengths * is_in[:-1] * is_in[self._ends, None]
        kept = (_cumulative(strengths.flatten()).view_as(strengths) < EDGES) & (strengths > 0)
        while True:
            is_read = torch.cat([kept.any(dim=0), torch.tensor([True])])
            is_fed = torch.ones_like(is_read).index_put((self._ends,), kept.any(dim=1))
            left = kept & is_fed[:-1] & is_read[self._ends, None]
            if left.equal(kept):
                return kept
            kept = left

    @functools.cached_property
    def _shares(self) -> Float[Tensor, "destination source"]:
        return torch.nn.functional.normalize(self._weights.abs().double(), p=1, dim=1)

    @functools.cached_property
    def _influence(self) -> Float[Tensor, "node"]:
        """The logit has 1, and each node hands its own on to its inputs, the last node first."""
        influence = self._shares.new_zeros(self._weights.shape[1] + 1)
        influence[-1] = 1
        for end, shares in zip(self._ends.flip(0), self._shares.flip(0), strict=True):
            influence[:-1] += influence[end] * shares
        return influence

    def _name(self, node: Any) -> str:
        kind, layer, position, index = node[:4]
        if kind == "logit":
            return "".join(self.example.row_labels).strip()
        if kind == "error":
            return "biases" if layer < 0 else f"rest of m{layer}"
        return f"m{layer}.n{index}" if kind == "neuron" else self.example.labels[position].strip()

    def save(self, path: PathLike) -> None:
        """As versioned JSON, whole or not at all."""
        nodes = self.nodes[COLUMNS].astype(object).where(self.nodes[COLUMNS].notna(), None)
        content = {
            "example": storage.example_content(self.example),
            "nodes": nodes.to_dict("records"),
            "dtype": str(self._weights.dtype).removeprefix("torch."),
            "weights": storage.short(self._weights),
            "test": dataclasses.asdict(self.test),
            "origin": self.origin,
        }
        stored = storage.checked("neuron graph", _Graph, format=FORMAT, version=VERSION, **content)
        storage.save(path, stored)

    @classmethod
    def load(cls, path: PathLike) -> "NeuronGraph":
        """It needs no model."""

        def build(data: Any) -> "NeuronGraph":
            stored = _Graph.model_validate(data)
            example = storage.example_from(stored.example)
            nodes = pd.DataFrame(map(dict, stored.nodes), columns=COLUMNS).astype(
                {"activation": float}
            )
            weights = torch.tensor(stored.weights, dtype=getattr(torch, stored.dtype))
            shape = int(nodes.kind.isin(["neuron", "logit"]).sum()), len(nodes) - 1
            ends_in_logit = nodes.kind.tolist()[-1:] == ["logit"]
            if (
                weights.shape != shape
                or not ends_in_logit
                or nodes.position.max() >= len(example.tokens)
            ):
                raise MechattrError("its nodes do not fit its weights and its example")
            origin = stored.origin.model_dump() if stored.origin else None
            return cls(example, nodes, weights, stored.test, origin)

        return storage.load(path, FORMAT, VERSION, build)

    def write_neuronpedia(self, path: PathLike, keep: float = NODES) -> None:
        """The pruned graph, in the JSON that Neuronpedia and circuit-tracer's viewer read."""
        edges, example = self.frame(keep), self.example
        shown = self.nodes.index.isin([*edges.source, *edges.destination])
        rows = self.nodes[shown | self.nodes.kind.isin(["embedding", "logit"])]
        nodes = {number: _for_neuronpedia(node) for number, node in rows.iterrows()}
        ids = {number: node["node_id"] for number, node in nodes.items()}
        name = (self.origin or {}).get("name") or "model"
        words = re.findall(r"[a-z0-9]+", example.prompt.lower())
        content = {
            "metadata": {
                "slug": "-".join([*words[:8], "neurons"]),
                "info": {"generator": {"name": "mechattr"}, "description": str(self.test)},
                "scan": name.rpartition("/")[2],
                "prompt_tokens": list(example.labels[: self.nodes.position.max() + 1]),
                "prompt": example.prompt,
                "node_threshold": keep,
            },
            "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both"}
            | {"clickedId": "", "sg_pos": ""},
            "nodes": list(nodes.values()),
            "links": [
                {"source": ids[source], "target": ids[end], "weight": weight}
                for source, end, weight, _ in edges.itertuples(index=False)
            ],
        }
        storage.save(path, content)


def _cumulative(values: Float[Tensor, "n"]) -> Float[Tensor, "n"]:
    """The share of the total that the larger values have, so 0 for the largest."""
    ranked, order = values.sort(descending=True, stable=True)
    before = (ranked.cumsum(0) - ranked) / ranked.sum().clamp(min=1e-30)
    return torch.empty_like(before).index_put((order,), before)


def _for_neuronpedia(node: Any) -> dict[str, Any]:
    kind, layer, at, index = node[COLUMNS[:4]]
    own: dict[str, Any]
    if kind == "neuron":
        paired = (layer + index) * (layer + index + 1) // 2 + index
        own = {"node_id": f"{layer}_{index}_{at}", "jsNodeId": f"{layer}_{index}-0"}
        own |= {"layer": str(layer), "feature": paired, "activation": node["activation"]}
    elif kind == "embedding":
        own = {"node_id": f"E_{index}_{at}", "jsNodeId": f"E_{index}-{at}"}
        own |= {"layer": "E", "feature": at}
    elif kind == "error":
        # Neuronpedia's own "0_L_P" could be the id of a neuron in layer 0.
        place = "biases" if layer < 0 else f"{layer}_{at}"
        own = {"node_id": f"error_{place}", "jsNodeId": f"error_{place}-0"}
        own |= {"layer": str(max(layer, 0)), "feature": -1}
    else:
        own = {"node_id": f"{layer + 1}_{index}_{at}", "jsNodeId": f"L_{index}-{at}"}
        own |= {"layer": str(layer + 1), "feature": index, "is_target_logit": True}
    influence = None if kind == "logit" else node["influence"]
    return own | {
        "ctx_idx": at,
        "feature_type": _TYPES[kind],
        "clerp": node["name"],
        "influence": influence,
    }


class _Node(pydantic.BaseModel):
    kind: Literal["embedding", "neuron", "error", "logit"]
    layer: int
    position: pydantic.NonNegativeInt
    index: int
    score: pydantic.FiniteFloat
    activation: pydantic.FiniteFloat | None
    through_dropped: pydantic.FiniteFloat
    promotes: tuple[str, ...]


class _Graph(pydantic.BaseModel):
    format: str
    version: int
    example: dict[str, Any]
    nodes: list[_Node]
    dtype: Literal["float32", "float64"]
    weights: list[list[pydantic.FiniteFloat]]
    test: NeuronTest
    origin: storage.Origin | None
