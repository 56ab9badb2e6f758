"""What every view does to an attribution or a label before drawing it."""

from collections.abc import Sequence

from mechattr.core.attribution import Attribution
from mechattr.core.score import Score
from mechattr.core.units import characters
from mechattr.interactions.spectrum import Spectrum
from mechattr.support.errors import MechattrError


def readable(attribution: object) -> Attribution:
    """With the byte pieces of each character summed, on both axes."""
    if not isinstance(attribution, Attribution):
        raise MechattrError(f"This view draws an Attribution, not a {type(attribution).__name__}.")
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


def node_name(node: int, n_prompt: int) -> str:
    """p0, p1, ... in the prompt, then g0, g1, ... for the rows of a graph."""
    return f"p{node}" if node < n_prompt else f"g{node - n_prompt}"


def metric_names(scores: Sequence[Score]) -> list[str]:
    """Metrics' names, with their settings only where the name alone would not tell them apart."""
    full = {score.metric for score in scores}
    short = [name.partition("(")[0] for name in full]
    names = dict(zip(full, short, strict=True))
    return [names[s.metric] if short.count(names[s.metric]) == 1 else s.metric for s in scores]


def arrow(higher_is_better: bool | None) -> str:
    return {True: " ↑", False: " ↓", None: ""}[higher_is_better]


def headings(scores: Sequence[Score]) -> list[str]:
    return [
        name + arrow(score.higher_is_better)
        for name, score in zip(metric_names(scores), scores, strict=True)
    ]
