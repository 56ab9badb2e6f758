"""Which method is ahead in a run, by differences on the same rows."""

import itertools
import math
from collections.abc import Iterator

import pandas as pd

from mechattr.support.intervals import interval

FEWEST_ROWS = 6
"""With fewer, even a method that leads on every row could do so by chance, at the 5% level."""
_COLUMNS = ["metric", "method", "other", "n", "difference", "low", "high"]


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


def ranked(
    frame: pd.DataFrame, pooled: bool
) -> Iterator[tuple[str, bool, dict[str, pd.DataFrame]]]:
    """Each metric that ranks, its direction, and its methods' lines by row, from the best down."""
    own = frame[~frame["shuffled"]].dropna(subset=["value", "higher_is_better"])
    for metric, lines in own.groupby("metric", sort=False):
        better = bool(lines["higher_is_better"].iloc[0])
        methods = {
            name: found.set_index("row") for name, found in lines.groupby("method", sort=False)
        }
        means = {name: _mean(found, pooled) for name, found in methods.items()}
        order = sorted(methods, key=means.__getitem__, reverse=better)
        yield metric, better, {name: methods[name] for name in order}


def _mean(lines: pd.DataFrame, pooled: bool) -> float:
    weights = weights_of(lines, pooled)
    return float((lines["value"] * weights).sum() / weights.sum())


def differences(frame: pd.DataFrame, pooled: bool) -> pd.DataFrame:
    lines = [
        (metric, one, other, *paired(methods[one], methods[other], better, pooled))
        for metric, better, methods in ranked(frame, pooled)
        for one, other in itertools.combinations(methods, 2)
    ]
    return pd.DataFrame(lines, columns=_COLUMNS)


def standings(frame: pd.DataFrame, pooled: bool) -> pd.DataFrame:
    """Each method's rank, how far it is behind the first, and whether that is beyond doubt."""
    lines = []
    for metric, better, methods in ranked(frame, pooled):
        (first, leader), *others = methods.items()
        lines.append((first, metric, 1, math.nan, math.nan, math.nan, False))
        for rank, (name, found) in enumerate(others, 2):
            n, behind, low, high = paired(leader, found, better, pooled)
            lines.append((name, metric, rank, behind, low, high, n >= FEWEST_ROWS and low > 0))
    columns = ["method", "metric", "rank", "behind", "behind_low", "behind_high", "beaten"]
    return pd.DataFrame(lines, columns=columns)


def winners(summary: pd.DataFrame) -> dict[str, list[str]]:
    """For each metric that ranks, the first method and those that it does not clearly beat."""
    unbeaten = summary[summary["rank"].notna() & ~summary["beaten"]]
    return {
        metric: lines.sort_values("rank")["method"].tolist()
        for metric, lines in unbeaten.groupby("metric", sort=False)
    }


def conclusion(lines: pd.DataFrame) -> str:
    """One metric's lines of the summary, in a sentence. It is empty with nothing to compare."""
    if lines["rank"].count() < 2:
        return ""
    (best,) = winners(lines).values()
    first = lines[lines["rank"] == 1].iloc[0]
    if first["n"] < FEWEST_ROWS:
        return f"No winner: a comparison needs at least {FEWEST_ROWS} rows."
    if len(best) > 1:
        return f"A tie: these rows cannot tell {best[0]} from {' or '.join(best[1:])}."
    doubt = " But it does not clearly beat its own shuffle." if first["gain_low"] <= 0 else ""
    return f"Winner: {best[0]}, which is ahead of every other method.{doubt}"
