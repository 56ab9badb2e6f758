"""DeepLIFT (Shrikumar et al., arXiv 1704.02685)."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.gradients import trace
from mechattr.core.model import Model
from mechattr.games import baselines
from mechattr.games.baselines import Baseline
from mechattr.interventions.rescale import Rescale
from mechattr.methods.gradient import GradientMethod, OneSlope, Terms, feed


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

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        engine, rules = model.engine, Rescale()
        baseline = baselines.by_model(model, self.baseline, classifier="pad", decoder="mean")
        start = baselines.embeddings(model, example, baseline)
        captum = self.rules == "captum"
        plain_read = engine.reader(example)

        def read(logits: Tensor) -> Tensor:
            with rules:  # The readout must conserve too.
                return plain_read(logits)

        scope = rules.as_captum(engine.backend.modules) if captum else contextlib.nullcontext()
        with engine.backend.lock, scope:
            at_start = trace(engine, example, names, feed(start[None]), rules=rules, read=read)
            rules.replay()
            actual = trace(engine, example, names, rules=rules, read=read)
        return Terms.between(at_start, actual, OneSlope(actual))
