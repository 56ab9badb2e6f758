"""How Integrated Gradients converges from each baseline, and whether it finds a known cause.

python experiments/studies/ig_study.py --out ig
"""

import argparse
import functools
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import known_causes
import pandas as pd
import study
from known_causes import CHOOSE, REPORT, TASKS

import mechattr as ma

PRESETS = {"two-cores": 8, "large": 100}
"""Rows of each task, for each model and half. LongRA's are left out, as they are long."""
BASELINES: tuple[Any, ...] = ("space", "mean", "zero")
FIXED_STEPS = 50


def _examples(model: Any, options: argparse.Namespace, half: str) -> Iterator[Any]:
    every, count = known_causes.candidates(options), options.rows or options.preset
    for task in TASKS[1:]:
        own = (row for row in every if (row.task, row.half) == (task, half))
        good = (row for row in own if known_causes.is_confirmed(model, row, every))
        for row in itertools.islice(good, count):
            yield known_causes.example_of(model, row).reading("log_odds")


def _measured(model: Any, example: Any, method: Any) -> dict[str, float]:
    try:
        found = method(model, example)
    except ma.MechattrError:
        return {"Within 5%": 0.0, "Found": 0.0}
    gap = found.checks["relative_gap"]
    figures = {"Within 5%": float(gap <= 0.05), "Gap": gap, "Steps": found.checks["steps"]}
    return figures | {"Found": known_causes.truth(found)["hit"]}


def measure(name: str, options: argparse.Namespace, half: str) -> Iterator[dict[str, Any]]:
    """Every baseline on the half to choose on. On the other, the default beside fixed steps."""
    model = ma.load(name)
    methods = {baseline: ma.IntegratedGradients(baseline=baseline) for baseline in BASELINES}
    if half == REPORT:
        fixed = ma.IntegratedGradients(steps=FIXED_STEPS, baseline="mean")
        methods = {"the default": ma.IntegratedGradients(), f"mean, {FIXED_STEPS} steps": fixed}
    for example in _examples(model, options, half):
        for path, method in methods.items():
            about = {"Model": name.rpartition("/")[2], "Path": path}
            yield about | _measured(model, example, method)


def run(options: argparse.Namespace) -> Iterator[str]:
    names = list(dict.fromkeys([options.model, options.second]))
    for half in (CHOOSE, REPORT):
        with warnings.catch_warnings(action="ignore", category=ma.MechattrWarning):
            found = pd.concat(
                study.kept(
                    options,
                    f"{half}-{number}",
                    (name, options.rows or options.preset),
                    functools.partial(measure, name, options, half),
                )
                for number, name in enumerate(names)
            )
        columns = {
            "n": ("Found", "count"),
            "Within 5%": ("Within 5%", "mean"),
            "Largest gap": ("Gap", "max"),
            "Median steps": ("Steps", "median"),
            "Most steps": ("Steps", "max"),
            "Found": ("Found", "mean"),
        }
        yield f"## The half to {half} on"
        yield study.shown(found.groupby(["Model", "Path"], sort=False).agg(**columns))


if __name__ == "__main__":
    flags = {
        "--second": {"default": "HuggingFaceTB/SmolLM2-135M-Instruct", "help": "another model"}
    }
    study.main(run, __doc__, "openai-community/gpt2", PRESETS, flags)
