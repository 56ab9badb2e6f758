"""Integrated Gradients (Sundararajan et al., arXiv 1703.01365)."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import scipy.special
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.engine import in_batches
from mechattr.core.example import Example
from mechattr.core.gradients import trace
from mechattr.core.model import Model
from mechattr.core.units import Units
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.methods.gradient import LARGE_GAP, Backward, GradientMethod, Terms, feed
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

    def attribute(self, model: Model, example: Example, rows: Units | None = None) -> Attribution:
        result = super().attribute(model, example, rows)
        most = min(self.max_steps or 0, _MOST_STEPS[self.rule])
        if result.checks["relative_gap"] > LARGE_GAP and self.steps < most:
            finer = dataclasses.replace(self, steps=min(2 * self.steps, most))
            return finer.attribute(model, example, rows)
        result.checks["steps"] = self.steps
        return result

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        engine = model.engine
        baseline = baselines.by_model(model, self.baseline, classifier="pad", decoder="mean")
        start = widen(baselines.embeddings(model, example, baseline, self.special))
        gap = engine.backend.embed(example.tokens) - start
        nodes, weights = self._quadrature()
        read = engine.reader(example)

        size = engine.rows_per_batch(len(example.tokens), len(example.targets), backward=True)

        def slopes(backward: Backward) -> Iterator[Any]:
            def run(rows: slice) -> Any:
                path = start + nodes[rows].to(gap)[:, None, None] * gap
                forward = trace(engine, example, names, feed(path), len(path), read=read)
                return backward(forward, weights[rows])

            return in_batches(self.steps, size, run, "path")

        at_start = trace(engine, example, names, feed(start[None]), read=read)
        return Terms.between(at_start, trace(engine, example, names, read=read), slopes)

    def _quadrature(self) -> tuple[Float[Tensor, "node"], Float[Tensor, "node"]]:
        """Nodes in [0, 1], and weights that add up to 1."""
        if self.rule == "gauss":
            nodes, weights = map(torch.from_numpy, scipy.special.roots_legendre(self.steps))
            return (nodes + 1) / 2, weights / 2
        nodes = torch.linspace(0, 1, self.steps, dtype=torch.float64)
        weights = torch.full_like(nodes, 1 / (self.steps - 1))
        weights[[0, -1]] /= 2
        return nodes, weights
