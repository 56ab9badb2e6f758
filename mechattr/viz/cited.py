"""An answer, with each claim linked to the passages that it rests on, in their documents."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mechattr.citations.result import CUT_OFF, NOT_TRUTH, Citations, Claim, less_likely, title_of
from mechattr.core.example import Span
from mechattr.core.results import Subject
from mechattr.viz.caption import Caption, facts, quoted, require
from mechattr.viz.page import View
from mechattr.viz.sheet import GREY, Piece, Sheet, tint

_READING = (
    "Orange claims have a citation, and grey ones have none. Passages were tested by deleting "
    "them from the prompt, and measuring how much less likely the model then finds each claim. "
    f"{NOT_TRUTH}"
)


class _Piece(NamedTuple):
    text: str
    claims: list[int]
    """The numbers of those that it is, or is cited for. Plain text has none."""
    anchor: str


def citations(cited: Citations) -> View:
    """The answer, each claim with its passages, and the documents with those highlighted."""
    require(cited, Citations)
    marks: dict[Any, dict[Span, list[int]]] = {name: {} for name in cited.documents}
    for number, claim in enumerate(cited.claims, 1):
        for one in claim.citations:
            marks[one.document].setdefault((one.start, one.end), []).append(number)
    anchors = {name: f"passage-{index}" for index, name in enumerate(cited.documents)}
    documents = [
        {
            "title": title_of(name),
            "is_cited": bool(marks[name]),
            "pieces": _pieces(text, marks[name], anchors[name]),
        }
        for name, text in cited.documents.items()
    ]
    numbered = {(claim.start, claim.end): [n] for n, claim in enumerate(cited.claims, 1)}
    content: dict[str, Any] = {
        "answer": _pieces(cited.answer, numbered, "claim"),
        "claims": [(claim, _passages(claim, anchors)) for claim in cited.claims],
        "again": cited.answer_without_sources,
    }
    draw = functools.partial(_draw, **content)
    about = {"Question": quoted(cited.question, 600)} if cited.question else {}
    caption = Caption(
        "Which passages does the answer rest on?",
        about | facts(Subject(cited.origin)) | {"Method": cited.method.partition("(")[0]},
        _READING,
        cited.finding,
        [CUT_OFF] * cited.cut_off,
    )
    return View.of(caption, "citations.html", content | {"documents": documents}, draw)


def _pieces(text: str, marks: Mapping[Span, list[int]], prefix: str) -> list[_Piece]:
    pieces, cursor = [], 0
    for (start, end), claims in sorted(marks.items()):
        pieces += [
            _Piece(text[cursor:start], [], ""),
            _Piece(text[start:end], claims, f"{prefix}-{start}"),
        ]
        cursor = end
    return [*pieces, _Piece(text[cursor:], [], "")]


def _passages(claim: Claim, anchors: Mapping[Any, str]) -> list[dict[str, str]]:
    return [
        {
            "title": title_of(one.document),
            "text": one.text,
            "anchor": f"{anchors[one.document]}-{one.start}",
            "alone": f"Without this one alone: {less_likely(one.drop)}."
            * (len(claim.citations) > 1),
        }
        for one in claim.citations
    ]


def _draw(sheet: Sheet, answer: Iterable[_Piece], claims: list[Any], again: str | None) -> None:
    def drawn(piece: _Piece) -> Piece:
        if not piece.claims:
            return Piece(piece.text)
        (number,) = piece.claims
        is_cited = claims[number - 1][0].citations
        return Piece(f"{piece.text} [{number}]", tint(1, 3) if is_cited else "#eeeeee")

    sheet.flow(map(drawn, answer))
    for number, (claim, passages) in enumerate(claims, 1):
        sheet.y += 8
        sheet.paragraph(f"{number}. {claim.text}", 13, bold=True)
        sheet.paragraph(claim.finding, 12, GREY)
        for one in passages:
            sheet.paragraph(f"{one['title']}: “{one['text']}”")
    if again is not None:
        sheet.y += 8
        sheet.paragraph(f"Without the cited passages, the model answers: “{again}”")
