"""Path patching: some edges carry the counterfactual, and everything after them is recomputed.

`drops` runs such sweeps on pairs of prompts, for the methods that score edges too.
"""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.edges import (
    LOGITS,
    Destinations,
    EdgeGraph,
    Output,
    Wiring,
    mixed,
    require_additive,
)
from mechattr.core.edits import Edit, Intervention, Place, overwrite
from mechattr.core.example import Example, sequences_of
from mechattr.core.grid import Grid, label
from mechattr.core.readouts import Readout
from mechattr.core.site import Site, Sites, as_sites, hook_name, one_site
from mechattr.core.sweeps import ALL, Pending, Sweep, contrast, pending, together, totals
from mechattr.core.units import aligned
from mechattr.interventions.edits import on_the_prompt, source_positions
from mechattr.methods.patching import (
    Axes,
    GridCells,
    checked,
    chosen_axes,
    first_difference,
    mean_grid,
    named,
    to_patch,
)
from mechattr.runtime.checks import check, require_model
from mechattr.runtime.model import Examples, Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite
from mechattr.text.targets import with_spans

_OF_HEADS, _OF_MLPS = ("z", "result", "attn_out"), ("pre", "post", "mlp_out")


Unequal = Literal["refuse", "align", "skip"]


def path_patching(
    model: Model,
    examples: Examples,
    senders: Sites = "z",
    receivers: Sites = LOGITS,
    axes: Axes = None,
    *,
    restore: bool = False,
) -> Grid:
    """The fall of the score when one sender's direct edges to the receivers are corrupted.

    Only the receivers read the sender's counterfactual output: no head or MLP in between does.
    All that follows them is recomputed (Wang et al., arXiv 2211.00593; Goldowsky-Dill et al.,
    arXiv 2304.05969). A sender that comes after every receiver scores 0.

    `senders` is a site at "z", "attn_out", "mlp_out" or "embed", swept over `axes`: by default
    layer and head. A list of sites gives one axis, "site". `receivers` are patched together: sites
    at "q", "k" or "v"; at "z" for all three; at "pre" for an MLP's input; or "logits". With
    `restore` it is the rise of the counterfactual's score when those edges are clean.
    """
    wiring, layout = wiring_of(model), model.layout
    if isinstance(senders, Site | str):
        site = one_site(senders)
        site.require_whole_width("Path patching")
        usual = ["head"] if site.has_heads else []
        swept = [axes] if isinstance(axes, str) else list(axes or usual)
        chosen_axes(model, [], site, swept, besides="feature")
        cells = GridCells.of(model, examples, on_the_prompt(site), ["layer", *swept])
        listed, entries, sent = cells.examples, cells.axes, _each_cell(site, cells)
    else:
        if axes:
            raise MechattrError("A list of senders is one axis. Give one site, or no `axes`.")
        given = [one_site(one) for one in as_sites(senders)]
        sent = [one.in_layer(layer) for one in given for layer in one.names(layout)]
        listed, entries, site = checked(model, examples), {"site": sent}, given[0]
    paths = _Paths.of(model, wiring.graph, sent, _receivers(model, wiring.graph, receivers))
    for example, one in itertools.product(listed, paths.by_positions):
        _pairing(one, example)
    each = torch.stack(in_order(dict(drops(model, wiring, listed, restore, paths.edits))))
    filled = each.new_zeros(len(listed), len(sent))
    filled[:, [cell for cells in paths.by_positions.values() for cell in cells]] = each
    shape = [len(own) for own in entries.values()]
    method = f"{named('path patching', restore)} (to {_names(receivers)})"
    return mean_grid(model, listed, filled.view(-1, *shape), entries, site, method)


def _each_cell(site: Site, cells: GridCells) -> list[Site]:
    sites = []
    for entries in itertools.product(*cells.axes.values()):
        cell = dict(zip(cells.axes, entries, strict=True))
        layer = None if site.kind == "embed" else cell["layer"]
        positions = cell.get("pos", cell.get("span", site.positions))
        if "pos" in cell and site.positions is not None and not isinstance(site.positions, str):
            # One that is counted from the end stays so, for a counterfactual of another length.
            from_end = cell["pos"] - cells.examples[0].n_prompt
            positions = from_end if from_end in site.positions else positions
        sites.append(Site(site.kind, layer, cell.get("head", site.heads), positions))
    return sites


def sources_at(model: Model, graph: EdgeGraph, site: Site) -> list[int]:
    """The numbers of the sources whose outputs make up the site."""
    layout = model.layout
    site.require_whole_width("An edge")
    if site.kind == "embed" or (site.kind == "resid_pre" and site.layers == (0,)):
        return [0]
    if site.kind not in (*_OF_HEADS, "mlp_out"):
        raise MechattrError(
            f"{site.kind!r} is not written to the stream. A sender is at 'z', 'attn_out', "
            "'mlp_out' or 'embed'."
        )
    kind = "mlp_out" if site.kind == "mlp_out" else "z"
    units = [0] if kind == "mlp_out" else site.head_indices(layout)
    layers = Site(kind, site.layers).names(layout)
    return [graph.source_points[hook_name(kind, n)] + unit for n in layers for unit in units]


@dataclass(frozen=True)
class _Receiver:
    destinations: list[int]
    site: Site
    """For its positions."""


def _listed(receivers: Sites) -> list[Site | str]:
    is_several = isinstance(receivers, Iterable) and not isinstance(receivers, str)
    return list(receivers) if is_several else [receivers]  # type: ignore[arg-type, list-item]


def _names(receivers: Sites) -> str:
    return ", ".join(str(label(receiver)) for receiver in _listed(receivers))


def _receivers(model: Model, graph: EdgeGraph, receivers: Sites) -> list[_Receiver]:
    found, layout = [], model.layout
    numbers = {name: number for number, name in enumerate(graph.destinations)}
    for given in _listed(receivers):
        if isinstance(given, str) and given in numbers:
            found.append(_Receiver([numbers[given]], Site("embed")))
            continue
        site = one_site(given)
        site.require_whole_width("An edge")
        layers = list(site.names(layout))
        if site.kind in ("q", "k", "v"):
            heads = site.head_indices(layout)
            own = [numbers[f"a{layer}.h{head}<{site.kind}>"] for layer in layers for head in heads]
        elif site.kind in _OF_HEADS:
            own = graph.feeds[:, sources_at(model, graph, site)].any(dim=1).nonzero()[:, 0].tolist()
        elif site.kind in _OF_MLPS:
            own = [numbers[f"m{layer}"] for layer in layers]
        elif site.kind == "resid_post" and layers == [graph.n_layers - 1]:
            own = [numbers[LOGITS]]
        else:
            raise MechattrError(
                f"{site} reads no edges. A receiver is at 'q', 'k' or 'v'; at 'z' for all three; "
                "at 'pre' for an MLP; or is 'logits'."
            )
        found.append(_Receiver(own, site))
    return found


def _pairing(site: Site, example: Example) -> tuple[Tensor, Tensor]:
    """The positions that send, and those of the counterfactual that they take their values from."""
    if site.positions is None:
        return torch.arange(len(example.tokens)), aligned(example)
    own = site.position_indices(example)
    if own[-1] >= example.n_prompt:
        return own, aligned(example)[own]
    return own, source_positions(site, example)


@dataclass(frozen=True)
class Written:
    """Each source's output in a batch of sequences, and their final stream."""

    outputs: list[Output]
    stream: Float[Tensor, "row pos d_model"]

    @classmethod
    def of(cls, model: Model, wiring: Wiring, sequences: Sequence[Example]) -> "Written":
        last, points = wiring.graph.stages[-1].stream, wiring.graph.source_points
        seen = model.record(list(sequences), [*points, last])
        return cls([wiring.output(name, seen[name]) for name in points], finite(seen[last]))

    def at(self, rows: Int[Tensor, "row"], positions: Int[Tensor, "row pos"]) -> "Written":
        cells = rows[:, None], positions
        return Written([one.holding(one.x[cells]) for one in self.outputs], self.stream[cells])

    def gaps(self, model: Model, other: "Written") -> list[Output]:
        """Its outputs less the other's."""
        pairs = zip(self.outputs, other.outputs, strict=True)
        gaps = [own.holding(own.x - theirs.x) for own, theirs in pairs]
        if model.intervention.edits or model.has_user_hooks():
            total = torch.stack([gap.total().to(self.stream.device) for gap in gaps]).sum(dim=0)
            require_additive(total, self.stream, other.stream)
        return gaps


@dataclass(frozen=True)
class PairOutputs:
    """What every source writes in one sequence, and in its counterfactual."""

    model: Model
    sequence: Example
    clean: Written
    corrupted: Written
    row: int

    def gaps(self, own: Int[Tensor, "pos"], theirs: Int[Tensor, "pos"]) -> list[Output]:
        """The counterfactual's outputs at `theirs`, less the sequence's at `own`."""
        row = torch.tensor([self.row])
        return self.corrupted.at(row, theirs[None]).gaps(self.model, self.clean.at(row, own[None]))


@dataclass(frozen=True)
class _Paths:
    model: Model
    graph: EdgeGraph
    senders: Bool[Tensor, "cell source"]
    receivers: list[_Receiver]
    stages: tuple[int, ...]
    by_positions: dict[Site, list[int]]
    """The cells that reach a receiver, by where they send."""

    @classmethod
    def of(
        cls, model: Model, graph: EdgeGraph, sent: Sequence[Site], receivers: list[_Receiver]
    ) -> "_Paths":
        senders = torch.zeros(len(sent), len(graph.sources), dtype=torch.bool)
        ends = sorted({end for receiver in receivers for end in receiver.destinations})
        reaches, by_positions = graph.is_edge[:, ends].any(dim=1), dict[Site, list[int]]()
        for cell, site in enumerate(sent):
            senders[cell, sources_at(model, graph, site)] = True
            if (senders[cell] & reaches).any():
                by_positions.setdefault(Site("embed", positions=site.positions), []).append(cell)
        if not by_positions:
            raise MechattrError(
                "No sender comes before a receiver, so there is no path. Choose senders in lower "
                "layers."
            )
        stages = [n for n, stage in enumerate(graph.stages) if set(stage.destinations) & set(ends)]
        return cls(model, graph, senders, receivers, tuple(stages), by_positions)

    def edits(self, pair: PairOutputs) -> list[Intervention]:
        return [self._edit(pair, site, cells) for site, cells in self.by_positions.items()]

    def _edit(self, pair: PairOutputs, site: Site, cells: list[int]) -> Intervention:
        sequence, graph = pair.sequence, self.graph
        own, theirs = _pairing(site, sequence)
        is_fed = own < self.model.stop(sequence)
        site.require_seen(sequence)
        own, theirs = own[is_fed], theirs[is_fed]
        gaps, senders = pair.gaps(own, theirs), self.senders[cells]
        sends = torch.isin(torch.arange(len(sequence.tokens)), own)
        who = torch.zeros(len(sequence.tokens), len(graph.destinations), dtype=torch.bool)
        for receiver in self.receivers:
            who[receiver.site.position_indices(sequence)[:, None], receiver.destinations] = True
        who &= sends[:, None]
        if not who.any():
            raise MechattrError(
                "The senders and the receivers share no position, and an edge stays at its own. To "
                "reach a later position, send to a head's 'k' or 'v' where the sender is."
            )

        def values(place: Place) -> list[Tensor]:
            stage = graph.stages[place.layer]
            weights = senders[place.variants] & graph.is_edge[:, stage.destinations.start]
            ranks = torch.searchsorted(own, place.positions).clamp(max=len(own) - 1)
            here = [gap.holding(gap.x[:, ranks]) for gap in gaps]
            return [mixed(here, weights.float()), who[None, place.positions, stage.columns]]

        start = int(who.any(dim=1).nonzero()[0])
        if own.equal(theirs):
            start = max(start, first_difference(self.model, sequence))
        if self.stages == (len(graph.stages) - 1,):
            start = max(start, sequence.n_prompt - 1)
        address, starts = Destinations(graph, self.stages), torch.tensor([start])
        edit = Edit("path", address, overwrite, values, variants=len(cells), starts=starts)
        return Intervention((edit,))


def wiring_of(model: Model) -> Wiring:
    require_model(model)
    if model.has_circuit:
        raise MechattrError(
            "This view runs a circuit already, so its edges are not the model's. Use the model "
            "without it; to score a circuit's own edges, use ma.EdgePatching(edges=circuit)."
        )
    return model.wiring()


def aligned_pairs(model: Model, examples: Examples) -> list[Example]:
    """Raises, before any pass, for a pair that cannot be run."""
    listed = checked(model, examples)
    for example in listed:
        aligned(example)
        check(model, swapped := example.swapped())
        if swapped.tokens.equal(example.tokens):
            raise MechattrError(
                f"{example.prompt!r} is its own counterfactual, so no edge can matter. Change the "
                "words that the answer rests on, or leave this pair out."
            )
    return listed


def drops(
    model: Model,
    wiring: Wiring,
    examples: Sequence[Example],
    restore: bool,
    edits_for: Callable[[PairOutputs], list[Intervention]],
) -> Iterator[tuple[int, Tensor]]:
    """Each example's index, and the fall of its score under every variant of its edits.

    With `restore`, the rise of its counterfactual's.
    """

    def of_batch(indices: Sequence[int]) -> list[Tensor]:
        batch = [to_patch(model, examples[index], restore) for index in indices]
        sequences, owners = sequences_of(batch)
        clean = Written.of(model, wiring, sequences)
        corrupted = Written.of(model, wiring, [sequence.swapped() for sequence in sequences])

        def effects(index: int) -> Pending[Tensor]:
            rows = [row for row, owner in enumerate(owners) if owner == index]
            edits = [
                edits_for(PairOutputs(model, sequences[row], clean, corrupted, row)) for row in rows
            ]
            scores = [_scores(batch[index], *both) for both in zip(*edits, strict=True)]
            found = together([totals(batch[index]), *scores])
            return found.then(lambda values: values[0] - torch.cat(values[1:]))

        found = model.run_each(map(effects, range(len(batch))))
        return [(-drop if restore else drop).cpu() for drop in found]

    for attempt in model.batches(examples, "kept", copies=2):
        with attempt as rows:
            yield from zip(rows, of_batch(rows), strict=True)


def _scores(
    example: Example, own: Intervention, foil: Intervention | None = None
) -> Pending[Tensor]:
    """A whole foil is another sequence, with gaps of its own."""

    def of(sequence: Example, targets: slice) -> Pending[Tensor]:
        is_foil = foil is not None and sequence.whole is not sequence
        return pending(Sweep(sequence, foil if foil and is_foil else own, targets=targets))

    return contrast(example, ALL, of).then(example.total)


def pairs_of(
    model: Model, rows: list[dict[str, Any]], readout: Readout | None, unequal: Unequal
) -> list[Example]:
    """With "skip", pairs of unequal length are left out, and the caller says how many."""
    pairs = []
    for number, example in enumerate(model.examples(row | {"readout": readout} for row in rows)):
        if example.n_prompt == example.counterfactual.n_prompt:
            pairs.append(example)
        elif unequal == "align":
            pairs.append(_aligned(example))
        elif unequal == "refuse":
            other = example.counterfactual
            raise MechattrError(
                f"Row {number}: {example.prompt!r} has {example.n_prompt} tokens, but its "
                f"counterfactual {other.text!r} has {other.n_prompt}. Give --unequal skip to leave "
                "such pairs out, or --unequal align to align what differs at its end."
            )
    return pairs


def _aligned(example: Example) -> Example:
    """Align a pair by one span, from the first token that differs to the last."""
    other = example.counterfactual
    own, theirs = example.tokens[: example.n_prompt].tolist(), other.tokens.tolist()
    shortest = min(len(own), len(theirs))
    first = min(len(os.path.commonprefix([own, theirs])), shortest - 1)
    tail = min(len(os.path.commonprefix([own[::-1], theirs[::-1]])), shortest - first - 1)
    other = with_spans(other, {"difference": range(first, len(theirs) - tail)})
    example = with_spans(example, {"difference": range(first, len(own) - tail)})
    return dataclasses.replace(example, counterfactual=other)
