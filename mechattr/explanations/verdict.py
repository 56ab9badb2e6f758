"""In words: whether an explanation beats its shuffles, and whether it is of this answer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mechattr.core.attribution import Attribution
from mechattr.core.readouts import reads_tokens
from mechattr.core.score import Score
from mechattr.metrics.controls import Gain, gain
from mechattr.metrics.specificity import TOO_ALIKE
from mechattr.viz.readable import metric_names, one_line

Outcome = Literal["better", "worse", "undecided"]
_OPENINGS = {
    "better": "the explanation beats its shuffled control",
    "worse": "the explanation is worse than its shuffled control",
    "undecided": "cannot tell whether the explanation beats its shuffled control",
}


@dataclass(frozen=True)
class Finding:
    """The verdict on one target. `str(finding)` says it in words.

    `outcome` is "better" if some metric's interval is above 0 and none is below, "worse" for the
    reverse, and otherwise "undecided". `gains` has, for each metric, the `value`, `low` and `high`
    of the gain over the control. `likeness` is the correlation with the explanations of unrelated
    answers. `specific` is False if that is 0.8 or more, and None if it is unknown or is high by the
    method's construction.
    """

    target: str
    outcome: Outcome
    gains: Mapping[str, Gain]
    likeness: float
    specific: bool | None
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Verdict:
    """A `Finding` for each target, in order. It prints as a line for each."""

    findings: tuple[Finding, ...]

    def __len__(self) -> int:
        return len(self.findings)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __getitem__(self, target: int) -> Finding:
        return self.findings[target]

    def __repr__(self) -> str:
        lines = "\n".join(map(str, self.findings))
        return lines or "No verdict: the explanation was not scored."


def judge(
    attribution: Attribution,
    scores: Sequence[Score],
    controls: Sequence[Score],
    specificity: Score | None,
) -> Verdict:
    """`scores` and `controls` are paired. Metrics with no steps get a line for the whole output."""
    labels, findings = attribution.example.row_labels, []
    pairs = dict(zip(metric_names(scores), zip(scores, controls, strict=True), strict=True))

    def gains_at(target: int | None, of_whole: bool) -> dict[str, Gain]:
        found = {}
        for name, (own, shuffled) in pairs.items():
            if own.steps and target is not None:
                found[name] = gain(own, shuffled, target)
            elif not own.steps and of_whole:
                found[name] = gain(own, shuffled, None)
        return {name: one for name, one in found.items() if one}

    for target, label in enumerate(labels):
        likeness = specificity.steps.get(target, math.nan) if specificity else math.nan
        specific, remark = _specific(attribution, likeness, specificity)
        gains = gains_at(target, of_whole=len(labels) == 1)
        findings.append(
            _finding(f'"{one_line(label, 60)}"', label, gains, likeness, specific, remark)
        )
    if len(labels) > 1 and (gains := gains_at(None, of_whole=True)):
        output = attribution.example.output
        findings.append(_finding("The whole output", output, gains, math.nan, None, ""))
    return Verdict(tuple(findings))


def _finding(
    subject: str,
    target: str,
    gains: dict[str, Gain],
    likeness: float,
    specific: bool | None,
    remark: str,
) -> Finding:
    above = any(one.low > 0 for one in gains.values())
    below = any(one.high < 0 for one in gains.values())
    outcome: Outcome = "undecided"
    if above != below:
        outcome = "better" if above else "worse"
    figures = ", ".join(f"{name} {_figure(one)}" for name, one in gains.items())
    evidence = f"gain in {figures}" if gains else "no metric gives a score for it alone"
    if above and below:
        evidence = f"the metrics disagree: {evidence}"
    sentence = f"{subject}: {_OPENINGS[outcome]} ({evidence}). {remark}".strip()
    return Finding(target, outcome, gains, likeness, specific, sentence)


def _figure(one: Gain) -> str:
    if math.isinf(one.low):
        return f"{one.value:+.3f}, from one draw"
    return f"{one.value:+.3f} [{one.low:+.3f}, {one.high:+.3f}]"


def _specific(
    attribution: Attribution, likeness: float, specificity: Score | None
) -> tuple[bool | None, str]:
    example = attribution.example
    if specificity is None or not reads_tokens(example.readout):
        return None, ""
    if math.isnan(likeness):
        return None, "Whether it is specific to this answer cannot be told from these scores."
    figure = f"correlation with unrelated answers {likeness:+.2f}"
    if likeness < TOO_ALIKE:
        return True, f"It is specific to this answer ({figure})."
    if specificity.details["by_construction"]:
        return None, f"By construction, this method gives any answer like scores ({figure})."
    remedy = "Try a foil or another method."
    if example.readout == "logit" and not example.has_foil:
        remedy = "The plain logit is the likely cause: use the readout log_odds, or a foil."
    return False, f"Do not trust it: it is not specific to this answer ({figure}). {remedy}"
