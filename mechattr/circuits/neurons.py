"""An attribution graph on the model's own neurons (Arora et al., arXiv 2601.22594).

Going back, every norm's scale, attention pattern and activation's slope is held, so the model is
linear. Then:

1. One backward pass scores every neuron at every position, and the strongest are kept.
2. With the gradient stopped at each MLP, a backward pass for each kept neuron gives its edges.
3. The kept neurons are removed in the real model, beside random ones.
"""

import collections
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.circuits.neuron_graph import COLUMNS, NeuronGraph, NeuronTest
from mechattr.core.edits import NO_EDITS, Capability, Intervention
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.interventions.ablation import ablate
from mechattr.interventions.edits import patch
from mechattr.interventions.rules import LinearPass
from mechattr.lenses.lens import promoted_by_neurons
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.batches import slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import differentiable, finite, stream, widen
from mechattr.text import prompts

MOST_WEIGHTS = 2**27
"""Sources times destinations."""
_RANDOM_SETS = 5
_USUAL_LENGTH = 8
_TOKENS_ON_A_CPU = 320
"""In the pass that every batch of edges goes back through. More would not repay running it."""

ByNeuron = Float[Tensor, "layer pos neuron"]
Cells = Int[Tensor, "node 3"]
"""Each neuron's layer, position and index."""


def neuron_graph(
    model: Model, example: Example, nodes: int = defaults.NEURONS, *, seed: int = 0
) -> NeuronGraph:
    """From the tokens, through the `nodes` neurons that count most, to `model.score(example)`.

    A neuron that is much the same on the counterfactual, or with none on unrelated text, is passed
    over. The test patches the kept ones from the counterfactual, or with none sets them to 0.
    `seed` draws the random neurons that they are compared with.
    """
    _require_graph(model, example, nodes)
    whole = LinearPass.of(model, example)
    gradients = whole.back(whole.scores)
    activations = torch.stack([widen(x[0].detach()).cpu() for x in whole.outputs])
    totals = finite(torch.stack([x[0].cpu() for x in gradients[1:]]))
    embedded = (gradients[0] * whole.embedded.detach())[0].sum(dim=1).cpu()
    value = float(whole.scores.detach())
    del whole, gradients

    is_patched = _has_aligned_counterfactual(example)
    changes = activations - _usual(model, example, is_patched, activations)
    strengths = torch.minimum((activations * totals).abs(), (changes * totals).abs())
    best = strengths.flatten().topk(min(nodes, strengths.numel())).indices.sort().values
    cells = torch.stack(torch.unravel_index(best, strengths.shape), dim=1)
    is_kept = torch.zeros_like(strengths, dtype=torch.bool).index_put(
        tuple(cells.T), torch.tensor(True)
    )

    incoming = _incoming(model, example, cells, totals * ~is_kept)
    scores = activations * totals
    errors = (scores * ~is_kept).sum(dim=2).flatten()
    own = _Nodes(example, cells, activations.shape[0], activations.shape[1])
    frame, weights = own.joined(
        activations[is_kept], torch.cat([embedded, scores[is_kept], errors]), incoming, value
    )
    signed = (changes if is_patched else activations) * totals
    test = _tested(model, example, cells, signed[is_kept], is_patched, seed)
    signs = activations[is_kept].sign()
    promoted = promoted_by_neurons(model, cells[:, 0], cells[:, 2], signs)
    frame["promotes"] = [()] * len(frame)
    frame.loc[frame.kind == "neuron", "promotes"] = pd.Series(promoted, own.neurons, object)
    return NeuronGraph(example, frame, weights, test, model.origin())


def _require_graph(model: Model, example: Example, nodes: int) -> None:
    check(model, example)
    if not model.processor.continues_the_prompt:
        raise MechattrError("A neuron graph needs a causal language model. Use a method's `grid`.")
    if reason := model.lacks(Capability.NEURONS):
        raise MechattrError(f"This model has no neurons, as {reason}. Use ma.EAPIG on it.")
    if example.whole_foil:
        raise MechattrError(
            "This foil has tokens of its own to be read after, which one graph cannot hold. Give "
            "the first token at which it differs from the target."
        )
    if not (isinstance(nodes, int) and nodes >= 1):
        raise MechattrError(f"`nodes` is a number of neurons, from 1 up, not {nodes!r}.")
    places = model.stop(example) * (1 + model.layout.n_layers)
    kept = min(nodes, places * model.layout.d_mlp)
    if (kept + places) * kept > MOST_WEIGHTS:
        raise MechattrError(
            f"{kept:,} neurons on this text would have over {MOST_WEIGHTS:,} edges. Lower `nodes`."
        )


def _has_aligned_counterfactual(example: Example) -> bool:
    other = example.counterfactual
    if other is not None and other.n_prompt != example.n_prompt:
        raise MechattrError(
            f"{example.prompt!r} has {example.n_prompt} tokens, but its counterfactual has "
            f"{other.n_prompt}. Choose words with as many tokens, or leave it out."
        )
    return other is not None


def _usual(model: Model, example: Example, is_patched: bool, like: ByNeuron) -> ByNeuron:
    """Some neurons fire hugely on every text, above all at its first position."""
    if is_patched:
        return widen(model.read(example.swapped(), "post"))[:, : like.shape[1]]
    ((_, found),) = model.with_edits(NO_EDITS).read_each(
        [prompts.fixed_ids(model.processor, _USUAL_LENGTH)], Site("post")
    )
    later = widen(found[:, 1:]).median(dim=1, keepdim=True).values
    return torch.cat([widen(found[:, :1]), later.expand(-1, like.shape[1] - 1, -1)], dim=1)


def _incoming(
    model: Model, example: Example, cells: Cells, dropped: ByNeuron
) -> Float[Tensor, "destination source"]:
    """Into each kept neuron, the score, and last the `dropped` neurons at their own gradients."""
    length, count = dropped.shape[1], len(cells) + 2
    size = model.rows_at_once(length, len(example.targets), "backward")
    size = size if model.device.type != "cpu" else min(size, max(1, _TOKENS_ON_A_CPU // length))
    stopped, found = None, []
    for attempt in slices(count, min(size, count), "edges"):
        with attempt as some:
            rows = some.stop - some.start
            if stopped is None:
                stopped = LinearPass.of(model, example, rows, stops=True)
            found.append(_edges(stopped, cells, dropped, range(some.start, some.stop)))
        stopped = None if attempt.ran_out else stopped
    return finite(torch.cat(found))


@differentiable()
def _edges(stopped: LinearPass, cells: Cells, dropped: ByNeuron, wanted: range) -> Tensor:
    """Each row of the pass goes back from one destination."""
    terms = []
    for row, number in enumerate(wanted):
        if number < len(cells):
            layer, position, index = cells[number].tolist()
            terms.append(stopped.outputs[layer][row, position, index])
        elif number == len(cells):
            terms.append(stopped.scores[row])
        else:
            pairs = zip(stopped.outputs, dropped, strict=True)
            terms += [(x[row] * weights.to(x.device)).sum() for x, weights in pairs]
    first, *gradients = stopped.back(torch.stack([widen(one).to(terms[0].device) for one in terms]))
    rows = slice(len(wanted))
    neurons, errors = [], []
    for layer, (x, gradient) in enumerate(zip(stopped.outputs, gradients, strict=True)):
        _, positions, indices = cells[cells[:, 0] == layer].T
        each = gradient[rows] * x.detach()[rows]
        neurons.append(each[:, positions, indices].cpu())
        each[:, positions, indices] = 0
        errors.append(each.sum(dim=2).cpu())
    embedded = (first * stopped.embedded.detach())[rows].sum(dim=2).cpu()
    return torch.cat([embedded, *neurons, *errors], dim=1)


class _Nodes(NamedTuple):
    """In the order of embeddings, neurons, errors, any biases, and the logit."""

    example: Example
    cells: Cells
    n_layers: int
    length: int

    @property
    def neurons(self) -> range:
        return range(self.length, self.length + len(self.cells))

    def joined(
        self,
        activations: Float[Tensor, "neuron"],
        scores: Float[Tensor, "source"],
        incoming: Float[Tensor, "destination source"],
        value: float,
    ) -> tuple[pd.DataFrame, Tensor]:
        example, weights, through_dropped = self.example, incoming[:-1], incoming[-1].tolist()
        rows = [("embedding", -1, at, int(example.tokens[at])) for at in range(self.length)]
        rows += [("neuron", layer, at, index) for layer, at, index in self.cells.tolist()]
        rows += [("error", n, at, -1) for n in range(self.n_layers) for at in range(self.length)]
        values = torch.cat([activations, activations.new_tensor([value])])
        biases, total = values - weights.sum(dim=1), scores.tolist()
        rounding = 64 * torch.finfo(torch.float32).eps * weights.abs().sum(dim=1)
        if (biases.abs() > rounding).any():
            rows.append(("error", -1, 0, -1))
            weights = torch.cat([weights, biases[:, None]], dim=1)
            total.append(value - float(scores[: self.length].sum()))
            slopes = (scores[list(self.neurons)] / activations).nan_to_num(0, 0, 0)
            through_dropped.append(total[-1] - float(biases[:-1] @ slopes + biases[-1]))
        rows.append(("logit", self.n_layers, int(example.read_positions[-1]), example.targets[-1]))
        frame = pd.DataFrame(rows, columns=COLUMNS[:4])
        frame["score"], frame["through_dropped"] = [*total, value], [*through_dropped, 0.0]
        frame["activation"] = float("nan")
        frame.loc[[*self.neurons, len(frame) - 1], "activation"] = values.tolist()
        return frame, weights


def _tested(
    model: Model,
    example: Example,
    cells: Cells,
    estimates: Float[Tensor, "node"],
    is_patched: bool,
    seed: int,
) -> NeuronTest:
    def removed(some: Cells) -> Intervention:
        places = collections.defaultdict(list)
        for layer, position, index in some.tolist():
            if position < example.n_prompt or not is_patched:
                places[layer, position].append(index)
        sites = [Site("post", layer, None, at, own) for (layer, at), own in places.items()]
        return (patch if is_patched else ablate)(sites) if sites else NO_EDITS

    helping, rng = cells[estimates > 0], stream("random neurons", seed)
    drawn = [_others_beside(helping, model.layout.d_mlp, rng) for _ in range(_RANDOM_SETS)]
    sets = [cells[:0], helping, cells[estimates < 0], cells, *drawn]
    score, without_for, without_against, without_all, *by_chance = model.sweep(
        example, map(removed, sets)
    ).tolist()
    own = score, without_for, without_against, without_all
    return NeuronTest("patched" if is_patched else "zeroed", len(helping), *own, tuple(by_chance))


def _others_beside(cells: Cells, width: int, rng: torch.Generator) -> Cells:
    """As many at each layer and position."""
    drawn, (_, places) = cells.clone(), cells[:, :2].unique(dim=0, return_inverse=True)
    for place in places.unique():
        is_here = places == place
        drawn[is_here, 2] = torch.randperm(width, generator=rng)[: int(is_here.sum())]
    return drawn
