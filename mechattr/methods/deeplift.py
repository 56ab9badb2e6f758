"""DeepLIFT (Shrikumar et al., arXiv 1704.02685)."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from mechattr.core.example import Example
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.interventions.embeddings import feed
from mechattr.interventions.rescale import Rescale
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.terms import OneSlope, Terms
from mechattr.runtime.gradients import Rules, trace
from mechattr.runtime.model import Model
from mechattr.runtime.sweeps import logits_for_kl


@dataclass(frozen=True, kw_only=True)
class DeepLIFT(GradientMethod):
    """Each token's gap from the baseline, times its multiplier.

    The default rules conserve through activations, norms, softmax and products, so the scores add
    up to f(input) - f(baseline). `rules="captum"` rescales only where Captum does, in modules such
    as `nn.Tanh`; GPT-2 and Llama have none, so there it is the gap times the plain gradient.
    """

    rules: Literal["conserving", "captum"] = "conserving"
    baseline: Baseline | None = None

    @classmethod
    def inseq(cls) -> Self:
        return dataclasses.replace(super().inseq(), rules="captum", baseline="unk")

    @property
    def graphs(self) -> int:
        return 2

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        baseline = baselines.by_model(model, self.baseline, classifier="pad", decoder="mean")
        starts = [feed(start) for start in baselines.embeddings_of_each(model, examples, baseline)]
        clean = [logits_for_kl(model, example) for example in examples]
        rescale = Rescale()
        rules = Rules(context=rescale, covers_readout=True)
        with model.adapter.lock, contextlib.ExitStack() as stack:
            if self.rules == "captum":
                stack.enter_context(rescale.as_captum(model.adapter.modules))
            at_start = trace(model, examples, names, edits=starts, rules=rules, clean=clean)
            rescale.replay()
            actual = trace(model, examples, names, rules=rules, clean=clean)
        return Terms.between(at_start, actual, OneSlope(actual))
