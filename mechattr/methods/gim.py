"""GIM, Gradient Interaction Modifications (Edin et al., arXiv 2505.17630)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import pydantic

from mechattr.core.example import Example
from mechattr.core.gradients import trace
from mechattr.core.model import Model
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.interventions.rules import ConstantNorms, gim_hooks
from mechattr.methods.gradient import GradientMethod, OneSlope, Terms, feed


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

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        engine = model.engine
        hooks = gim_hooks(engine.backend, self.temperature)
        run = trace(engine, example, names, hooks, rules=ConstantNorms(head_activation=False))
        if self.baseline is None:
            return Terms.times_input(run)
        start = baselines.embeddings(model, example, self.baseline)
        at_start = trace(engine, example, names, feed(start[None]))
        # These rules do not conserve, so there is no rise for the scores to add up to.
        return dataclasses.replace(Terms.between(at_start, run, OneSlope(run)), rise=None)
