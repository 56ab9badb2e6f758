"""What `ma.cite` returns, how it is told in plain words, and its file. See `docs/formats.md`."""

import dataclasses
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import pandas as pd
import pydantic

from mechattr.citations.documents import Name
from mechattr.core import storage
from mechattr.core.results import Drawn
from mechattr.support.errors import MechattrError, inert
from mechattr.support.files import PathLike

Outcome = Literal["cited", "spread", "independent"]
_FORMAT, _VERSION = "mechattr.citations", 1
_COLUMNS = "claim claim_start claim_end rank document start end text score drop".split()
CUT_OFF = "The answer was cut off at its limit of tokens, so its last claim may be unfinished."
NOT_TRUTH = "A claim can rest on a passage and still misquote it, so read the two side by side."


@dataclass(frozen=True)
class Citation:
    """A sentence of a document. `text` is its characters from `start` to `end`."""

    document: Name
    start: int
    end: int
    text: str
    score: float
    """The method's, for this claim."""
    drop: float
    """The claim's loss of log-probability, in nats, when this sentence alone is deleted."""


@dataclass(frozen=True)
class Claim:
    """A part of the answer, from `start` to `end` of its characters."""

    text: str
    start: int
    end: int
    outcome: Outcome
    """It rests on its `citations`; on the documents, but no few sentences; or not on them."""
    citations: tuple[Citation, ...]
    others: tuple[Citation, ...]
    """The sentences that were deleted too, and are not cited."""
    drop_together: float | None
    """Without all its citations at once."""
    drop_without_documents: float

    @property
    def finding(self) -> str:
        if self.outcome == "independent":
            return (
                "It does not depend on the documents. The model would say it without them: from "
                "the question, its own earlier words or its memory."
            )
        if self.drop_together is None:
            return (
                f"It depends on the documents: without them it is "
                f"{less_likely(self.drop_without_documents)}. But no sentence that was tested "
                "carries it."
            )
        if len(self.citations) == 1:
            return f"It rests on one passage. Without that it is {less_likely(self.drop_together)}."
        return (
            f"It rests on {len(self.citations)} passages. Without them it is "
            f"{less_likely(self.drop_together)}."
        )


@dataclass(frozen=True, repr=False)
class Citations(Drawn):
    """An answer's `claims`, each with the passages that it rests on. It prints in plain words."""

    question: str
    answer: str
    documents: Mapping[Name, str]
    claims: tuple[Claim, ...]
    answer_without_sources: str | None
    """What the model says once every cited passage is deleted, if that was asked for."""
    cut_off: bool
    method: str
    settings: str | None
    origin: Mapping[str, Any]
    _view = "citations"

    def __post_init__(self) -> None:
        for claim in self.claims:
            pieces = [(self.answer, claim)]
            tested: list[Any] = [*claim.citations, *claim.others]
            pieces += [(self.documents.get(one.document, ""), one) for one in tested]
            if any(text[one.start : one.end] != one.text for text, one in pieces):
                raise MechattrError("a claim or a passage is not at the characters that it names")

    def __repr__(self) -> str:
        lines = [f'Answer: "{_one_line(self.answer)}"', self.finding]
        for number, claim in enumerate(self.claims, 1):
            lines += ["", f'{number}. "{_one_line(claim.text)}"', f"   {claim.finding}"]
            for one in claim.citations:
                place = f"{title_of(one.document)}, characters {one.start} to {one.end}"
                lines.append(f'   - {place}: "{_one_line(one.text)}"')
        if self.answer_without_sources is not None:
            lines += ["", f'Without those passages: "{_one_line(self.answer_without_sources)}"']
        return inert("\n".join([*lines, "", *[CUT_OFF] * self.cut_off, NOT_TRUTH]))

    @property
    def finding(self) -> str:
        cited = [claim for claim in self.claims if claim.citations]
        used = {one.document for claim in cited for one in claim.citations}
        among = f"{len(used)} of the {len(self.documents)} documents"
        among = among if len(self.documents) > 1 else "the document"
        predicates = {
            "cited": (f"rests on passages in {among}", f"rest on passages in {among}"),
            "spread": (
                "depends on the documents, but on no passage that was tested",
                "depend on the documents, but on no passage that was tested",
            ),
            "independent": ("does not depend on the documents", "do not depend on the documents"),
        }
        if len(self.claims) == 1:
            return f"The claim {predicates[self.claims[0].outcome][0]}."
        outcomes = [claim.outcome for claim in self.claims]
        counts = {outcome: outcomes.count(outcome) for outcome in predicates}  # type: ignore[arg-type]
        parts = [f"{n} {predicates[outcome][n > 1]}" for outcome, n in counts.items() if n]
        return f"Of {len(self.claims)} claims, {'; '.join(parts)}."

    def frame(self, tested: bool = False) -> pd.DataFrame:
        """A line for each citation. With `tested`, those that were not cited follow, in rank."""
        lines = [
            [claim.text, claim.start, claim.end, rank, *dataclasses.astuple(one)]
            for claim in self.claims
            for rank, one in enumerate([*claim.citations, *(claim.others if tested else ())], 1)
        ]
        return pd.DataFrame(lines, columns=_COLUMNS)

    def write_html(self, path: PathLike) -> None:
        sys.modules["mechattr"].viz.citations(self).write_html(path)

    def save(self, path: PathLike) -> None:
        """Write versioned JSON, which holds the documents too and loads without the model."""
        fields = vars(self) | {"documents": list(self.documents.items())}
        header = {"format": _FORMAT, "version": _VERSION}
        storage.save(path, storage.checked("result", _Stored, **header, **fields))

    @classmethod
    def load(cls, path: PathLike) -> "Citations":
        def build(data: Any) -> "Citations":
            stored = _Stored.model_validate(data)
            fields = {one.name: getattr(stored, one.name) for one in dataclasses.fields(cls)}
            plain: dict[str, Any] = {
                "documents": dict(stored.documents),
                "origin": stored.origin.model_dump(),
            }
            return cls(**fields | plain)

        return storage.load(path, _FORMAT, _VERSION, build)


class _Stored(pydantic.BaseModel):
    format: str
    version: int
    question: str
    answer: str
    documents: list[tuple[Name, str]]
    """As pairs, since JSON would turn an index into text."""
    claims: tuple[Claim, ...]
    answer_without_sources: str | None
    cut_off: bool
    method: str
    settings: str | None
    origin: storage.Origin


def title_of(name: Name) -> str:
    return name if isinstance(name, str) else f"Document {name}"


def less_likely(drop: float) -> str:
    if drop > math.log(1e6):
        return "over a million times less likely"
    if drop < math.log(1.5):
        return "about as likely" if drop > -math.log(1.5) else "more likely"
    return f"{float(f'{math.exp(drop):.2g}'):,g} times less likely"


def _one_line(text: str) -> str:
    return " ".join(text.split())
