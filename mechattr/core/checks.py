"""What every method and metric asks before it starts."""

from typing import Any

from mechattr.core.example import Example
from mechattr.core.readouts import Readout, UnnamedReadout, readout_name, reads_tokens
from mechattr.support.errors import MechattrError, QuestionWarning, warn


def require_model(model: Any) -> None:
    if not hasattr(model, "engine"):
        raise MechattrError(
            f"Expected an ma.Model first, not a {type(model).__name__}. Wrap a TransformerLens "
            "model with ma.Model(hooked)."
        )


def check(model: Any, example: Any) -> None:
    """Raise unless `model` is ours and, with its hooks, can explain `example`."""
    require_model(model)
    model.engine.check(example)


def explained(model: Any, example: Example, readout: Readout | None = None) -> Example:
    """The example with a method's own `readout`, if it has one.

    If that leaves a decoder's plain logit, which nobody asked for, it warns: once for each model.
    """
    example, backend = example.reading(readout), model.engine.backend
    is_plain = isinstance(example.readout, UnnamedReadout) and not example.has_foil
    if is_plain and not backend.is_classifier and not backend.warned_of_plain_logit:
        warn(
            "This explains the target's plain logit. Much of that is shared by all tokens, so the "
            "scores may be the same for any answer. Give readout='log_odds' or a foil, or use "
            "ma.explain. To keep the logit, name it: readout='logit'.",
            QuestionWarning,
        )
        backend.warned_of_plain_logit = True
    return example


def unheeded(example: Example) -> tuple[str, ...]:
    """The flag of a method that has a measure of its own, if the example asks for more."""
    question = question_beyond_target(example)
    return (f"it ignores {question}, which Occlusion would explain",) if question else ()


def question_beyond_target(example: Example) -> str | None:
    """What the example asks that its target's probability does not answer, if anything."""
    if example.has_foil:
        return "the foil"
    if not reads_tokens(example.readout):
        return f"the readout {readout_name(example.readout)}"
    return None
