"""Time and peak memory as the targets grow, and what bfloat16 changes."""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import cases
import numpy as np
import ours
import scipy.stats
import torch
from worker import measured

import mechattr as ma

SIZES = [(96, 4), (96, 40)]


def pi_soft(routing: Any, model: Any, example: Any) -> Any:
    attribution = ma.Random()(model, example)
    return ma.PiSoftNS(grid=(0.3, 0.7), draws=1, routing=routing, stride=2)(
        model, attribution
    ).value


def scores(method: Any) -> Callable[[Any, Any], Any]:
    return lambda model, example: method(model, example).scores


def quarters(text: str) -> list[tuple[int, int]]:
    return [(len(text) * i // 4, len(text) * (i + 1) // 4) for i in range(4)]


WORK: dict[str, Callable[[Any, Any], Any]] = {
    "Grad-ELLM": scores(ma.GradELLM()),
    "Attention": scores(ma.Attention()),
    "Rollout": scores(ma.Rollout()),
    "Input x Gradient": scores(ma.InputXGradient()),
    "Occlusion of 8 spans": scores(ma.Occlusion(units=quarters, baseline="mean")),
    "π-Soft-NS, a pass a target": functools.partial(pi_soft, ma.dynamic),
    "The same, fixed routing": functools.partial(pi_soft, ma.fixed),
}
RANKED = {
    "Grad-ELLM": ma.GradELLM(),
    "Attention": ma.Attention(),
    "Value Zeroing": ma.ValueZeroing(),
    "Saliency": ma.Saliency(),
    "Input x Gradient": ma.InputXGradient(),
    "Occlusion": ma.Occlusion(baseline="mean"),
}


def made(options: argparse.Namespace, model: Any, name: str, *size: int) -> Any:
    return ours.example(model, SimpleNamespace(**cases.case(options, name, *size)))


def growth(options: argparse.Namespace, name: str) -> Iterator[list[str]]:
    model = ma.load(name, device=options.device, dtype=options.dtype)
    examples = [made(options, model, name, *size) for size in SIZES]
    yield ["Work", *(f"{prompt} + {targets} tokens" for prompt, targets in SIZES)]
    for title, work in WORK.items():
        work(model, made(options, model, name, 8, 1))
        runs = (measured(functools.partial(work, model, one), options.device) for one in examples)
        yield [title, *(f"{run['seconds']:.2g} s, {run['memory']:.0f} MB" for run in runs)]


def precision(options: argparse.Namespace, name: str) -> Iterator[list[str]]:
    """On 48 + 4 tokens. The last line is the metric, on each method's float32 scores."""
    models = [ma.load(name, device=options.device, dtype=kind) for kind in ("float32", "bfloat16")]
    example, metric = (
        made(options, models[0], name, 48, 4),
        ma.PiSoftNS(grid=(0.2, 0.5, 0.8), draws=2, stride=4),
    )
    attributions: list[Any] = []

    def judged(model: Any, _: Any) -> list[float]:
        return [row[0].value for row in ma.evaluate(model, attributions, [metric])]

    yield ["Work", "Speed-up in bfloat16", "Difference", "Spearman"]
    for title, work in ({t: scores(m) for t, m in RANKED.items()} | {"π-Soft-NS": judged}).items():
        for model in models:  # Kernels are built, and shortcuts tried, on first use.
            work(model, example)
        full, half = (measured(functools.partial(work, m, example), options.device) for m in models)
        a, b = (np.atleast_2d(run["result"])[:, : example.n_prompt] for run in (full, half))
        if title in RANKED:
            attributions.append(ma.Attribution(example, full["result"]))
        ranks = np.mean([scipy.stats.spearmanr(x, y).statistic for x, y in zip(a, b, strict=True)])
        gap = np.linalg.norm(a - b) / np.linalg.norm(a)
        yield [title, f"{full['seconds'] / half['seconds']:.1f}x", f"{gap:.1%}", f"{ranks:.3f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    tables = {"growth": growth, "precision": precision}
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    warnings.simplefilter("ignore", ma.MechattrWarning)
    for name in options.models:
        for table in options.tables:
            print(f"\n{name}, {options.device}, {options.threads} threads\n")
            for number, line in enumerate(tables[table](options, name)):
                print(f"| {' | '.join(line)} |", flush=True)
                if number == 0:
                    print(f"{'|---' * len(line)}|")


if __name__ == "__main__":
    main()
