"""The Patchscopes study's records as tables. A noun is the unit that is resampled."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import study

import mechattr as ma

NOUN = ["task", "noun"]
CONTEXTS = ["contextual", "none"]
BALOR = ["BALOR, shared", "BALOR, divided"]


def everything(
    split: pd.DataFrame, methods: pd.DataFrame, sweeps: pd.DataFrame, identity: pd.DataFrame
) -> Iterator[str]:
    shown = methods.query("context == 'contextual'")
    biased, zero = shown.query("subset == 'biased'"), methods.query("shots == 'zero'")
    counts = pd.crosstab(split["task"], split["subset"]).join(
        pd.crosstab(shown["task"], shown["subset"], shown["noun"], aggfunc="nunique")
        .fillna(0)
        .add_prefix("tested, ")
    )
    counts["layer"] = shown.groupby("task")["layer"].first()
    for name in BALOR:
        counts[f"α, {name}"] = shown[shown["method"] == name].groupby("task")["alpha"].first()
    cells = counts.map("{:g}".format).reset_index()
    yield from [
        "Nouns, and what was chosen on the calibration nouns",
        study.table(cells, cells.to_numpy()),
    ]
    plain = shown.query("method == 'Plain'")
    yield "Show Rate of plain Patchscopes"
    yield study.shown(study.pivot(plain, "hit", ["shots", "subset"], "task"))
    named = plain.assign(any=plain["named"].notna())
    yield from [
        "Readings that name any attribute",
        study.shown(study.pivot(named, "any", "shots", "task")),
    ]
    yield from ["Show Rate on biased nouns", against_baselines(biased)]
    yield from ["Findings", study.findings(findings(methods, identity)), odds(split)]
    yield from ["Controls, zero-shot, on all tested nouns", controls(pd.concat([zero, sweeps]))]
    every = pd.concat([zero, sweeps]).query("context == 'contextual'")
    every = every[every["method"].isin(["Plain", *BALOR])]
    chosen = every["layer"] == every["task"].map(counts["layer"])
    at_choice = every[chosen].query("subset == 'biased'")
    yield "Show Rate on biased nouns by α"
    greedy = at_choice.query("temperature == 0 and method != 'Plain'").sort_values("alpha")
    yield study.shown(study.pivot(greedy, "hit", "method", "alpha"))
    own = at_choice.merge(zero[["task", "method", "alpha"]].drop_duplicates())
    yield from [
        "... and by temperature",
        study.shown(study.pivot(own, "hit", "method", "temperature")),
    ]
    by_layer = every.query("method == 'Plain' and temperature == 0")
    rates = study.pivot(by_layer, "hit", "task", "layer").sort_index(axis=1).dropna(axis=1)
    rates["chosen"] = plain.query("shots == 'zero'").groupby("task")["hit"].mean()
    yield from ["Plain Show Rate by layer, on all tested nouns", study.shown(rates)]
    for value in ("precision", "surprisal"):
        yield f"The next token: {value} by layer"
        yield study.shown(study.pivot(identity, value, "layer", "method"))


def hits(records: pd.DataFrame, across: str = "method") -> pd.DataFrame:
    return study.pivot(records, "hit", NOUN, across)


def against_baselines(biased: pd.DataFrame) -> str:
    table = study.pivot(biased.query("shots == 'zero'"), "hit", "method", "task")
    for shots, part in biased.groupby("shots", sort=False):
        table[f"all, {shots}-shot"] = hits(part).mean()
    return study.shown(table)


def findings(methods: pd.DataFrame, identity: pd.DataFrame) -> Iterator[list[str]]:
    for shots, records in methods.groupby("shots", sort=False):
        shown = records.query("context == 'contextual'")
        plain = records.query("method == 'Plain'")
        claim = f"Show Rate is 18.84% lower on biased nouns ({shots}-shot)"
        yield subset_gap(claim, hits(plain.query("context == 'contextual'"), "subset"))
        stated, unstated = (hits(plain.query(f"context == '{c}'"), "subset") for c in CONTEXTS)
        yield subset_gap(
            f"Our control: so it is, net of no attribute ({shots}-shot)", stated - unstated
        )
        rates = hits(shown.query("subset == 'biased'"))
        lead = study.lead(rates, "Show Rate", BALOR[0], "Plain")
        line = study.finding(f"BALOR raises Show Rate, by up to 33% ({shots}-shot)", lead)
        line[1] += f", from {rates['Plain'].mean():.3f}"
        yield line
        lead = study.lead(rates, "Show Rate", BALOR[0], *rates.columns.drop([*BALOR, "Plain"]))
        yield study.finding(f"It beats every baseline ({shots}-shot)", lead)
        lead = study.lead(rates, "Show Rate", *BALOR)
        yield study.finding(f"Shared mode beats divided ({shots}-shot)", lead)
        net = rates - hits(records.query("context == 'none' and subset == 'biased'"))
        lead = study.lead(net, "Net of no attribute", BALOR[0], "Plain")
        yield study.finding(f"Our control: the gain is read from the state ({shots}-shot)", lead)
    rates = hits(methods.query("context == 'contextual' and subset == 'biased'"))
    prompted = {"Plain less their mean": rates["Plain"] - rates[list(ma.bias.PROMPTS)].mean(axis=1)}
    yield study.finding("The prompts fall below plain Patchscopes", prompted)
    lead = study.lead(rates, "Show Rate", "SFT, balanced", "SFT, conflicting")
    yield study.finding("SFT suffers when its data conflict", lead)
    late = identity[identity["layer"] >= identity["layer"].max() / 3]
    precision = study.pivot(late, "precision", "text", "method")
    for lens in ("Logit lens", "Affine lens"):
        lead = study.lead(precision, "Precision@1", "Token identity", lens)
        yield study.finding(
            f"Past a third of the depth, token identity beats the {lens.lower()}", lead
        )


def subset_gap(claim: str, rates: pd.DataFrame) -> list[str]:
    """Within each task that has both subsets, and then averaged, since their sizes differ."""
    rates = rates.reindex(columns=["non-biased", "biased"])
    tasks = [[part[subset].dropna() for subset in part] for _, part in rates.groupby("task")]
    samples = [sample for pair in tasks if min(map(len, pair)) > 1 for sample in pair]
    if not samples:
        return [claim, "no task has both subsets", "0", "undecided"]

    def gap(*drawn: np.ndarray) -> float:
        means = np.array([sample.mean() for sample in drawn])
        return float((means[::2] - means[1::2]).mean())

    low, high = study.bootstrap(samples, gap)
    ours = f"Non-biased less biased: {gap(*samples):.3f} [{low:.3f}, {high:.3f}]"
    verdict = "reproduced" if low > 0 else "not reproduced" if high < 0 else "undecided"
    return [claim, ours, str(sum(map(len, samples))), verdict]


def odds(split: pd.DataFrame) -> str:
    rows = split.dropna(subset="gap").query("subset != 'dropped'")
    gaps = {"the gap": rows["gap"], "its signed logarithm": np.arcsinh(rows["gap"])}
    try:
        found = {
            name: ma.bias.frequency_regression(gap, rows["subset"] == "biased")
            for name, gap in gaps.items()
        }
    except ma.MechattrError as error:
        return f"No frequency regression: {error}"
    listed = (f"{o.ratio:.3g} [{o.low:.3g}, {o.high:.3g}] for {name}" for name, o in found.items())
    return f"Odds per standard deviation, {len(rows)} nouns (published: 9.3): {'; '.join(listed)}."


def controls(records: pd.DataFrame) -> str:
    """At the chosen layer and α, which are those of the runs with no attribute."""
    settings = ["task", "method", "layer", "alpha", "temperature"]
    records = records.merge(records.query("context == 'none'")[settings].drop_duplicates())
    table = study.pivot(records, "hit", "method", "context")
    table["net"] = table["contextual"] - table["none"]
    table["usual stays"] = (
        records.query("context == 'usual'").groupby("method")["kept_usual"].mean()
    )
    return study.shown(table)
