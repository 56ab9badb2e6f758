"""Does a reading show what the context put in a state, or the model's prior? (arXiv 2602.00300)

The paper's code and exact definitions are not public, so most of those here are ours.
"""

from mechattr.bias.baselines import PROMPTS, fair_steer, fine_tune
from mechattr.bias.layers import choose_layer
from mechattr.bias.show import controls, show_rate, two_way, two_way_sweep
from mechattr.bias.task import Noun, Task, frequency_gaps, frequency_regression, split

__all__ = [
    "PROMPTS",
    "Noun",
    "Task",
    "choose_layer",
    "controls",
    "fair_steer",
    "fine_tune",
    "frequency_gaps",
    "frequency_regression",
    "show_rate",
    "split",
    "two_way",
    "two_way_sweep",
]
