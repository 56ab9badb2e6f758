"""What the gradient methods share: a slope times a gap, at the embeddings or at any site."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import einops
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution, method, on_all_positions
from mechattr.core.backend import Hook
from mechattr.core.checks import check, explained
from mechattr.core.example import Example
from mechattr.core.gradients import Trace, trace
from mechattr.core.grid import Grid
from mechattr.core.model import Model
from mechattr.core.readouts import Readout
from mechattr.core.site import EMBED, Site, as_sites
from mechattr.core.units import Units
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite, widen
from mechattr.support.settings import Settings, describe

LARGE_GAP = 0.05
Backward = Callable[[Trace, Tensor], Any]
"""From a batch's forward pass and the weight of each of its rows, to what is kept of it."""
Slopes = Callable[[Backward], Iterable[Any]]
"""Gives `backward` of each batch. It runs both passes, so it can halve a batch for either."""


@dataclass(frozen=True)
class OneSlope:
    run: Trace

    def __call__(self, backward: Backward) -> list[Any]:
        return [backward(self.run, torch.ones(1))]


@dataclass(frozen=True)
class Terms:
    """A method's score is the sum over `slopes` of weight · gradient, times the gap."""

    slopes: Slopes
    gaps: dict[str, Tensor]
    rise: Float[Tensor, "target"] | None = None
    """f(input) - f(baseline), for the methods whose scores should add up to it."""

    @classmethod
    def times_input(cls, run: Trace) -> "Terms":
        return cls(OneSlope(run), {n: widen(x.detach()) for n, x in run.activations.items()})

    @classmethod
    def between(cls, baseline: Trace, actual: Trace, slopes: Slopes) -> "Terms":
        gaps = {
            name: widen(x.detach()) - widen(baseline.activations[name].detach())
            for name, x in actual.activations.items()
        }
        return cls(slopes, gaps, (actual.values - baseline.values)[0].detach().cpu())


def feed(embeddings: Float[Tensor, "batch pos d_model"]) -> list[Hook]:
    return [Hook(EMBED, lambda x: embeddings[:, : x.shape[1]].to(x).clone(), first=True)]


@dataclass(frozen=True, kw_only=True)
class GradientMethod(Settings):
    """`norm=True` takes the L2 norm over the embedding instead of the sum, losing the sign."""

    norm: bool = False
    readout: Readout | None = None

    @classmethod
    def inseq(cls) -> Self:
        """The settings of the baselines in arXiv 2601.03089, which ran in Inseq."""
        return cls(norm=True, readout="probability")

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        raise NotImplementedError

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        return self.attribute(model, explained(model, example, self.readout))

    @property
    def is_linear(self) -> bool:
        """Whether the scores of a sum of targets are the sum of their scores."""
        return not self.norm and type(self).__call__ is GradientMethod.__call__

    @method
    def summed(self, model: Model, example: Example, rows: Units) -> Attribution:
        """A backward pass for each run of targets, and not each target. It needs `is_linear`."""
        return self.attribute(model, explained(model, example, self.readout), rows)

    def attribute(self, model: Model, example: Example, rows: Units | None = None) -> Attribution:
        rows = rows or Units.each(example.target_labels)
        sums = torch.nn.functional.one_hot(rows.owners).T.float()
        terms = self.terms(model, example, [EMBED])
        # A norm of a sum must wait for the whole sum. Anything else shrinks at once.
        wait = self.norm and not isinstance(terms.slopes, OneSlope)

        def backward(run: Trace, weights: Tensor) -> Tensor:
            def reduce(gradients: dict[str, Tensor], _: slice) -> Tensor:
                slope = einops.einsum(
                    gradients[EMBED], weights.to(gradients[EMBED]), "t b p d, b -> t p d"
                )
                product = slope * terms.gaps[EMBED]
                return product if wait else _sum_and_norm(product)

            return run.of_each(reduce, sums)

        total = sum(terms.slopes(backward), torch.zeros(()))
        signed, size = (_sum_and_norm(total) if wait else total).cpu().unbind(dim=-1)
        visible = example.visible[[stop - 1 for _, stop in rows.runs]]
        scores = on_all_positions(example, size if self.norm else signed) * visible
        if terms.rise is None:
            return Attribution(example, scores, rows=rows)
        rise = sums.to(terms.rise) @ terms.rise
        gap = signed.sum(dim=1) - rise
        # Below this, the difference of two readouts is rounding.
        share = float((gap.abs() / rise.abs().clamp(min=1e-6)).max())
        checks = {
            "completeness_gap": gap.tolist(),
            "rise": rise.tolist(),
            "relative_gap": share,
        }
        flags = [f"the completeness gap is {share:.0%} of f(input) - f(baseline)"] * (
            share > LARGE_GAP
        )
        return Attribution(example, scores, rows=rows, checks=checks, flags=flags)

    def grid(self, model: Model, example: Example, site: Any) -> Grid:
        """The same score for `model.score(example)` at any site: [layer, (head,) pos]."""
        check(model, example)
        example, site = explained(model, example, self.readout), one_site(site)
        names = site.names(model.engine.backend)
        terms = self.terms(model, example, list(dict.fromkeys([EMBED, *names.values()])))
        slopes: dict[str, Any] = dict.fromkeys(names.values(), 0)
        for gradients, weights in terms.slopes(lambda run, weights: (run.of_total(), weights)):
            for name in slopes:
                slopes[name] += torch.tensordot(weights.to(gradients[name]), gradients[name], 1)[
                    None
                ]
        products = {n: times(slopes[name], terms.gaps[name]) for n, name in names.items()}
        reduced = {n: x.norm(dim=-1) if self.norm else x.sum(dim=-1) for n, x in products.items()}
        return site_grid(model, example, site, reduced, describe(self))


def _sum_and_norm(product: Float[Tensor, "target pos d_model"]) -> Float[Tensor, "target pos 2"]:
    return torch.stack([product.sum(dim=-1), product.norm(dim=-1)], dim=-1)


def times(slope: Tensor, gap: Tensor) -> Tensor:
    """Masked attention scores are infinite, with no gradient: they count for nothing."""
    return (slope * gap).where(slope != 0, 0)


def one_site(site: Any) -> Site:
    first, *others = as_sites(site)
    if others or first.is_raw:
        raise MechattrError("A grid needs one site of a known kind, such as ma.Site('z').")
    return first


def site_grid(
    model: Model, example: Example, site: Site, layers: dict[int, Tensor], name: str
) -> Grid:
    """From each layer's scores, shaped as its hook point without the last axis."""
    backend, positions = model.engine.backend, site.position_indices(example)
    rows = torch.stack([site.by_position(x)[0].movedim(0, -1).cpu() for x in layers.values()])
    scores = on_all_positions(example, rows)[..., positions]
    axes = {"layer": list(layers)}
    if site.has_heads:
        axes["head"] = site.head_indices(backend)
        scores = scores[:, axes["head"]]
    return Grid(finite(scores), axes | {"pos": positions.tolist()}, site, example, name)


@dataclass(frozen=True, kw_only=True)
class Saliency(GradientMethod):
    """The L2 norm of the gradient at each token's embedding (Simonyan et al., arXiv 1312.6034)."""

    norm: bool = True

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        run = trace(model.engine, example, names)
        return Terms(OneSlope(run), dict.fromkeys(names, torch.ones(())))


@dataclass(frozen=True, kw_only=True)
class InputXGradient(GradientMethod):
    """Each token's embedding times the gradient there (Shrikumar et al., arXiv 1605.01713)."""

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        return Terms.times_input(trace(model.engine, example, names))
