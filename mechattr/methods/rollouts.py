"""Which steps of a chain of reasoning steer its answer (Bogdan et al., arXiv 2506.19143).

A graph holds the later text fixed. Here the model writes it again, from just before each step and
from just after it, and the final answers are compared. One step's "after" is the next one's
"before", so each cut between steps is rolled out once, in rounds, until its steps are decided.
The rollouts from different cuts are paired by their random draws, so that a step which changes
nothing shows as no change, and not as noise.
"""

import dataclasses
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from mechattr.core.example import Example, Span
from mechattr.core.units import Grouping, group, sentences, text_of
from mechattr.methods.cage import check_graph
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, warn
from mechattr.support.intervals import paired_shares
from mechattr.text import prompts

_FIRST_ROUND = 8
_NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


@dataclass(frozen=True)
class Step:
    """The shares of rollouts that reach the example's own answer, `before` and `after` a step.

    `low` and `high` bound the `change`. Its `outcome` is "steers" if they exclude 0, "does not" if
    they lie within the margin, and otherwise "undecided".
    """

    text: str
    positions: Span
    before: float
    after: float
    low: float
    high: float
    outcome: Literal["steers", "does not", "undecided"]

    @property
    def change(self) -> float:
        return self.after - self.before

    def __str__(self) -> str:
        said = {"steers": "Steers", "does not": "Steers little", "undecided": "Undecided"}
        return (
            f"{said[self.outcome]}: from {self.before:.0%} to {self.after:.0%}, a change of "
            f"{self.low:+.0%} to {self.high:+.0%}."
        )


@dataclass(frozen=True, repr=False)
class Rollouts:
    """A `Step` for each part of the output before its `answer`, from `count` rollouts in all."""

    example: Example
    answer: Hashable
    steps: tuple[Step, ...]
    count: int

    def __repr__(self) -> str:
        lines = [f"{step.text!r} {step}" for step in self.steps]
        return "\n".join([f"{self.count} rollouts, for the answer {self.answer!r}", *lines])

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame([{**vars(step), "change": step.change} for step in self.steps])


def last_number(output: str) -> Hashable:
    numbers = _NUMBER.findall(output)
    return float(numbers[-1].replace(",", "")) if numbers else None


def last_word(output: str) -> Hashable:
    return next(reversed(re.findall(r"\w+", output.casefold())), None)


def rollouts(
    model: Model,
    example: Example,
    answer: Callable[[str], Hashable] | None = None,
    *,
    units: Grouping = sentences,
    most: int = defaults.ROLLOUTS,
    margin: float = 0.2,
    temperature: float = 1.0,
    max_tokens: int | None = None,
    seed: int = 0,
) -> Rollouts:
    """How each step of the output changes the chance that the model goes on to the same answer.

    `answer` reads the final answer from an output: by default its last number, or if the example's
    has none its last word. A cut gets up to `most` rollouts, and fewer once the steps beside it are
    known to steer, or to change the chance by less than `margin`. Intervals hold at 95% over all
    the rounds. An output may have `max_tokens`: by default half as many again as the example's.
    """
    check(model, example)
    nodes = group(example, units)
    check_graph(example, nodes, "normalised")
    if not model.processor.continues_the_prompt:
        raise MechattrError("Rollouts need a causal language model. Use ma.cage on this one.")
    if not (isinstance(most, int) and most >= 1 and 0 < margin < 1 and temperature > 0):
        raise MechattrError(
            "Give `most` from 1 up, a `margin` below 1, and a `temperature` above 0."
        )
    answer = answer or (last_word if last_number(example.output) is None else last_number)
    if (own := answer(example.output)) is None:
        raise MechattrError("No answer was found in the output. Give `answer`, a function of it.")
    runs = _steps(example, [run for run in nodes.runs if run[0] >= example.n_prompt])
    length = max_tokens or min(
        len(example.targets) * 3 // 2, model.processor.room_after(example.n_prompt)
    )
    if length < len(example.targets):
        raise MechattrError(
            f"The output itself has {len(example.targets)} tokens. Raise max_tokens."
        )
    writer = _Writer(model, example, length, float(temperature), seed)
    cuts = [runs[0][0], *(stop for _, stop in runs)]
    hits: dict[int, list[bool]] = {cut: [] for cut in cuts}
    sizes = sorted({most, *(_FIRST_ROUND << n for n in range((most // _FIRST_ROUND).bit_length()))})
    steps: dict[Span, Step] = {}
    for size in progress("rolling out", sizes):
        waiting = [run for run in runs if run not in steps or steps[run].outcome == "undecided"]
        for cut in sorted({cut for run in waiting for cut in run}):
            outputs = writer.outputs(cut, range(len(hits[cut]), size))
            hits[cut] += [answer(output) == own for output in outputs]
        steps |= {run: _step(example, run, hits, margin, len(sizes)) for run in waiting}
    count = sum(map(len, hits.values()))
    if writer.unfinished > count / 2:
        warn(
            f"{writer.unfinished} of {count} rollouts were cut off at {length} tokens, so what was "
            "read from them may be no answer. Raise max_tokens."
        )
    return Rollouts(example, own, tuple(steps.values()), count)


def _steps(example: Example, runs: list[Span]) -> list[Span]:
    """Those before the last one that holds a word or a number, which is the answer."""
    said = [
        number
        for number, run in enumerate(runs)
        if not example.special[run[0]] and re.search(r"\w", text_of(example, run))
    ]
    if not said or not said[-1]:
        raise MechattrError("The output has no step before its answer. Let the model reason first.")
    return runs[: said[-1]]


def _step(
    example: Example, run: Span, hits: dict[int, list[bool]], margin: float, rounds: int
) -> Step:
    """Any round may stop, so each has a stricter interval."""
    before, after = (np.array(hits[cut]) for cut in run)
    _, low, high = paired_shares(before, after, 1 - 0.05 / rounds)
    text = text_of(example, run).strip()
    step = Step(text, run, float(before.mean()), float(after.mean()), low, high, "undecided")
    if low > 0 or high < 0:
        return dataclasses.replace(step, outcome="steers")
    return dataclasses.replace(step, outcome="does not") if max(-low, high) < margin else step


@dataclass
class _Writer:
    model: Model
    example: Example
    length: int
    temperature: float
    seed: int
    unfinished: int = 0

    def outputs(self, cut: int, numbers: range) -> list[str]:
        """Whole outputs, which are the example's up to `cut`. That part is run only once."""
        example, written = self.example, self.example.tokens[self.example.n_prompt : cut].tolist()
        seeds = [(self.seed, number) for number in numbers]
        found = self.model.branches(example, written, self.length, self.temperature, seeds)
        processor = self.model.processor
        self.unfinished += sum(ids[-1] not in processor.stop_ids for ids in found)
        return [
            prompts.with_target(processor, example.without_target(), ids).output for ids in found
        ]
