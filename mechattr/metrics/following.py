"""What a metric follows as the text is perturbed: the prediction, or the example's own question."""

from typing import Literal

from mechattr.core.example import Example
from mechattr.runtime.checks import question_beyond_target
from mechattr.support.errors import MechattrError, QuestionWarning, warn

Follow = Literal["prediction", "readout"] | None
"""None is "prediction", with a warning if that leaves out a foil, KL or a function. A site's
activation, and a regression's value, are always followed."""


def follows_readout(follow: Follow, example: Example) -> bool:
    if example.readout_site is not None and follow == "prediction":
        raise MechattrError(
            f"This explains {example.readout_site}, and not the prediction. Leave out `follow`."
        )
    return follow == "readout" or example.readout_site is not None or example.head == "value"


def unfollowed(follow: Follow, example: Example) -> tuple[str, ...]:
    """The flag of a metric that does not judge what was explained."""
    question = question_beyond_target(example)
    if follows_readout(follow, example) or question is None:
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
