"""AttnLRP (Achtibat et al., arXiv 2402.05602) and CP-LRP (Ali et al., arXiv 2202.07304)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mechattr.core.example import Example
from mechattr.interventions.rules import lacks_neurons, lrp_rules
from mechattr.methods.gradient import GradientMethod
from mechattr.methods.terms import Terms
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError


@dataclass(frozen=True, kw_only=True)
class AttnLRP(GradientMethod):
    """Input times gradient, with the backward pass altered.

    Norms divide by a constant, an activation's local gradient is y / x, and each product gives half
    to either factor. `rules="cp"` is CP-LRP: nothing flows through queries, keys or gates, and
    nothing is halved.
    """

    rules: Literal["attn", "cp"] = "attn"

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        if reason := lacks_neurons(model):
            raise MechattrError(
                f"LRP's rule for MLPs does not fit this model, as {reason}. Use GIM or "
                "InputXGradient."
            )
        rules = lrp_rules(model, conservative=self.rules == "cp")
        return Terms.times_input(model.trace(examples, names, rules=rules))
