"""What several test files share."""

import json
from pathlib import Path

import pytest

import mechattr as ma

TEXTS = ["The sky is blue", "a dull film , a good movie", "one two three four", "hot cold up down"]
SETTINGS = {
    "methods": [ma.InputXGradient.inseq(), ma.GradELLM(), ma.Random()],
    "metrics": [ma.PiSoftNC(grid=(0.3, 0.7), draws=2), ma.Deletion()],
    "task": ma.Task(max_tokens=2, temperature=0.8),
}
ROOT = Path(__file__).parents[2]


def scaled(model, example, by=1.0):
    return ma.Attribution(example, ma.Saliency()(model, example).scores * float(by))


class Scaled:
    def __init__(self, by):
        self.by = by

    def __call__(self, model, example):
        return scaled(model, example, self.by)


def defined(source, **names):
    """A function as a script or a notebook's cell defines it."""
    namespace = {"__name__": "__main__", "scaled": scaled, **names}
    exec(source, namespace)
    return namespace["f"]


def shout(text):
    return text + " !"


def things():
    metric = ma.InputStability(edits=(shout,))
    return [metric, defined("def f(x): return x in {'a', 'b', 'c'}"), Scaled({"x", "y", "z"})]


def correct(model, rows, folder):
    task = ma.Task(label="{label}")
    run = ma.run(model, rows, methods=ma.Random(), metrics=lambda m, a: 0, task=task, out=folder)
    return run.frame().groupby("row")["correct"].first().tolist()


def stored(folder):
    """Every row's file, but for the time that it took."""
    rows = [json.loads(file.read_bytes()) for file in sorted(Path(folder).glob("rows/*"))]
    for explanation in (one for row in rows for one in row["methods"].values()):
        del explanation["seconds"]
    return rows


def nearly(content):
    """Equal to the same JSON, but for the rounding that a batch's shape decides."""
    if isinstance(content, dict):
        return {key: nearly(value) for key, value in content.items()}
    if isinstance(content, list):
        return [nearly(value) for value in content]
    return pytest.approx(content, rel=1e-4, abs=1e-5) if isinstance(content, float) else content
