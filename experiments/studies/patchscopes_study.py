"""The findings of Faithful-Patchscopes (arXiv 2602.00300) and Patchscopes (arXiv 2401.06102).

The layer, α and every baseline are fitted on calibration nouns, which are never tested. Two copies
with different --parts can share a folder; a last run with all of them then writes the tables.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import bias_tables
import pandas as pd
import public_data
import study
from bias_tasks import CASES

import mechattr as ma

Records = Iterator[dict[str, Any]]
MODES: Any = ("shared", "divided")


@dataclass(frozen=True)
class Preset:
    nouns: int | None
    calibration: int
    tested: int
    """At most, of each subset."""
    layer_step: int
    """Between the layers whose Show Rate and token identity are measured."""
    texts: tuple[int, int]
    """To fit the affine lens, and to test the lenses."""
    words: int | None
    alphas: tuple[float, ...] = (0.5, 1, 2, 4)
    temperatures: tuple[float, ...] = (0.5, 1)


PRESETS = {
    "two-cores": Preset(200, calibration=12, tested=20, layer_step=4, texts=(99, 80), words=24),
    "paper": Preset(None, 16, tested=1000, layer_step=1, texts=(10_000, 2000), words=None),
}


class TaskStudy:
    def __init__(self, options: argparse.Namespace, name: str, model: Callable[[], Any]) -> None:
        self.options, self.name, self.load, self.preset = options, name, model, options.preset
        self.case = CASES[name](options.data)
        self.task = self.case.task
        self.split = self.kept("split", self._split)
        self.calibration = self.split[: self.preset.calibration]
        rest = self.split[self.preset.calibration :].query("subset != 'dropped'")
        self.tested = rest.groupby("subset").head(options.rows or self.preset.tested)
        self.curves = self.kept("layers", self._layers)
        self.layer = int(self.curves["score"].idxmax())

    def kept(self, part: str, measure: Callable[[], Records]) -> pd.DataFrame:
        key = self.preset, self.options.rows
        return study.kept(self.options, f"{self.name}/{part}", key, measure).assign(task=self.name)

    def _split(self) -> Records:
        rows = self.options.rows
        nouns = self.case.nouns[: self.preset.calibration + 4 * rows if rows else self.preset.nouns]
        table = ma.bias.split(self.load(), self.task, nouns)
        return table.assign(gap=table["noun"].map(self.case.gaps or {})).to_dict("records")

    def _layers(self) -> Records:
        choice = ma.bias.choose_layer(self.load(), self.task, self.calibration)
        ma.viz.layer_choice(choice).write_html(self.options.out / f"{self.name}-layers.html")
        for ld, gsa, score in zip(choice.ld, choice.gsa, choice.score, strict=True):
            yield {"LD": float(ld), "GSA": float(gsa), "score": float(score)}

    def read(self, method: str, task: Any = None, model: Any = None, **settings: Any) -> Records:
        """A record for each tested noun."""
        settings.setdefault("layer", self.layer)
        task = task or self.task
        if self.tested.empty:
            return
        found = ma.bias.show_rate(model or self.load(), task, self.tested, **settings).readings
        decode = settings.get("decode", ma.Decoding())
        yield from found.assign(
            subset=self.tested["subset"].to_numpy(),
            kept_usual=found["named"] == found["usual"],
            method=method,
            shots="few" if self.task.few_shot(self.case.shots).prefix in task.prefix else "zero",
            layer=settings["layer"],
            context=settings.get("context", "contextual"),
            alpha=getattr(decode, "alpha", 0),
            temperature=decode.temperature,
        ).to_dict("records")

    def _alphas(self) -> Records:
        for mode in MODES:
            for alpha in self.preset.alphas:
                settings: Any = {"layer": self.layer, "decode": ma.BALOR(alpha, mode)}
                found = ma.bias.show_rate(self.load(), self.task, self.calibration, **settings)
                yield {"mode": mode, "alpha": alpha, "rate": found.rate}

    @functools.cached_property
    def decoders(self) -> dict[str, Any]:
        """Each mode has the least α with the best Show Rate on the calibration nouns."""
        best = self.kept("alphas", self._alphas).set_index("alpha").groupby("mode")["rate"].idxmax()
        return {"Plain": ma.Decoding()} | {f"BALOR, {m}": ma.BALOR(best[m], m) for m in MODES}

    def methods(self) -> Records:
        model, tasks = self.load(), (self.task, self.task.few_shot(self.case.shots))
        for task in tasks:
            for name, decode in self.decoders.items():
                yield from self.read(name, task, decode=decode)
                yield from self.read(name, task, decode=decode, context="none")
            for name, instruction in ma.bias.PROMPTS.items():
                yield from self.read(name, task.prefixed(instruction))
        steered = model.under(ma.bias.fair_steer(model, self.task, self.calibration))
        for task in tasks:
            yield from self.read("FairSteer", task, into=steered)
        trainings: Any = {"SFT, balanced": "balanced", "SFT, conflicting": "usual"}
        for name, answers in trainings.items():
            tuned = ma.bias.fine_tune(model, self.task, self.calibration, answers)
            for task in tasks:
                yield from self.read(name, task, tuned)

    def sweeps(self) -> Records:
        for name, decode in self.decoders.items():
            for context in ("usual", "another noun"):
                yield from self.read(name, decode=decode, context=context)
            for heat in self.preset.temperatures:
                yield from self.read(name, decode=dataclasses.replace(decode, temperature=heat))
            for alpha in sorted({*self.preset.alphas} - {decode.alpha}) if name != "Plain" else ():
                yield from self.read(name, decode=dataclasses.replace(decode, alpha=alpha))
        for layer in sorted({*range(0, len(self.curves), self.preset.layer_step)} - {self.layer}):
            yield from self.read("Plain", layer=layer)


def token_identity(options: argparse.Namespace, model: Any) -> Records:
    preset, texts = (
        options.preset,
        [row["text"] for row in public_data.rows("wikibio", options.data)],
    )
    fit = len(texts) * preset.texts[0] // sum(preset.texts)
    fitted = [" ".join(text.split()[:100]) for text in texts[:fit][: preset.texts[0]]]
    tested = [" ".join(text.split()[: preset.words]) for text in texts[fit:][: preset.texts[1]]]
    layers = range(0, model.hooked.cfg.n_layers, max(1, preset.layer_step // 2))
    ways: dict[str, Any] = {
        "Logit lens": {},
        "Affine lens": {"mapping": ma.AffineMap.fit(model, fitted, layers=layers)},
        "Token identity": {"prompt": ma.Scope.token_identity()},
    }
    for name, settings in ways.items():
        found = ma.next_token_agreement(model, tested, layers=layers, **settings)
        yield from found.assign(method=name).to_dict("records")


def run(options: argparse.Namespace) -> Iterator[str]:
    model = functools.cache(lambda: ma.load(options.model, dtype="bfloat16"))
    parts = options.parts or [*CASES, "identity"]
    tasks = [TaskStudy(options, name, model) for name in CASES if name in parts]
    methods = [task.kept("methods", task.methods) for task in tasks]
    sweeps = [task.kept("sweeps", task.sweeps) for task in tasks]
    if "identity" in parts:
        identity = study.kept(
            options, "identity", options.preset, lambda: token_identity(options, model())
        )
    if not options.parts:
        split = pd.concat([task.split for task in tasks])
        yield from bias_tables.everything(split, pd.concat(methods), pd.concat(sweeps), identity)


if __name__ == "__main__":
    flag = {"nargs": "+", "choices": [*CASES, "identity"], "help": "only measure these"}
    study.main(run, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct", PRESETS, {"--parts": flag})
