"""Means over examples, with bootstrap intervals."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from mechattr.runs.comparison import conclusion, paired, standings, weights_of
from mechattr.runs.records import Header
from mechattr.support.intervals import interval
from mechattr.viz.readable import arrow

_COLUMNS = """method metric higher_is_better n mean low high median gain gain_low gain_high retained
    seconds undefined failed flagged""".split()
_HEADER = [
    *("method", "mean [95%]", "behind the best", "gain over shuffled"),
    *("retained", "seconds", "n", "undefined", "failed", "flagged"),
]


def summarise(
    frame: pd.DataFrame, failures: pd.DataFrame, header: Header, pooled: bool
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
    table = pd.DataFrame(lines, columns=_COLUMNS)
    table = table.merge(standings(frame, pooled), how="left", on=["method", "metric"])
    figures = dict.fromkeys(["rank", "behind", "behind_low", "behind_high"], float)
    return table.astype(figures).assign(beaten=table["beaten"].eq(True))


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
    bounds = "" if math.isnan(low) else f" [{low:.3f}, {high:.3f}]"
    return "–" if math.isnan(mean) else f"{mean:.3f}{bounds}"
