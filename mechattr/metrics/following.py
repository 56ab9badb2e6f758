"""What a metric follows as the text is perturbed: the prediction, or the example's own question."""

from typing import Literal

from mechattr.core.example import Example
from mechattr.runtime.checks import question_beyond_target
from mechattr.support.errors import QuestionWarning, warn

Follow = Literal["prediction", "readout"] | None
"""None is "prediction", with a warning if that leaves out a foil, KL or a function."""


def unfollowed(follow: Follow, example: Example) -> tuple[str, ...]:
    """The flag of a metric that does not judge what was explained."""
    question = question_beyond_target(example)
    if follow == "readout" or question is None:
        return ()
    if follow is None:
        warn(
            f"This metric follows the model's prediction and ignores {question}, so it does not "
            "judge what was explained. Set follow='readout' to judge that, or follow='prediction' "
            "to keep it as it is.",
            QuestionWarning,
        )
    return (f"it ignores {question}",)


def target_alone(example: Example, readout: Literal["probability", "log_prob"]) -> Example:
    return example.without_foil().reading(readout)
