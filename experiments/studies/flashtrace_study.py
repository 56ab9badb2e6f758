"""CAGE beside FlashTrace (Pan et al., arXiv 2602.01914), on the tasks of the CAGE study.

    python -m venv peer-env && peer-env/bin/pip install flashtrace==0.1.1
    python experiments/studies/flashtrace_study.py --out flashtrace --peer peer-env/bin/python

Both sides run on the CPU in float32, one after the other, so that their times compare. CAGE's
base was chosen on the next 16 rows of each task, and on the other half of the word problems.
"""

import argparse
import dataclasses
import functools
import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cage_study
import cage_tasks
import filler_measures
import known_causes
import numpy as np
import pandas as pd
import study
import torch
from cage_study import SIGNS

import mechattr as ma

PRESETS = {
    "two-cores": dataclasses.replace(
        cage_study.PRESETS["two-cores"],
        sizes={"Facts": (24, 16), "Math": (24, 48)},
    )
}
TIMED_ROWS = 4
PEER, CHANCE = "FlashTrace", "Random order"
OURS = {
    "CAGE": ma.CAGE(dataclasses.replace(ma.GradELLM.cage(), readout="log_odds")),
    "CAGE, Perturbation": ma.CAGE(ma.Perturbation(baseline="neutral")),
}


def case(example: Any, of: tuple[int, ...] | None) -> dict[str, Any]:
    """The sentences that our metrics explain. A list of facts has no reasoning before them."""
    spans = ma.sentences(example.output)
    explained = (spans[of[0]][0], spans[of[-1]][1]) if of else spans[-1]
    return {
        "prompt": example.prompt,
        "ids": example.tokens[: example.n_prompt].tolist(),
        "output": example.output,
        "explained": explained,
        "reasoning": explained if of else (0, spans[-1][0] or spans[-1][1]),
    }


def ask_peer(options: argparse.Namespace, cases: list[dict[str, Any]]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "asked.json"), Path(folder, "answered.json")
        asked.write_text(json.dumps(cases), encoding="utf-8")
        script = Path(__file__).with_name("with_flashtrace.py")
        if subprocess.run([options.peer, script, options.model, asked, answered]).returncode:
            raise ma.MechattrError(f"FlashTrace failed. Is it installed for {options.peer}?")
        return json.loads(answered.read_bytes())


def traces(options: argparse.Namespace, model: Any, examples: list[Any], of: Any) -> Iterator[Any]:
    """For each example, the peer's scores and its seconds, and for the first few ours too."""
    answers = ask_peer(options, [case(example, of) for example in examples])
    for method in OURS.values():
        method(model, examples[0])  # To warm up.
    for row, (example, answer) in enumerate(zip(examples, answers, strict=True)):
        record = {"text": example.text, "scores": answer["scores"], PEER: answer["seconds"]}
        for name, method in OURS.items() if row < TIMED_ROWS else ():
            began = time.perf_counter()
            method(model, example)
            record[name] = time.perf_counter() - began
        yield record


def looked_up(scores: dict[str, list[float]], model: Any, example: Any) -> Any:
    """The peer gives one score for each token of the prompt, so every target gets the same."""
    table = torch.zeros(len(example.targets), len(example.tokens))
    table[:, : example.n_prompt] = torch.tensor(scores[example.text])
    return ma.Attribution(example, table, method=PEER)


def measure(options: argparse.Namespace, model: Any, task: str) -> tuple[Any, pd.DataFrame]:
    examples = cage_tasks.examples(task, model, options)
    of = cage_tasks.EXPLAINED_FACTS if task == "Facts" else None
    trace = functools.partial(traces, options, model, examples, of)
    traced = study.kept(options, f"{task.lower()}-traces", (options.preset, options.rows), trace)
    peer = functools.partial(looked_up, dict(zip(traced["text"], traced["scores"], strict=True)))
    metrics: dict[str, Any] = {
        "RISE": ma.RISE(of=of, baseline="neutral"),
        "MAS": ma.MAS(of=of, baseline="neutral"),
    }
    run = ma.run(
        model,
        examples,
        methods={PEER: peer, **OURS, CHANCE: cage_study.random_order},
        metrics=metrics | ({"Coverage": ma.Coverage(of=of)} if examples[0].gold else {}),
        out=options.out / task.lower(),
        controls=(),
    )
    return run, traced[[PEER, *OURS]].dropna()


def report(options: argparse.Namespace) -> Iterator[str]:
    model = ma.load(options.model, device="cpu")
    tasks = [task for task in cage_tasks.TASKS if task in options.preset.sizes]
    done = {task: measure(options, model, task) for task in tasks}
    seconds = pd.concat({task: times for task, (_, times) in done.items()})
    runs = {task: run for task, (run, _) in done.items()}
    scores = {metric: cage_study.by_task(runs, metric) for metric in SIGNS}

    def better(one: str, other: str) -> list[str]:
        leads = (sign * (scores[m][one] - scores[m][other]) for m, sign in SIGNS.items())
        return [study.figure(lead) for lead in leads]

    yield "Positive control: how much better than a random order"
    yield study.table(["Method", *SIGNS], ([one, *better(one, CHANCE)] for one in (PEER, *OURS)))
    yield "How much better than FlashTrace, and how many times as fast"
    speed = {one: study.figure(seconds[PEER] / seconds[one], np.median) for one in OURS}
    yield study.table(
        ["Method", *SIGNS, "Speed"], ([one, *better(one, PEER), speed[one]] for one in OURS)
    )
    for task, own in scores["Coverage"].groupby(level=0):
        leads = (f"{one} {study.figure(own[one] - own[PEER])}" for one in OURS)
        yield f"Coverage on {task}, less FlashTrace's: {', '.join(leads)}."
    counts = (f"{metric} {table[PEER].count()}" for metric, table in scores.items())
    yield f"Rows: {', '.join(counts)}, time {len(seconds)}."
    yield study.means(
        {
            f"{task} {metric}": table.loc[task]
            for metric, table in (scores | {"seconds": seconds}).items()
            for task in table.index.unique(0)
        }
    )
    found = study.kept(options, "irrelevant", options.rows, lambda: irrelevant(options, model))
    if found.empty:
        yield "No word problem is short enough to take an irrelevant sentence."
        return
    yield f"An irrelevant sentence is ranked last, in {found['row'].nunique()} problems"
    shares = [[name, study.figure(own["last"])] for name, own in found.groupby("filler")]
    yield study.table(["Method", "Share [95%]"], shares)


def irrelevant(options: argparse.Namespace, model: Any) -> Iterator[dict[str, Any]]:
    rows = filler_measures.problems(options, known_causes.REPORT, 110)[: options.rows or 40]
    return filler_measures.ranks(model, rows, {name: one.base for name, one in OURS.items()})


if __name__ == "__main__":
    flag = {"required": True, "metavar": "PYTHON", "help": "an interpreter that has flashtrace"}
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    study.main(report, __doc__, model, PRESETS, {"--peer": flag})
