"""The ProxySPEX study's records as tables and a page."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import study
from interaction_measures import ALPHAS

import mechattr as ma

Found = Mapping[str, pd.DataFrame]
KINDS = {"short": "IMDb, 16-32 words", "long": "IMDb, 64-128 words", "hotpot": "HotpotQA"}
# From the authors' public replies to their reviewers, at each of ALPHAS.
PUBLISHED = {
    ("short", "ProxySPEX"): (0.873, 0.919, 0.936, 0.946),
    ("short", "SPEX"): (0.510, 0.621, 0.750, 0.801),
    ("short", "LASSO"): (0.727, 0.744, 0.746, 0.749),
    ("short", "FBII order 2"): (0.846, 0.891, 0.905, 0.911),
    ("short", "FBII order 3"): (0.836, 0.898, 0.920, 0.932),
    ("long", "ProxySPEX"): (0.805, 0.847, 0.868, 0.882),
    ("long", "SPEX"): (0.385, 0.580, 0.691, 0.695),
    ("long", "LASSO"): (0.632, 0.643, 0.646, 0.649),
    ("long", "FBII order 2"): (0.774, 0.804, 0.815, 0.821),
}


def everything(found: Found, out: Path) -> Iterator[str]:
    fits = {kind: pd.concat([found[f"fits-{kind}"], found[f"spex-{kind}"]]) for kind in KINDS}
    first, *pages = (ma.viz.fits(curves(fits[kind]), title) for kind, title in KINDS.items())
    sum(pages, first).write_html(out / "r2.html")
    yield from ["R², with the published figure in brackets", faithfulness(fits)]
    yield from ["Beside shapiq", against_shapiq(found)]
    yield from ["What ProxySPEX needs for SPEX's R²", at_equal_r2(found)]
    yield from ["Findings", study.findings(findings(found))]
    yield from [
        "R² by terms kept",
        study.shown(study.pivot(found["terms-short"], "r2", "fit", "k")),
    ]
    removal = study.pivot(found["removal-short"], "change", "method", "r")
    yield from ["Change in the logit, by words removed", study.shown(removal)]
    for title, part in {"exact values": "exact", "a large budget": "shapley-short"}.items():
        errors = found[part].dropna(subset="MSE").astype({"calls": int})
        columns = ["MSE", "Spearman", "Top-10 recall"]
        means = errors.groupby(["calls", "method"], sort=False)[columns].mean()
        means["MSE"] *= 1000
        yield f"Shapley values against {title}"
        yield study.shown(means.rename(columns={"MSE": "MSE × 1,000"}))
    rates = found["exact"].dropna(subset="k").astype({"k": int}).groupby("k")
    yield from ["Hierarchy", study.shown(rates[["direct", "staircase", "strong"]].mean())]
    for value in ("accuracy", "margin"):
        pruned = study.pivot(found["heads"], value, ["layers", "kept"], "method")
        yield from [f"Pruning: {value} on other sentences", study.shown(pruned)]
    energy = found["heads"].groupby("layers")[["R²", "linear", "within", "across"]].first()
    yield from ["Energy of heads", study.shown(energy)]
    data = found["data"].drop(columns="row").round(3).astype(str)
    yield from ["Training digits: the ten strongest pairs", study.table(data, data.to_numpy())]


def curves(records: pd.DataFrame) -> dict[str, list[tuple[float, float]]]:
    means = records.groupby(["method", "α"], sort=False)[["calls", "r2"]].mean()
    return {name: sorted(map(tuple, part.to_numpy())) for name, part in means.groupby("method")}


def faithfulness(fits: Found) -> str:
    lines = []
    for kind, records in fits.items():
        for name, part in records.groupby("method", sort=False):
            ours = part.groupby("α")["r2"].mean()
            cells = [f"{ours[alpha]:.3f}" if alpha in ours else "–" for alpha in ALPHAS]
            theirs = [f" ({r2:.3f})" for r2 in PUBLISHED.get((kind, name), ())] or [""] * len(
                ALPHAS
            )
            lines.append(
                [KINDS[kind], name, str(part["row"].nunique()), *map(str.__add__, cells, theirs)]
            )
    return study.table(["Texts", "Method", "n", *(f"α = {alpha}" for alpha in ALPHAS)], lines)


def against_shapiq(found: Found) -> str:
    lines = []
    for kind in ("short", "long"):
        records = found[f"shapiq-{kind}"]
        r2, seconds = (study.pivot(records, value, "row", "method") for value in ("r2", "seconds"))
        ratios = seconds["shapiq"] / seconds["ProxySPEX"]
        lines.append(
            [
                f"{KINDS[kind]}, α = {records['α'].iloc[0]}",
                str(len(r2)),
                "{ProxySPEX:.3f} / {shapiq:.3f}".format(**r2.mean()),
                f"{(r2['ProxySPEX'] >= r2['shapiq']).sum()} of {len(r2)}",
                "{ProxySPEX:.1f} s / {shapiq:.1f} s".format(**seconds.median()),
                f"{ratios.median():.1f}x ({ratios.min():.1f} to {ratios.max():.1f})",
            ]
        )
    header = ["Texts", "n", "R², ours / shapiq", "No lower", "Fitting, ours / shapiq", "Ratio"]
    return study.table(header, lines)


def at_equal_r2(found: Found) -> str:
    """At SPEX's largest budget. Between ProxySPEX's budgets, calls are log-linear in R²."""
    lines = []
    for kind, title in KINDS.items():
        for row, runs in found[f"spex-{kind}"].groupby("row"):
            spex = runs.iloc[-1]
            ours = found[f"fits-{kind}"].query(f"row == {row} and method == 'ProxySPEX'")
            best = ours["r2"].cummax()
            calls = np.exp(np.interp(spex["r2"], best, np.log(ours["calls"])))
            seconds = np.interp(calls, ours["calls"], ours["seconds"]) + calls * spex["call"]
            bound = "≤ " if spex["r2"] < best.min() else "> " if spex["r2"] > best.max() else ""
            theirs = spex["seconds"] + spex["calls"] * spex["call"]
            cells = [f"{spex['calls']}, {theirs:.0f} s", f"{bound}{calls:.0f}, {seconds:.0f} s"]
            lines.append(
                [title, f"{spex['r2']:.3f}", *cells, f"{bound}{calls / spex['calls']:.2f}"]
            )
    return study.table(["Text", "R²", "SPEX's calls", "ProxySPEX's", "Share of calls"], lines)


def findings(found: Found) -> Iterator[list[str]]:
    def by_row(part: str, value: str, where: str, rows: object = "row") -> pd.DataFrame:
        return study.pivot(found[part].query(where), value, rows, "method")

    r2 = by_row("fits-short", "r2", "α == 8")
    for other in r2.columns.drop("ProxySPEX"):
        yield study.finding(f"More faithful than {other}", study.lead(r2, "R²", "ProxySPEX", other))
    kept = study.pivot(found["terms-short"].query("k == 200"), "r2", "row", "fit")
    yield study.finding("The refit helps", study.lead(kept, "R², 200 terms", "refitted", "trees"))
    change = by_row("removal-short", "change", "r > 1")
    lead = study.lead(change, "Change", "ProxySPEX", "Shapley", "LASSO")
    yield study.finding("Its removals change the output more", lead)
    for calls in (100, 1000):
        errors = by_row("exact", "MSE", f"calls == {calls}")
        lead = study.lead(errors, "MSE", "KernelSHAP", "ProxySPEX")
        yield study.finding(f"Lower Shapley error than KernelSHAP, {calls} calls", lead)
    pruned = by_row("heads", "accuracy", "method != 'Unpruned'", ["layers", "kept"])
    lead = study.lead(pruned, "Accuracy", "ProxySPEX", "LASSO", "Random search")
    yield study.finding("Better pruning than LASSO and random search", lead)
