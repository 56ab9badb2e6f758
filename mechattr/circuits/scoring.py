"""Methods that score every edge: `(model, examples) -> EdgeScores`.

For the gradient on an edge, no head has a copy of the stream. The ordinary gradients at q, k and v
are kept, and taken back through one layer's weights and norm at a time.
"""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit, EdgeScores
from mechattr.circuits.paths import PairOutputs, Written, aligned_pairs, drops, wiring_of
from mechattr.core.address import NamedPoint
from mechattr.core.edges import Destinations, EdgeGraph, Output, Stage, Wiring, in_pieces, mixed
from mechattr.core.edits import Edit, Intervention, Place, overwrite
from mechattr.core.example import Example, sequences_of
from mechattr.core.site import Site
from mechattr.core.sweeps import clean_run, together
from mechattr.core.units import aligned, prompt_spans, stretches
from mechattr.methods.patching import first_difference, to_patch
from mechattr.runtime.model import Examples, Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite, widen
from mechattr.support.settings import Settings, describe

MOST_PASSES = 2**21
"""Of `EdgePatching`: edges times examples."""


_WHOLE = ""
_LAST = {"the last token": 1, "the answer": 2}
_POINTS_AT_ONCE = 8
"""Of a path. Each keeps a copy of the stream for every layer until the edges are scored."""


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
        parts = self._totals(model, wiring, listed, chosen)
        parts = {name: total / len(listed) for name, total in parts.items()}
        scores, found_on = torch.stack([*parts.values()]).sum(dim=0), tuple(map(digest, listed))
        made_by = describe(self), model.origin(), found_on, listed[0]
        return EdgeScores(graph, scores, chosen, *made_by, {} if _WHOLE in parts else parts)

    def _chosen(self, graph: EdgeGraph) -> Bool[Tensor, "edge"]:
        return torch.ones(len(graph.ends), dtype=torch.bool)

    def _totals(
        self, model: Model, wiring: Wiring, examples: list[Example], chosen: Bool[Tensor, "edge"]
    ) -> dict[str, Tensor]:
        """Each edge's sum over the examples, in each part of their text."""
        patched = [to_patch(model, example, self.restore) for example in examples]
        total, points, parts = torch.zeros(()), self._points(), _Parts.of(patched)
        # The gaps, the path's streams and the readers take as much room as the graph.
        for attempt in model.batches(examples, "backward", copies=2):
            with attempt as rows:
                slopes = edge_slopes(model, wiring, [patched[row] for row in rows], points, parts)
                total = total + slopes[:, wiring.graph.is_edge]
        return dict(zip(parts.labels, -total if self.restore else total, strict=True))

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

    def _totals(
        self, model: Model, wiring: Wiring, examples: list[Example], chosen: Bool[Tensor, "edge"]
    ) -> dict[str, Tensor]:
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
        order = torch.cat([*by_stage.values()])
        return {_WHOLE: total.new_zeros(len(chosen)).index_put((order,), total)}


@dataclass(frozen=True)
class _Parts:
    """The spans that all the examples have, the text between, and the last token (Haklay et al.,
    arXiv 2502.04577). Without such spans, or if they overlap, the text is one part."""

    names: set[str]
    labels: list[str]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "_Parts":
        parts = cls(set.intersection(*(set(prompt_spans(one)) for one in examples)), [])
        try:
            each = [dict.fromkeys(parts.by_position(one)) for one in sequences_of(examples)[0]]
        except MechattrError:
            return cls(set(), [_WHOLE])
        found = dict.fromkeys(label for own in sorted(each, key=len)[::-1] for label in own)
        return cls(parts.names, sorted(found, key=lambda one: _LAST.get(one, 0)))

    def by_position(self, example: Example) -> list[str]:
        if not self.names:
            return [_WHOLE] * (len(example.tokens) - 1)
        labels = ["the answer"] * (len(example.tokens) - 1)
        for (where, name), (first, stop) in stretches(example, self.names).items():
            label = name if where == "in" else f"after {name}" if name else "the start"
            labels[first:stop] = [label] * (stop - first)
            if where == "after" and first < stop == example.n_prompt:
                labels[stop - 1] = "the last token"
        return labels

    def cells(self, sequences: Sequence[Example], width: int) -> list[Any]:
        """For each part, its indices among [row, pos] flattened. Padding has no gradient."""
        if not self.names:
            return [slice(None)]
        owners = torch.zeros(len(sequences), width, dtype=torch.long)
        for row, sequence in zip(owners, sequences, strict=True):
            own = [self.labels.index(label) for label in self.by_position(sequence)[:width]]
            row[: len(own)] = torch.tensor(own)
        return [(owners.flatten() == part).nonzero()[:, 0] for part in range(len(self.labels))]


def _each_edge(
    graph: EdgeGraph, by_stage: dict[int, Tensor], pair: PairOutputs
) -> list[Intervention]:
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


def edge_slopes(
    model: Model,
    wiring: Wiring,
    examples: Sequence[Example],
    points: Sequence[float] | None,
    parts: _Parts,
) -> Float[Tensor, "part source destination"]:
    """Each source's gap times each destination's gradient, summed over one batch of examples.

    The gradient is that of the clean run, or the mean over `points` of the line from the
    counterfactual's input (0) to the example's (1).
    """
    sequences = sequences_of(examples)[0]
    gaps = _gaps(model, wiring, sequences)
    cells = parts.cells(sequences, gaps[0].x.shape[1])
    clean = None if points is None else model.run(together(map(clean_run, examples)))
    points, graph = points or [1.0], wiring.graph
    total = gaps[0].x.new_zeros(len(cells), *graph.is_edge.shape)
    for first in range(0, len(points), _POINTS_AT_ONCE):
        readers = [_Readers(wiring, stage) for stage in graph.stages]
        for point in points[first : first + _POINTS_AT_ONCE]:
            edits = [_shifted((point - 1) * gap) for gap in gaps[0].total()[: len(examples)]]
            _add_pass(model, examples, edits, clean, readers)
        total += _products(gaps, readers, cells).to(total)
    return finite(total / len(points)).cpu()


def _products(
    gaps: Sequence[Output], readers: Sequence["_Readers"], cells: Sequence[Any]
) -> Float[Tensor, "part source destination"]:
    """The graphs are gone by now, so there is room for every source at the stream's width."""
    graph, like = readers[0].wiring.graph, gaps[0].x
    total = like.new_zeros(len(cells), *graph.is_edge.shape)
    every, size = torch.ones(len(graph.sources), dtype=torch.bool), sum(graph.head_counts)
    parts = ([gap.holding(gap.x.flatten(0, 1)[own][None]) for gap in gaps] for own in cells)
    written = [list(in_pieces(part, every, size, like)) for part in parts]
    for one in readers:
        gradients, stage = one.gradients().flatten(1, 2).to(like), one.stage
        for slopes, pieces, own in zip(total, written, cells, strict=True):
            columns = gradients[:, own].flatten(1).T
            for (first, *_), piece in pieces:
                if len(rows := piece[: max(0, stage.n_sources - first)]):
                    slopes[first : first + len(rows), stage.columns] = rows.flatten(1) @ columns
    return total


def _gaps(model: Model, wiring: Wiring, sequences: Sequence[Example]) -> list[Output]:
    """Each source's output less its counterfactual's, at the positions that a trace feeds."""
    width, rows = max(map(model.stop, sequences)), torch.arange(len(sequences))

    def padded(each: list[Tensor]) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(each, batch_first=True)[:, :width]

    own = padded([torch.arange(model.stop(sequence)) for sequence in sequences])
    theirs = padded([aligned(sequence)[: model.stop(sequence)] for sequence in sequences])
    clean = Written.of(model, wiring, sequences).at(rows, own)
    corrupted = Written.of(model, wiring, [one.swapped() for one in sequences]).at(rows, theirs)
    return clean.gaps(model, corrupted)


def _shifted(shift: Float[Tensor, "pos d_model"]) -> Intervention:
    def values(place: Place) -> list[Tensor]:
        return [shift[None, place.positions]]

    return Intervention((Edit("path", Site("resid_pre", 0), _add, values, variants=1),))


def _add(x: Tensor, hook: NamedPoint, shift: Tensor) -> Tensor:
    return x + shift


def _add_pass(
    model: Model,
    examples: Sequence[Example],
    edits: Sequence[Intervention],
    clean: Sequence[Tensor | None] | None,
    readers: Sequence["_Readers"],
) -> None:
    names = [name for one in readers for name in one.stage.inputs]
    streams = {one.stage.stream for one in readers}
    run = model.trace(examples, names, edits=edits, watch=streams, clean=clean)
    found = iter(run.of_sequences())
    for one in readers:
        own = list(itertools.islice(found, len(one.stage.inputs)))
        inputs = [widen(run.taps[name].detach()) for name in one.stage.inputs]
        one.add(widen(run.watched[one.stage.stream]), inputs, own)


@dataclass
class _Readers:
    """The gradient at each destination of a stage, before its norm, summed over some passes.

    With n the normed stream, s its scale and a = gain * (g W^T), that is s (C(a) - n mean(n a)),
    where C centres. The first term is linear in s g, so the passes share one product with W.
    """

    wiring: Wiring
    stage: Stage
    scaled: list[Tensor] = field(default_factory=list)
    units: list[Tensor] = field(default_factory=list)
    radial: list[Tensor] = field(default_factory=list)
    """For each pass, s mean(n a) as [row, pos, destination]."""
    biases: list[Tensor] = field(default_factory=list)
    """What each input is where n is 0. The rest of it is gain * n W, as mean(n a) needs."""

    def add(
        self, stream: Float[Tensor, "row pos d_model"], inputs: list[Tensor], slopes: list[Tensor]
    ) -> None:
        """One pass's activations at the stage's inputs, and the gradients there."""
        norm, scale = self.wiring.norm(self.stage), stream.new_ones(())
        # The gradient at the logits is taken before the norm already.
        if self.stage.kind != "logits" and norm.eps is not None:
            unit, scale = norm.unit(stream)
            if not self.biases:
                first = self.wiring.read(self.stage, norm(stream[:1, None, :1]))
                self.biases = [x[:1, :1] - own for x, own in zip(inputs, first, strict=True)]
            products = [
                torch.linalg.vecdot(g, x - bias).view(*unit.shape[:2], -1)
                for g, x, bias in zip(slopes, inputs, self.biases, strict=True)
            ]
            self.radial.append(torch.cat(products, dim=2) * (scale / unit.shape[-1]))
            self.units.append(unit)
            scale = scale[..., None] if self.stage.kind == "attention" else scale
        self.scaled = self.scaled or [torch.zeros_like(slope) for slope in slopes]
        for total, slope in zip(self.scaled, slopes, strict=True):
            total.addcmul_(slope, scale)

    def gradients(self) -> Float[Tensor, "destination row pos d_model"]:
        if self.stage.kind == "logits":
            return self.scaled[0][None]
        norm, cells = self.wiring.norm(self.stage), self.scaled[0].shape[:2]
        gain = norm.gain.to(self.scaled[0])
        if self.stage.kind == "attention":
            # The gain and the centring are cheaper on the weights than on their product.
            weights = torch.cat([w.mT for w in self.wiring.blocks[self.stage.layer].w_qkv])
            by_head = torch.cat(self.scaled, dim=2).flatten(0, 1).transpose(0, 1)
            found = by_head @ norm.centred(weights * gain)
        else:
            found = norm.centred(self.scaled[0] * gain).flatten(0, 1)[None]
        for radial, unit in zip(self.radial, self.units, strict=True):
            found.addcmul_(radial.flatten(0, 1).T[..., None], unit.flatten(0, 1), value=-1)
        return found.unflatten(1, cells)
