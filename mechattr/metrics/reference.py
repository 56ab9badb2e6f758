"""The passes that all soft metrics and all methods share for one example."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import as_intervention
from mechattr.interventions.embeddings import fill_tokens
from mechattr.interventions.routing import Routing, dynamic
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.runtime.sweeps import Sweep, pending, readouts, whole_logits


class Reference:
    """The clean logits, and those with the user's text zeroed, at every target under one routing.

    It is a value that the caller holds, not a cache: make a new one after changing the model.
    """

    def __init__(self, model: Model, example: Example, routing: Routing = dynamic) -> None:
        check(model, example)
        self.model, self.example, self.routing = model, example, routing
        self.under = as_intervention(routing(model, example))
        model.require_fit(self.under)
        zeroed = torch.stack([torch.zeros_like(example.user_text), example.user_text])
        self._ends = fill_tokens(torch.zeros(len(example.tokens), 1), zeroed)
        sweep = Sweep(example, self._ends, whole_logits, under=self.under)
        self.logits: Float[Tensor, "2 target vocab"] = pending(sweep).result(model)
        self.clean, self.zero = self.logits

    def readouts(self, example: Example) -> Float[Tensor, "2 target"]:
        """Clean and zeroed, for any question about the same input."""
        if example.whole_foil or example.readout_site:
            return readouts(example, self._ends, under=self.under).result(self.model)
        return example.read(self.logits, clean=self.clean)

    def serves(self, model: Model, example: Example, routing: Routing) -> bool:
        return self.model is model and self.routing == routing and same_input(self.example, example)


def same_input(one: Example, other: Example) -> bool:
    """Whether a pass on one, under any edit, is a pass on the other."""
    fields = ("n_prompt", "targets", "spans")
    return (
        one.tokens.equal(other.tokens)
        and one.special.equal(other.special)
        and one.user_text.equal(other.user_text)
        and all(getattr(one, name) == getattr(other, name) for name in fields)
        and _same_or_none(one.counterfactual, other.counterfactual)
    )


def _same_or_none(one: Example | None, other: Example | None) -> bool:
    return same_input(one, other) if one and other else one is other
