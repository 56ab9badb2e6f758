"""Which method `ma.explain` should use on a classifier, by causes that are known.

The causes are shortcuts planted in small models, and single words that decide a pretrained one. The
method is the signed one with the best mean over both kinds on one half, and is reported on the
other. The halves share no trained model and no cause.

    python experiments/studies/classifier_study.py --out classifiers
"""

import argparse
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import classifier_causes
import known_causes
import pandas as pd
import planted_shortcuts
import study
from known_causes import CHOOSE, REPORT

import mechattr as ma


class Preset(NamedTuple):
    """Sizes are for each half and task."""

    rows: int
    seeds: int
    steps: int
    planted_rows: int


PRESETS = {"two-cores": Preset(40, 3, 1000, 20), "large": Preset(300, 10, 3000, 200)}
SIGNED: dict[str, Any] = {
    "AttnLRP": ma.AttnLRP(),
    "CP-LRP": ma.AttnLRP(rules="cp"),
    "GIM": ma.GIM(),
    "DeepLIFT": ma.DeepLIFT(baseline="mask"),
    "IG": ma.IntegratedGradients(steps=16, baseline="mask"),
    "Input x Gradient": ma.InputXGradient(),
    "Occlusion": ma.Occlusion(units=ma.words, baseline="mask"),
}
OTHERS = {
    "Grad-ELLM, recommended": ma.GradELLM.recommended(),
    "Random": ma.Random(),
    "Known cause": known_causes.known_cause,
}
METHODS: dict[str, Any] = SIGNED | OTHERS
SHORTCUTS = [name for name in planted_shortcuts.SHORTCUTS if name != "Recall"]


def _pretrained(options: argparse.Namespace, half: str, count: int) -> Iterator[dict[str, Any]]:
    model = ma.load(options.model)
    for task in classifier_causes.TASKS:
        for row in itertools.islice(classifier_causes.confirmed(model, options, task, half), count):
            example = model.example(row.text, gold=[row.cause], readout="log_odds")
            for name, method in METHODS.items():
                attribution = method(model, example)
                about = {"task": task, "row": row.text, "method": name}
                passes = sum(attribution.checks.get(way, 0) for way in ("forward", "backward"))
                yield about | {"found": known_causes.truth(attribution)["hit"], "passes": passes}


def _planted(preset: Preset, half: str, count: int) -> Iterator[dict[str, Any]]:
    listed = {(name, "log_odds"): method for name, method in METHODS.items()}
    seeds = range(half == REPORT, 2 * preset.seeds, 2)
    for task, seed in itertools.product(SHORTCUTS, seeds):
        for one in planted_shortcuts.measure(task, seed, preset.steps, count, listed):
            if planted_shortcuts.has_learned(one["accuracy"], one["accuracy without"]):
                about = {"task": task, "row": f"{task} {seed}", "method": one["method"]}
                yield about | {"found": one["precision"]}


def records(options: argparse.Namespace, half: str) -> pd.DataFrame:
    preset = options.preset
    rows, planted_rows = (min(n, options.rows or n) for n in (preset.rows, preset.planted_rows))
    measures = {
        "Pretrained": functools.partial(_pretrained, options, half, rows),
        "Planted": functools.partial(_planted, preset, half, planted_rows),
    }
    settings = preset, options.rows, list(METHODS)
    return pd.concat(
        study.kept(options, f"{kind.lower()}-{half}", settings, measure).assign(kind=kind)
        for kind, measure in measures.items()
    )


def _overall(found: pd.DataFrame) -> pd.Series:
    """Both kinds count alike."""
    return study.pivot(found, "found", "method", "kind").mean(axis=1)


def _table(found: pd.DataFrame) -> str:
    """Intervals resample the texts of the pretrained model, and the planted models whole."""
    by_task = study.pivot(found, "found", "method", "task")
    by_row = found.groupby(["kind", "method", "row"])["found"].mean()
    kinds, passes = list(found["kind"].unique()), found.groupby("method")["passes"].median()
    lines = [
        [
            method,
            f"{overall:.0%}",
            *("{:.0%} [{:.0%}, {:.0%}]".format(*study.interval(by_row[k, method])) for k in kinds),
            *(f"{share:.0%}" for share in by_task.loc[method]),
            f"{passes[method]:.0f}",
        ]
        for method, overall in _overall(found).sort_values(ascending=False, kind="stable").items()
    ]
    return study.table(["Method", "Mean", *kinds, *by_task.columns, "Passes"], lines)


def run(options: argparse.Namespace) -> Iterator[str]:
    with warnings.catch_warnings(action="ignore", category=ma.MechattrWarning):
        halves = {half: records(options, half) for half in (CHOOSE, REPORT)}
    for half, found in halves.items():
        counts = found.groupby("task", sort=False)["row"].nunique()
        yield f"## The half to {half} on"
        yield f"Texts, or models that learned their shortcut: {counts.to_dict()}."
        yield _table(found)
    yield f"Chosen: {_overall(halves[CHOOSE])[list(SIGNED)].idxmax()}."


if __name__ == "__main__":
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    study.main(run, __doc__, model, PRESETS, {})
