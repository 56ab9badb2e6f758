"""A circuit's own file, which `docs/formats.md` describes, and MIB's."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core import storage
from mechattr.core.edges import LOGITS, EdgeGraph
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike

FORMAT, VERSION = "mechattr.circuit", 1
_MOST_CELLS = 2**26
"""Sources times destinations. The tables of edges take about 1 GB then."""
_Size = Annotated[int, pydantic.Field(ge=1)]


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
    content = {
        "graph": dataclasses.asdict(graph),
        "dtype": _dtype(mask),
        "edges": dict(zip(names, storage.short(mask[mask != 0]), strict=True)),
        "scores": None,
    }
    if scores:
        pairs = zip(storage.short(scores["scores"]), scores["is_scored"].tolist(), strict=True)
        values = [score if is_scored else None for score, is_scored in pairs]
        content["scores"] = {**scores, "dtype": _dtype(scores["scores"]), "values": values}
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
    if len(scores.values) != len(mask):
        raise MechattrError(f"it has {len(scores.values)} scores for {len(mask)} edges")
    values = [value or 0 for value in scores.values]
    ranking = {
        "scores": torch.tensor(values, dtype=getattr(torch, scores.dtype)),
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
    listed = zip(graph.ends.tolist(), kept.tolist(), storage.short(scores), strict=True)
    for (source, destination), is_kept, score in listed:
        name, own = graph.sources[source], readers[destination]
        for reader in own:
            edges[f"{name}->{reader}"] = {"score": score / len(own), "in_graph": is_kept}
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


def _ungrouped(graph: EdgeGraph, destination: int) -> list[str]:
    name = graph.destinations[destination]
    if not name.endswith(">"):
        return [name]
    heads = graph.feeds[destination].nonzero()[:, 0].tolist()
    return [graph.sources[head] + name[-3:] for head in heads]
