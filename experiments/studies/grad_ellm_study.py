"""Grad-ELLM and its baselines under Soft and π-Soft metrics, after arXiv 2601.03089.

    python experiments/studies/grad_ellm_study.py --out grad-ellm [--workers 2]

The paper's preset is for a GPU and a model such as meta-llama/Llama-3.1-8B-Instruct.
"""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import grad_ellm_tables
import ig_paths
import public_data
import study
from grad_ellm_methods import BEYOND, COMPARED, CONTROL, NC, NS, VARIANTS, ablations

import mechattr as ma


@dataclasses.dataclass(frozen=True)
class Preset:
    sizes: dict[str, tuple[int, int | None]]
    """For each data set, the number of rows and the most words that one may have."""
    in_depth: tuple[str, ...]
    """The others have only the paper's methods, on π-Soft-NC and π-Soft-NS."""
    depth_rows: int
    """How many of their first rows have the other metrics, and the methods beyond the paper's."""
    max_tokens: int
    stride: int
    soft: dict[str, Any]
    pi_soft: dict[str, Any]
    dtype: str = "float32"
    ablations: bool = False
    begin_answers: bool = False
    """A small model does not come to the point unless its answer is begun for it."""
    as_published: bool = False
    """Wrong answers count as 0, and the report pages pool steps. Findings pair rows regardless."""


_PUBLISHED = {"signed": "raw"}
PRESETS = {
    "two-cores": Preset(
        {"sst2": (150, 20), "imdb": (12, 22), "boolq": (12, 31)}
        | {"tellmewhy": (12, 30), "wikibio": (12, None)},
        in_depth=("sst2",),
        depth_rows=16,
        max_tokens=3,
        stride=2,
        soft={"draws": 2},
        # For the same time, more rows narrow an interval more than more draws do.
        pi_soft={"draws": 1, "grid": ma.PiSoftNC.small().grid},
        begin_answers=True,
    ),
    "paper": Preset(
        dict.fromkeys(["sst2", "imdb", "boolq"], (200, None))
        | dict.fromkeys(["tellmewhy", "wikibio"], (20, None)),
        in_depth=("sst2", "imdb", "boolq", "tellmewhy", "wikibio"),
        depth_rows=200,
        max_tokens=64,
        stride=5,
        soft=_PUBLISHED,
        pi_soft=_PUBLISHED | {"unreachable": "saturate"},
        dtype="bfloat16",
        ablations=True,
        as_published=True,
    ),
}
QUESTION = "Is this movie review positive or negative?\n"
NEGATION = "there is very little positive to say about this film ."


def task(name: str, preset: Preset) -> Any:
    """A classification is scored on its first token."""
    ask = functools.partial(ma.Task, chat=True, readout="logit")  # As in the paper.
    write = functools.partial(ask, max_tokens=preset.max_tokens, temperature=0.7)
    if name == "boolq":
        template = "{passage:explain}\nQuestion: {question}?\nAnswer yes or no."
        return ask(template=template, label="{yes_or_no}", max_tokens=1)
    if name == "tellmewhy":
        reply = "Because" if preset.begin_answers else None
        return write(template="{context:explain} {question:explain}", reply=reply)
    if name == "wikibio":
        if preset.begin_answers:  # In a chat, it starts the biography over.
            return write(template="Biography: {opening:explain}", chat=False)
        return write(template="Continue this biography: {opening:explain}")
    template = QUESTION + "{text:explain}"
    if preset.begin_answers:
        return ask(template=template, label="{label_text}", reply="The review is", max_tokens=1)
    return ask(template=template + "\nAnswer in one word.", label="{label_text}")


def rows(name: str, options: argparse.Namespace) -> list[public_data.Row]:
    column = {"boolq": "passage", "tellmewhy": "context"}.get(name, "text")
    found = study.sample(options, name, lambda row: row[column], *options.preset.sizes[name])
    if name == "boolq":
        return [row | {"yes_or_no": "yes" if row["answer"] else "no"} for row in found]
    return [row | {"opening": " ".join(row[column].split()[:12])} for row in found]


def metrics(preset: Preset) -> dict[str, Any]:
    shared: dict[str, Any] = {"stride": preset.stride, "follow": "prediction"}  # Not a readout.
    soft, pi_soft = shared | preset.soft, shared | preset.pi_soft
    every = {
        NC: ma.PiSoftNC(**pi_soft),
        NS: ma.PiSoftNS(**pi_soft),
        f"{NC}, fixed": ma.PiSoftNC(routing=ma.fixed, **pi_soft),
        f"{NS}, fixed": ma.PiSoftNS(routing=ma.fixed, **pi_soft),
        "Soft-NC": ma.SoftNC(**soft),
        "Soft-NS": ma.SoftNS(**soft),
        "Deletion": ma.Deletion(baseline="zero", **shared),
    }
    return every | (
        {"Insertion": ma.Insertion(baseline="zero", **shared)} if preset.as_published else {}
    )


def runs(options: argparse.Namespace, load: Any, layers: int) -> dict[str, Any]:
    preset, every = options.preset, metrics(options.preset)
    main = {name: every[name] for name in (NC, NS)}

    def run(name: str, methods: Any, metrics: Any, limit: int | None = None) -> Any:
        out, asked = options.out / name, task(name, preset)
        settings = {"task": asked, "out": out, "workers": options.workers, "limit": limit}
        settings["controls"] = {"Soft-NS"} & set(metrics)
        ma.run(load, rows(name, options), methods=methods, metrics=metrics, **settings)
        wrong: Any = "zero" if preset.as_published and asked.label else "keep"
        return ma.Run(out, wrong=wrong, pooled=preset.as_published)

    done = {}
    for name in preset.sizes:
        ours = VARIANTS if name in preset.in_depth else {}
        done[name] = run(name, COMPARED | ours | CONTROL, main)
    for name in preset.in_depth:
        run(name, COMPARED | VARIANTS | CONTROL, every, preset.depth_rows)
        done[name] = run(name, BEYOND, main, preset.depth_rows)
    if preset.ablations:
        done["sst2"] = run("sst2", ablations(layers), main)
    return done


def negation(model: Any, options: argparse.Namespace) -> None:
    """Every method's reasons for calling one review negative, side by side."""
    asked = task("sst2", dataclasses.replace(options.preset, begin_answers=True))
    asked = dataclasses.replace(asked, label=None, target=" negative")
    out = options.out / "negation"
    methods = COMPARED | VARIANTS | BEYOND
    found = ma.run(
        model, [NEGATION], methods=methods, metrics=[], task=asked, out=out
    ).attributions(0)
    view = ma.viz.compare([one.by(ma.words) for one in found.values()])
    view.write_html(out.with_suffix(".html"))


def report(options: argparse.Namespace) -> Iterator[str]:
    load = functools.partial(ma.load, options.model, dtype=options.preset.dtype)
    negation(model := load(), options)
    layers = model.hooked.cfg.n_layers
    del model  # The workers load their own.
    done = runs(options, load, layers)
    for name, run in done.items():
        run.report().write_html(options.out / f"{name}.html")
    yield from grad_ellm_tables.everything(done)
    count = min(ig_paths.ROWS, options.rows or ig_paths.ROWS)
    examples = [done["sst2"].attributions(row)["IG"].example for row in range(count)]
    paths = study.kept(options, "ig-paths", count, lambda: ig_paths.measure(load(), examples))
    yield "IG's path from each baseline: medians over the first rows of SST-2"
    yield study.shown(paths.groupby("Baseline", sort=False).median())


if __name__ == "__main__":
    study.main(report, __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", PRESETS)
