"""What the gradient methods share: a slope times a gap, at the embeddings or at any site."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechattr.core.attribution import Attribution, on_all_positions
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.readouts import Readout
from mechattr.core.site import EMBED, Site, one_site
from mechattr.core.units import Units
from mechattr.methods.base import BatchedMethod, method
from mechattr.methods.cells import Axes, chosen_axes
from mechattr.methods.site_scores import SiteScores
from mechattr.methods.terms import Terms
from mechattr.runtime.checks import check, where_it_fits
from mechattr.runtime.model import Model, Trace
from mechattr.support.batches import Attempt
from mechattr.support.numerics import finite
from mechattr.support.settings import describe, spelled_out

LARGE_GAP = 0.05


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

    def batches(self, model: Model, examples: Sequence[Example]) -> Iterator[Attempt]:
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
        for attempt in self.batches(model, asked):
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
        usual = ["layer", *["head"] * site.has_heads, "pos", *["feature"] * site.names_features]
        kept = chosen_axes(model, [example], site, axes or usual, besides="span")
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
