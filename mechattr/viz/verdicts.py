"""The verdict on an explanation."""

import collections
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mechattr.viz.caption import Caption
from mechattr.viz.page import View
from mechattr.viz.readable import listed, quoted
from mechattr.viz.section import Section
from mechattr.viz.sheet import Sheet

_READING = (
    "The control has the same scores, shuffled over the text. A gain above 0 means that the "
    "explanation scores better, and the brackets hold a 95% interval."
)
_OUTCOMES = {
    "better": "It beats its shuffled control for",
    "worse": "It is worse than its shuffled control for",
    "undecided": "The test cannot tell for",
}


def verdicts(by_method: Mapping[str, Iterable[Any]]) -> View:
    """Each method's findings, a sentence to a line."""
    return View(tuple(_section(method, list(found)) for method, found in by_method.items()))


def _section(method: str, findings: Sequence[Any]) -> Section:
    by_outcome = collections.defaultdict(list)
    for one in findings:
        by_outcome[one.outcome].append(quoted(one.target))
    summary = (f"{words} {_few(by_outcome[k])}." for k, words in _OUTCOMES.items() if by_outcome[k])
    warnings = []
    if alike := [quoted(one.target) for one in findings if one.specific is False]:
        warnings.append(
            f"Unrelated answers get much the same scores as {_few(alike)}, so the colours do not "
            "explain that. Use a foil or the readout log_odds, or another method."
        )
    title = f"Verdict: can the explanation by {method} be trusted?"
    caption = Caption(title, {}, _READING, " ".join(summary), warnings)
    sentences = list(map(str, findings))
    draw = functools.partial(_draw, sentences)
    return Section(caption, "verdict.html", {"sentences": sentences}, draw)


def _few(targets: Sequence[str]) -> str:
    return listed(targets) if len(targets) <= 5 else f"{len(targets)} targets"


def _draw(sentences: Sequence[str], sheet: Sheet) -> None:
    for sentence in sentences:
        sheet.paragraph(f"• {sentence}")
