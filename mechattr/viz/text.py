"""Text coloured by score, and the verdict on it."""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example, Span
from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.units import group, text_of, words
from mechattr.metrics.base import by_word
from mechattr.support.errors import MechattrError
from mechattr.viz.caption import (
    Caption,
    about_pi,
    aim_of,
    colours,
    earlier_settings,
    facts,
    headings,
    listed,
    model_name,
    one_line,
    plain_name,
    quoted,
    readable,
    short_names,
    warning,
    warnings_of,
    within,
)
from mechattr.viz.page import Section, View
from mechattr.viz.sheet import GREY, INK, Piece, Sheet, tint

_MOST_SCORES = 2**17
_READING = "Each method has its own scale. The chosen target is underlined, and grey has no score."
_OF_A_DIFFERENCE = (
    "Orange text counts more for the chosen target, which is underlined, in {}, and blue text more "
    "in {}. The deeper the colour, the larger the difference. Grey text has no score."
)


class _Unit(NamedTuple):
    text: str
    kind: str
    name: str
    """A span's, where it is not just its text."""


class _Text(NamedTuple):
    method: str
    units: list[_Unit]
    is_signed: bool
    rows: list[dict[str, list[Any]]]
    """For each choice of target, the units' `scores` and the units that are `chosen`."""


def tokens(attribution: Attribution, *, target: int = 0, special: bool = False) -> View:
    """The text, coloured for a target that the reader can change; `target` is shown first.

    BOS and template tokens are left out of the colours and their scale, unless `special`.
    """
    return compare([attribution], target=target, special=special)


def compare(
    attributions: Sequence[Any],
    scores: Sequence[Sequence[Score]] = (),
    *,
    target: int = 0,
    special: bool = False,
) -> View:
    """Several methods on one text, each on its own scale, above a table from `ma.evaluate`."""
    return coloured(attributions, scores, target, special)


def coloured(
    attributions: Sequence[Any],
    scores: Sequence[Sequence[Score]],
    target: int,
    special: bool,
    tested: Sequence[str] = (),
) -> View:
    """`tested` has, for each target, the clause with which its finding ends."""
    shown = [readable(attribution) for attribution in attributions]
    if not shown or any(
        not one.example.tokens.equal(shown[0].example.tokens) or one.rows.cuts != shown[0].rows.cuts
        for one in shown
    ):
        raise MechattrError("Give attributions of one example, with their targets grouped alike.")
    labels = shown[0].target_labels
    if not -len(labels) <= target < len(labels):
        raise MechattrError(f"There is no target {target}; they are 0 to {len(labels) - 1}.")
    shared, texts, first = _shared_facts(shown), [], shown[0].rows.cuts[target % len(labels)]
    shown = [within(one, _MOST_SCORES) for one in shown]
    rows = min((one.rows for one in shown), key=len)
    shown = [one.pooled(one.columns, rows) for one in shown]
    if len(rows) < len(labels):
        shared["Pooled"], tested = f"{len(labels):,} targets into {len(rows):,}, to fit a page", ()
    for index, one in enumerate(shown):
        own = (f"{k}: {v}" for k, v in _facts(one).items() if k not in shared)
        texts.append(_text(one, " · ".join([one.method, *own]), special, index > 0 and not special))
    choices, start = _choices(shown, scores, special, tested), int(rows.owners[first])
    subject = Subject(shown[0].origin, shown[0].example)
    verb = "switch on" if shown[0].example.readout_site else "led to"
    warnings = [warning(one.method, flag) for one in shown for flag in one.flags]
    title = f"Which parts of the text {verb} {aim_of(subject)}?"
    reading = f"{colours(shown, aim_of(subject) if len(rows) == 1 else 'the target')} {_READING}"
    if len(shown) == 1 and (sides := _sides(shown[0])):
        title = f"What counts more for {aim_of(subject)} in {sides[0]} than in {sides[1]}?"
        reading = _OF_A_DIFFERENCE.format(*sides)
    caption = Caption(
        title,
        shared,
        reading,
        choices[start]["finding"],
        warnings + warnings_of(score for row in scores for score in row),
    )
    content: dict[str, Any] = {"texts": texts, "choices": choices, "start": start}
    content["note"] = _note(scores)
    return View.of(caption, "text.html", content, functools.partial(_draw, **content))


def _sides(attribution: Attribution) -> list[str]:
    """The two that it is the difference of, if it is one."""
    sides = attribution.checks.get("difference_of")
    return list(map(str, sides)) if isinstance(sides, list) and len(sides) == 2 else []


def _facts(attribution: Attribution) -> dict[str, str]:
    subject = Subject(attribution.origin, attribution.example)
    return facts(subject, prompt=False) | earlier_settings(attribution)


def _shared_facts(attributions: Sequence[Attribution]) -> dict[str, str]:
    first, *others = map(_facts, attributions)
    return {k: text for k, text in first.items() if all(one.get(k) == text for one in others)}


def _choices(
    shown: Sequence[Attribution],
    scores: Sequence[Sequence[Score]],
    special: bool,
    tested: Sequence[str],
) -> list[dict[str, Any]]:
    rows, whole = shown[0].rows, list(map(by_word, shown))
    values = [_scored(one, special).nan_to_num(0) for one in whole]
    options: list[tuple[str, str, Span | None]] = [
        (one_line(label), quoted(label), run)
        for label, run in zip(rows.labels, rows.runs, strict=True)
    ]
    options += [("all (summed)", "all targets together", None)] * (len(rows) > 1)
    return [
        {
            "label": label,
            "finding": ", ".join(
                [
                    _finding(name, whole, [one[row].tolist() for one in values]),
                    *tested[row : row + 1],
                ]
            )
            + ".",
            "table": _table(scores, name, run if len(rows) > 1 else None),
        }
        for row, (label, name, run) in enumerate(options)
    ]


def _finding(target: str, shown: Sequence[Attribution], rows: Sequence[Sequence[Any]]) -> str:
    """One method's three highest and its lowest, or each of several methods' highest."""
    clauses, models = [], [model_name(one.origin or {}) for one in shown]
    methods = short_names([one.method for one in shown])
    for attribution, row, model, method in zip(shown, rows, models, methods, strict=True):
        ranked = sorted(
            ((score, label) for score, label in zip(row, attribution.labels, strict=True) if score),
            key=lambda pair: -pair[0],
        )
        named = [f"{quoted(label)} ({score:.3g})" for score, label in ranked]
        top = named[: min(sum(score > 0 for score, _ in ranked), 3 if len(shown) == 1 else 1)]
        clause = f"gives the most to {listed(top)}" if top else "gives nothing a positive score"
        against = ", and counts {} the most against it"
        if sides := _sides(attribution):
            clause = f"rises most at {listed(top)}" if top else "rises nowhere"
            clause += f" from {sides[1]} to {sides[0]}"
            against = ", and falls most at {}"
        elif len(set(models)) > 1:
            method += f" on {model}"
        if len(shown) == 1 and ranked and ranked[-1][0] < 0:
            clause += against.format(named[-1])
        clauses.append(f"{method} {clause}")
    return f"For {target}, {'; '.join(clauses)}"


def _scored(attribution: Attribution, special: bool) -> Float[Tensor, "choice unit"]:
    """Each target's scores and then their sum, with NaN where a unit has none."""
    seen = attribution.visible & (attribution.columns.any(~attribution.example.special) | special)
    scores = torch.cat([attribution.scores, attribution.scores.sum(dim=0, keepdim=True)])
    return scores.where(torch.cat([seen, seen[-1:]]), torch.nan)


def _text(attribution: Attribution, method: str, special: bool, brief: bool) -> _Text:
    example, columns = attribution.example, attribution.columns
    is_text = columns.any(~example.special)
    scores = _scored(attribution, special)
    owners = columns.owners[example.n_prompt :].tolist()
    if example.readout_site:
        owners = columns.owners[example.read_positions].tolist()
    rows = [
        {
            "scores": [None if math.isnan(x) else float(f"{x:.3g}") for x in row],
            "chosen": owners[first:stop],
        }
        for row, (first, stop) in zip(
            scores.tolist(), [*attribution.rows.runs, (0, 0)], strict=True
        )
    ]
    units, elided = [], _template(example) if brief else {}
    for label, run, plain in zip(columns.labels, columns.runs, is_text, strict=True):
        text = text_of(example, run)
        kind = "special" if not plain else "output" if run[0] >= example.n_prompt else ""
        name = label if label.strip() != text.strip() else ""
        units.append(_Unit(text if plain else elided.get(run[0], text), kind, name))
    return _Text(method, units, bool((scores < 0).any()), rows)


def _template(example: Example) -> dict[int, str]:
    """What stands for each token of a chat template, once it has been shown in full."""
    runs = [run for run in group(example, words).runs if example.special[run[0]]]
    return {
        position: " … " if position == first else ""
        for first, stop in runs
        if stop - first > 2
        for position in range(first, stop)
    }


def _table(scores: Sequence[Sequence[Score]], target: str, run: Span | None) -> list[list[str]]:
    """The scores of a run of targets, or with None of the whole output."""
    if not scores or not scores[0]:
        return []

    def figure(score: Score) -> str:
        if math.isnan(score.value):
            return "–"
        if run is None or not score.steps:
            return f"{score.value:.3f}" + ("" if run is None else " (all targets)")
        own = [score.steps[step] for step in range(*run) if step in score.steps]
        return f"{statistics.fmean(own):.3f}" if own else "–"

    names = (f"{name}\n{plain_name(name)}".strip() for name in headings(scores[0]))
    corner = "Mean over the targets" if target == "all targets together" else f"Scores for {target}"
    # A control has no score for the metrics that judge a method, which come last.
    lines = [[corner, *names], *([row[0].method, *map(figure, row)] for row in scores)]
    return [line + ["–"] * (len(lines[0]) - len(line)) for line in lines]


def _note(scores: Sequence[Sequence[Score]]) -> str:
    metrics = [score.metric for row in scores[:1] for score in row]
    settings = "; ".join(metric for metric in metrics if "(" in metric)
    parts = [
        "The table tests each explanation: ↑ higher is better, ↓ lower is better, – not scored.",
        about_pi(metrics),
        settings and f"Settings: {settings}.",
    ]
    return " ".join(filter(None, parts))


def _draw(
    sheet: Sheet, texts: Sequence[_Text], choices: Sequence[Any], start: int, note: str
) -> None:
    for text in texts:
        scores, chosen = text.rows[start]["scores"], text.rows[start]["chosen"]
        limit = max((abs(score) for score in scores if score), default=0)
        sheet.y += 4
        sheet.scale(text.method, f"{-limit * text.is_signed:z.3g}", f"{limit:.3g}", text.is_signed)
        sheet.flow(
            Piece(
                f" [{unit.name}]{unit.text}" if unit.name else unit.text,
                score and tint(score, limit),
                GREY if score is None and index not in chosen else INK,
                underlined=index in chosen,
            )
            for index, (unit, score) in enumerate(zip(text.units, scores, strict=True))
        )
    if lines := choices[start]["table"]:
        sheet.table(lines)
        sheet.note(note)


def verdicts(by_method: Mapping[str, Iterable[Any]], foot: str) -> View:
    """Each method's findings as they print, and under the last what holds for them all."""
    sections = []
    for number, (method, findings) in enumerate(by_method.items(), 1):
        content: dict[str, Any] = {
            "findings": [(one.outcome, str(one).split("\n")) for one in findings],
            "foot": foot if number == len(by_method) else "",
        }
        caption = Caption("Verdict" if len(by_method) == 1 else f"Verdict on {method}")
        draw = functools.partial(_draw_verdicts, **content)
        sections.append(Section(caption, "verdict.html", content, draw))
    return View(tuple(sections))


def _draw_verdicts(sheet: Sheet, findings: Sequence[tuple[str, list[str]]], foot: str) -> None:
    for outcome, (first, *rest) in findings:
        sheet.paragraph(first, bold=outcome != "undecided")
        for line in rest:
            sheet.paragraph(line)
        sheet.y += 6
    sheet.note(foot)
