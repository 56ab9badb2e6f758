"""What every view does to an attribution or a label before drawing it."""

from collections.abc import Sequence
from typing import Any

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.units import characters
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError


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
