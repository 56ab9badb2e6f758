"""Grad-ELLM and its baselines under Soft and π-Soft metrics, after arXiv 2601.03089.

    python experiments/studies/grad_ellm_study.py --out grad-ellm [--workers 2]

The paper's preset is for a GPU and a model such as meta-llama/Llama-3.1-8B-Instruct.
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import public_data
import study
from study import by_row, finding, lead

import mechattr as ma


@dataclasses.dataclass(frozen=True)
class Preset:
    sizes: dict[str, tuple[int, int | None]]
    """For each data set, the number of rows and the most words that one may have."""
    every_method_on: tuple[str, ...]
    max_tokens: int
    soft: dict[str, Any]
    pi_soft: dict[str, Any]
    begin_answers: bool = False
    """A small model does not answer in one word unless the answer is begun for it."""
    as_published: bool = False
    """Wrong answers count as 0, and the report pages pool steps. Findings pair rows regardless."""


_SMALL, _PUBLISHED = {"stride": 5, "draws": 4}, {"stride": 5, "signed": "raw"}
PRESETS = {
    "two-cores": Preset(
        {"sst2": (32, 16), "imdb": (4, 32), "boolq": (4, 32)}
        | {"tellmewhy": (4, 32), "wikibio": (4, None)},
        every_method_on=("sst2",),
        max_tokens=6,
        soft=_SMALL,
        pi_soft=_SMALL | {"grid": ma.PiSoftNC.small().grid},
        begin_answers=True,
    ),
    "paper": Preset(
        dict.fromkeys(["sst2", "imdb", "boolq"], (200, None))
        | dict.fromkeys(["tellmewhy", "wikibio"], (20, None)),
        every_method_on=("sst2", "imdb", "boolq", "tellmewhy", "wikibio"),
        max_tokens=64,
        soft=_PUBLISHED,
        pi_soft=_PUBLISHED | {"unreachable": "saturate"},
        as_published=True,
    ),
}
OURS, PUBLISHED, IXG = "Grad-ELLM", "Grad-ELLM, published", "Input x Gradient"
NC, NS = "π-Soft-NC", "π-Soft-NS"
BASELINES: dict[str, Any] = {
    "Attention": ma.Attention(),
    "Saliency": ma.Saliency.inseq(),
    IXG: ma.InputXGradient.inseq(),
    "IG": ma.IntegratedGradients.inseq(),
    "DeepLIFT": ma.DeepLIFT.inseq(),
    "Value Zeroing": ma.ValueZeroing(),
    "ReAGent": ma.ReAGent.inseq(),
    "Random": ma.Random(),
}
METHODS = {
    OURS: ma.GradELLM(),
    PUBLISHED: ma.GradELLM.published(),
    "AttnLRP": ma.AttnLRP(),
    **BASELINES,
}
QUESTION = "Is this movie review positive or negative?\n"
NEGATION = "there is very little positive to say about this film ."


def task(name: str, preset: Preset) -> Any:
    """A classification is scored on its first token."""
    chat = functools.partial(ma.Task, chat=True, readout="logit")  # As in the paper.
    if name in ("sst2", "imdb"):
        template, label, reply = QUESTION + "{text:explain}", "{label_text}", "The review is"
    elif name == "boolq":
        template = "{passage:explain}\nTrue or false: {question}?"
        label, reply = "{answer}", "It is"
    else:
        story = "{context:explain} {question:explain}"
        template = story if name == "tellmewhy" else "Continue this biography: {opening:explain}"
        return chat(template=template, max_tokens=preset.max_tokens, temperature=0.7)
    if preset.begin_answers:
        return chat(template=template, label=label, reply=reply, max_tokens=1)
    return chat(template=template + "\nAnswer in one word.", label=label)


def rows(name: str, options: argparse.Namespace) -> list[public_data.Row]:
    column = {"boolq": "passage", "tellmewhy": "context"}.get(name, "text")
    found = study.sample(options, name, lambda row: row[column], *options.preset.sizes[name])
    return [row | {"opening": " ".join(row[column].split()[:12])} for row in found]


def metrics(preset: Preset) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for suffix, routing in {"": ma.dynamic, ", fixed": ma.fixed}.items():
        made |= {
            NC + suffix: ma.PiSoftNC(routing=routing, **preset.pi_soft),
            NS + suffix: ma.PiSoftNS(routing=routing, **preset.pi_soft),
            f"Soft-NC{suffix}": ma.SoftNC(routing=routing, **preset.soft),
            f"Soft-NS{suffix}": ma.SoftNS(routing=routing, **preset.soft),
        }
    return made | {"Deletion": ma.Deletion(stride=5), "Insertion": ma.Insertion(stride=5)}


def runs(options: argparse.Namespace) -> dict[str, Any]:
    preset, every = options.preset, metrics(options.preset)
    load = functools.partial(ma.load, options.model, dtype="bfloat16")  # As in the paper.
    negation(model := load(), options)
    layers = model.hooked.cfg.n_layers
    del model  # The workers load their own.

    def run(name: str, methods: dict[str, Any], metrics: dict[str, Any]) -> Any:
        out, asked = options.out / name, task(name, preset)
        settings = {"task": asked, "out": out, "workers": options.workers}
        settings["controls"] = {NC, NS, "Soft-NS"} & set(metrics)
        ma.run(load, rows(name, options), methods=methods, metrics=metrics, **settings)
        wrong: Any = "zero" if preset.as_published and asked.label else "keep"
        return ma.Run(out, wrong=wrong, pooled=preset.as_published)

    few = {name: METHODS[name] for name in (OURS, IXG, "Random")}
    done = {
        name: run(name, METHODS if name in preset.every_method_on else few, every)
        for name in preset.sizes
    }
    ablations = {
        "Last layer": ma.GradELLM(layers=1),
        "Last quarter": ma.GradELLM(layers=math.ceil(layers / 4)),
        "All layers": ma.GradELLM(layers=layers),
        "No loosening": ma.GradELLM(loosen=False),
    }
    done["sst2"] = run("sst2", ablations, {name: every[name] for name in (NC, NS)})
    return done


def negation(model: Any, options: argparse.Namespace) -> None:
    """Every method's reasons for calling one review negative, side by side."""
    asked = task("sst2", dataclasses.replace(options.preset, begin_answers=True))
    asked = dataclasses.replace(asked, label=None, target=" negative")
    out = options.out / "negation"
    found = ma.run(model, [NEGATION], methods=METHODS, task=asked, out=out).attributions(0)
    view = ma.viz.compare([one.by(ma.words) for one in found.values()], special=False)
    view.write_html(out.with_suffix(".html"))


def claims(run: Any) -> Iterator[list[str]]:
    """The paper's findings on one data set. It did not run AttnLRP, which is left out of them."""
    nc, ns, deletion = (by_row(run, name) for name in (NC, NS, "Deletion"))
    retained = by_row(run, "Soft-NS", lambda found: found.get("retained"))
    yield finding(
        "Random and Grad-ELLM retain more than DeepLIFT",
        lead(retained, "Retained", "Random", "DeepLIFT")
        | lead(retained, "Retained", OURS, "DeepLIFT"),
    )
    # Shuffled scores say nothing about the text, so what is left of a difference is the confound.
    blind = by_row(run, "Soft-NS", shuffled=True)
    yield finding(
        "Raw Soft-NS rewards retention", lead(blind, "Shuffled Soft-NS", "Random", "DeepLIFT")
    )
    for suffix in ("", ", fixed"):
        for name in (OURS, PUBLISHED):
            contrasts = lead(by_row(run, NC + suffix), NC + suffix, name, *BASELINES)
            yield finding(f"Highest {NC}{suffix}: {name}", contrasts)
    first, second, third = ns[[OURS, *BASELINES]].drop(columns=IXG).mean().nlargest(3).index
    yield finding(f"{IXG} is in the top three on {NS}", lead(ns, NS, IXG, third))
    best, runner_up = ns[[IXG, first, second]].mean().nlargest(2).index
    yield study.absence(f"No method dominates {NS}", lead(ns, NS, best, runner_up))
    for metric in (NC, NS):
        low, high = ({"Their mean lead": over_random(run, metric, side)} for side in (False, True))
        yield finding(f"Methods beat Random above π = 0.5, on {metric}", high)
        yield study.absence("... and not below it", low)
    rival = deletion[list(BASELINES)].mean().idxmin()
    yield finding("Grad-ELLM does not lead on Deletion", lead(deletion, "Deletion", OURS, rival))
    yield finding("Our ablation: loosening helps", lead(nc, NC, OURS, "No loosening"))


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


def report(options: argparse.Namespace) -> Iterator[str]:
    done, every = runs(options), metrics(options.preset)
    for name, run in done.items():
        run.report().write_html(options.out / f"{name}.html")
    yield study.findings(claims(done["sst2"]))
    for name in options.preset.every_method_on:
        run = done[name]
        scores = {metric: by_row(run, metric) for metric in every}
        yield f"{name}: means over the rows."
        yield study.means(
            scores | {"Retained": by_row(run, "Soft-NS", lambda found: found.get("retained"))}
        )
        gains = {metric: scores[metric] - by_row(run, metric, shuffled=True) for metric in (NC, NS)}
        yield study.table(
            ["Gain over its own shuffle", *gains],
            ([one, *(study.figure(g[one]) for g in gains.values())] for one in gains[NC]),
        )
    lines = []
    for name, run in done.items():
        nc, ns = by_row(run, NC), by_row(run, NS)
        correct = study.frame_of(run).groupby("row")["correct"].first().dropna()
        leads = [x[OURS] - x[other] for x in (nc, ns) for other in (IXG, "Random")]
        right = str(correct.sum()) if len(correct) else "–"
        lines.append([name, str(nc[OURS].count()), right, *map(study.figure, leads)])
    against = [f"{metric} over {other}" for metric in (NC, NS) for other in (IXG, "Random")]
    yield study.table(["Grad-ELLM's lead", "n", "Right", *against], lines)


if __name__ == "__main__":
    study.main(report, __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", PRESETS)
