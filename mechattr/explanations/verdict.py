"""Whether the words that an explanation names matter, and whether it is of this answer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example, Span
from mechattr.core.score import Score
from mechattr.core.units import text_of
from mechattr.explanations import wording
from mechattr.explanations.evidence import Evidence, Witness
from mechattr.metrics.blanking import Blanking
from mechattr.metrics.common import mean
from mechattr.metrics.controls import Gain, gain
from mechattr.metrics.necessity import Reason, Trial
from mechattr.metrics.specificity import TOO_ALIKE
from mechattr.support.errors import inert
from mechattr.viz.readable import metric_names

Outcome = Literal["better", "worse", "undecided"]
_OUTCOMES: dict[Reason, Outcome] = {"confirmed": "better", "refuted": "worse"}


@dataclass(frozen=True)
class Finding:
    """The verdict on one word of the answer. `str(finding)` says it in a few lines.

    `outcome` is "better" if the explanation's top words are confirmed, "worse" if they are refuted,
    and otherwise "undecided", for the `reason` given. `evidence` is what happened without them, and
    `missed` the same for the words that a refuted explanation should have named. `rivals` are the
    answers that the target competed with, the likeliest first.

    `likeness` is the correlation with the explanations of unrelated answers. `specific` is False if
    that is 0.8 or more, and None if it is unknown or is high by the method's construction. `gains`
    has, for each metric that was added, the `value`, `low` and `high` of the gain over its control.
    """

    target: str
    outcome: Outcome
    reason: Reason
    evidence: Evidence
    missed: Evidence | None
    rivals: tuple[str, ...]
    gains: Mapping[str, Gain]
    likeness: float
    specific: bool | None
    sentence: str

    def __str__(self) -> str:
        return self.sentence


@dataclass(frozen=True, repr=False)
class Verdict:
    """A `Finding` for each word of the answer, in order. `notes` hold for them all."""

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.findings)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __getitem__(self, word: int) -> Finding:
        return self.findings[word]

    def __repr__(self) -> str:
        paragraphs = [*map(str, self.findings), " ".join(self.notes)]
        return (
            "\n\n".join(filter(None, paragraphs)) or "No verdict: the explanation was not scored."
        )


def judge(
    blanking: Blanking,
    trials: Sequence[Trial],
    attribution: Attribution,
    scores: Sequence[Score],
    controls: Sequence[Score],
    specificity: Score | None,
) -> Verdict:
    """`scores` and `controls` are paired, and have no say in the outcome."""
    witness, findings = Witness(blanking), []
    pairs = dict(zip(metric_names(scores), zip(scores, controls, strict=True), strict=True))
    for row, trial in enumerate(trials):
        run = blanking.rows.runs[row]
        target, rivals = _target(attribution.example, run), witness.rivals(row)
        evidence = witness.evidence(trial.claim.words, row)
        missed = witness.evidence(trial.other.words, row) if trial.reason == "refuted" else None
        case = wording.Case(blanking, row, target, trial, evidence, missed, rivals)
        found = {name: gain(own, shuffled, range(*run)) for name, (own, shuffled) in pairs.items()}
        gains = {name: one for name, one in found.items() if one}
        likeness, specific = _specific(specificity, run)
        lines = wording.result(case)
        if specific is False:
            lines += wording.unspecific(case, likeness, attribution.example.readout)
        lines += wording.rivals(case) + wording.gains(gains)
        outcome = _OUTCOMES.get(trial.reason, "undecided")
        facts = evidence, missed, rivals, gains, likeness, specific
        sentence = "\n".join(map(inert, lines))
        findings.append(Finding(target, outcome, trial.reason, *facts, sentence))
    return Verdict(tuple(findings), tuple(_notes(blanking, attribution, findings)))


def _target(example: Example, run: Span) -> str:
    first, stop = run
    if example.row_labels != example.labels[example.n_prompt :]:  # A class, contrast, set or site.
        return "".join(example.row_labels[first:stop])
    return text_of(example, (example.n_prompt + first, example.n_prompt + stop))


def _specific(specificity: Score | None, run: Span) -> tuple[float, bool | None]:
    if specificity is None:
        return math.nan, None
    likeness = mean(specificity.steps[at] for at in range(*run) if at in specificity.steps)
    if math.isnan(likeness) or (likeness >= TOO_ALIKE and specificity.details["by_construction"]):
        return likeness, None
    return likeness, likeness < TOO_ALIKE


def _notes(
    blanking: Blanking, attribution: Attribution, findings: Sequence[Finding]
) -> Iterator[str]:
    name = attribution.method.partition("(")[0]
    yield wording.about_test(blanking)
    if name == "Occlusion":
        yield "Occlusion makes much the same changes, so when it passes, that is by construction."
    if any(one.specific is None and one.likeness >= TOO_ALIKE for one in findings):
        yield f"By construction, {name} gives any answer much the same scores."
    elif all(one.specific for one in findings):
        yield f"The scores of {name} are specific: unrelated answers get others."
