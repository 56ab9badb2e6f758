"""GIM, Gradient Interaction Modifications (Edin et al., arXiv 2505.17630)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import pydantic

from mechattr.core.example import Example
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.interventions.embeddings import feed
from mechattr.interventions.rules import gim_rules
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.terms import Steps, Terms
from mechattr.runtime.model import Model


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
        starts = baselines.embeddings_of_each(model, examples, self.baseline)
        at_start = model.trace(examples, names, edits=list(map(feed, starts)), goes_back=False)
        # These rules do not conserve, so there is no rise for the scores to add up to.
        return dataclasses.replace(Terms.between(at_start, run, Steps.one(run)), rise=None)
