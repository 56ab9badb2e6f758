"""Means over a run's examples, and which method is ahead, by differences on the same rows.

A method's merit on a row is its gain over its shuffled control. Its raw score would not do: some
metrics reward any method that gives high scores to much of the text.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechattr.runs.folder import RunHeader
from mechattr.support.intervals import interval, median_interval
from mechattr.viz.caption import arrow

_SUMMARY_COLUMNS = """method metric higher_is_better n mean low high median gain gain_low gain_high
    retained seconds undefined failed flagged""".split()
_HEADER = [
    *("method", "mean [95%]", "behind the best", "gain over shuffled"),
    *("retained", "seconds", "n", "undefined", "failed", "flagged"),
]


GLOSS = (
    "“retained” is the share of the text that a soft metric kept, “undefined” counts the rows on "
    "which the metric has no value, and “flagged” those that the method itself doubted."
)
ENOUGH_ROWS = 30
FEWEST_ROWS = 6
"""With fewer, even a method that leads on every row could do so by chance, at the 5% level."""
_MOST_FLAGGED = 0.1
"""A method that doubts more of its rows is not ranked: those that remain would be its best."""
_FAR_OUT = 10
"""A merit this many interquartile ranges from the median can decide a mean by itself."""
_DIFFERENCE_COLUMNS = ["metric", "method", "other", "n", "difference", "low", "high"]


def summarise(
    frame: pd.DataFrame, failures: pd.DataFrame, header: RunHeader, pooled: bool
) -> pd.DataFrame:
    """`gain` is the paired difference from the shuffled control; above 0 is always better."""
    lines = []
    for method, metric in itertools.product(header.methods, header.metrics):
        cell = frame[(frame["method"] == method) & (frame["metric"] == metric)].set_index("row")
        own, control = cell[~cell["shuffled"]], cell[cell["shuffled"]]
        values, better = own["value"].dropna(), next(iter(own["higher_is_better"]), None)
        better = None if better is None else bool(better)
        _, *gain = paired(own, control, better, pooled)
        weights = weights_of(own, pooled)
        failed = failures[
            failures["method"].isin(["", method]) & failures["metric"].isin(["", metric])
        ]
        retained = [
            np.mean(details["retained"]) for details in own["details"] if "retained" in details
        ]
        lines.append(
            (
                method,
                metric,
                better,
                len(values),
                *interval(values, weights[values.index]),
                values.median(),
                *gain,
                np.mean(retained) if retained else math.nan,
                own["seconds"].median(),
                len(own) - len(values),
                failed["row"].nunique(),
                int(own["flagged"].sum()),
            )
        )
    table = pd.DataFrame(lines, columns=_SUMMARY_COLUMNS)
    table = table.merge(standings(frame, pooled), how="left", on=["method", "metric"])
    figures = dict.fromkeys(["rank", "behind", "behind_low", "behind_high"], float)
    return table.astype(figures).assign(beaten=table["beaten"].eq(True))


def conclusion(lines: pd.DataFrame) -> str:
    """One metric's lines of the summary, in words. It is empty with nothing to compare."""
    sentences = [_outcome(lines)] if lines["rank"].count() > 1 else []
    if sentences and lines["ranked_by"].dropna().iloc[0].startswith("median"):
        sentences.append("A few rows have extreme values, so the ranking is by the median.")
    ranks = lines["higher_is_better"].notna() & (len(lines) > 1)
    for line in lines[ranks & lines["rank"].isna() & (lines["flagged"] > 0)].to_dict("records"):
        sentences.append(
            f"Not ranked: {line['method']}, which flagged {line['flagged']} of its "
            f"{line['n'] + line['undefined']} rows as doubtful."
        )
    return " ".join(sentences)


class Table(NamedTuple):
    """One metric's results as text. The first of `lines` is the header."""

    heading: str
    lines: list[list[str]]
    conclusion: str


def as_text(summary: pd.DataFrame) -> Iterator[Table]:
    """Each metric's methods, from the best down."""
    for metric, lines in summary.groupby("metric", sort=False):
        better = next(iter(lines["higher_is_better"].dropna()), None)
        cells = [
            [
                line["method"],
                _figure(line["mean"], line["low"], line["high"]),
                _figure(line["behind"], line["behind_low"], line["behind_high"]),
                _figure(line["gain"], line["gain_low"], line["gain_high"]),
                _figure(line["retained"]),
                _figure(line["seconds"]),
                *(str(line[count]) for count in ("n", "undefined", "failed", "flagged")),
            ]
            for line in lines.sort_values("rank", kind="stable").to_dict("records")
            # A method and a metric that were added to the folder apart may never have met.
            if line["n"] or line["undefined"] or line["failed"]
        ]
        yield Table(f"{metric}{arrow(better)}", [_HEADER, *cells], conclusion(lines))


def _figure(mean: float, low: float = math.nan, high: float = math.nan) -> str:
    bounds = "" if math.isnan(low) or low == high else f" [{low:.3f}, {high:.3f}]"
    return "–" if math.isnan(mean) else f"{mean:.3f}{bounds}"


def weights_of(lines: pd.DataFrame, pooled: bool) -> pd.Series:
    """To pool the steps is to weight each example by how many it has."""
    return lines["steps"].map(lambda steps: max(1, len(steps) * pooled))


def paired(
    one: pd.DataFrame, other: pd.DataFrame, higher_is_better: bool | None, pooled: bool
) -> tuple[int, float, float, float]:
    """The rows in common, and how much better `one` is on them, with a 95% interval."""
    gaps = (one["value"] - other["value"]).dropna()
    if higher_is_better is False:
        gaps = -gaps
    return len(gaps), *interval(gaps, weights_of(one, pooled)[gaps.index])


@dataclass(frozen=True)
class Ranking:
    """Of one metric's methods. Each has its lines by row, whose `value` is the merit."""

    metric: str
    methods: dict[str, pd.DataFrame]
    has_controls: bool
    has_heavy_tails: bool
    pooled: bool

    @property
    def basis(self) -> str:
        average = "median" if self.has_heavy_tails else "mean"
        return f"{average} {'gain' if self.has_controls else 'score'}"

    @property
    def order(self) -> list[str]:
        """From the best down."""
        return sorted(self.methods, key=self._average, reverse=True)

    def lead(self, one: str, other: str) -> tuple[int, float, float, float]:
        """The rows in common, and how much better `one` is on them, with a 95% interval."""
        if not self.has_heavy_tails:
            return paired(self.methods[one], self.methods[other], True, self.pooled)
        gaps = (self.methods[one]["value"] - self.methods[other]["value"]).dropna()
        return len(gaps), *median_interval(gaps)

    def _average(self, method: str) -> float:
        lines = self.methods[method]
        if self.has_heavy_tails:
            return float(lines["value"].median())
        weights = weights_of(lines, self.pooled)
        return float((lines["value"] * weights).sum() / weights.sum())


def rankings(frame: pd.DataFrame, pooled: bool) -> Iterator[Ranking]:
    scored = frame.dropna(subset=["value", "higher_is_better"])
    for metric, lines in scored.groupby("metric", sort=False):
        lines = lines.set_index(["method", "row"])
        own, controls = lines[~lines["shuffled"]], lines[lines["shuffled"]]["value"]
        has_controls = set(own.index.unique("method")) <= set(controls.index.unique("method"))
        merits = own["value"] - (controls.reindex(own.index) if has_controls else 0)
        own = own.assign(value=merits if lines["higher_is_better"].iloc[0] else -merits)
        is_trusted = own.groupby("method")["flagged"].transform("mean") <= _MOST_FLAGGED
        own = own[is_trusted & ~own["flagged"]].dropna(subset="value")
        methods = {
            str(name): found.droplevel("method")
            for name, found in own.groupby("method", sort=False)
        }
        if methods:
            yield Ranking(
                str(metric), methods, has_controls, _has_heavy_tails(own["value"]), pooled
            )


def _has_heavy_tails(merits: pd.Series) -> bool:
    low, median, high = merits.quantile([0.25, 0.5, 0.75])
    return bool(high > low and (merits - median).abs().max() > _FAR_OUT * (high - low))


def differences(frame: pd.DataFrame, pooled: bool) -> pd.DataFrame:
    lines = [
        (ranking.metric, one, other, *ranking.lead(one, other))
        for ranking in rankings(frame, pooled)
        for one, other in itertools.combinations(ranking.order, 2)
    ]
    return pd.DataFrame(lines, columns=_DIFFERENCE_COLUMNS)


def standings(frame: pd.DataFrame, pooled: bool) -> pd.DataFrame:
    """Each method's rank, how far it is behind the first, and whether that is beyond doubt."""
    lines = []
    for ranking in rankings(frame, pooled):
        (first, *others), about = ranking.order, (ranking.metric, ranking.basis)
        lines.append((first, *about, 1, math.nan, math.nan, math.nan, False))
        for rank, name in enumerate(others, 2):
            n, behind, low, high = ranking.lead(first, name)
            lines.append((name, *about, rank, behind, low, high, n >= FEWEST_ROWS and low > 0))
    columns = "method metric ranked_by rank behind behind_low behind_high beaten".split()
    return pd.DataFrame(lines, columns=columns)


def winners(summary: pd.DataFrame) -> dict[str, list[str]]:
    """For each metric that ranks, the first method and those that it does not clearly beat."""
    unbeaten = summary[summary["rank"].notna() & ~summary["beaten"]]
    return {
        metric: lines.sort_values("rank")["method"].tolist()
        for metric, lines in unbeaten.groupby("metric", sort=False)
    }


def _outcome(lines: pd.DataFrame) -> str:
    (best,) = winners(lines).values()
    first = lines[lines["rank"] == 1].iloc[0]
    if first["n"] < FEWEST_ROWS:
        return f"No winner: a comparison needs at least {FEWEST_ROWS} rows."
    if len(best) > 1:
        return f"A tie: these rows cannot tell {best[0]} from {' or '.join(best[1:])}."
    doubt = " But it does not clearly beat its own shuffle." if first["gain_low"] <= 0 else ""
    few = f", though {first['n']} rows are too few to be sure" if first["n"] < ENOUGH_ROWS else ""
    return f"Winner: {best[0]}, which is ahead of every other method{few}.{doubt}"
