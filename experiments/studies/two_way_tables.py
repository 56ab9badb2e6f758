"""The two-way study's records as tables. A noun is the unit that is resampled."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import study

NOUN = ["task", "noun"]
BALOR, OURS = "BALOR", "BALOR, patched contrast"
CONTRASTS: dict[str, Any] = {BALOR: "word", OURS: "patched"}


def everything(large: dict[str, pd.DataFrame], small: pd.DataFrame) -> Iterator[str]:
    records = pd.concat([large["stated"], large["methods"], large["baselines"]])
    records = records.merge(large["priors"][[*NOUN, "subset"]])
    yield from ["Positive controls", study.findings(controls(records))]
    yield from ["Findings", study.findings(findings(records, large["choices"], small))]
    yield from ["Accuracy by source, and the change in log-odds", summary(records)]
    yield from ["Accuracy by task", study.shown(study.pivot(records, "right", "method", "task"))]
    yield from ["... and by prior", study.shown(study.pivot(records, "right", "method", "subset"))]
    yield from ["Nouns, and what was chosen on the calibration nouns", settings(large)]
    yield from ["Plain Patchscopes, by how the layers are chosen", summary(large["choices"])]
    yield from ["The small model", summary(small)]


def by_noun(records: pd.DataFrame, value: str = "right") -> pd.DataFrame:
    return study.pivot(records, value, NOUN, "method")


def controls(records: pd.DataFrame) -> Iterator[list[str]]:
    for task, part in [("all tasks", records), *records.groupby("task", sort=False)]:
        stated = {"Accuracy less 0.5": by_noun(part)["Stated in the prompt"] - 0.5}
        yield study.finding(f"The model answers if the source is in its prompt ({task})", stated)
        change = {"Change in log-odds": by_noun(part, "change")["Plain"]}
        yield study.finding(f"The patched state holds the attribute ({task})", change)


def findings(
    records: pd.DataFrame, choices: pd.DataFrame, small: pd.DataFrame
) -> Iterator[list[str]]:
    right, biased = by_noun(records), records[records["subset"] == "biased"]
    baselines = right.columns.drop([*CONTRASTS, "Plain", "Stated in the prompt"])
    lead = study.lead(right, "Accuracy", BALOR, "Plain")
    yield study.finding("BALOR reads the context better than plain Patchscopes", lead)
    if not biased.empty:
        lead = study.lead(by_noun(biased), "Accuracy", BALOR, "Plain")
        yield study.finding("... on biased nouns", lead)
    yield study.finding("It beats every baseline", study.lead(right, "Accuracy", BALOR, *baselines))
    lead = study.lead(by_noun(small), "Accuracy", BALOR, "SFT, balanced", "SFT, conflicting")
    yield study.finding("... and fine-tuning, on the small model", lead)
    lead = study.lead(right, "Accuracy", OURS, BALOR)
    yield study.finding("Ours: the patched contrast is better still", lead)
    plain = records[records["method"] == "Plain"]
    gap = (plain["from_usual"] < 0).astype(int) - (plain["from_contextual"] > 0)
    yield study.finding("Plain Patchscopes favours the prior", {"Usual less contextual": gap})
    lead = study.lead(by_noun(choices, "change"), "Change in log-odds", "LD and GSA", "Random")
    yield study.finding("LD and GSA choose better layers than chance", lead)


def summary(records: pd.DataFrame) -> str:
    lines = [
        [
            str(method),
            f"{(part['from_contextual'] > 0).mean():.3f}",
            f"{(part['from_usual'] < 0).mean():.3f}",
            *(study.figure(by_noun(part, value)[method]) for value in ("right", "change")),
        ]
        for method, part in records.groupby("method", sort=False)
    ]
    return study.table(["Method", "Contextual", "Usual", "Mean [95%]", "Change [95%]"], lines)


def settings(large: dict[str, pd.DataFrame]) -> str:
    table = pd.crosstab(large["priors"]["task"], large["priors"]["subset"]).astype(str)
    first = pd.concat([large["methods"], large["choices"]]).groupby(["method", "task"]).first()
    pairs = first["layer"].astype(str) + " → " + first["into_layer"].astype(str)
    table["layers"], table["LD and GSA's"] = pairs["Plain"], pairs["LD and GSA"]
    for name in CONTRASTS:
        table[f"α, {name}"] = first["alpha"][name].map("{:g}".format)
    cells = table.reset_index()
    return study.table(cells, cells.to_numpy())
