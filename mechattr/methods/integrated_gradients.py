"""Integrated Gradients (Sundararajan et al., arXiv 1703.01365)."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import scipy.special
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.units import Units
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.interventions.embeddings import feed, replace_embeddings
from mechattr.methods.gradient import LARGE_GAP, GradientMethod
from mechattr.methods.terms import Backward, Terms
from mechattr.runtime.budget import Sizer, in_batches
from mechattr.runtime.gradients import trace
from mechattr.runtime.model import Model
from mechattr.runtime.sweeps import logits_for_kl
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.support.settings import Count

# Finding Gauss's nodes takes time that grows with the square of their number.
_MOST_STEPS = {"gauss": 20_000, "trapezoid": 10_000_000}


@dataclass(frozen=True, kw_only=True)
class IntegratedGradients(GradientMethod):
    """The mean gradient along the line from a baseline to the input, times their gap.

    The mean is taken at `steps` Gauss-Legendre nodes. Scores should add up to f(input) -
    f(baseline): the difference is stored, and flagged above 5%. With `max_steps`, the nodes double
    until it is below that. The baseline is [PAD] in a classifier and the mean embedding in a
    decoder. At an inner site the path is still the embeddings', and the gap is the site's.

    `rule="trapezoid"` spaces the nodes evenly, and `special=True` moves BOS and the template too.
    """

    steps: Count = 50
    baseline: Baseline | None = None
    max_steps: Count | None = None
    rule: Literal["gauss", "trapezoid"] = "gauss"
    special: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule == "trapezoid" and self.steps < 2:
            raise MechattrError("The trapezoid rule needs at least 2 steps.")
        if self.steps > _MOST_STEPS[self.rule]:
            raise MechattrError(
                f"steps={self.steps} is too many. The limit is {_MOST_STEPS['gauss']}, or "
                f"{_MOST_STEPS['trapezoid']} with rule='trapezoid'."
            )

    @classmethod
    def cage(cls) -> Self:
        """The settings of arXiv 2512.15663, whose own weights add up to 0.95 and ours to 1."""
        return cls(steps=20, baseline="eos", readout="log_prob", rule="trapezoid", special=True)

    @classmethod
    def inseq(cls) -> Self:
        return dataclasses.replace(super().inseq(), steps=16, baseline="unk")

    @property
    def graphs(self) -> int:
        return self.steps

    def attribute_each(
        self, model: Model, examples: Sequence[Example], rows: Sequence[Units]
    ) -> list[Attribution]:
        results = super().attribute_each(model, examples, rows)
        for result in results:
            result.checks["steps"] = self.steps
        most = min(self.max_steps or 0, _MOST_STEPS[self.rule])
        coarse = [i for i, one in enumerate(results) if one.checks["relative_gap"] > LARGE_GAP]
        if coarse and self.steps < most:
            finer = dataclasses.replace(self, steps=min(2 * self.steps, most))
            again = finer.attribute_each(
                model, [examples[i] for i in coarse], [rows[i] for i in coarse]
            )
            for index, result in zip(coarse, again, strict=True):
                results[index] = result
        return results

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        baseline = baselines.by_model(model, self.baseline, classifier="pad", decoder="mean")
        starts = baselines.embeddings_of_each(model, examples, baseline, self.special)
        ends = [model.adapter.embed(example.tokens) for example in examples]
        nodes, weights = self._quadrature()
        paths = [_line(widen(start), end, nodes) for start, end in zip(starts, ends, strict=True)]
        clean = [logits_for_kl(model, example) for example in examples]
        longest = max(len(example.tokens) for example in examples)
        reads = max(len(example.targets) for example in examples)
        size = max(1, Sizer(model, "backward").rows(longest, reads) // len(examples))

        def slopes(backward: Backward) -> Iterator[Any]:
            def run(some: slice) -> Any:
                steps = range(self.steps)[some]
                forward = trace(model, examples, names, edits=paths, variants=steps, clean=clean)
                return backward(forward, weights[some])

            return in_batches(self.steps, size, run, "path")

        at = functools.partial(trace, model, examples, names, clean=clean, goes_back=False)
        return Terms.between(at(edits=list(map(feed, starts))), at(), slopes)

    def _gap_advice(self, model: Model) -> str:
        if baselines.ends_a_text(model, self.baseline):
            return "a decoder may jump on the path from its end-of-text token; try baseline='mean'"
        return "raise max_steps to refine the path"

    def _quadrature(self) -> tuple[Float[Tensor, "node"], Float[Tensor, "node"]]:
        """Nodes in [0, 1], and weights that add up to 1."""
        if self.rule == "gauss":
            nodes, weights = map(torch.from_numpy, scipy.special.roots_legendre(self.steps))
            return (nodes + 1) / 2, weights / 2
        nodes = torch.linspace(0, 1, self.steps, dtype=torch.float64)
        weights = torch.full_like(nodes, 1 / (self.steps - 1))
        weights[[0, -1]] /= 2
        return nodes, weights


def _line(
    start: Float[Tensor, "pos d_model"],
    end: Float[Tensor, "pos d_model"],
    nodes: Float[Tensor, "node"],
) -> Intervention:
    gap = end - start

    def points(variants: Tensor, positions: Tensor) -> list[Tensor]:
        return [start[positions] + nodes[variants].to(gap)[:, None, None] * gap[positions]]

    return replace_embeddings(points, len(nodes))
