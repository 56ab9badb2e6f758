"""The ground-truth study's choices, and its tables."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import scipy.stats
import study
from cause_measures import CHOSEN
from known_causes import CHOOSE, REPORT, TASKS
from planted_shortcuts import has_learned

_SETTING = ["rules", "similarity", "depth"]
_PAIRING = ["method", "readout"]


def best_setting(records: pd.DataFrame) -> tuple[Any, str, float]:
    return records.groupby(_SETTING, sort=False)["hit"].mean().idxmax()


def everything(found: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    yield "## Chosen on one half"
    yield from _choices(found)
    yield "## Reported on the other"
    yield from by_method(found["methods"])
    yield from by_likeness(found["specificity"])
    yield from _metrics(found["metrics-report"])
    yield from _fillers(found["fillers"].query(f"half == {REPORT!r}"))
    yield "## Planted shortcuts"
    yield from by_shortcut(found["planted"])


def _percent(share: float) -> str:
    return "–" if pd.isna(share) else f"{share:.0%}"


def _cells(frame: pd.DataFrame) -> str:
    flat = frame.reset_index()
    return study.table(map(str, flat.columns), flat.astype(str).to_numpy())


def _shares(records: pd.DataFrame, value: str, down: Any, across: Any) -> pd.DataFrame:
    return study.pivot(records, value, down, across).map(_percent)


def _share(records: pd.DataFrame, value: str) -> str:
    """With its interval. A prompt is resampled whole: with its decoy, and on both models."""
    prompts = records.groupby(records["row"].str.removesuffix("-decoy"))[value]
    share, low, high = study.interval(
        prompts.sum(), prompts.count(), statistic=lambda hits, rows: hits.sum() / rows.sum()
    )
    return f"{_percent(share)} [{_percent(low)}, {_percent(high)}]"


def _count(records: pd.DataFrame) -> int:
    return len(records[["model", "row"]].drop_duplicates())


def _choices(found: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    settings, readouts = found["settings"], found["readouts"]
    yield f"Pointing of Grad-ELLM by depth, on {_count(settings)} rows:"
    yield _cells(_shares(settings, "hit", _SETTING[:2], "depth"))
    yield f"Pointing by readout, on {_count(readouts)} rows:"
    yield _cells(_shares(readouts, "hit", "readout", "method"))
    yield from _rivals(found["rivals"])
    yield from _rivals(found["shapley"])
    yield from _metrics(found[f"metrics-{CHOOSE}"])
    fillers = found["fillers"].query(f"half == {CHOOSE!r}")
    yield from _fillers(fillers)
    readout = readouts.groupby("readout")["hit"].mean().idxmax()
    filler = fillers.groupby("filler")["last"].mean().idxmax()
    rules, similarity, depth = best_setting(settings)
    yield (
        f"Chosen: the readout {readout}; rules {rules}, similarity {similarity} and depth {depth}; "
        f"the filler {filler}."
    )


def by_method(records: pd.DataFrame) -> Iterator[str]:
    chance = records[records["method"] == CHOSEN].assign(
        method="Chance", readout="–", hit=lambda rows: rows["chance"], rank=None, distractor=None
    )
    both = pd.concat([records, chance.astype({"rank": float, "distractor": float})])
    grouped = both.groupby(_PAIRING, sort=False)
    columns = {
        "Pointing [95%]": grouped.apply(_share, "hit"),
        **_shares(both, "hit", _PAIRING, "model"),
        **_shares(both, "hit", _PAIRING, "task").reindex(columns=list(TASKS)).fillna("–"),
        "Mean rank": grouped["rank"].mean().map("{:.1f}".format).replace("nan", "–"),
        "Distractor's share": grouped["distractor"].mean().map(_percent),
    }
    order = grouped["hit"].mean().sort_values(ascending=False, kind="stable").index
    yield f"Methods, on {_count(records)} rows:"
    yield _cells(pd.DataFrame(columns).loc[order])
    for model, own in records[records["task"] != "Decoys"].groupby("model", sort=False):
        hits = own.pivot_table("hit", "readout", "method", aggfunc="sum", sort=False)
        yield f"Hits of {model} in its {_count(own)} rows of LongRA and Facts:"
        yield _cells(hits.map("{:.0f}".format).replace("nan", "–"))


def by_likeness(records: pd.DataFrame) -> Iterator[str]:
    grouped = records.groupby(_PAIRING, sort=False)["likeness"]
    columns = {
        "Correlation [95%]": grouped.apply(study.figure),
        "0.8 or more": grouped.apply(lambda likeness: _percent((likeness >= 0.8).mean())),
    }
    yield f"Likeness to the explanations of unrelated answers, on {_count(records)} rows:"
    yield _cells(pd.DataFrame(columns))


def _metrics(records: pd.DataFrame) -> Iterator[str]:
    lines = []
    for metric, own in records.groupby("metric", sort=False):
        scores = own.pivot_table("score", ["model", "row"], "method", dropna=False)
        lead = (scores["Known cause"] - scores["Likeliest wrong"]).dropna()
        preferred = ((lead > 0) + (lead == 0) / 2).rename("share").reset_index()
        known = own[own["method"] == "Known cause"].dropna(subset="gain")
        line = [
            metric,
            _agreement(own.dropna(subset="gain")),
            _share(preferred, "share"),
            _percent((known["gain"] > 0).mean()),
            f"{own['seconds'].median():.2f}",
        ]
        lines.append(line)
    yield f"Metrics, on {_count(records)} rows:"
    header = ["Spearman with the truth [95%]", "Prefers the cause [95%]", "Cause beats its shuffle"]
    yield study.table(["Metric", *header, "Seconds"], lines)


def _agreement(records: pd.DataFrame) -> str:
    """Between the gain and the share of other words that the cause beats, resampling rows."""
    rows = [own[["gain", "beaten"]] for _, own in records.groupby(["model", "row"])]

    def spearman(chosen: Any) -> float:
        pairs = pd.concat([rows[int(index)] for index in chosen])
        return scipy.stats.spearmanr(pairs["gain"], pairs["beaten"]).statistic

    found = study.interval(pd.Series(range(len(rows))), statistic=spearman)
    return "{:.2f} [{:.2f}, {:.2f}]".format(*found)


def _rivals(records: pd.DataFrame) -> Iterator[str]:
    lines = []
    for method, own in records.groupby("method", sort=False):
        hits = own.pivot_table("hit", ["model", "row"], "readout").reset_index()
        lead = hits.assign(lead=hits["rivals"] - hits["log_odds"])
        shares = (_percent(hits[readout].mean()) for readout in ("log_odds", "rivals"))
        lines.append([method, *shares, _share(lead, "lead")])
    yield f"Pointing against the rivals, on {_count(records)} rows:"
    yield study.table(["Method", "log_odds", "rivals", "Lead of rivals [95%]"], lines)


def _fillers(records: pd.DataFrame) -> Iterator[str]:
    grouped = records.groupby("filler", sort=False)
    columns = {
        "Ranked last [95%]": grouped.apply(_share, "last"),
        **{
            f"… if it is {place}": shares
            for place, shares in _shares(records, "last", "filler", "place").items()
        },
        "Ranked first": grouped["first"].mean().map(_percent),
        "Its share of the credit": grouped["share"].mean().map(_percent),
    }
    chance = _percent(records["chance"].mean())
    yield f"The irrelevant sentence, in {_count(records)} graphs. Chance is {chance}:"
    yield _cells(pd.DataFrame(columns))


def by_shortcut(records: pd.DataFrame) -> Iterator[str]:
    models = records.groupby(["shortcut", "seed"], sort=False)
    models = models[["accuracy", "accuracy without"]].first()
    models["counted"] = has_learned(models["accuracy"], models["accuracy without"])
    columns = {"accuracy": "mean", "accuracy without": "mean", "counted": "sum"}
    yield "The trained models:"
    yield _cells(models.groupby("shortcut", sort=False).agg(columns).round(2))
    counted = records.merge(models.query("counted").index.to_frame(index=False))
    if counted.empty:
        yield "No model learned its shortcut, so there is no truth to score against."
        return
    precision, rank = (
        study.pivot(counted, value, _PAIRING, "shortcut") for value in ("precision", "rank")
    )
    cells = precision.map(_percent) + rank.map(" ({:.1f})".format)
    yield "Precision at k, and in brackets the plant's mean rank:"
    yield _cells(cells.loc[precision.mean(axis=1).sort_values(ascending=False).index])
