"""What `ma.explain` and the commands do unless they are told otherwise.

The readout is the one that `docs/choosing.md` supports. The classes keep the defaults that they
were released with.
"""

import dataclasses
from typing import Any

from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.perturbation import Occlusion
from mechattr.metrics.soft import PiSoftNC, PiSoftNS
from mechattr.runtime.attributing import Method
from mechattr.support.settings import has_setting

READOUT: Readout = "log_odds"


def method(example: Example) -> Method:
    """Grad-ELLM sees only attention, and so not what a site takes from its own token."""
    return GradELLM.recommended() if example.readout_site is None else Occlusion()


def metrics(seed: int) -> list[Any]:
    return [dataclasses.replace(kind.small(), seed=seed) for kind in (PiSoftNC, PiSoftNS)]


def following_the_question(metric: Any) -> Any:
    """The metric, made to judge a contrast, KL or function unless it was told what to follow."""
    if not has_setting(metric, "follow") or metric.follow or getattr(metric, "distance", None):
        return metric
    return dataclasses.replace(metric, follow="readout")
