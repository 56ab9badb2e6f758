"""The gradient methods: a slope times a gap, at the embeddings or at any site.

`GradientMethod` turns a method's `Terms` into scores. Each method then only says how its terms are
found: Saliency, Input x Gradient, AttnLRP, GIM and DeepLIFT here, and Integrated Gradients apart.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import einops
import pydantic
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechattr.core.address import Layout
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.readouts import Readout
from mechattr.core.results import Attribution, on_all_positions
from mechattr.core.site import EMBED, Site, one_site, sparse_values
from mechattr.core.sweeps import clean_run, together
from mechattr.core.units import Units
from mechattr.games import tokens
from mechattr.games.tokens import NEUTRAL, Baseline
from mechattr.interventions.edits import feed
from mechattr.interventions.rules import gim_rules, lacks_neurons, lrp_rules, rescaled_traces
from mechattr.methods.base import BatchedMethod, method
from mechattr.methods.patching import Axes, chosen_axes
from mechattr.runtime.checks import check, where_it_fits
from mechattr.runtime.model import Model, Trace
from mechattr.support.batches import Attempt, slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite, widen
from mechattr.support.settings import describe, spelled_out

LARGE_GAP = 0.05


@dataclass(frozen=True)
class Steps:
    """The forward passes whose gradients are averaged: one, or the steps along a path."""

    trace: Callable[[slice], Trace]
    """Runs some of them, each as a variant of every example."""
    weights: Float[Tensor, "step"]
    at_once: int = 1

    @classmethod
    def one(cls, run: Trace) -> "Steps":
        return cls(lambda _: run, torch.ones(1))

    def batches(self) -> Iterator[Attempt]:
        return slices(len(self.weights), self.at_once, "path")


@dataclass(frozen=True)
class Terms:
    """A method's score is the sum over `steps` of weight · gradient, times the gap."""

    steps: Steps
    gaps: dict[str, Tensor]
    ends: Sequence[dict[str, Tensor]]
    """The input's activations, and then the baseline's unless those are zeros."""
    rise: Float[Tensor, "example target"] | None = None
    """f(input) - f(baseline), for the methods whose scores should add up to it."""
    is_slope_alone: bool = False

    @classmethod
    def slope_alone(cls, run: Trace) -> "Terms":
        gaps = dict.fromkeys(run.taps, torch.ones(()))
        return cls(Steps.one(run), gaps, [run.activations], is_slope_alone=True)

    @classmethod
    def times_input(cls, run: Trace) -> "Terms":
        gaps = {name: widen(x) for name, x in run.activations.items()}
        return cls(Steps.one(run), gaps, [gaps])

    @classmethod
    def between(cls, baseline: Trace, actual: Trace, steps: Steps) -> "Terms":
        before = baseline.activations
        gaps = {name: widen(x) - widen(before[name]) for name, x in actual.activations.items()}
        rise = (actual.values - baseline.values).detach().cpu()
        return cls(steps, gaps, [actual.activations, before], rise)


class SiteScores:
    """At the hook point `name` of a pass on one example. `slope` is the method's gradient there."""

    def __init__(
        self, layout: Layout, terms: Terms, name: str, slope: Tensor, fed: Int[Tensor, "pos"]
    ) -> None:
        self.layout, self.terms, self.name, self.slope, self.fed = layout, terms, name, slope, fed

    def active(self, site: Site) -> Site:
        """All of a dictionary's features, as those that are not 0 in the input or the baseline."""
        if not site.is_sparse or site.features is not None:
            return site
        ends = (sparse_values(self.layout, site, x) for x in self._ends(site))
        found = torch.cat([end.coalesce().indices()[-1] for end in ends]).unique().tolist()
        return site.narrowed(features=found or [0])

    def each(self, site: Site) -> Float[Tensor, "pos ... feature"]:
        if site.basis is None:
            # Masked attention scores are infinite, with no gradient: they count for nothing.
            product = (self.slope * self.terms.gaps[self.name]).where(self.slope != 0, 0)
            return site.take(product, self.fed)[0]
        actual, *baseline = self._ends(site)
        slopes = site.slopes(actual, self.slope[:, self.fed])[0]
        if self.terms.is_slope_alone:
            return slopes
        return slopes * (site.values(actual) - sum(map(site.values, baseline)))[0]

    def total(self, site: Site) -> Float[Tensor, "pos ..."]:
        """A dictionary's error gets what its features leave, and so the decoder's bias too."""
        if site.basis is None or site.basis.role != "error" or self.terms.is_slope_alone:
            return self.each(site).sum(dim=-1)
        features = self.active(site.in_basis(site.basis.owner))
        return self.each(site.plain()).flatten(1).sum(dim=1) - self.total(features)

    def _ends(self, site: Site) -> list[Tensor]:
        return [end[self.name][:, self.fed] for end in self.terms.ends]


@dataclass(frozen=True, kw_only=True)
class GradientMethod(BatchedMethod):
    """`norm=True` takes the L2 norm over the embedding instead of the sum, losing the sign."""

    norm: bool = False
    readout: Readout | None = None

    @classmethod
    def inseq(cls) -> Self:
        """The settings of the baselines in arXiv 2601.03089, which ran in Inseq."""
        return cls(norm=True, readout="probability")

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        raise NotImplementedError

    @property
    def graphs(self) -> int:
        """How many graphs it builds for an example."""
        return 1

    def in_batches(self, model: Model, examples: Sequence[Example]) -> Iterator[Attempt]:
        return model.batches(examples, "backward", copies=self.graphs, each_target=True)

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        asked = [example.reading(self.readout) for example in batch]
        return self._attribute(model, asked, [Units.each(e.row_labels) for e in asked])

    @property
    def is_linear(self) -> bool:
        """Whether the scores of a sum of targets are the sum of their scores."""
        return not self.norm and type(self).__call__ is GradientMethod.__call__

    @method
    def summed(self, model: Model, example: Example, rows: Units) -> Attribution:
        """A backward pass for each run of targets, and not each target. It needs `is_linear`."""
        asked = [example.reading(self.readout)]
        for attempt in self.in_batches(model, asked):
            with attempt:
                (result,) = self._attribute(model, asked, [rows])
        return result

    def _attribute(
        self, model: Model, batch: Sequence[Example], rows: Sequence[Units]
    ) -> list[Attribution]:
        return self._from_terms(batch, rows, self.terms(model, batch, [EMBED]))

    def _from_terms(
        self, examples: Sequence[Example], rows: Sequence[Units], terms: Terms
    ) -> list[Attribution]:
        owners = pad_sequence([one.owners for one in rows], batch_first=True, padding_value=-1)
        sums = (owners == torch.arange(max(map(len, rows)))[:, None, None]).float()
        # A norm of a sum must wait for the whole sum. Anything else shrinks at once.
        waits = self.norm and len(terms.steps.weights) > 1

        def backward(run: Trace, weights: Tensor) -> Tensor:
            def reduce(gradients: dict[str, Tensor], _: slice) -> Tensor:
                each = gradients[EMBED].unflatten(1, (len(examples), len(weights)))
                slope = einops.einsum(each, weights.to(each), "row e v pos d, v -> row e pos d")
                product = slope * terms.gaps[EMBED]
                return product if waits else _sum_and_norm(product)

            return run.of_each(reduce, sums)

        total = torch.zeros(())
        for attempt in terms.steps.batches():
            with attempt as some:
                total = total + backward(terms.steps.trace(some), terms.steps.weights[some])
        found = (_sum_and_norm(total) if waits else total).cpu()
        rises = None if terms.rise is None else (sums * terms.rise).sum(dim=-1)
        advice, results = self._gap_advice(), []
        for index, (example, own_rows) in enumerate(zip(examples, rows, strict=True)):
            count = len(own_rows)
            signed, size = found[:count, index, : len(example.tokens)].unbind(dim=-1)
            visible = example.visible[[stop - 1 for _, stop in own_rows.runs]]
            scores = on_all_positions(example, size if self.norm else signed) * visible
            results.append(Attribution(example, scores, rows=own_rows))
            if rises is not None:
                check_completeness(results[-1], signed.sum(dim=1), rises[:count, index], advice)
        return results

    def _gap_advice(self) -> str:
        """How to close a completeness gap, if there is a way."""
        return ""

    def grid(self, model: Model, example: Example, site: Site | str, axes: Axes = None) -> Grid:
        """The same score for `model.score(example)` at any site: [layer, (head,) pos, (feature)].

        It has features if the site names some or is a dictionary's, whose inactive ones are left
        out. `axes` keeps only some of the four, as `["layer", "feature"]` does to rank neurons.
        """
        check(model, example)
        example, site = example.reading(self.readout), one_site(site)
        kept = chosen_axes(model, [example], site, axes or site.axes, besides="span")
        site = where_it_fits(model, site)
        layout = model.layout
        names = site.names(layout)
        terms = self.terms(model, [example], list(dict.fromkeys([EMBED, *names.values()])))
        slopes = dict.fromkeys(names.values(), torch.zeros(()))
        for attempt in terms.steps.batches():
            with attempt as some:
                found, weights = terms.steps.trace(some).of_total(), terms.steps.weights[some]
                slopes = {
                    name: slope + torch.tensordot(weights.to(found[name]), found[name], 1)[None]
                    for name, slope in slopes.items()
                }
        positions = site.position_indices(example)
        fed = positions[positions < model.stop(example)]
        layers = [SiteScores(layout, terms, name, slope, fed) for name, slope in slopes.items()]
        active = layers[0].active(site)
        scores = torch.stack([self._reduced(one, active, "feature" in kept) for one in layers])
        unfed = scores.new_zeros(len(layers), len(positions) - len(fed), *scores.shape[2:])
        scores, entries = torch.cat([scores, unfed], dim=1), {"layer": list(names)}
        if site.has_heads:
            scores, entries["head"] = scores.transpose(1, 2), site.head_indices(layout)
        entries["pos"] = positions.tolist()
        if "feature" in kept:
            entries["feature"] = active.feature_indices(layout)
        made_by: dict[str, Any] = {"origin": model.origin(), "settings": spelled_out(self)}
        grid = Grid(finite(scores), entries, site, example, describe(self), **made_by)
        return grid.sum(*(axis for axis in entries if axis not in kept))

    def _reduced(self, scores: SiteScores, site: Site, by_feature: bool) -> Tensor:
        if by_feature:
            return (scores.each(site).abs() if self.norm else scores.each(site)).cpu()
        return (scores.each(site).norm(dim=-1) if self.norm else scores.total(site)).cpu()


@dataclass(frozen=True, kw_only=True)
class Saliency(GradientMethod):
    """The L2 norm of the gradient at each token's embedding (Simonyan et al., arXiv 1312.6034)."""

    norm: bool = True

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        return Terms.slope_alone(model.trace(examples, names))


@dataclass(frozen=True, kw_only=True)
class InputXGradient(GradientMethod):
    """Each token's embedding times the gradient there (Shrikumar et al., arXiv 1605.01713)."""

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        return Terms.times_input(model.trace(examples, names))


@dataclass(frozen=True, kw_only=True)
class AttnLRP(GradientMethod):
    """Input times gradient, with the backward pass altered.

    Norms divide by a constant, an activation's local gradient is y / x, and each product gives half
    to either factor. `rules="cp"` is CP-LRP: nothing flows through queries, keys or gates, and
    nothing is halved.
    """

    rules: Literal["attn", "cp"] = "attn"

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        if reason := lacks_neurons(model):
            raise MechattrError(
                f"LRP's rule for MLPs does not fit this model, as {reason}. Use GIM or "
                "InputXGradient."
            )
        rules = lrp_rules(model, conservative=self.rules == "cp")
        return Terms.times_input(model.trace(examples, names, rules=rules))


@dataclass(frozen=True, kw_only=True)
class GIM(GradientMethod):
    """Input times gradient, with the backward pass altered so that self-repair hides less.

    Norms divide by a constant. The attention softmax passes its gradient back as if its scores had
    been divided by `temperature`. The gradients into q, k and v are scaled by 1/4, 1/4 and 1/2.
    With a `baseline`, the gradient multiplies the input's gap from it.
    """

    temperature: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] = 2.0
    baseline: Baseline | None = None

    @classmethod
    def published(cls) -> Self:
        """As `gim.explain` in the authors' package: the gap from the embedding of a space."""
        return cls(baseline="space")

    @property
    def graphs(self) -> int:
        return 1 if self.baseline is None else 2

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        run = model.trace(examples, names, rules=gim_rules(model, self.temperature))
        if self.baseline is None:
            return Terms.times_input(run)
        starts = tokens.embeddings_of_each(model, examples, self.baseline)
        at_start = model.trace(examples, names, edits=list(map(feed, starts)), goes_back=False)
        # These rules do not conserve, so there is no rise for the scores to add up to.
        return dataclasses.replace(Terms.between(at_start, run, Steps.one(run)), rise=None)


@dataclass(frozen=True, kw_only=True)
class DeepLIFT(GradientMethod):
    """Each token's gap from the baseline, times its multiplier.

    The default rules conserve through activations, norms, softmax and products, so the scores add
    up to f(input) - f(baseline). `rules="captum"` rescales only where Captum does, in modules such
    as `nn.Tanh`; GPT-2 and Llama have none, so there it is the gap times the plain gradient.
    """

    rules: Literal["conserving", "captum"] = "conserving"
    baseline: Baseline = NEUTRAL

    @classmethod
    def inseq(cls) -> Self:
        return dataclasses.replace(super().inseq(), rules="captum", baseline="unk")

    @property
    def graphs(self) -> int:
        return 2

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        starts = list(map(feed, tokens.embeddings_of_each(model, examples, self.baseline)))
        clean = model.run(together(map(clean_run, examples)))
        as_captum = self.rules == "captum"
        at_start, actual = rescaled_traces(model, examples, names, starts, clean, as_captum)
        return Terms.between(at_start, actual, Steps.one(actual))


def _sum_and_norm(product: Float[Tensor, "*axes d_model"]) -> Float[Tensor, "*axes 2"]:
    return torch.stack([product.sum(dim=-1), product.norm(dim=-1)], dim=-1)


def relative_gap(totals: Float[Tensor, "row"], rise: Float[Tensor, "row"]) -> Float[Tensor, "row"]:
    # Below this, the difference of two readouts is rounding.
    return (totals - rise).abs() / rise.abs().clamp(min=1e-6)


def check_completeness(
    result: Attribution, totals: Float[Tensor, "row"], rise: Float[Tensor, "row"], advice: str
) -> None:
    share = float(relative_gap(totals, rise).max())
    result.checks |= {
        "completeness_gap": (totals - rise).tolist(),
        "rise": rise.tolist(),
        "relative_gap": share,
    }
    if share > LARGE_GAP:
        flag = f"the completeness gap is {share:.0%} of f(input) - f(baseline)"
        result.flags += (f"{flag} ({advice})" if advice else flag,)
