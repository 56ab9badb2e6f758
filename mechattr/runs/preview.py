"""What a run says before it spends: its data, its first example and its passes."""

import itertools

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.readouts import readout_name
from mechattr.core.units import text_of
from mechattr.runs.job import Trial
from mechattr.runs.records import Record
from mechattr.runs.survey import Survey
from mechattr.support.errors import inert

_MOST_CHARACTERS = 600


def of_data(data: Survey, stored: int, is_counted: bool) -> str:
    count = "an unknown number of" if data.count is None else f"{data.count:,}"
    bound = "" if is_counted or data.count is None else "up to "
    resumed = f" The folder has {stored:,} already." if stored else ""
    return f"Data: {inert(data.source)}, {bound}{count} row{'s' * (data.count != 1)}.{resumed}"


def of_example(record: Record) -> str:
    example = storage.example_from(record.example)
    lines = {"prompt": _quoted(example.prompt)}
    own = _stretches(example, example.user_text.nonzero()[:, 0].tolist())
    if "".join(own).strip() != example.prompt.strip():
        lines["explained"] = ", ".join(map(_quoted, own))
    is_plain = not (example.has_foil or example.target_set) and example.output
    target = example.output if is_plain else " ".join(example.target_labels)
    lines["target"] = f"{_quoted(target)}, read as {readout_name(example.readout)}"
    if example.gold:
        lines["rationale"] = ", ".join(map(_quoted, _stretches(example, list(example.gold))))
    if record.label is not None:
        lines["label"] = _quoted(record.label)
    heading = f"Row {record.row}, as the model sees it ({example.n_prompt:,} tokens):"
    return "\n".join([heading, *(f"  {name:<10}{text}" for name, text in lines.items())])


def of_passes(trial: Trial, left: int | None) -> str:
    """`left` counts the trial's own row."""
    text = f"Passes: that row took {trial.forward:,} forward and {trial.backward:,} backward"
    if left and left > 1:
        forward, backward = trial.forward * left, trial.backward * left
        text += f", so {left:,} rows will take about {forward:,} and {backward:,}"
    failures = (
        f"  Failed: {', '.join(filter(None, names)) or 'the row'}: {inert(reason)}"
        for *names, reason in trial.record.reasons()
    )
    return "\n".join([f"{text}.", *failures])


def _stretches(example: Example, positions: list[int]) -> list[str]:
    groups = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    runs = ([position for _, position in group] for _, group in groups)
    return [text_of(example, (run[0], run[-1] + 1)) for run in runs]


def _quoted(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return repr(text)
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]!r} … {len(text) - 2 * half:,} more characters … {text[-half:]!r}"
