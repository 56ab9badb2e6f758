"""How much of the model's behaviour a circuit has, as in MIB (Mueller et al., arXiv 2504.13151).

As the players of a game, its heads also show which stand in for each other.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.circuits.circuit import Circuit, EdgeScores
from mechattr.circuits.of_sites import KeptSites
from mechattr.circuits.paths import aligned_pairs, sources_at, wiring_of
from mechattr.circuits.scoring import digest, late_start
from mechattr.core.edges import EdgeGraph, Edges
from mechattr.core.edits import NO_EDITS, Edit, Intervention, Place, overwrite
from mechattr.core.example import Example
from mechattr.core.results import UNKNOWN, Drawn, Subject
from mechattr.core.site import Site, Sites, as_sites
from mechattr.core.sweeps import Pending, together, totals
from mechattr.games.game import Game
from mechattr.methods.patching import checked
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Examples, Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.intervals import Estimate, numbered, ratio_interval
from mechattr.support.numbers import stream

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
"""Of all the edges: the sizes on MIB's curve."""
_FAILS, _NEAR, _FEW_PAIRS = 0.25, 0.25, 20
_SMALLEST_GAP = 1e-4
"""Between the clean and the corrupted mean, as a share of the scores' size."""


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness(Drawn):
    """`value` is 0 where the circuit scores as the counterfactuals do, and 1 as the model does.

    It is a ratio of means, unclipped, with a 95% interval from `low` to `high` by resampling the
    pairs. `random` is the same for random circuits of equal size, a new one for each pair. `seen`
    counts the pairs on which a circuit of edges was found. If it was asked for, `curve` has the
    faithfulness at each size and for each ranking. `cpr` is the area under it by signed score,
    where higher is better; `cmd` the area between it and 1 by absolute score, where 0 is best.
    Those two are MIB's, and so None where heads share their keys; `areas` always has them.
    """

    value: float
    low: float
    high: float
    random: Estimate
    counts: Mapping[str, int]
    """How many were kept, of "edge", "head", "neuron", "feature", "direction" or "layer"."""
    seen: int | None
    scores: pd.DataFrame
    curve: pd.DataFrame | None = None
    areas: tuple[float, float] | None = None
    is_mibs: bool = False
    subject: Subject = UNKNOWN
    _view = "faithfulness"

    def __float__(self) -> float:
        return self.value

    @property
    def n_edges(self) -> int:
        return self.counts.get("edge", 0)

    @property
    def cpr(self) -> float | None:
        return self.areas[0] if self.areas and self.is_mibs else None

    @property
    def cmd(self) -> float | None:
        return self.areas[1] if self.areas and self.is_mibs else None

    @property
    def kept(self) -> str:
        return " and ".join(f"{n:,} {noun}{'s' * (n != 1)}" for noun, n in self.counts.items())

    @property
    def finding(self) -> str:
        """One plain sentence, which says when the pairs are too few."""
        if self.value < _FAILS:
            outcome = "fails"
        elif abs(self.value - 1) <= _NEAR:
            outcome = "does what the model does"
        else:
            outcome = "overshoots the model" if self.value > 1 else "does only part of the task"
        if _FAILS <= self.value <= self.random.high + 1e-4:
            outcome += ", but no better than random ones"
        pairs, own = len(self.scores), Estimate(self.value, self.low, self.high)
        is_thin = pairs < _FEW_PAIRS or self.high - self.low > 2 * _NEAR
        doubt = ", which are too few to be sure" if is_thin else ""
        return (
            f"The circuit of {self.kept} {outcome}: its faithfulness is {own} where the model has "
            f"1, on {pairs} pairs{doubt}."
        )

    @property
    def areas_in_words(self) -> str:
        if self.areas is None:
            return ""
        if self.is_mibs:
            return "CPR {:.2f}, CMD {:.2f}".format(*self.areas)
        return "area {:.2f}, distance {:.2f}, over shared keys and so not MIB's".format(*self.areas)

    def __repr__(self) -> str:
        own = Estimate(self.value, self.low, self.high)
        seen = "" if self.seen is None else f", {self.seen or 'none'} of which found it"
        areas = self.areas_in_words and f"; {self.areas_in_words}"
        return (
            f"Faithfulness({own} with {self.kept}, on {len(self.scores)} pairs{seen}; "
            f"random circuits {self.random}{areas})"
        )

    def frame(self) -> pd.DataFrame:
        """Each pair's score: clean, corrupted, under the circuit and under a random one."""
        return self.scores.copy()


def faithfulness(
    model: Model,
    circuit: Circuit | Sites,
    examples: Examples,
    *,
    curve: bool = False,
    seed: int = 0,
) -> Faithfulness:
    """(f(circuit) - f(no edges)) / (f(model) - f(no edges)), where f is the mean `model.score`.

    Give it pairs on which the circuit was not found. With `curve`, the circuit's ranking is also
    cut at MIB's ten sizes, from 0.1% of the edges to all, which takes 27 more passes a pair.

    In place of edges it takes sites: heads, neurons, features or subspaces. They stay, and all else
    of their kind is patched from the counterfactual. For a subspace that is the rest of its own
    site. "No edges" is then the whole kind patched, and the random sites are in the same layers.
    """
    if not isinstance(circuit, Circuit):
        return _of_sites(model, circuit, examples, curve, seed)
    graph = wiring_of(model).graph
    circuit.graph.require_same(graph)
    listed, own = aligned_pairs(model, examples), circuit.mask.detach().cpu().float()
    sizes = [int(share * len(own)) for share in SHARES[:-1]] if curve else []
    ranked = _cuts(circuit.scores, sizes) if curve else []

    def masks(example: Example) -> Tensor:
        order = torch.randperm(len(own), generator=stream("circuit", seed, digest(example)))
        drawn = [order < size for size in sizes]
        return torch.stack([torch.zeros_like(own), own, own[order], *ranked, *drawn])

    found, scores = _ratios(listed, scores_under(model, graph, listed, masks))
    found_on = set(circuit.scores.found_on if circuit.scores else ())
    seen = sum(digest(example) in found_on for example in listed)
    line, areas = _curve(found[2:], [*sizes, len(own)]) if curve else (None, None)
    about = graph.n_kv_heads == graph.n_heads, Subject.of(model.origin(), listed)
    counts = {"edge": len(circuit)}
    return Faithfulness(*found[0], found[1], counts, seen, scores, line, areas, *about)


def _of_sites(model: Model, sites: Any, examples: Examples, curve: bool, seed: int) -> Faithfulness:
    require_model(model)
    if not isinstance(sites, Site | str | list | tuple):
        raise MechattrError(
            f"Expected a circuit or sites, not a {type(sites).__name__}. Use scores.top(n)."
        )
    if curve:
        raise MechattrError("A curve needs a ranking of edges. For sites, call this at each size.")
    listed = checked(model, examples)
    kept = KeptSites(model, as_sites(sites), listed)
    shared = NO_EDITS, kept.nothing(), kept.alone()

    def of(example: Example) -> Pending[Tensor]:
        example.require_counterfactual()
        drawn = kept.random(example, stream("sites", seed, digest(example)))
        return together(totals(example, edits) for edits in (*shared, drawn)).then(torch.cat)

    (own, random), scores = _ratios(listed, torch.stack(list(model.run_each(map(of, listed)))))
    return Faithfulness(
        *own, random, kept.counts, None, scores, subject=Subject.of(model.origin(), listed)
    )


def _ratios(
    examples: Sequence[Example], scores: Float[Tensor, "example _mask"]
) -> tuple[list[Estimate], pd.DataFrame]:
    """The first four columns are clean, corrupted, under the circuit and under a random one."""
    clean, corrupted, *others = scores.double().numpy().T
    _require_a_gap(clean, corrupted)
    pairs = numbered((one.text, one.counterfactual.text, one.target_labels) for one in examples)
    found = [Estimate(*ratio_interval(x - corrupted, clean - corrupted, pairs)) for x in others]
    columns = {"clean": clean, "corrupted": corrupted, "circuit": others[0], "random": others[1]}
    return found, pd.DataFrame({"prompt": [example.prompt for example in examples], **columns})


def smallest_faithful(
    model: Model, scores: EdgeScores, examples: Sequence[Example], enough: float
) -> Circuit:
    """The first of MIB's sizes whose faithfulness on these pairs is `enough`."""
    graph = scores.graph
    nothing = torch.zeros(1, len(graph.ends))
    clean, corrupted = scores_under(model, graph, examples, lambda _: nothing).double().numpy().T
    _require_a_gap(clean, corrupted)
    for share in SHARES[:-1]:
        circuit = scores.top(int(share * len(scores)))
        if len(circuit):
            own = float(model.under(circuit).score(examples).mean())
            if (own - corrupted.mean()) / (clean - corrupted).mean() >= enough:
                return circuit
    return scores.top(len(scores))


def scores_under(
    model: Model, graph: EdgeGraph, examples: Sequence[Example], masks: Callable[[Example], Tensor]
) -> Float[Tensor, "example _mask"]:
    """The model's own score, and then that under each of an example's [variant, edge] masks."""

    count = len(masks(examples[0]))

    def of(index: int) -> Pending[Tensor]:
        example = examples[index]
        # They are made again for each batch, so that the examples that wait hold none.
        circuits = each_circuit(model, graph, example, lambda some: masks(example)[some], count)
        return together([totals(example), totals(example, circuits)]).then(torch.cat)

    order = sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
    found = torch.stack([one.cpu() for one in model.run_each(map(of, order))])
    return found[torch.tensor(order).argsort()]


def each_circuit(
    model: Model, graph: EdgeGraph, example: Example, masks: Callable[[Tensor], Tensor], count: int
) -> Intervention:
    """`masks` gives the [variant, edge] masks of some variants."""

    def values(place: Place) -> list[Tensor]:
        return [graph.matrix(masks(place.variants))]

    starts = torch.tensor([late_start(model, example)])
    edit = Edit(
        "circuits", Edges(graph), overwrite, values, variants=count, starts=starts, source="edited"
    )
    return Intervention((edit,))


def _cuts(scores: EdgeScores | None, sizes: list[int]) -> list[Tensor]:
    if scores is None or not scores.is_scored.all():
        raise MechattrError(
            "A curve needs a score for every edge. Take the circuit from ma.EAPIG or ma.EAP."
        )
    return [scores.top(size, signed=signed).mask for signed in (False, True) for size in sizes]


def _require_a_gap(clean: np.ndarray, corrupted: np.ndarray) -> None:
    gaps, size = clean - corrupted, max(np.abs(clean).mean(), np.abs(corrupted).mean())
    means = f"{clean.mean():.4g} on the prompts and {corrupted.mean():.4g} on their counterfactuals"
    remedy = "Use counterfactuals that change the answer, on a model that does the task."
    if abs(gaps.mean()) <= _SMALLEST_GAP * size:
        raise MechattrError(f"The model scores {means}, so there is nothing to recover. {remedy}")
    if len(gaps) >= 8 and abs(gaps.mean()) < 2 * gaps.std(ddof=1) / math.sqrt(len(gaps)):
        warn(f"The model scores {means}. That is within noise, so the ratio is unstable. {remedy}")


def _curve(found: list[Estimate], sizes: list[int]) -> tuple[pd.DataFrame, tuple[float, float]]:
    """Faithfulness at each size. The last needs no pass: with every edge, it is the model."""
    rows, values = [], iter(found)
    for ranking in ("absolute", "signed", "random"):
        own = [*(next(values) for _ in sizes[:-1]), Estimate(1, 1, 1)]
        rows += [(ranking, *point, *one) for *point, one in zip(SHARES, sizes, own, strict=True)]
    curve = pd.DataFrame(rows, columns=["ranking", "share", "edges", *Estimate._fields])
    signed, absolute = (curve.value[curve.ranking == name] for name in ("signed", "absolute"))
    cpr, cmd = np.trapezoid(signed, SHARES), np.trapezoid(np.abs(1 - absolute), SHARES)
    return curve, (float(cpr), float(cmd))


def circuit_game(
    model: Model, circuit: Circuit, examples: Examples, heads: Sites | None = None
) -> Game:
    """The circuit's mean score when only some of its heads are present, for `ma.ProxySPEX`.

    An absent head loses its edges, so it sends its counterfactual output. Two heads that stand in
    for each other have a negative interaction, which no score of one edge can show. `heads` narrows
    the players, and the others always stay. Players are named "layer.head".
    """
    graph = wiring_of(model).graph
    if not isinstance(circuit, Circuit):
        raise MechattrError("Give the model, a circuit from scores.top(n), and then the examples.")
    circuit.graph.require_same(graph)
    listed = aligned_pairs(model, examples)
    players = [sources_at(model, graph, head)[0] for head in circuit.heads]
    if heads is not None:
        wanted = {source for site in as_sites(heads) for source in sources_at(model, graph, site)}
        players = [player for player in players if player in wanted]
    if not players:
        raise MechattrError("The circuit has no such heads. Keep more edges, or see circuit.heads.")
    kept = circuit.mask.detach().cpu()

    def values(masks: Bool[Tensor, "batch player"]) -> Float[Tensor, "batch"]:
        is_present = torch.ones(len(masks), len(graph.sources), dtype=torch.bool)
        is_present[:, players] = masks

        def edges(variants: Tensor) -> Tensor:
            return kept.masked_fill(~is_present[variants][:, graph.ends[:, 0]], 0)

        waiting = (totals(e, each_circuit(model, graph, e, edges, len(masks))) for e in listed)
        return torch.stack(list(model.run_each(waiting))).cpu().double().mean(dim=0)

    names = (graph.sources[player].removeprefix("a").replace("h", "") for player in players)
    return Game(values, list(names))
