"""DeepLIFT (Shrikumar et al., arXiv 1704.02685)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from mechattr.core.example import Example
from mechattr.core.sweeps import clean_run, together
from mechattr.games import baselines
from mechattr.games.baselines import NEUTRAL, Baseline
from mechattr.interventions.embeddings import feed
from mechattr.interventions.rules import rescaled_traces
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.terms import Steps, Terms
from mechattr.runtime.model import Model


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
        starts = list(map(feed, baselines.embeddings_of_each(model, examples, self.baseline)))
        clean = model.run(together(map(clean_run, examples)))
        as_captum = self.rules == "captum"
        at_start, actual = rescaled_traces(model, examples, names, starts, clean, as_captum)
        return Terms.between(at_start, actual, Steps.one(actual))
