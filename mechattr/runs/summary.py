"""Means over examples, with bootstrap intervals."""

import itertools
import math

import numpy as np
import pandas as pd

from mechattr.core.intervals import interval
from mechattr.runs.folder import Header
from mechattr.viz.readable import arrow

_COLUMNS = """method metric higher_is_better n mean low high median gain gain_low gain_high retained
    seconds undefined failed""".split()


def weights_of(lines: pd.DataFrame, pooled: bool) -> pd.Series:
    """To pool the steps is to weight each example by how many it has."""
    return lines["steps"].map(lambda steps: max(1, len(steps) * pooled))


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
        gains = (values - control["value"]).dropna() * (-1 if better is False else 1)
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
                *interval(gains, weights[gains.index]),
                np.mean(retained) if retained else math.nan,
                own["seconds"].median(),
                len(own) - len(values),
                failed["row"].nunique(),
            )
        )
    return pd.DataFrame(lines, columns=_COLUMNS)


def as_text(summary: pd.DataFrame) -> dict[str, list[list[str]]]:
    """For each metric's heading, a table of text whose first line is the header."""

    def figure(mean: float, low: float = math.nan, high: float = math.nan) -> str:
        bounds = "" if math.isnan(low) else f" [{low:.3f}, {high:.3f}]"
        return "–" if math.isnan(mean) else f"{mean:.3f}{bounds}"

    tables = {}
    for metric, lines in summary.groupby("metric", sort=False):
        better = next(iter(lines["higher_is_better"].dropna()), None)
        heading = f"{metric}{arrow(better)}"
        header = [
            "method",
            "mean [95%]",
            "gain over shuffled",
            "retained",
            "seconds",
            "n",
            "undefined",
            "failed",
        ]
        tables[heading] = [header] + [
            [
                line["method"],
                figure(line["mean"], line["low"], line["high"]),
                figure(line["gain"], line["gain_low"], line["gain_high"]),
                figure(line["retained"]),
                figure(line["seconds"]),
                *(str(line[count]) for count in ("n", "undefined", "failed")),
            ]
            for line in lines.to_dict("records")
            # A method and a metric that were added to the folder apart may never have met.
            if line["n"] or line["undefined"] or line["failed"]
        ]
    return tables
