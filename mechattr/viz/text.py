"""Text coloured by score."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import torch

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.readouts import readout_name
from mechattr.core.score import Score
from mechattr.core.units import group, text_of, words
from mechattr.support.errors import MechattrError
from mechattr.viz.page import View
from mechattr.viz.readable import headings, one_line, readable

LEGEND = '<span class="legend"><span class="low"></span><i></i><span class="high"></span></span>'
_ABOUT_GAINS = (
    "The control has the same scores, shuffled over the text. A gain above 0 means that the "
    "explanation scores better, and the brackets hold a 95% interval."
)


def tokens(attribution: Attribution, *, target: int = 0, special: bool = True) -> View:
    """The text, coloured for a target that the reader can change; `target` is shown first.

    `special=False` leaves BOS and template tokens out of the colours and their scale.
    """
    return compare([attribution], target=target, special=special)


def compare(
    attributions: Sequence[Any],
    scores: Sequence[Sequence[Score]] = (),
    *,
    target: int = 0,
    special: bool = True,
) -> View:
    """Several methods on one text, each on its own scale, above a table from `ma.evaluate`."""
    shown = [readable(attribution) for attribution in attributions]
    if not shown or any(
        not one.example.tokens.equal(shown[0].example.tokens) or one.rows.cuts != shown[0].rows.cuts
        for one in shown
    ):
        raise MechattrError("Give attributions of one example, with their targets grouped alike.")
    labels, example = shown[0].target_labels, shown[0].example
    if not -len(labels) <= target < len(labels):
        raise MechattrError(f"There is no target {target}; they are 0 to {len(labels) - 1}.")
    choices = [*map(one_line, labels), *["all (summed)"] * (len(labels) > 1)]
    buttons = "".join(f"<button>{escape(choice)}</button>" for choice in choices)
    texts = (_method(one, special, brief=i > 0 and not special) for i, one in enumerate(shown))
    asked = "Activation" if example.readout_site else f"Target ({readout_name(example.readout)})"
    body = (
        f'<section class="explanation" data-start="{target % len(labels)}">'
        f'<div class="targets"><span class="note">{escape(asked)}:</span>{buttons}</div>'
        f"{''.join(texts)}{_table(scores)}</section>"
    )
    return View(one_line(example.prompt, 80), (body,))


def verdicts(by_method: Mapping[str, Iterable[Any]]) -> View:
    """Each method's findings, a sentence to a line."""
    parts = []
    for method, findings in by_method.items():
        heading = "Verdict" if len(by_method) == 1 else f"Verdict on {method}"
        lines = "".join(f"<li>{escape(str(finding))}</li>" for finding in findings)
        parts.append(f'<h2>{escape(heading)}</h2><ul class="verdict">{lines}</ul>')
    if parts:
        parts.append(f'<div class="note">{_ABOUT_GAINS}</div>')
    return View("Verdict", tuple(parts))


def _method(attribution: Attribution, special: bool, brief: bool) -> str:
    example, columns = attribution.example, attribution.columns
    is_text = columns.any(~example.special)
    scored = attribution.visible & (is_text | special)
    scores = torch.cat([attribution.scores, attribution.scores.sum(dim=0, keepdim=True)])
    scored = torch.cat([scored, scored[-1:]])
    owners = columns.owners[example.n_prompt :].tolist()
    if example.readout_site:
        owners = columns.owners[example.read_positions].tolist()
    rows = [
        {
            "scores": [
                float(f"{x:.4g}") if seen else None for x, seen in zip(row, mask, strict=True)
            ],
            "chosen": owners[first:stop],
        }
        for row, mask, (first, stop) in zip(
            scores.tolist(), scored.tolist(), [*attribution.rows.runs, (0, 0)], strict=True
        )
    ]
    spans, elided = [], _template(example) if brief else {}
    for label, run, plain in zip(columns.labels, columns.runs, is_text, strict=True):
        text = text_of(example, run)
        kind = "special" if not plain else "output" if run[0] >= example.n_prompt else ""
        name = f' data-name="{escape(label)}"' if label.strip() != text.strip() else ""
        text = text if plain else elided.get(run[0], text)
        spans.append(f'<span class="{kind}"{name}>{escape(text)}</span>')
    notes = "".join(f'<div class="note">⚠ {escape(flag)}</div>' for flag in attribution.flags)
    return (
        f'<div class="method" data-rows="{escape(json.dumps(rows))}">'
        f"<header><b>{escape(attribution.method)}</b>"
        f'{LEGEND}</header><div class="text" dir="auto">{"".join(spans)}</div>{notes}</div>'
    )


def _template(example: Example) -> dict[int, str]:
    """What stands for each token of a chat template, once it has been shown in full."""
    runs = [run for run in group(example, words).runs if example.special[run[0]]]
    return {
        position: " … " if position == first else ""
        for first, stop in runs
        if stop - first > 2
        for position in range(first, stop)
    }


def _table(scores: Sequence[Sequence[Score]]) -> str:
    if not scores or not scores[0]:
        return ""
    figures = [[row[0].method, *(f"{score.value:.3f}" for score in row)] for row in scores]
    settings = "; ".join(score.metric for score in scores[0] if "(" in score.metric)
    note = f'<div class="note">↑ higher is better, ↓ lower is better. {escape(settings)}</div>'
    return table([["Method", *headings(scores[0])], *figures]) + note


def table(lines: Sequence[Sequence[str]]) -> str:
    """The first line and the first column are headings."""

    def cell(text: str, heading: bool) -> str:
        if heading:
            return f"<th>{escape(text)}</th>"
        kind = ' class="interval"' if text.endswith("]") and len(text) < 40 else ""
        return f"<td{kind}>{escape(text)}</td>"

    rows = (
        "".join(cell(text, not (i and j)) for j, text in enumerate(line))
        for i, line in enumerate(lines)
    )
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
