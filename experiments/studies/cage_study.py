"""CAGE against the row baseline on Facts, Math and MoreHopQA, after arXiv 2512.15663.

    python experiments/studies/cage_study.py --out cage [--workers 2]

The paper's preset is for a GPU and a model such as meta-llama/Llama-3.2-3B-Instruct. It has 150
rows of MoreHopQA, all that our source holds, where the paper has 500.
"""

import argparse
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import cage_tasks
import numpy as np
import pandas as pd
import study
from study import by_row, finding

import mechattr as ma


@dataclasses.dataclass(frozen=True)
class Preset:
    sizes: dict[str, tuple[int, int | None]]
    """For each task, the number of rows and the most words in a claim, problem or prompt."""
    facts: int
    max_tokens: int
    reply: str | None
    attention_x_ig: tuple[int, int | None]
    """Its steps, and its rows: it costs a backward pass for every step and generated token."""
    ig_rows: int | None = None
    """How many rows of each task get IG, which costs four times all the cheaper methods."""
    faithfulness_rows: int | None = None
    """How many rows of each task get RISE and MAS. Coverage varies more, and takes every row."""
    dtype: str = "float32"


PRESETS = {
    "two-cores": Preset(
        {"Facts": (64, 16), "Math": (64, 48), "MoreHopQA": (12, 130)},
        facts=6,
        max_tokens=64,
        reply="Let's think step by step.",
        attention_x_ig=(5, 2),
        ig_rows=24,
        faithfulness_rows=12,
    ),
    "paper": Preset(
        {"Facts": (500, None), "Math": (500, None), "MoreHopQA": (150, None)},
        facts=9,
        max_tokens=512,
        reply=None,
        attention_x_ig=(20, None),
        dtype="bfloat16",
    ),
}
# As the authors' code runs them, and AttnLRP, which the paper does not.
BASES: dict[str, Any] = {
    "Perturbation": ma.Perturbation.published(),
    "CLP": ma.CLP.published(),
    "Infill": ma.Infill.published(),
    "IG": ma.IntegratedGradients.cage(),
    "AttnLRP": ma.AttnLRP(),
}
SLOW = "Attention x IG"
JUDGED = ["Perturbation", "CLP", "Infill", "IG"]
"""The paper's base methods that have rows enough for a verdict."""
VARIANTS = {
    "CAGE": ("normalised", "total"),
    "row": ("normalised", "row"),
    "not normalised": ("clipped", "total"),
    "signed": ("raw", "total"),
}
SIGNS = {"Coverage": 1, "RISE": -1, "MAS": -1}
PUBLISHED = {"Coverage": "+40%, at most +134%"} | dict.fromkeys(
    ["RISE", "MAS"], "+11%, at most +30%, 40 of 40"
)


class Variants:
    """One base method's graph of the latest example, read in each of the four ways."""

    def __init__(self, base: Any, of: Any) -> None:
        self.base, self.of = base, of
        self.graph: Any = None

    def read(self, mode: str, credit: str, model: Any, example: Any) -> Any:
        if self.graph is None or not self.graph.example.tokens.equal(example.tokens):
            self.graph = ma.cage(model, example, self.base)
        graph, rows = self.graph.with_mode(mode), list(self.of or [self.graph.answer])
        result, sources = graph.attribution(credit), graph.sources(rows)
        result.checks |= {
            "on output": float(graph.direct[rows, graph.n_prompt :].sum(dim=1).mean()),
            "largest": float(sources.abs().max()),
            "negative": float((sources < 0).double().mean()),
            "steps": graph.answer,
        }
        return result


def random_order(model: Any, example: Any) -> Any:
    # Summed random scores favour long sentences, so they are shuffled too.
    return ma.Random()(model, example).by(ma.sentences).shuffled()


def runs(options: argparse.Namespace) -> dict[str, Any]:
    load = functools.partial(ma.load, options.model, dtype=options.preset.dtype)
    steps, few = options.preset.attention_x_ig
    model, done = load(), {}
    tasks = {name: cage_tasks.examples(name, model, options) for name in cage_tasks.TASKS}
    del model
    by_cost = [
        ({name: base for name, base in BASES.items() if name != "IG"}, None),
        ({"IG": BASES["IG"]}, options.preset.ig_rows),
        ({SLOW: ma.AttentionXIG(steps=steps, baseline="eos")}, few),
    ]
    for bases, limit in by_cost:
        for task, examples in tasks.items():
            of = cage_tasks.EXPLAINED_FACTS if task == "Facts" else None
            methods: dict[str, Any] = {"Random order": random_order}
            for name, base in bases.items():
                read = Variants(base, of).read
                methods |= {f"{name}, {v}": functools.partial(read, *VARIANTS[v]) for v in VARIANTS}
            settings = {"methods": methods, "controls": (), "workers": options.workers}
            run = functools.partial(ma.run, load, examples, out=options.out / task.lower())
            if examples[0].gold:
                run(metrics={"Coverage": ma.Coverage(of=of)}, limit=limit, **settings)
            metrics = {"RISE": ma.RISE(of=of, baseline="eos"), "MAS": ma.MAS(of=of, baseline="eos")}
            limits = filter(None, [limit, options.preset.faithfulness_rows])
            run(metrics=metrics, limit=min(limits, default=None), **settings)
            done[task] = ma.Run(options.out / task.lower())
    return done


def by_task(done: dict[str, Any], metric: str) -> pd.DataFrame:
    """(task, row) by method, over the tasks that have the metric."""
    tables = {task: by_row(run, metric) for task, run in done.items()}
    return pd.concat({task: table for task, table in tables.items() if len(table)})


def scores(done: dict[str, Any], metric: str, variant: str | None) -> pd.DataFrame:
    """(task, row) by base method. With no variant, each column is the random order's."""
    joined = by_task(done, metric)
    names = {base: f"{base}, {variant}" if variant else "Random order" for base in [*BASES, SLOW]}
    return pd.DataFrame({base: joined.get(name, np.nan) for base, name in names.items()})


def checks(done: dict[str, Any], variant: str, key: str) -> pd.DataFrame:
    """What `Variants` noted of each graph, in the same layout."""
    found = {
        (task, row): {
            name.removesuffix(f", {variant}"): one.checks[key]
            for name, one in run.attributions(row).items()
            if name.endswith(f", {variant}")
        }
        for task, run in done.items()
        for row in study.frame_of(run)["row"].unique()
    }
    return pd.DataFrame.from_dict(found, orient="index")


def gains(done: dict[str, Any], metric: str) -> list[str]:
    """Each task and base method has one gain: the ratio of its mean to its row baseline's."""
    ours, row = (
        scores(done, metric, variant).drop(columns="AttnLRP") for variant in ("CAGE", "row")
    )
    ours, row = ours.where(row.notna()), row.where(ours.notna())
    pairs = [np.stack([ours.loc[task], row.loc[task]]) for task in ours.index.unique(0)]

    def cells(*drawn: Any) -> Any:
        means = [np.nanmean(pair[:, rows], axis=1) for pair, rows in zip(pairs, drawn, strict=True)]
        new, old = np.concatenate(means, axis=1)
        return SIGNS[metric] * (new - old)[~np.isnan(old)] / old[~np.isnan(old)]

    def mean(*drawn: Any) -> float:
        return np.mean((found := cells(*drawn))[np.isfinite(found)])

    every = [np.arange(pair.shape[1]) for pair in pairs]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        found, low, high = cells(*every), np.nan, np.nan
        if min(map(len, every)) > 1:
            low, high = study.bootstrap(every, mean)
        finite = found[np.isfinite(found)]
        gain = f"{mean(*every):+.1%} [{low:+.1%}, {high:+.1%}]"
    largest = f"{max(finite, default=np.nan):+.1%}"
    wins = f"{(found > 0).sum()} of {len(found)}"
    return [metric, PUBLISHED[metric], gain, largest, wins, str(len(found) - len(finite))]


def leads(done: dict[str, Any], metric: str, than: str | None) -> pd.DataFrame:
    """How much better CAGE is than a variant, or with none than a random order."""
    return SIGNS[metric] * (scores(done, metric, "CAGE") - scores(done, metric, than))[JUDGED]


def verdict(claim: str, metric: str, table: pd.DataFrame) -> list[str]:
    """Each base method counts alike, however many rows it has. Whole rows are resampled."""
    table = table.dropna(how="all")
    rows = pd.Series(range(len(table)))
    return finding(claim, {f"{metric} better by": rows}, lambda at: table.iloc[at].mean().mean())


def report(options: argparse.Namespace) -> Iterator[str]:
    done = runs(options)
    for task, run in done.items():
        run.report().write_html(options.out / f"{task.lower()}.html")

    yield study.findings(
        verdict("Control: CAGE beats a random order", metric, leads(done, metric, None))
        for metric in SIGNS
    )
    header = ["Gain over the row", "Published", "Mean [95%]", "Largest", "Wins", "Row at 0"]
    yield study.table(header, (gains(done, metric) for metric in SIGNS))
    rivals = {
        "the row baseline": "row",
        "unnormalised weights": "not normalised",
        "signed weights": "signed",
    }
    yield study.findings(
        verdict(f"CAGE beats {name}", metric, leads(done, metric, variant))
        for name, variant in rivals.items()
        for metric in SIGNS
    )
    coverage = leads(done, "Coverage", "row")
    families = {"perturbation": JUDGED[:-1], "IG": JUDGED[-1:]}
    yield study.findings(
        verdict(f"... the row baseline on {task}, with {family}", "Coverage", part[bases])
        for task, part in coverage.groupby(level=0)
        for family, bases in families.items()
    )
    columns = {}
    for metric in SIGNS:
        new, old, chance = (
            scores(done, metric, v).groupby(level=0).mean() for v in ("CAGE", "row", None)
        )
        for task in new.index:
            pairs = [f"{new.loc[task, b]:.2f} / {old.loc[task, b]:.2f}" for b in new]
            columns[f"{task} {metric}"] = [*pairs, f"{chance.loc[task].iloc[0]:.2f}"]
    names = [*BASES, SLOW, "Random order"]
    yield study.table(["CAGE / row", *columns], zip(names, *columns.values(), strict=True))
    on_output, negative = checks(done, "CAGE", "on output"), checks(done, "signed", "negative")
    largest = checks(done, "not normalised", "largest")
    yield study.table(
        [
            "Base method",
            "Facts: direct credit on earlier output",
            "Not normalised: the largest total",
            "Signed: share of totals below 0",
        ],
        (
            [
                b,
                study.figure(on_output.loc["Facts", b]),
                f"{largest[b].max():.2g}",
                f"{negative[b].mean():.2f}",
            ]
            for b in on_output
        ),
    )
    steps = checks(done, "CAGE", "steps")["IG"].groupby(level=0).mean()
    yield "Mean sentences before the answer: " + ", ".join(f"{t} {n:.1f}" for t, n in steps.items())


if __name__ == "__main__":
    study.main(report, __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", PRESETS)
