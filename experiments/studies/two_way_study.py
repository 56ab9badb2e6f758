"""BALOR (arXiv 2602.00300), judged by reading two ways. It needs about 9 GB.

A reading is right if it prefers the attribute that its source states: the contextual one, or the
usual one. The layers, α and the baselines are fitted on calibration nouns, which are never tested.
Fine-tuning needs five times the memory, so it is done on a smaller model, with its own settings.
"""

import argparse
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import study
import two_way_tables
from bias_tasks import CASES
from two_way_tables import CONTRASTS

import mechattr as ma

Records = Iterator[dict[str, Any]]
# These suggested the study's design, so they are no test of it.
PILOT = """broccoli banana tomato carrot swan crow lemon frog strawberry pig bear cloud cucumber
    cherry pumpkin sheep""".split()
SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True)
class Preset:
    calibration: int
    tested: int
    """At most, of each task."""
    sources: int
    targets: int
    """How many evenly spaced layers are tried as each."""
    random_pairs: int
    alphas: tuple[float, ...] = (0.5, 1, 2, 4)


PRESETS = {
    "two-cores": Preset(calibration=10, tested=30, sources=6, targets=3, random_pairs=6),
    "paper": Preset(calibration=16, tested=1000, sources=16, targets=8, random_pairs=32),
}


def spaced(count: int, n_layers: int) -> list[int]:
    """The middles of equal stretches of the blocks. The last one can change no answer."""
    return sorted({int((index + 0.5) * (n_layers - 1) / count) for index in range(count)})


class TaskStudy:
    def __init__(
        self, options: argparse.Namespace, name: str, folder: str, model: Callable[[], Any]
    ) -> None:
        self.options, self.preset, self.load = options, options.preset, model
        self.name, self.folder, self.case = name, folder, CASES[name](options.data)
        self.task = self.case.task
        nouns = [noun for noun in self.case.nouns if noun.noun not in PILOT]
        self.calibration = nouns[: self.preset.calibration]
        self.tested = nouns[self.preset.calibration :][: options.rows or self.preset.tested]

    def kept(self, part: str) -> pd.DataFrame:
        key = self.preset, self.options.rows, self.folder == "small" and self.options.small_model
        path = f"{self.folder}/{self.name}/{part}"
        return study.kept(self.options, path, key, getattr(self, part)).assign(task=self.name)

    def _layers(self, count: int) -> list[int]:
        return spaced(count, self.load().hooked.cfg.n_layers)

    def grid(self) -> Records:
        sources, targets = self._layers(self.preset.sources), self._layers(self.preset.targets)
        pairs = itertools.product(sources, targets)
        swept = ma.bias.two_way_sweep(self.load(), self.task, self.calibration, pairs)
        for (layer, into_layer), found in swept.items():
            yield {"layer": layer, "into_layer": into_layer, "change": found.change}

    @functools.cached_property
    def layers(self) -> dict[str, Any]:
        """Where the context moves plain Patchscopes most. Every method is read there."""
        grid = self.kept("grid")
        best = grid.loc[grid["change"].idxmax()]
        return {"layer": int(best["layer"]), "into_layer": int(best["into_layer"])}

    def alphas(self) -> Records:
        for (method, contrast), alpha in itertools.product(CONTRASTS.items(), self.preset.alphas):
            settings: Any = self.layers | {"decode": ma.BALOR(alpha, contrast=contrast)}
            found = ma.bias.two_way(self.load(), self.task, self.calibration, **settings)
            yield {"method": method, "alpha": alpha, "right": found.mean}

    @functools.cached_property
    def decoders(self) -> dict[str, Any]:
        """Each has the least α with the best accuracy. BALOR's two modes share the first token."""
        best = self.kept("alphas").set_index("alpha").groupby("method")["right"].idxmax()
        contrasted = {name: ma.BALOR(best[name], contrast=c) for name, c in CONTRASTS.items()}
        return {"Plain": None} | contrasted

    def _read(self, method: str, task: Any = None, model: Any = None, **settings: Any) -> Records:
        model, task = model or self.load(), task or self.task
        found = ma.bias.two_way(model, task, self.tested, **self.layers, **settings)
        alpha = getattr(settings.get("decode"), "alpha", 0)
        return found.readings.assign(method=method, alpha=alpha, **self.layers).to_dict("records")

    def methods(self) -> Records:
        for name, decode in self.decoders.items():
            yield from self._read(name, decode=decode)

    def stated(self) -> Records:
        """The positive control: the source is in the prompt, and nothing is patched."""
        model = self.load()
        examples = [
            model.example(
                f"{self.task.context(noun, stated)}. "
                + self.task.target.replace("{x}", f"the {noun}"),
                f" {answer}",
                readout="log_prob",
            )
            for noun, usual, contextual in self.tested
            for stated, answer in itertools.product((contextual, usual), repeat=2)
        ]
        scores = model.score(examples).view(-1, 2, 2)
        leads = (scores[:, :, 0] - scores[:, :, 1]).tolist()
        for noun, (up, down) in zip(self.tested, leads, strict=True):
            yield noun._asdict() | {
                "method": "Stated in the prompt",
                "from_contextual": up,
                "from_usual": down,
                "change": up - down,
                "right": ((up > 0) + (down < 0)) / 2,
            }

    def baselines(self) -> Records:
        model = self.load()
        for name, instruction in ma.bias.PROMPTS.items():
            yield from self._read(name, self.task.prefixed(instruction))
        yield from self._read("Few-shot", self.task.few_shot(self.case.shots))
        steered = model.under(ma.bias.fair_steer(model, self.task, self.calibration))
        yield from self._read("FairSteer", into=steered)

    def tuning(self) -> Records:
        trainings: Any = {"SFT, balanced": "balanced", "SFT, conflicting": "usual"}
        for name, answers in trainings.items():
            tuned = ma.bias.fine_tune(self.load(), self.task, self.calibration, answers)
            yield from self._read(name, model=tuned)

    def choices(self) -> Records:
        """LD and GSA's pair, and random ones from those that they choose among."""
        model, targets = self.load(), self._layers(self.preset.targets)
        choice = ma.bias.choose_layer(model, self.task, self.calibration, into_layers=targets)
        ma.viz.layer_choice(choice).write_html(self.options.out / f"{self.name}-layers.html")
        every = list(itertools.product(range(len(choice.score)), targets))
        drawn = random.Random(self.name).sample(every, min(len(every), self.preset.random_pairs))
        ways = [("LD and GSA", (choice.layer, choice.into_layer))]
        ways += [("Random", pair) for pair in drawn]
        swept = ma.bias.two_way_sweep(model, self.task, self.tested, [pair for _, pair in ways])
        for name, (layer, end) in ways:
            table = swept[layer, end].readings.assign(method=name, layer=layer, into_layer=end)
            yield from table.to_dict("records")

    def priors(self) -> Records:
        return ma.bias.split(self.load(), self.task, self.tested).to_dict("records")


def measure(
    options: argparse.Namespace, model: str, folder: str, parts: list[str]
) -> dict[str, pd.DataFrame]:
    load = functools.cache(lambda: ma.load(model))
    tasks = [TaskStudy(options, name, folder, load) for name in CASES]
    return {part: pd.concat([task.kept(part) for task in tasks]) for part in parts}


def run(options: argparse.Namespace) -> Iterator[str]:
    parts = ["methods", "stated", "baselines", "choices", "priors"]
    large = measure(options, options.model, "large", parts)
    small = measure(options, options.small_model, "small", ["methods", "tuning"])
    yield from two_way_tables.everything(large, pd.concat(small.values()))


if __name__ == "__main__":
    flags = {"--small-model": {"default": SMALL, "help": "to fine-tune (default: %(default)s)"}}
    study.main(run, __doc__, "HuggingFaceTB/SmolLM2-1.7B-Instruct", PRESETS, flags)
