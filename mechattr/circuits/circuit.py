"""A circuit: the edges that are kept. It is an intervention, and a value that can be stored.

`docs/formats.md` describes its own file. It can also be written in MIB's.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pandas as pd
import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core import storage
from mechattr.core.edges import LOGITS, EdgeGraph, Edges
from mechattr.core.edits import Edit, Intervention, Place, overwrite
from mechattr.core.example import Example
from mechattr.core.results import Drawn
from mechattr.core.site import Site
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike
from mechattr.support.numbers import stream

FORMAT, VERSION = "mechattr.circuit", 2
_MOST_CELLS = 2**26
"""Sources times destinations. The tables of edges take about 1 GB then."""
_Size = Annotated[int, pydantic.Field(ge=1)]


@dataclass(frozen=True, eq=False, repr=False)
class EdgeScores:
    """A score for each edge; above 0 it supports the answer. They are means over the examples."""

    graph: EdgeGraph
    scores: Float[Tensor, "edge"]
    is_scored: Bool[Tensor, "edge"]
    """All, unless `EdgePatching` was given some. The others hold 0, and are never chosen."""
    method: str
    origin: Mapping[str, Any] | None = None
    found_on: tuple[str, ...] = ()
    """A digest of each example's prompt, to tell later whether a pair is held out."""
    example: Example | None = None
    """The first of those pairs. It is not saved."""
    parts: Mapping[str, Tensor] = field(default_factory=dict)
    """The scores at each span of the examples, and between them, if they have spans."""

    def __repr__(self) -> str:
        return f"EdgeScores({self.method}, {len(self)} edges, {len(self.found_on)} pairs)"

    def __len__(self) -> int:
        return int(self.is_scored.sum())

    def __getitem__(self, edge: str | tuple[str, str]) -> float:
        chosen = self.graph.chosen([edge])
        if not self.is_scored[chosen]:
            raise MechattrError(f"{edge!r} was not among the edges that were scored.")
        return float(self.scores[chosen])

    def frame(self) -> pd.DataFrame:
        """The columns source, destination and score, with the strongest edge first."""
        frame = _frame(self.graph, self.is_scored, score=self.scores)
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def by_span(self) -> pd.DataFrame:
        """`frame()` with a column for each span, and for the text between. They add up to `score`.

        An edge counts where its source writes. So an edge into a head's keys or values says where
        the head reads, and its edges out say where it moves that to.
        """
        if not self.parts:
            raise MechattrError(
                "These scores are not split. Use ma.EAP or ma.EAPIG, on examples that all have the "
                "same spans, none of which overlap."
            )
        frame = _frame(self.graph, self.is_scored, score=self.scores)
        parts = pd.DataFrame({name: x[self.is_scored].numpy() for name, x in self.parts.items()})
        frame = frame.join(parts, rsuffix=" (span)")
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def top(self, n: int, *, signed: bool = False) -> "Circuit":
        """The `n` edges of highest absolute score, less those on no path from input to logits."""
        return self._circuit(self.strongest(n, signed))

    def greedy(self, n: int) -> "Circuit":
        """From the logits back: `n` times, the strongest edge into a node that is in. Pruned."""
        self._require_count(n)
        graph, strengths = self.graph, self.scores.abs().where(self.is_scored, -1)
        kept = torch.zeros_like(self.is_scored)
        is_open = torch.zeros(len(graph.destinations), dtype=torch.bool)
        is_open[-1] = True
        sources, destinations = graph.ends.T
        for _ in range(n):
            strength, edge = strengths.where(is_open[destinations] & ~kept, -1).max(dim=0)
            if strength < 0:
                break
            kept[edge] = True
            is_open |= graph.feeds[:, sources[edge]]
        return self._circuit(kept)

    def strongest(self, n: int, signed: bool = False) -> Bool[Tensor, "edge"]:
        self._require_count(n)
        strengths = (self.scores if signed else self.scores.abs()).where(self.is_scored, -torch.inf)
        kept = torch.zeros_like(self.is_scored)
        kept[strengths.argsort(descending=True, stable=True)[:n]] = True
        return kept

    def _circuit(self, kept: Bool[Tensor, "edge"]) -> "Circuit":
        return Circuit(self.graph, self.graph.pruned(kept), self)

    def _require_count(self, n: int) -> None:
        if not hasattr(n, "__index__") or not 0 <= n <= len(self):
            raise MechattrError(
                f"Cannot keep {n!r} of {len(self)} edges. Give a whole number from 0 to that."
            )


class Circuit(Intervention, Drawn):
    """Under it, each edge that is not kept carries its source's output on the counterfactual.

    So `model.under(circuit)` is the circuit alone, for any example that has a counterfactual. Make
    one with `scores.top(n)` or `Circuit.of`. `mask` has an entry for each of the model's edges, in
    the order of `Circuit.of(model).frame()`, and `scores` is the ranking that it was cut from.
    """

    graph: EdgeGraph
    mask: Tensor
    scores: EdgeScores | None

    _view = "circuit"

    def __init__(self, graph: EdgeGraph, mask: Tensor, scores: EdgeScores | None = None) -> None:
        def values(place: Place) -> list[Tensor]:
            return [graph.matrix(mask)[None]]

        edit = Edit("circuit", Edges(graph), overwrite, values, source="edited", tensors=[mask])
        vars(self).update(edits=(edit,), graph=graph, mask=mask, scores=scores)

    @classmethod
    def of(cls, model: Model, edges: Iterable[str | tuple[str, str]] | None = None) -> "Circuit":
        """From (source, destination) pairs or names such as "a9.h9->logits"; by default, all."""
        require_model(model)
        graph = model.wiring().graph
        every = torch.ones(len(graph.ends), dtype=torch.bool)
        return cls(graph, every if edges is None else graph.chosen(edges))

    def __repr__(self) -> str:
        return f"Circuit({len(self)} of {len(self.mask)} edges, {len(self.heads)} heads)"

    def __len__(self) -> int:
        return int(self.is_kept.sum())

    def __setattr__(self, name: str, value: object) -> None:
        raise MechattrError("A circuit does not change. Make another with circuit.with_mask(mask).")

    def __bool__(self) -> bool:
        return True  # With no edges it still changes the model.

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Circuit, (self.graph, self.mask, self.scores)

    @property
    def is_kept(self) -> Bool[Tensor, "edge"]:
        return self.mask.detach().cpu() != 0

    @property
    def heads(self) -> list[Site]:
        """Those that write to a kept edge, ready for `ma.ablate` or `ma.viz.attention`."""
        sites = map(self.graph.site, self.graph.ends[self.is_kept, 0].unique().tolist())
        return [site for site in sites if site.has_heads]

    def with_mask(self, mask: Tensor) -> "Circuit":
        """An entry from 0 to 1 blends an edge. If the mask requires a gradient, it can be trained
        through `model.under(circuit).score(examples, grad=True)`."""
        mask = torch.as_tensor(mask)
        if mask.shape != self.mask.shape or not mask.isfinite().all():
            raise MechattrError(
                f"A mask has a finite number for each of the {len(self.mask)} edges, and this one "
                f"is {list(mask.shape)}. Start from circuit.mask.float()."
            )
        return Circuit(self.graph, mask if mask.requires_grad else mask.clone(), self.scores)

    def without(self, edges: Iterable[str | tuple[str, str]]) -> "Circuit":
        """The same circuit, with these edges dropped."""
        return self.with_mask(
            self.mask.masked_fill(self.graph.chosen(edges).to(self.mask.device), 0)
        )

    def random(self, seed: int = 0) -> "Circuit":
        """As many edges, drawn from all the model's."""
        order = torch.randperm(len(self.mask), generator=stream("circuit", seed))
        return Circuit(self.graph, self.mask.detach()[order])

    def frame(self) -> pd.DataFrame:
        """The kept edges: source, destination, and their score and weight where there are any."""
        columns = {}
        if self.scores is not None:
            columns["score"] = self.scores.scores.where(self.scores.is_scored, torch.nan)
        if self.mask.is_floating_point():
            columns["weight"] = self.mask.detach().cpu().double()
        return _frame(self.graph, self.is_kept, **columns)

    def save(self, path: PathLike) -> None:
        """As versioned JSON, with the scores of all the edges."""
        scores = None if self.scores is None else dict(vars(self.scores))
        if scores:
            del scores["example"]
        save(path, self.graph, self.mask, scores)

    @classmethod
    def load(cls, path: PathLike) -> "Circuit":
        """It needs no model."""
        graph, mask, scores = load(path)
        return cls(graph, mask, None if scores is None else EdgeScores(graph, **scores))

    def write_mib(self, path: PathLike) -> None:
        """The JSON that MIB's circuit track and the EAP-IG library read (arXiv 2504.13151).

        They give each query head its own keys and values, so a key-value head's edge is written
        for each of its queries, with an equal share of its score. They cut a circuit by its scores,
        so an edge that outranks one of this circuit's and is not in it gets 0.
        """
        if ((self.mask != 0) & (self.mask != 1)).any() or not self.graph.has_mlps:
            raise MechattrError(
                "MIB's format holds neither a soft mask nor a model without MLPs. Round the mask, "
                "as in circuit.with_mask(circuit.mask > 0.5), or use circuit.save."
            )
        scores = self.is_kept.float() if self.scores is None else self.scores.scores
        write_mib(path, self.graph, self.is_kept, scores)


def _frame(graph: EdgeGraph, edges: Bool[Tensor, "edge"], **columns: Tensor) -> pd.DataFrame:
    frame = pd.DataFrame(graph.names(edges), columns=["source", "destination"])
    return frame.assign(**{name: values[edges].numpy() for name, values in columns.items()})


class _Graph(pydantic.BaseModel):
    n_layers: _Size
    n_heads: _Size
    n_kv_heads: _Size
    d_model: _Size
    parallel: bool
    has_mlps: bool


class _Scores(pydantic.BaseModel):
    method: str
    origin: storage.Origin | None
    found_on: list[str]
    dtype: Literal["float32", "float64"]
    values: list[pydantic.FiniteFloat | None]
    parts: dict[str, list[pydantic.FiniteFloat]] = {}


class _Circuit(pydantic.BaseModel):
    format: str
    version: int
    graph: _Graph
    dtype: Literal["bool", "float32", "float64"]
    edges: dict[str, pydantic.FiniteFloat]
    scores: _Scores | None


def save(path: PathLike, graph: EdgeGraph, mask: Tensor, scores: Mapping[str, Any] | None) -> None:
    mask = mask.detach().cpu()
    names = map("->".join, graph.names(mask != 0))
    content: dict[str, Any] = {
        "graph": dataclasses.asdict(graph),
        "dtype": _dtype(mask),
        "edges": dict(zip(names, storage.short(mask[mask != 0]), strict=True)),
        "scores": None,
    }
    if scores:
        pairs = zip(storage.short(scores["scores"]), scores["is_scored"].tolist(), strict=True)
        values = [score if is_scored else None for score, is_scored in pairs]
        content["scores"] = {**scores, "dtype": _dtype(scores["scores"]), "values": values}
        content["scores"] |= {"parts": {n: storage.short(x) for n, x in scores["parts"].items()}}
    stored = storage.checked("circuit", _Circuit, format=FORMAT, version=VERSION, **content)
    storage.save(path, stored)


def _dtype(x: Tensor) -> str:
    return {torch.bool: "bool", torch.float64: "float64"}.get(x.dtype, "float32")


def load(path: PathLike) -> tuple[EdgeGraph, Tensor, dict[str, Any] | None]:
    return storage.load(path, FORMAT, VERSION, _parts)


def _parts(data: Any) -> tuple[EdgeGraph, Tensor, dict[str, Any] | None]:
    stored = _Circuit.model_validate(data)
    graph = EdgeGraph(**dict(stored.graph))
    sources = 1 + graph.n_layers * (graph.n_heads + 1)
    if sources * graph.n_layers * (sum(graph.head_counts) + 1) > _MOST_CELLS:
        raise MechattrError(
            f"its model has too many heads: the limit is {_MOST_CELLS:,} sources times destinations"
        )
    if graph.n_heads % graph.n_kv_heads:
        raise MechattrError("its model has uneven groups of heads")
    kept = graph.chosen(stored.edges)
    mask = torch.zeros(len(kept), dtype=getattr(torch, stored.dtype))
    weights = [stored.edges["->".join(edge)] for edge in graph.names(kept)]
    mask[kept] = torch.tensor(weights, dtype=mask.dtype)
    if (scores := stored.scores) is None:
        return graph, mask, None
    for count in (len(scores.values), *map(len, scores.parts.values())):
        if count != len(mask):
            raise MechattrError(f"it has {count} scores for {len(mask)} edges")
    dtype = getattr(torch, scores.dtype)
    values = [value or 0 for value in scores.values]
    ranking = {
        "scores": torch.tensor(values, dtype=dtype),
        "parts": {name: torch.tensor(own, dtype=dtype) for name, own in scores.parts.items()},
        "is_scored": torch.tensor([value is not None for value in scores.values]),
        "method": scores.method,
        "origin": scores.origin and scores.origin.model_dump(),
        "found_on": tuple(scores.found_on),
    }
    return graph, mask, ranking


def write_mib(
    path: PathLike, graph: EdgeGraph, kept: Bool[Tensor, "edge"], scores: Float[Tensor, "edge"]
) -> None:
    edges, nodes = {}, {LOGITS}
    readers = [_ungrouped(graph, destination) for destination in range(len(graph.destinations))]
    shares = scores / torch.tensor(list(map(len, readers)))[graph.ends[:, 1]]
    written = storage.short(_cut_by_score(graph, kept, shares))
    listed = zip(graph.ends.tolist(), kept.tolist(), written, strict=True)
    for (source, destination), is_kept, score in listed:
        name, own = graph.sources[source], readers[destination]
        for reader in own:
            edges[f"{name}->{reader}"] = {"score": score, "in_graph": is_kept}
            if is_kept:
                nodes |= {name, reader.partition("<")[0]}
    cfg = {name: getattr(graph, name) for name in ("n_layers", "n_heads", "d_model")}
    every = itertools.chain(graph.sources, [LOGITS])
    content = {
        "cfg": cfg | {"parallel_attn_mlp": graph.parallel},
        "nodes": {name: {"in_graph": name in nodes} for name in every},
        "edges": edges,
    }
    storage.save(path, content)


def _cut_by_score(
    graph: EdgeGraph, kept: Bool[Tensor, "edge"], scores: Float[Tensor, "edge"]
) -> Float[Tensor, "edge"]:
    """MIB ignores the mask, and keeps the edges of highest score. Those must be this circuit."""
    if not kept.any():
        return scores
    for strengths in (scores.abs(), scores):
        above = strengths >= strengths[kept].min()
        if above.equal(kept) or graph.pruned(above).equal(kept):
            return scores
    scores = scores.where((scores != 0) | ~kept, torch.finfo(torch.float32).tiny)
    return scores.where(kept | (scores.abs() < scores[kept].abs().min()), 0)


def _ungrouped(graph: EdgeGraph, destination: int) -> list[str]:
    name = graph.destinations[destination]
    if not name.endswith(">"):
        return [name]
    heads = graph.feeds[destination].nonzero()[:, 0].tolist()
    return [graph.sources[head] + name[-3:] for head in heads]
