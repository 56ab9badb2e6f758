"""The verdict in plain words, which the terminal, the notebook and the page share."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mechattr.core.readouts import RIVALS
from mechattr.explanations.evidence import Evidence
from mechattr.metrics.blanking import Blanking, Words, reads_answer
from mechattr.metrics.controls import Gain
from mechattr.metrics.necessity import Trial
from mechattr.viz.readable import listed, one_line

_RIVALS_NAMED = 2
_A_WORD = re.compile(r"\s*\w\w")


class Case(NamedTuple):
    """All that is known of one word of the answer."""

    blanking: Blanking
    row: int
    target: str
    trial: Trial
    evidence: Evidence
    missed: Evidence | None
    rivals: tuple[str, ...]


def result(case: Case) -> list[str]:
    """What the explanation claims, and what the test found."""
    trial, subject = case.trial, _subject(case)
    claim, other = (_phrases(case.blanking, one.words) for one in (trial.claim, trial.other))
    without = _without(case, case.evidence)
    said = f"The explanation says that {subject} rests on {claim}."
    match trial.reason:
        case "confirmed":
            rest = "No other words matter as much."
            if trial.share < 1:
                rest = f"It also rests on {other}, which matters more."
            if min(trial.claim.words) >= case.blanking.in_prompt:
                claim += ", earlier in the answer"
            return [f"{subject} rests on {claim}.", f"Confirmed: {without} {rest}"]
        case "refuted" if case.missed:
            missed = f"It missed {other}: {_without(case, case.missed)}"
            return [said, f"Refuted: {_in_spite_of(case)}", missed]
        case "too close":
            return [said, f"Undecided: {without} But {other} matters somewhat more."]
        case "stated twice":
            twice = "as when a cause is stated twice"
            return [said, f"Undecided: that shows only once {other} is blanked too, {twice}."]
        case "needs no prompt":
            return [f"{subject} hardly depends on the prompt, so there is nothing to confirm."]
        case "no claim":
            return [f"Undecided: for {subject}, the explanation singles out no word."]
    return [said, "Undecided: no word matters much on its own. The answer may rest on many."]


def rivals(case: Case) -> list[str]:
    """Only the first word of an answer can be given a foil."""
    example = case.blanking.example
    names = [name for name in case.rivals if example.is_classification or _A_WORD.match(name)]
    if case.row or example.has_foil or len(names) < _RIVALS_NAMED:
        return []
    shown = [one_line(name) for name in names[:_RIVALS_NAMED]]
    foil = json.dumps(names[0], ensure_ascii=False)
    return [f"Its rivals were {listed(shown)}. To ask why not {shown[0]}: --foil {foil}"]


def gains(by_metric: Mapping[str, Gain]) -> list[str]:
    figures = ", ".join(f"{name} {_interval(one)}" for name, one in by_metric.items())
    return [f"Gain over shuffled scores, with 95% intervals: {figures}."] if figures else []


def unspecific(case: Case, likeness: float, readout: object) -> list[str]:
    remedy = "Try a foil or another method."
    if readout == "logit" and not case.blanking.example.has_foil:
        remedy = "The plain logit is the likely cause: use the readout log_odds, or a foil."
    return [
        "Do not trust it to explain this answer: unrelated answers get much the same scores "
        f"(correlation {likeness:.2f}). {remedy}"
    ]


def about_test(blanking: Blanking) -> str:
    example, reading = blanking.example, ""
    if reads_answer(example) and example.has_foil:
        reading = ", and reads the answer against its foil"
    elif reads_answer(example) and example.head == "softmax":
        others = "the other classes" if example.is_classification else f"its {RIVALS} main rivals"
        reading = f", and reads the answer against {others}"
    return f"The test blanks words, the explanation's and others{reading}."


def _subject(case: Case) -> str:
    """The target with its probability, and likewise its foil."""
    evidence, example = case.evidence, case.blanking.example
    if not example.has_foil:
        return f"{_quoted(case.target)} ({_figure(case, evidence.before)})"
    own, _, foil = case.target.partition(" vs ")
    if not (example.target_set or example.is_classification):
        own = example.output
    if not example.foil_set and case.rivals:
        foil = case.rivals[0]
    if evidence.foil_before is None:
        return f"{_quoted(own)} over {_quoted(foil)} ({_figure(case, evidence.before)})"
    shares = percent(evidence.before), percent(evidence.foil_before)
    return f"{_quoted(own)} ({shares[0]}) over {_quoted(foil)} ({shares[1]})"


def _without(case: Case, evidence: Evidence) -> str:
    words = "that word" if len(evidence.words) == 1 else "those words"
    before, after = (_figure(case, one) for one in (evidence.before, evidence.after))
    if evidence.foil_after is not None:
        change = f"they have {after} and {percent(evidence.foil_after)}"
    elif before == after:
        change = f"it stays at {after}"
    else:
        change = f"it {'falls' if evidence.after < evidence.before else 'rises'} to {after}"
    answer, example = evidence.answer, case.blanking.example
    first = example.output if example.is_classification else example.labels[_position(case)]
    if answer is not None and answer != first and example.head == "softmax":
        change += f", and the model says {_quoted(answer)}"
    return f"without {words} {change}."


def _position(case: Case) -> int:
    return case.blanking.example.n_prompt + case.blanking.rows.cuts[case.row]


def _in_spite_of(case: Case) -> str:
    """A broken sentence can lower the answer a long way, and that needs saying."""
    evidence, said = case.evidence, _without(case, case.evidence)
    if not case.rivals or case.blanking.example.is_classification or not evidence.after:
        return said
    fall = math.log(evidence.before / evidence.after)
    is_shared = fall > math.log(2) and case.trial.claim.fall < fall / 4
    return said + " But its rivals fall with it." * (is_shared and evidence.foil_after is None)


def _phrases(blanking: Blanking, words: Words) -> str:
    """Neighbours are quoted together."""
    phrases: list[str] = []
    for word in sorted(words):
        if word - 1 in words and blanking.runs[word - 1][1] == blanking.runs[word][0]:
            phrases[-1] += blanking.text(word)
        else:
            phrases.append(blanking.text(word))
    return listed(list(dict.fromkeys(map(_quoted, phrases))))


def _quoted(text: str) -> str:
    return f'"{one_line(text, 60)}"'


def _figure(case: Case, value: float) -> str:
    return percent(value) if reads_answer(case.blanking.example) else f"{value:z.3g}"


def percent(probability: float) -> str:
    """With one digit of its distance from 0 or from 1, where that is under 1%."""
    distance = min(probability, 1 - probability)
    if distance < 1e-5:
        return "under 0.001%" if probability < 0.5 else "over 99.999%"
    digits = max(0, -math.floor(math.log10(distance) + 0.02) - 2)
    return f"{probability:.{digits}%}"


def _interval(one: Gain) -> str:
    if math.isinf(one.low):
        return f"{one.value:+.3f}, from one draw"
    return f"{one.value:+.3f} [{one.low:+.3f}, {one.high:+.3f}]"


def settings(names: Sequence[str]) -> str:
    """`A(b=1, c='d')` becomes "A with b 1, c d". A name that has no settings is left out."""
    spelled = []
    for full in dict.fromkeys(names):
        name, _, inside = full.partition("(")
        if inside:
            own = inside.rpartition(")")[0].replace("=", " ").replace("'", "")
            spelled.append(f"{name} with {own}")
    return f"Settings: {'; '.join(spelled)}." if spelled else ""
