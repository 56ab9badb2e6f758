"""Whether the words that an explanation names matter, and whether it is of this answer.

`Necessity` has made the test. Here its `Evidence` is found, in a form that the user can run again,
and put in plain words, which the terminal, the notebook and the page share.
"""

import dataclasses
import functools
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example, Span
from mechattr.core.readouts import RIVALS, rivals_of
from mechattr.core.results import Attribution, Score
from mechattr.core.sweeps import Pending, readouts, ready, target_logits, together
from mechattr.core.units import characters, text_of
from mechattr.games.tokens import blank_token
from mechattr.metrics.base import Gain, gain, mean
from mechattr.metrics.necessity import Blanking, Reason, Trial, Words, reads_answer
from mechattr.metrics.of_methods import TOO_ALIKE
from mechattr.support.errors import MechattrError, MechattrWarning, inert
from mechattr.text import prompts
from mechattr.viz.caption import listed, metric_names, one_line

Outcome = Literal["better", "worse", "undecided"]
_OUTCOMES: dict[Reason, Outcome] = {"confirmed": "better", "refuted": "worse"}


_RIVALS_NAMED = 2
_A_WORD = re.compile(r"\s*\w\w")


@dataclass(frozen=True)
class Evidence:
    """What happened when some `words` were blanked.

    `prompt` is the changed text up to the target, or its ids where no text would give the same
    result. `before` and `after` are the target's probability, and `answer` is the top token or
    class afterwards. With a site, a function or KL as the readout, or a regression, they are that
    number, and there is no answer.
    """

    words: tuple[str, ...]
    prompt: str | list[int]
    before: float
    after: float
    answer: str | None = None
    foil_before: float | None = None
    foil_after: float | None = None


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
    witness, findings = EvidenceFinder(blanking), []
    pairs = dict(zip(metric_names(scores), zip(scores, controls, strict=True), strict=True))
    shown = blanking.model.run(together(map(witness.of_trial, trials, range(len(trials)))))
    for row, (trial, (evidence, missed)) in enumerate(zip(trials, shown, strict=True)):
        run = blanking.rows.runs[row]
        target, rivals = _target(attribution.example, run), witness.rivals(row)
        case = Case(blanking, row, target, trial, evidence, missed, rivals)
        found = {name: gain(own, shuffled, range(*run)) for name, (own, shuffled) in pairs.items()}
        gains = {name: one for name, one in found.items() if one}
        likeness, specific = _specific(specificity, run)
        lines = _result_lines(case)
        if specific is False:
            lines += _unspecific_lines(case, likeness, attribution.example.readout)
        lines += _rival_lines(case) + _gain_lines(gains)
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
    yield about_test(blanking)
    if name == "Occlusion":
        yield "Occlusion makes much the same changes, so when it passes, that is by construction."
    if any(one.specific is None and one.likeness >= TOO_ALIKE for one in findings):
        yield f"By construction, {name} gives any answer much the same scores."
    elif all(one.specific for one in findings):
        yield f"The scores of {name} are specific: unrelated answers get others."


class EvidenceFinder:
    """Gives the evidence for any set of words, and the answers that a row competed with."""

    def __init__(self, blanking: Blanking) -> None:
        self.blanking, self.model, self.example = blanking, blanking.model, blanking.example

    @functools.cached_property
    def clean(self) -> Tensor | None:
        if self.blanking.game.clean is None and reads_answer(self.example):
            return self.model.run(target_logits(self.example))
        return self.blanking.game.clean

    def of_trial(self, trial: Trial, row: int) -> Pending[list[Any]]:
        """For the claim, and for the words that it missed if it is refuted."""
        missed: Pending[Any] = ready(None)
        if trial.reason == "refuted":
            missed = self.evidence(trial.other.words, row)
        return together([self.evidence(trial.claim.words, row), missed])

    def evidence(self, blanked: Words, row: int) -> Pending[Evidence]:
        example, (first, stop) = self.example, self.blanking.rows.runs[row]
        words = tuple(self.blanking.text(word).strip() for word in sorted(blanked))
        is_blank = torch.zeros_like(example.special)
        for word in blanked:
            is_blank[slice(*self.blanking.runs[word])] = True
        is_blank &= ~example.special
        tokens = example.tokens.masked_fill(is_blank, blank_token(self.model))
        changed, targets = dataclasses.replace(example, tokens=tokens), slice(first, stop)

        ids = tokens[: example.n_prompt + first].tolist()
        prompt: str | list[int] = ids
        text = self._text(is_blank, len(ids))
        again = self._encoded(text)
        if again is not None and again.tokens.tolist() == ids:
            prompt = text
        elif again is not None and self._may_retokenise(len(ids)):
            prompt, changed = text, self._asked_of(again, first, stop)
            targets = slice(0, stop - first)

        if self.clean is None or not reads_answer(example):
            before, after = (self.blanking.value(one, row) for one in ((), blanked))
            return ready(Evidence(words, prompt, before, after))
        before, foil_before = self._probabilities(example, self.clean, slice(first, stop))

        def finish(logits: Float[Tensor, "target vocab"]) -> Evidence:
            after, foil_after = self._probabilities(changed, logits, targets)
            answer = self._name(int(logits[targets.start].argmax()))
            return Evidence(words, prompt, before, after, answer, foil_before, foil_after)

        return target_logits(changed).then(finish)

    def rivals(self, row: int) -> tuple[str, ...]:
        """The likeliest first, without the target's own variants in case and spacing."""
        example, first = self.example, self.blanking.rows.cuts[row]
        if self.clean is None or not reads_answer(example):
            return ()
        if example.foil_set:
            return tuple(map(self._name, example.foil_set))
        if example.has_foil:
            return ("".join(map(self._name, example.foil_ids)),)
        if example.head != "softmax":
            return ()
        own = {self._name(id_).strip().casefold() for id_ in example.target_sets[first]}
        names = map(self._name, rivals_of(self.clean, example.target_sets)[first].tolist())
        return tuple(name for name in names if name.strip().casefold() not in own)

    def _probabilities(
        self, example: Example, logits: Float[Tensor, "target vocab"], targets: slice
    ) -> tuple[float, float | None]:
        """Of the target and of its foil."""
        own = example.log_probs(logits)[targets].double().sum()
        if not example.has_foil:
            return float(own.exp()), None
        lead = self.model.run(readouts(example.reading("log_prob"))).sum()
        return float(own.exp()), float((own - lead).exp())

    def _name(self, id_: int) -> str:
        processor = self.model.processor
        if processor.is_classifier:
            return processor.cfg.classes[id_]
        return prompts.labels_after(processor, self.example, [id_])[0]

    def _text(self, is_blank: Bool[Tensor, "pos"], stop: int) -> str:
        """Of the first positions. The tokenizer adds the markers at either end by itself."""
        example, tokenizer = self.example, self.model.processor.tokenizer
        if tokenizer is None:
            return ""
        filler = tokenizer.decode([blank_token(self.model)]).strip()
        typed = [at for at, (start, end) in enumerate(example.offsets[:stop]) if start < end]
        units = characters(example)
        return "".join(
            f" {filler}" * (end - start) if is_blank[start] else label
            for label, (start, end) in zip(units.labels, units.runs, strict=True)
            if typed and typed[0] <= start <= typed[-1]
        )

    def _encoded(self, text: str) -> Example | None:
        try:
            with warnings.catch_warnings(action="ignore", category=MechattrWarning):
                return prompts.encode(self.model.processor, text)
        except MechattrError:  # There is no tokenizer, or nothing but blanks.
            return None

    def _may_retokenise(self, stop: int) -> bool:
        """Many tokenizers join blanks. That is harmless, unless an edit counts on positions."""
        model, example = self.model, self.example
        if model.intervention.edits or model.has_user_hooks() or not reads_answer(example):
            return False
        unchanged = self._encoded(self._text(torch.zeros_like(example.special), stop))
        return unchanged is not None and unchanged.tokens.equal(example.tokens[:stop])

    def _asked_of(self, prompt: Example, first: int, stop: int) -> Example:
        if first == 0:  # It may have a foil, or be a set.
            return dataclasses.replace(self.example, counterfactual=prompt).swapped()
        return prompts.with_target(self.model.processor, prompt, self.example.targets[first:stop])


class Case(NamedTuple):
    """All that is known of one word of the answer."""

    blanking: Blanking
    row: int
    target: str
    trial: Trial
    evidence: Evidence
    missed: Evidence | None
    rivals: tuple[str, ...]


def _result_lines(case: Case) -> list[str]:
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


def _rival_lines(case: Case) -> list[str]:
    """Only the first word of an answer can be given a foil."""
    example = case.blanking.example
    names = [name for name in case.rivals if example.is_classification or _A_WORD.match(name)]
    if case.row or example.has_foil or len(names) < _RIVALS_NAMED:
        return []
    shown = [one_line(name) for name in names[:_RIVALS_NAMED]]
    foil = json.dumps(names[0], ensure_ascii=False)
    return [f"Its rivals were {listed(shown)}. To ask why not {shown[0]}: --foil {foil}"]


def _gain_lines(by_metric: Mapping[str, Gain]) -> list[str]:
    figures = ", ".join(f"{name} {_interval(one)}" for name, one in by_metric.items())
    return [f"Gain over shuffled scores, with 95% intervals: {figures}."] if figures else []


def _unspecific_lines(case: Case, likeness: float, readout: object) -> list[str]:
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
    if is_shared and evidence.foil_after is None:
        return f"{said} But its rivals fall with it."
    return said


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
    if f"{one.low:.3f}" == f"{one.high:.3f}":
        return f"{one.value:+.3f} in every draw"
    return f"{one.value:+.3f} [{one.low:+.3f}, {one.high:+.3f}]"


def settings_in_words(names: Sequence[str]) -> str:
    """`A(b=1, c='d')` becomes "A with b 1, c d". A name that has no settings is left out."""
    spelled = []
    for full in dict.fromkeys(names):
        name, _, inside = full.partition("(")
        if inside:
            own = inside.rpartition(")")[0].replace("=", " ").replace("'", "")
            spelled.append(f"{name} with {own}")
    return f"Settings: {'; '.join(spelled)}." if spelled else ""
