"""The Grad-ELLM study's runs as verdicts and tables. A row of data is the unit that is resampled.

π-Soft-NC has a heavy tail under either routing: a text with few dimensions left can move the
prediction further than a zeroed one. So it is judged by the median of the paired differences, and
by the paper's mean as well. Where the two differ, the verdict is that of the mean if the positive
control passes by the mean, and else that of the median. Fixed routing has the median alone.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import study
from grad_ellm_methods import (
    BASELINES,
    BEYOND,
    CONVERGED,
    IXG,
    LOG_ODDS,
    NC,
    NS,
    OCCLUSION,
    OURS,
    PUBLISHED,
    RECOMMENDED,
)
from study import by_row, finding, lead

STATISTICS: dict[str, Any] = {"median": np.median, "mean": np.mean}
JUDGED = [(NC, "median"), (NC, "mean"), (NS, "mean"), (f"{NC}, fixed", "median")]
JUDGED += [(f"{NS}, fixed", "median")]
ANSWERS = {"positive", "negative", "yes", "no"}


def everything(done: dict[str, Any]) -> Iterator[str]:
    main = done["sst2"]
    yield from ["Positive controls", study.findings(controls(main))]
    yield from ["The paper's findings, on SST-2", study.findings(claims(main))]
    yield from ["... and on all five data sets", study.findings(across(done))]
    yield from ["Our own questions, on SST-2", study.findings(ours(main))]
    for metric, statistic in JUDGED[:3]:
        yield f"{metric}: the {statistic} on each data set"
        yield summarised({name: all_rows(run, metric) for name, run in done.items()}, statistic)
    for name, run in done.items():
        if tables := in_depth(run):
            for statistic in STATISTICS:
                yield f"{name}: the {statistic} on the {len(tables[NS])} rows with every metric"
                yield summarised(tables, statistic)
    yield from ["The model's answers, and IG's completeness", study.shown(data_sets(done))]


def summarised(tables: dict[str, pd.DataFrame], statistic: str) -> str:
    columns = {name: table.agg(statistic) for name, table in tables.items()}
    return study.shown(pd.concat(columns, axis=1).rename_axis("Method"))


def all_rows(run: Any, metric: str) -> pd.DataFrame:
    """The methods that every row has: a column must not set one sample beside another."""
    return by_row(run, metric).drop(columns=list(BEYOND), errors="ignore")


def in_depth(run: Any) -> dict[str, pd.DataFrame]:
    """Each metric's table, on the rows that have them all."""
    frame = study.frame_of(run)
    rows = frame.query("metric == 'Soft-NS'")["row"].unique()
    if not len(rows):
        return {}
    tables = {metric: by_row(run, metric) for metric in frame["metric"].unique()}
    return {name: table.loc[rows] for name, table in (tables | {"Retained": retained(run)}).items()}


def compared(
    claim: str, values: pd.DataFrame, metric: str, statistic: str, one: str, *others: str
) -> list[str]:
    contrasts = lead(values, f"{metric}, {statistic}", one, *others)
    return finding(claim, contrasts, STATISTICS[statistic])


def retained(run: Any) -> pd.DataFrame:
    return by_row(run, "Soft-NS", lambda found: found.get("retained"))


def correct(run: Any) -> pd.Series:
    return study.frame_of(run).groupby("row")["correct"].first().dropna().astype(float)


def controls(run: Any) -> Iterator[list[str]]:
    yield finding("The model does the task", {"Accuracy less 0.5": correct(run) - 0.5})
    for metric, statistic in JUDGED:
        claim = "The metric tells occlusion from chance"
        yield compared(claim, by_row(run, metric), metric, statistic, OCCLUSION, "Random")


def claims(run: Any) -> Iterator[list[str]]:
    ns, deletion, kept = by_row(run, NS), by_row(run, "Deletion"), retained(run)
    yield finding(
        "Random and Grad-ELLM retain more than DeepLIFT",
        lead(kept, "Retained", "Random", "DeepLIFT") | lead(kept, "Retained", OURS, "DeepLIFT"),
    )
    # Shuffled scores say nothing about the text, so what is left of a difference is the confound.
    blind = by_row(run, "Soft-NS", shuffled=True)
    yield finding(
        "Raw Soft-NS rewards retention", lead(blind, "Shuffled Soft-NS", "Random", "DeepLIFT")
    )
    for name in (OURS, PUBLISHED, LOG_ODDS):
        for metric, statistic in JUDGED:
            if metric.startswith(NC):
                claim = f"{name} is highest"
                yield compared(claim, by_row(run, metric), metric, statistic, name, *BASELINES)
    yield from on_sufficiency(ns)
    for metric in (NC, NS):
        low, high = ({"Their mean lead": over_random(run, metric, side)} for side in (False, True))
        yield finding(f"Methods beat Random above π = 0.5, on {metric}", high)
        yield study.absence("... and not below it", low)
    rival = deletion[list(BASELINES)].mean().idxmin()
    yield finding("Grad-ELLM does not lead on Deletion", lead(deletion, "Deletion", OURS, rival))


def on_sufficiency(ns: pd.DataFrame) -> Iterator[list[str]]:
    first, second, third = ns[[OURS, *BASELINES]].drop(columns=IXG).mean().nlargest(3).index
    yield finding(f"{IXG} is in the top three on {NS}", lead(ns, NS, IXG, third))
    best, runner_up = ns[[IXG, first, second]].mean().nlargest(2).index
    yield study.absence(f"No method dominates {NS}", lead(ns, NS, best, runner_up))


def across(done: dict[str, Any]) -> Iterator[list[str]]:
    """Each data set gives as many rows as the smallest has, so that all count alike."""

    def pooled(metric: str) -> pd.DataFrame:
        tables = {name: by_row(run, metric) for name, run in done.items()}
        count = min(map(len, tables.values()))
        return pd.concat({name: table.head(count) for name, table in tables.items()})

    for metric, statistic in JUDGED[:3]:
        claim = "Control: the metric tells occlusion from chance"
        yield compared(claim, pooled(metric), metric, statistic, OCCLUSION, "Random")
    for statistic in STATISTICS:
        yield compared(f"{OURS} is highest", pooled(NC), NC, statistic, OURS, *BASELINES)
    yield from on_sufficiency(pooled(NS))


def ours(run: Any) -> Iterator[list[str]]:
    questions = [
        ("Grad-ELLM beats chance", OURS, "Random"),
        ("Log-odds is a better readout than the logit", LOG_ODDS, OURS),
        ("Our preset beats the paper's method", RECOMMENDED, OURS),
        ("An IG that converges is more faithful", CONVERGED, "IG"),
    ]
    if "No loosening" in by_row(run, NS):
        questions.append(("Loosening helps", OURS, "No loosening"))
    for claim, one, other in questions:
        for metric, statistic in [(NC, "median"), (NS, "mean")]:
            yield compared(claim, by_row(run, metric), metric, statistic, one, other)


def over_random(run: Any, metric: str, above: bool) -> pd.Series:
    """The mean lead of the paper's methods over Random, on one side of π = 0.5."""

    def height(line: Any) -> float:
        side = np.sign(np.array(line["grid"] or []) - 0.5) == (1 if above else -1)
        return np.array(line["curve"])[side].mean() if side.any() else np.nan

    frame = study.frame_of(run).query("metric == @metric and not shuffled")
    heights = (
        frame.assign(x=frame.apply(height, axis=1)).set_index(["row", "method"])["x"].unstack()
    )
    return heights[[OURS, *BASELINES]].drop(columns="Random").mean(axis=1) - heights["Random"]


def data_sets(done: dict[str, Any]) -> pd.DataFrame:
    lines = {}
    for name, run in done.items():
        found = [run.attributions(row) for row in study.frame_of(run)["row"].unique()]
        said = [one[OURS].example.output.strip().lower() in ANSWERS for one in found]
        lines[name] = {
            "Rows": len(found),
            "Answers with a label": np.mean(said) if len(correct(run)) else np.nan,
            "Right": correct(run).mean(),
        }
        for method in ("IG", CONVERGED):
            if gaps := [one[method].checks["relative_gap"] for one in found if method in one]:
                lines[name][f"{method}: gap under 5%"] = np.mean(np.array(gaps) <= 0.05)
                lines[name][f"{method}: median gap"] = np.median(gaps)
    return pd.DataFrame(lines).T.rename_axis("Data set")
