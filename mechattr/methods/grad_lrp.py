"""Grad-ELLM joined with a relevance pass. `docs/choosing.md` has the study behind it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.results import Attribution, on_all_positions
from mechattr.interventions.rules import lacks_neurons, lrp_rules
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.gradient import GradientMethod, Terms
from mechattr.runtime.model import Model
from mechattr.support.batches import Attempt
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Share


@dataclass(frozen=True, kw_only=True)
class _Relevance(GradientMethod):
    """As `AttnLRP(norm=True)`, but it also takes a model whose MLPs have no rule."""

    norm: bool = True

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        rules = lrp_rules(model, conservative=False, mlps=not lacks_neurons(model))
        return Terms.times_input(model.trace(examples, names, rules=rules))


@dataclass(frozen=True)
class GradLRP(GradELLM):
    """Two parts `GradELLM.recommended()` and one part `AttnLRP(norm=True)`. It is our own.

    Grad-ELLM credits the places that late layers read, and misses a cause that an early layer
    copied there. Relevance goes back to the tokens, but hardly depends on the answer. Each is
    scaled to sum to 1 over the text, and `relevance` is the second's share. That one takes a
    backward pass for each target. `by_layer` and `by_head` split only the first.
    """

    depth: Share = 0.25
    similarity: Literal["cosine", "attention"] = "attention"
    rules: Literal["gradient", "lrp"] = "lrp"
    relevance: Share = 0.33

    @classmethod
    def published(cls) -> NoReturn:
        raise MechattrError("GradLRP has no paper. Use GradELLM.published().")

    def in_batches(self, model: Model, examples: Sequence[Example]) -> Iterator[Attempt]:
        return _Relevance().in_batches(model, examples)

    def explain_batch(self, model: Model, batch: Sequence[Example]) -> list[Attribution]:
        asked = [example.reading(self.readout) for example in batch]
        if self._shares_passes(model, asked):
            read, carried = self._together(model, asked)
        else:
            read = super().explain_batch(model, asked)
            carried = _Relevance().explain_batch(model, asked)
        if self.clip_by:
            pairs = zip(read, carried, strict=True)
            carried = [early.pooled(late.columns, late.rows) for late, early in pairs]
        return [
            Attribution(
                late.example,
                (1 - self.relevance) * _shares(late) + self.relevance * _shares(early),
                columns=late.columns,
                flags=late.flags,
            )
            for late, early in zip(read, carried, strict=True)
        ]

    def _shares_passes(self, model: Model, examples: list[Example]) -> bool:
        """A long text needs Grad-ELLM's own pass, which holds no whole pattern."""
        is_plain = not any(e.whole_foil or e.readout_site for e in examples)
        is_long = model.is_long(max(len(example.tokens) for example in examples))
        return self.rules == "lrp" and is_plain and not is_long

    def _together(
        self, model: Model, examples: list[Example]
    ) -> tuple[list[Attribution], list[Attribution]]:
        """Relevance goes back through the heads, and so gives Grad-ELLM its gradient too."""
        layers, sizes = model.head_and_input_gradients(examples, *self._asked(model, examples[0]))
        carried = [
            Attribution(e, on_all_positions(e, own[: len(e.targets), : len(e.tokens)]) * e.visible)
            for e, own in zip(examples, sizes.cpu(), strict=True)
        ]
        return self._attributions(model, examples, layers), carried


def _shares(attribution: Attribution) -> Float[Tensor, "target unit"]:
    """Of the text's total, since a special token can draw most of the attention."""
    scores = attribution.scores
    total = scores[:, attribution.columns.any(~attribution.example.special)].sum(
        dim=1, keepdim=True
    )
    return (scores / total).where(total > 0, 0)
