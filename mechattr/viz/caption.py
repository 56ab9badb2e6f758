"""What a view says about itself in plain words, for a reader who was sent nothing else."""

import collections
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechattr.core import earlier_defaults
from mechattr.core.example import Example
from mechattr.core.readouts import readout_name
from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.units import Units, characters, group, sentences, text_of, words
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError
from mechattr.support.files import public_name

NOT_RECORDED = "not recorded"
_MOST_EDITS = 4
_ABLATIONS = {kind: f"{kind} ablation" for kind in ("zero", "mean", "resample")}
_READOUTS = {
    "logit": "the target's logit",
    "log_prob": "the target's log-probability",
    "probability": "the target's probability",
    "log_odds": "the target's log-odds against every other answer",
    "rivals": "the target's lead over the answers that were next likeliest",
    "kl": "how close the whole prediction stays to the original one (minus the KL divergence)",
}


_PLAIN_NAMES = {
    "Necessity": "the top words' effect, beside the largest",
    "SoftNC": "change when high scores fade",
    "SoftNS": "what survives when low scores fade",
    "PiSoftNC": "change when the top share π fades",
    "PiSoftNS": "what survives with only the top share π",
    "Deletion": "answer left as top words are removed",
    "Insertion": "answer regained as top words return",
    "Comprehensiveness": "drop without the top words",
    "Sufficiency": "drop with only the top words",
    "RISE": "answer left as top sentences are removed",
    "MAS": "mismatch of scores and real drops",
    "TopKDrop": "drop without the top sentences",
    "LDS": "how well scores predict removals",
    "Coverage": "known sources that get a fair share",
    "AUPRC": "ranking of the human rationale",
    "TokenF1": "overlap with the human rationale",
    "TokenClassMass": "share of the score on content words",
    "Specificity": "likeness to unrelated answers' scores",
    "SeedStability": "agreement between seeds",
    "BaselineStability": "agreement between baselines",
    "InputStability": "agreement after small rewordings",
    "Cost": "seconds for an explanation",
}
_PI = (
    "π is the share of the text that is removed (NC) or kept (NS), favouring the highest scores. "
    "It is the same for every method, so that sparse and dense ones compare fairly."
)
_REMEDIES = {
    "completeness gap": "Leave IG's `steps` to it, or try another baseline or method.",
    "all scores (on the text )?are zero|constant scores|no score is positive": (
        "Try another method, and check that no edit cuts the text off from the answer."
    ),
    "after their target": "Have the method score only the tokens that a target can see.",
    "equally similar": "Use a longer prompt, or similarity='attention'.",
    "LRP's rule": "Compare with GIM, which does not need it.",
    "no probe stopped": "Raise `steps`, or treat those targets' scores as rough.",
    "^it ignores [^,]*$": "Set follow='readout' to judge what was explained.",
    "does not move the prediction|no less likely": "Explain a target that depends on the prompt.",
    "removes every sentence": "Choose a smaller k.",
    "like scores": "Use a foil or the readout log_odds, or another method.",
    "single node": "Split the prompt more finely, as with units=ma.words.",
    "first node of the output|no credit goes through": (
        "Read it as a plain attribution, or let the model reason before it answers."
    ),
    "is constant": "Check that the players can change the score.",
}
_HAS_A_REMEDY = re.compile(r"; |\. [A-Z]|which Occlusion would")


def facts(subject: Subject, *, prompt: bool = True) -> dict[str, str]:
    """The model, target, readout and edits; and the `prompt`, unless the view shows it."""
    origin, example = subject.origin or {}, subject.example
    found = {"Model": model_name(origin)}
    if example and subject.count > 1:
        found["Prompts"] = f"{subject.count:,}, such as {quoted(users_text(example), 160)}"
    elif example and prompt:
        found["Prompt"] = quoted(users_text(example), 160)
    if example and example.counterfactual:
        found["Counterfactual"] = quoted(users_text(example.counterfactual), 160)
    if example and example.targets:
        kind = "Class" if example.is_classification else "Target"
        found[kind] = target_of(subject) + (" (for that prompt)" if subject.count > 1 else "")
        found["Readout"] = subject.measure or readout_of(example)
    return found | {"Edits": _edits(origin["edits"]) if "edits" in origin else NOT_RECORDED}


@dataclass(frozen=True)
class Caption:
    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    reading: str = ""
    """How to read the view."""
    finding: str = ""
    warnings: Sequence[str] = ()


def model_name(origin: Mapping[str, Any]) -> str:
    """The model's name, without the folders that some stored files hold."""
    name = origin.get("name") or NOT_RECORDED
    return public_name(name) if os.path.isabs(name) or name.startswith(".") else name


def earlier_settings(result: Any) -> dict[str, str]:
    """The settings to show, if a stored result's method had other defaults than today's."""
    is_earlier = earlier_defaults.has_changed(result.method, result.settings)
    return {"Settings": result.settings} if is_earlier else {}


def users_text(example: Example) -> str:
    """The user's own text, without the template around it."""
    own = example.user_text.nonzero()[:, 0].tolist()
    return text_of(example, (own[0], own[-1] + 1)) if own else example.prompt


def target_of(subject: Subject) -> str:
    example = subject.example
    if not example or not example.targets:
        return "the score"
    if subject.target is not None:
        return quoted(example.row_labels[subject.target], 80)
    if example.readout_site:
        return example.readout_site.label
    is_plain = example.output and not (example.has_foil or example.target_set)
    return quoted(example.output if is_plain else "".join(example.target_labels), 80)


def aim_of(subject: Subject) -> str:
    """The target as a title names it."""
    if subject.count > 1:
        return f"the answers to these {subject.count:,} prompts"
    example = subject.example
    is_class = example and example.is_classification and not example.readout_site
    return f"the class {target_of(subject)}" if is_class else target_of(subject)


def readout_of(example: Example) -> str:
    if example.readout_site:
        return f"the activation of {example.readout_site.label}"
    if example.head == "value" and example.readout in ("logit", "log_odds", "rivals"):
        return "the model's output, which is a plain number"
    said = readout_in_words(readout_name(example.readout))
    return f"{said}, less the foil's" if example.has_foil else said


def readout_in_words(name: str) -> str:
    return _READOUTS.get(name, f"the function {name}")


def _edits(edits: Sequence[Mapping[str, Any]]) -> str:
    kinds = [_ABLATIONS.get(edit["kind"], edit["kind"]) for edit in edits]
    named = [f"{k} at {' and '.join(edit['sites'])}" for k, edit in zip(kinds, edits, strict=True)]
    if len(named) <= _MOST_EDITS:
        return "; ".join(named) or "none"
    counts = [f"{count} × {kind}" for kind, count in collections.Counter(kinds).items()]
    return f"{listed(counts)}; the first is {named[0]}"


def plain_name(metric: str) -> str:
    return _PLAIN_NAMES.get(re.split(r"[( ]", metric)[0], "")


def about_pi(metrics: Iterable[str]) -> str:
    return _PI if any(metric.startswith("PiSoft") for metric in metrics) else ""


def warning(source: str, flag: str) -> str:
    """A flag as a sentence that ends in what to do."""
    remedy = next((fix for sign, fix in _REMEDIES.items() if re.search(sign, flag)), "")
    if not remedy and not _HAS_A_REMEDY.search(flag):
        remedy = "Compare with another method before you rely on it."
    return f"{source}: {flag}. {remedy}".strip()


def warnings_of(scores: Iterable[Score]) -> list[str]:
    """The results' flags as sentences. A shuffled control's would only repeat its method's."""
    return [
        warning(f"{score.metric.partition('(')[0]} of {score.method}", flag)
        for score in scores
        if not score.method.endswith(", shuffled")
        for flag in score.flags
    ]


def readable(attribution: Any) -> Attribution:
    """With the byte pieces of each character summed, on both axes."""
    require(attribution, Attribution)
    example, rows, columns = attribution.example, attribution.rows, attribution.columns
    whole = characters(example)
    if len(columns) == len(example.tokens):
        columns = whole
    if len(rows) == len(example.targets):
        rows = attribution.rows_of(whole)
    return attribution.pooled(columns, rows)


def within(attribution: Attribution, cells: int) -> Attribution:
    """Pooled until it has at most so many cells, along the rows and the columns in turn."""
    example, shown = attribution.example, attribution
    for units in (words, sentences):
        for axis in ("rows", "columns"):
            if shown.scores.numel() <= cells:
                return shown
            columns, rows = shown.columns, shown.rows
            if axis == "columns":
                columns = _joined(columns, group(example, units))
            else:
                rows = _joined(rows, shown.rows_of(group(example, units)))
            shown = shown.pooled(columns, rows)
    if shown.scores.numel() > cells:
        raise MechattrError(
            f"Even by sentence this has {shown.scores.numel():,} scores, and the view holds "
            f"{cells:,}. Pool it into a few spans, as in attribution.by({{'claim': 'in 1889'}})."
        )
    return shown


def _joined(own: Units, wanted: Units) -> Units:
    return wanted if set(wanted.cuts) <= set(own.cuts) else own


def word_at(example: Example, position: int) -> str:
    """Quoted, with which one it is if the text has several."""
    units = group(example, words)
    names, own = [one_line(label) for label in units.labels], int(units.owners[position])
    if names.count(names[own]) == 1:
        return quoted(names[own])
    return (
        f"{quoted(names[own])} ({names[: own + 1].count(names[own])} of {names.count(names[own])})"
    )


def colours(attributions: Sequence[Attribution], aim: str) -> str:
    """What orange and blue mean. Where no score is negative, they claim no direction."""
    unsigned = short_names([one.method for one in attributions if not (one.scores < 0).any()])
    if len(unsigned) == len(attributions):
        return (
            "The deeper the orange, the higher the score. It shows size only, as none is negative."
        )
    sizes = f" For {listed(unsigned)} it shows size only, as no score is negative." * bool(unsigned)
    return f"Orange pushes towards {aim}, and blue away from it.{sizes}"


def one_line(label: str, limit: int = 40) -> str:
    """A label with its white space made visible, shortened with an ellipsis where it is long."""
    shown = label.replace("\n", "↵").replace("\t", "⇥").strip() or "␣"
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def fit_of(spectrum: Spectrum) -> str:
    fit = "Exact" if spectrum.exact else f"Held-out R² {spectrum.r2:.3f}"
    return f"{fit}, from {spectrum.calls} calls" if spectrum.samples else spectrum.method


def quoted(label: str, limit: int = 40) -> str:
    return f"“{one_line(label, limit)}”"


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def require(thing: object, kind: type, remedy: str = "") -> None:
    if not isinstance(thing, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        wanted, given = f"{article} {kind.__name__}", type(thing).__name__
        raise MechattrError(f"This view draws {wanted}, not a {given}. {remedy}".strip())


def short_names(full: Sequence[str]) -> list[str]:
    """With their settings only where the name alone would not tell them apart."""
    names = {name: name.partition("(")[0] for name in full}
    short = list(names.values())
    return [names[name] if short.count(names[name]) == 1 else name for name in full]


def metric_names(scores: Sequence[Score]) -> list[str]:
    return short_names([score.metric for score in scores])


def arrow(higher_is_better: bool | None) -> str:
    return {True: " ↑", False: " ↓", None: ""}[higher_is_better]


def headings(scores: Sequence[Score]) -> list[str]:
    return [
        name + arrow(score.higher_is_better)
        for name, score in zip(metric_names(scores), scores, strict=True)
    ]
