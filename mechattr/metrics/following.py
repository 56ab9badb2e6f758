"""What a metric follows as the text is perturbed: the prediction, or the example's own question."""

from typing import Final, Literal

from mechattr.core.example import Example, question_beyond_target
from mechattr.support.errors import MechattrError

Follow = Literal["example", "prediction", "readout"]
"""What the "example" asks for is the prediction, unless it has a foil or reads KL or a function. A
site's activation, and a regression's value, are always followed."""
FOLLOW: Final = "example"


def is_plain_number(example: Example) -> bool:
    return example.readout_site is not None or example.head == "value"


def follows_readout(follow: Follow, example: Example) -> bool:
    if example.readout_site is not None and follow == "prediction":
        raise MechattrError(
            f"This explains {example.readout_site}, and not the prediction. Leave out `follow`."
        )
    if follow == "example" and question_beyond_target(example):
        return True
    return follow == "readout" or is_plain_number(example)


def unfollowed(follow: Follow, example: Example) -> tuple[str, ...]:
    """The flag of a metric that was told not to judge what was explained."""
    question = question_beyond_target(example)
    if follows_readout(follow, example) or question is None:
        return ()
    return (f"it ignores {question}",)


def target_alone(example: Example, readout: Literal["probability", "log_prob"]) -> Example:
    return example.without_foil().reading(readout)
