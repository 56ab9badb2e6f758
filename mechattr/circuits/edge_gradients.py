"""What every source writes in an example and in its counterfactual, and the gradient on each edge.

No head has a copy of the stream. The ordinary gradients at q, k and v are kept, and taken back
through one layer's weights and norm at a time.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.circuits.pairs import Written
from mechattr.core.address import NamedPoint
from mechattr.core.alignment import aligned
from mechattr.core.edges import Stage
from mechattr.core.example import Example, sequences_of
from mechattr.core.intervention import Edit, Intervention, Place
from mechattr.core.site import Site
from mechattr.core.sweeps import clean_run, together
from mechattr.core.wiring import Output, Wiring, in_pieces
from mechattr.runtime.model import Model
from mechattr.support.numerics import finite, widen

_POINTS_AT_ONCE = 8
"""Of a path. Each keeps a copy of the stream for every layer until the edges are scored."""


def edge_slopes(
    model: Model, wiring: Wiring, examples: Sequence[Example], points: Sequence[float] | None
) -> Float[Tensor, "source destination"]:
    """Each source's gap times each destination's gradient, summed over one batch of examples.

    The gradient is that of the clean run, or the mean over `points` of the line from the
    counterfactual's input (0) to the example's (1).
    """
    gaps = _gaps(model, wiring, sequences_of(examples)[0])
    clean = None if points is None else model.run(together(map(clean_run, examples)))
    points, graph = points or [1.0], wiring.graph
    total = gaps[0].x.new_zeros(graph.is_edge.shape)
    for first in range(0, len(points), _POINTS_AT_ONCE):
        readers = [_Readers(wiring, stage) for stage in graph.stages]
        for point in points[first : first + _POINTS_AT_ONCE]:
            edits = [_shifted((point - 1) * gap) for gap in gaps[0].total()[: len(examples)]]
            _add_pass(model, examples, edits, clean, readers)
        for one in readers:
            gradients, stage = one.gradients(), one.stage
            wanted = graph.is_edge[:, stage.destinations.start]
            for sources, written in in_pieces(gaps, wanted, sum(graph.head_counts), gradients):
                slopes = written.flatten(1) @ gradients.flatten(1).T
                total[sources, stage.columns] += slopes.to(total)
    return finite(total / len(points)).cpu()


def _gaps(model: Model, wiring: Wiring, sequences: Sequence[Example]) -> list[Output]:
    """At the positions that a traced batch feeds. Its padding has no gradient."""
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
        one.add(widen(run.watched[one.stage.stream]), own)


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

    def add(self, stream: Float[Tensor, "row pos d_model"], gradients: list[Tensor]) -> None:
        norm = self.wiring.norm(self.stage)
        if self.stage.kind != "logits":  # Whose gradient is taken before the norm already.
            unit, scale = norm.unit(stream)
            scale = scale[..., None] if self.stage.kind == "attention" else scale
            gradients = [gradient * scale for gradient in gradients]
            if norm.eps is not None:
                read = self.wiring.read(self.stage, norm(stream)[:, None])
                products = [(g * x).sum(dim=-1) for g, x in zip(gradients, read, strict=True)]
                radial = torch.cat([x.view(*unit.shape[:2], -1) for x in products], dim=2)
                self.radial.append(radial / unit.shape[-1])
                self.units.append(unit)
        if self.scaled:
            gradients = [new + old for new, old in zip(gradients, self.scaled, strict=True)]
        self.scaled = gradients

    def gradients(self) -> Float[Tensor, "destination row pos d_model"]:
        norm, found = self.wiring.norm(self.stage), self.scaled[0][None]
        if self.stage.kind == "logits":
            return found
        if self.stage.kind == "attention":
            pairs = zip(self.scaled, self.wiring.blocks[self.stage.layer].w_qkv, strict=True)
            found = torch.cat([torch.einsum("rphk,hdk->hrpd", g, w.to(g)) for g, w in pairs])
        found = norm.centred(found * norm.gain.to(found))
        if self.units:
            radial, units = torch.stack(self.radial), torch.stack(self.units)
            found -= torch.einsum("srpv,srpd->vrpd", radial, units)
        return found
