"""The default explanation beside its two parts, on known causes and on planted shortcuts.

Its mix was chosen on the other half of the causes, and on planted models with seeds 10 and 11.
"""

import argparse
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import cause_measures
import ground_truth_study
import ground_truth_tables
import known_causes
import pandas as pd
import planted_shortcuts
import study

import mechattr as ma

METHODS: dict[str, Any] = {
    "GradLRP": ma.GradLRP(),
    cause_measures.CHOSEN: ma.GradELLM.recommended(),
    "AttnLRP, norm": ma.AttnLRP(norm=True),
    "Random": ma.Random(),
    "Known cause": known_causes.known_cause,
}
LISTED = {(name, "log_odds"): method for name, method in METHODS.items()}


def likeness(model: Any, rows: list[known_causes.Row]) -> Iterator[dict[str, Any]]:
    for row in rows:
        example = known_causes.example_of(model, row).reading("log_odds")
        for name in list(METHODS)[:3]:
            found = ma.Specificity()(model, METHODS[name], example).value
            yield {"row": row.id, "method": name, "readout": "log_odds", "likeness": found}


def planted(options: argparse.Namespace) -> pd.DataFrame:
    preset = options.preset
    sizes = preset.planted_steps, min(preset.planted_rows, options.rows or preset.planted_rows)
    measures = {
        f"default-planted/{index}-{seed}": (name, seed, *sizes, LISTED)
        for index, name in enumerate(planted_shortcuts.SHORTCUTS)
        for seed in range(preset.planted_seeds)
    }
    return pd.concat(
        study.kept(options, file, sizes, functools.partial(planted_shortcuts.measure, *given))
        for file, given in measures.items()
    )


def findings(options: argparse.Namespace) -> Iterator[str]:
    causes, half = ground_truth_study.Study(options), known_causes.REPORT
    every, few = (options.preset.causes,) * 3, options.preset.specificity
    with warnings.catch_warnings(action="ignore", category=ma.MechattrWarning):
        found = causes.on_causes(
            "default", half, every, cause_measures.methods, causes.names, LISTED
        )
        alike = causes.on_causes("default-likeness", half, few, likeness, causes.names)
        shortcuts = planted(options)
    yield from ground_truth_tables.by_method(found)
    hits = found.pivot_table("hit", ["model", "row"], "method")
    yield f"GradLRP less Grad-ELLM: {study.figure(hits.GradLRP - hits[cause_measures.CHOSEN])}"
    yield from ground_truth_tables.by_likeness(alike)
    yield from ground_truth_tables.by_shortcut(shortcuts)


if __name__ == "__main__":
    second = {"default": "HuggingFaceTB/SmolLM2-135M-Instruct", "help": "another model"}
    study.main(
        findings, __doc__, "openai-community/gpt2", ground_truth_study.PRESETS, {"--second": second}
    )
