"""AttnLRP (Achtibat et al., arXiv 2402.05602) and CP-LRP (Ali et al., arXiv 2202.07304)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mechattr.core.example import Example
from mechattr.core.gradients import trace
from mechattr.core.model import Model
from mechattr.interventions.rules import ConstantNorms, lrp_hooks
from mechattr.methods.gradient import GradientMethod, Terms


@dataclass(frozen=True, kw_only=True)
class AttnLRP(GradientMethod):
    """Input times gradient, with the backward pass altered.

    Norms divide by a constant, an activation's local gradient is y / x, and each product gives half
    to either factor. `rules="cp"` is CP-LRP: nothing flows through queries, keys or gates, and
    nothing is halved.
    """

    rules: Literal["attn", "cp"] = "attn"

    def terms(self, model: Model, example: Example, names: Sequence[str]) -> Terms:
        backend = model.engine.backend
        hooks = lrp_hooks(backend, conservative=self.rules == "cp")
        norms = ConstantNorms(head_activation=backend.is_classifier)
        return Terms.times_input(trace(model.engine, example, names, hooks, rules=norms))
