"""What a view says about itself, for a reader who was sent nothing else."""

import collections
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mechattr.core import earlier_defaults
from mechattr.core.example import Example
from mechattr.core.readouts import readout_name
from mechattr.core.subject import Subject
from mechattr.core.units import text_of
from mechattr.support.files import public_name
from mechattr.viz.readable import listed, quoted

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


@dataclass(frozen=True)
class Caption:
    title: str
    facts: Mapping[str, str] = field(default_factory=dict)
    reading: str = ""
    """How to read the view."""
    finding: str = ""
    warnings: Sequence[str] = ()


def facts(subject: Subject, *, prompt: bool = True) -> dict[str, str]:
    """Without the `prompt` if the view itself shows it."""
    origin, example = subject.origin or {}, subject.example
    found = {"Model": model_name(origin)}
    if example and subject.count > 1:
        found["Prompts"] = f"{subject.count:,}, such as {quoted(users_text(example), 160)}"
    elif example and prompt:
        found["Prompt"] = quoted(users_text(example), 160)
    if example and example.targets:
        kind = "Class" if example.is_classification else "Target"
        found[kind] = target_of(subject) + " (for that prompt)" * (subject.count > 1)
        found["Readout"] = subject.measure or readout_of(example)
    return found | {"Edits": _edits(origin["edits"]) if "edits" in origin else NOT_RECORDED}


def model_name(origin: Mapping[str, Any]) -> str:
    """Earlier releases stored a local model's whole path."""
    name = origin.get("name") or NOT_RECORDED
    return public_name(name) if os.path.isabs(name) or name.startswith(".") else name


def earlier_settings(result: Any) -> dict[str, str]:
    """Of a stored attribution or grid whose method had other defaults than it has now."""
    is_earlier = earlier_defaults.has_changed(result.method, result.settings)
    return {"Settings": result.settings} if is_earlier else {}


def users_text(example: Example) -> str:
    """Without the template around it."""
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
    return "the class " * bool(is_class) + target_of(subject)


def readout_of(example: Example) -> str:
    if example.readout_site:
        return f"the activation of {example.readout_site.label}"
    if example.head == "value" and example.readout in ("logit", "log_odds", "rivals"):
        return "the model's output, which is a plain number"
    return readout_in_words(readout_name(example.readout)) + ", less the foil's" * example.has_foil


def readout_in_words(name: str) -> str:
    return _READOUTS.get(name, f"the function {name}")


def _edits(edits: Sequence[Mapping[str, Any]]) -> str:
    kinds = [_ABLATIONS.get(edit["kind"], edit["kind"]) for edit in edits]
    named = [f"{k} at {' and '.join(edit['sites'])}" for k, edit in zip(kinds, edits, strict=True)]
    if len(named) <= _MOST_EDITS:
        return "; ".join(named) or "none"
    counts = [f"{count} × {kind}" for kind, count in collections.Counter(kinds).items()]
    return f"{listed(counts)}; the first is {named[0]}"
