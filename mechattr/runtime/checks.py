"""What every method and metric asks before it starts."""

from collections.abc import Sequence

import torch

from mechattr.core.example import Counterfactual, Example
from mechattr.core.intervention import NO_EDITS, Intervention, Reach
from mechattr.core.readouts import Readout, UnnamedReadout, readout_name, reads_tokens
from mechattr.core.site import Site
from mechattr.runtime import passes
from mechattr.runtime.batch import Batch, Part
from mechattr.runtime.sweeps import clean_logits
from mechattr.runtime.view import View
from mechattr.support.errors import MechattrError, QuestionWarning, warn
from mechattr.support.numerics import widen
from mechattr.text.prompts import is_spelled_alike


def require_model(model: object) -> None:
    if not isinstance(model, View):
        raise MechattrError(
            f"Expected an ma.Model first, not a {type(model).__name__}. Wrap a TransformerLens "
            "model with ma.Model(hooked)."
        )


def check(model: View, example: Example) -> None:
    """Raise unless the model, with its hooks, can explain `example` by teacher forcing."""
    require_model(model)
    if isinstance(example, Counterfactual) and not example.targets:
        raise MechattrError(
            "A counterfactual is only a prompt. To explain it, use example.swapped(), which has "
            "the example's target."
        )
    if not isinstance(example, Example) or not example.targets:
        raise MechattrError(
            f"Expected an example with a target, not {example!r}. Make one with "
            "model.generate(prompt) or model.example(prompt, target=...)."
        )
    example.require_runnable()
    require_own(model, example)
    check_edits(model, example)
    if example.readout_site is not None:
        check_site(model, [example], example.readout_site)


def check_site(model: View, examples: Sequence[Example], site: Site) -> None:
    """Raise unless the model has it. A dictionary is also measured, the first time."""
    model.require_neurons(site)
    site.names(model.adapter.layout)
    if site.basis is not None:
        site.basis.vet(model, examples)


def check_first_position(model: View, example: Example, site: Site) -> None:
    if site.basis is not None and site.position_indices(example)[0] == 0:
        site.basis.vet_first_position(model, site)


def require_own(model: View, example: Example) -> None:
    adapter = model.adapter
    outputs = len(adapter.cfg.classes) if adapter.is_classifier else adapter.cfg.d_vocab
    read = example.targets + example.foils + example.target_set + example.foil_set
    if (
        (example.targets and example.is_classification != adapter.is_classifier)
        or int(example.tokens.max()) >= adapter.cfg.d_vocab
        or max(read, default=0) >= outputs
        or (example.targets and example.head != adapter.head)
        or not is_spelled_alike(adapter, example)
    ):
        raise MechattrError("This example was made by another model. Make it with this one.")
    adapter.check_fits(adapter.input_length(example), "The example")


def check_edits(model: View, example: Example, more: Intervention = NO_EDITS) -> None:
    """The view's own, or with `more` those added to them."""
    for edit in (more if more.edits else model.intervention).edits:
        if isinstance(edit.site, Site):
            edit.site.require_seen(example)
            if edit.site.basis is not None:
                edit.site.basis.vet(model, [example])
                if edit.kind not in ("steer", "patch"):  # These hardly rest on the values there.
                    check_first_position(model, example, edit.site)
    reach = more.reach if more.edits else model.reach
    if reach > Reach.POSITION and not model.adapter.is_classifier:
        _check_causal(model.with_edits(model.intervention + more), example)


def _check_causal(view: View, example: Example) -> None:
    forced = clean_logits(view, example)
    tolerance = max(2e-3, 8 * torch.finfo(forced.dtype).eps * float(forced.abs().max()))
    for target in {0, len(forced) - 1}:
        read = int(example.predicting_positions[target])
        try:
            with torch.no_grad():
                step = passes.run(view, Batch([Part(example, read + 1, [read])]))
        except (IndexError, RuntimeError, MechattrError):
            return  # The hook fits the whole sequence only, so that is its one meaning.
        gap = widen(step[0, 0]).log_softmax(-1) - widen(forced[target]).log_softmax(-1)
        if gap.abs().max() > tolerance:
            raise MechattrError(
                "Under these hooks teacher forcing does not reproduce generation: "
                f"log-probabilities differ by {float(gap.abs().max()):.3g}. A hook is random "
                "or depends on the sequence's length, as `x[:, -1] += v` does. Name positions "
                "instead, as in ma.steer(ma.Site(..., positions=[-1]), v)."
            )


def explained(model: View, example: Example, readout: Readout | None = None) -> Example:
    """The example with a method's own `readout`, if it has one.

    If that leaves a decoder's plain logit, which nobody asked for, it warns: once for each model.
    """
    example, adapter = example.reading(readout), model.adapter
    is_plain = isinstance(example.readout, UnnamedReadout) and not example.has_foil
    if is_plain and not adapter.is_classifier and not adapter.warned_of_plain_logit:
        warn(
            "This explains the target's plain logit. Much of that is shared by all tokens, so the "
            "scores may be the same for any answer. Give readout='log_odds' or a foil, or use "
            "ma.explain. To keep the logit, name it: readout='logit'.",
            QuestionWarning,
        )
        adapter.warned_of_plain_logit = True
    return example


def unheeded(example: Example) -> tuple[str, ...]:
    """The flag of a method that has a measure of its own, if the example asks for more."""
    if example.readout_site is not None:
        raise MechattrError(
            f"This method measures the prediction, so it cannot explain {example.readout_site}. "
            "Use Occlusion, Perturbation or a gradient method."
        )
    if example.head != "softmax":
        raise MechattrError(
            "This method compares distributions over rival answers, and this model's outputs each "
            "stand alone. Use Occlusion, Perturbation or a gradient method."
        )
    question = question_beyond_target(example)
    return (f"it ignores {question}, which Occlusion would explain",) if question else ()


def question_beyond_target(example: Example) -> str | None:
    """What the example asks that its target's probability does not answer, if anything."""
    if example.has_foil:
        return "the foil"
    if not reads_tokens(example.readout):
        return f"the readout {readout_name(example.readout)}"
    return None
