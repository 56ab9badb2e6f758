"""The passes that all soft metrics and all methods share for one example."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import Intervention, as_intervention
from mechattr.core.sweeps import Sweep, pending, readouts, whole_logits
from mechattr.interventions.embeddings import fill_tokens
from mechattr.interventions.routing import Routing
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model


@dataclass(frozen=True, eq=False)
class Reference:
    """The clean logits, and those with the user's text zeroed, at every target."""

    model: Model
    example: Example
    under: Intervention
    """The routing."""
    ends: Intervention
    """Two variants: the clean text, and the zeroed one."""
    logits: Float[Tensor, "2 target vocab"]

    @classmethod
    def of(cls, model: Model, example: Example, routing: Routing) -> "Reference":
        check(model, example)
        under = as_intervention(routing(model, example))
        model.require_fit(under)
        zeroed = torch.stack([torch.zeros_like(example.user_text), example.user_text])
        ends = fill_tokens(torch.zeros(len(example.tokens), 1), zeroed)
        logits = model.run(pending(Sweep(example, ends, whole_logits, under=under)))
        return cls(model, example, under, ends, logits)

    @property
    def clean(self) -> Float[Tensor, "target vocab"]:
        return self.logits[0]

    @property
    def zero(self) -> Float[Tensor, "target vocab"]:
        return self.logits[1]

    def readouts(self, example: Example) -> Float[Tensor, "2 target"]:
        """Clean and zeroed, for any question about the same input."""
        if example.whole_foil or example.readout_site:
            return self.model.run(readouts(example, self.ends, under=self.under))
        return example.read(self.logits, clean=self.clean)
