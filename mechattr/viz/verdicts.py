"""The verdict on an explanation."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mechattr.viz.caption import Caption
from mechattr.viz.colours import GREY
from mechattr.viz.page import View
from mechattr.viz.section import Section
from mechattr.viz.sheet import Sheet


def verdicts(by_method: Mapping[str, Iterable[Any]], foot: str) -> View:
    """Each method's findings as they print, and under the last what holds for them all."""
    sections = []
    for number, (method, findings) in enumerate(by_method.items(), 1):
        content: dict[str, Any] = {
            "findings": [(one.outcome, str(one).split("\n")) for one in findings],
            "foot": foot if number == len(by_method) else "",
        }
        caption = Caption("Verdict" if len(by_method) == 1 else f"Verdict on {method}")
        draw = functools.partial(_draw, **content)
        sections.append(Section(caption, "verdict.html", content, draw))
    return View(tuple(sections))


def _draw(sheet: Sheet, findings: Sequence[tuple[str, list[str]]], foot: str) -> None:
    for outcome, (first, *rest) in findings:
        sheet.paragraph(first, bold=outcome != "undecided")
        for line in rest:
            sheet.paragraph(line)
        sheet.y += 6
    sheet.paragraph(foot, 11, GREY)
