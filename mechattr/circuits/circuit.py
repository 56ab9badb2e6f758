"""A circuit: the edges that are kept. It is an intervention, and a value that can be stored."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits import formats
from mechattr.core.edges import EdgeGraph, Edges
from mechattr.core.example import Example
from mechattr.core.intervention import Edit, Intervention, Place, overwrite
from mechattr.core.site import Site
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.display import Drawn
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike
from mechattr.support.seeds import stream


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
        formats.save(path, self.graph, self.mask, scores)

    @classmethod
    def load(cls, path: PathLike) -> "Circuit":
        """It needs no model."""
        graph, mask, scores = formats.load(path)
        return cls(graph, mask, None if scores is None else EdgeScores(graph, **scores))

    def write_mib(self, path: PathLike) -> None:
        """The JSON that MIB's circuit track and the EAP-IG library read (arXiv 2504.13151).

        They give each query head its own keys and values, so a key-value head's edge is written
        for each of its queries, with an equal share of its score.
        """
        if ((self.mask != 0) & (self.mask != 1)).any() or not self.graph.has_mlps:
            raise MechattrError(
                "MIB's format holds neither a soft mask nor a model without MLPs. Round the mask, "
                "as in circuit.with_mask(circuit.mask > 0.5), or use circuit.save."
            )
        scores = self.is_kept.float() if self.scores is None else self.scores.scores
        formats.write_mib(path, self.graph, self.is_kept, scores)


def _frame(graph: EdgeGraph, edges: Bool[Tensor, "edge"], **columns: Tensor) -> pd.DataFrame:
    frame = pd.DataFrame(graph.names(edges), columns=["source", "destination"])
    return frame.assign(**{name: values[edges].numpy() for name, values in columns.items()})
