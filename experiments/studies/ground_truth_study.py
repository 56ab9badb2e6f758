"""Methods, readouts, metrics and fillers, ranked by causes that are known.

Everything is chosen on one half of the rows, and reported on the other. Copies with different
--parts or --only can share a folder; a last run with neither then only writes the tables.
"""

import argparse
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cause_measures
import filler_measures
import ground_truth_tables as tables
import known_causes
import pandas as pd
import planted_shortcuts
import study
from known_causes import CHOOSE, REPORT, TASKS, Row

import mechattr as ma

Counts = tuple[int, int, int]
PARTS = """settings readouts rivals shapley methods specificity metrics-choose metrics-report
    fillers planted""".split()


@dataclass(frozen=True)
class Preset:
    """Sizes are for each model and half. A triple is for LongRA, Facts and Decoys."""

    causes: int = 40
    readouts: Counts = (15, 15, 15)
    specificity: Counts = (6, 6, 6)
    metrics_choose: Counts = (2, 5, 5)
    metrics_report: Counts = (0, 20, 20)
    rivals: Counts = (8, 25, 25)
    problems: int = 24
    problem_words: int | None = 70
    planted_seeds: int = 3
    planted_steps: int = 1000
    planted_rows: int = 30


_MANY = (100, 100, 100)
PRESETS = {
    "two-cores": Preset(),
    "large": Preset(1000, _MANY, _MANY, _MANY, _MANY, _MANY, 100, None, 10, 3000, 200),
}


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.preset = options, options.preset
        self.names = list(dict.fromkeys([options.model, options.second]))
        self.load = functools.lru_cache(maxsize=1)(ma.load)

    def size(self, count: int) -> int:
        return min(count, self.options.rows or count)

    def kept(
        self, part: str, settings: Any, measure: Callable[[str], Iterable[Any]], names: list[str]
    ) -> pd.DataFrame:
        """One part's records for each of these models."""
        found = []
        for name in names:
            file = f"{part}/{self.names.index(name)}"
            records = study.kept(
                self.options, file, (name, settings), functools.partial(measure, name)
            )
            found.append(records.assign(model=name.rstrip("/").rpartition("/")[2]))
        return pd.concat(found, ignore_index=True)

    def rows(self, name: str, half: str, counts: Counts) -> list[Row]:
        """The first so many confirmed rows of each task."""
        every = known_causes.candidates(self.options)

        def confirm(name: str) -> Iterator[dict[str, str]]:
            for task in TASKS:
                own = (row for row in every if (row.task, row.half) == (task, half))
                good = (r for r in own if known_causes.is_confirmed(self.load(name), r, every))
                for row in itertools.islice(good, self.size(self.preset.causes)):
                    yield {"row": row.id, "task": task}

        found = self.kept(f"rows-{half}", self.size(self.preset.causes), confirm, [name])
        if found.empty:
            raise ma.MechattrError(f"{name} answers none of the rows. Use a larger model.")
        sizes = dict(zip(TASKS, counts, strict=True))
        ids = set(found["row"][found.groupby("task").cumcount() < found["task"].map(sizes)])
        return [row for row in every if row.id in ids]

    def on_causes(
        self, part: str, half: str, counts: Counts, measure: Any, names: list[str], *more: Any
    ) -> pd.DataFrame:
        def run(name: str) -> Iterable[Any]:
            return measure(self.load(name), self.rows(name, half, counts), *more)

        settings = counts, self.size(self.preset.causes), _stable(more)
        return self.kept(part, settings, run, names)

    @functools.cached_property
    def chosen(self) -> Any:
        return cause_measures.setting(*tables.best_setting(self.records("settings", self.names)))

    def records(self, part: str, names: list[str]) -> pd.DataFrame:
        preset, measures = self.preset, cause_measures
        every = (preset.causes,) * len(TASKS)

        def on(half: str, counts: Counts, measure: Any, *more: Any) -> pd.DataFrame:
            return self.on_causes(f"{part}-{half}", half, counts, measure, names, *more)

        match part:
            case "settings":
                return self.on_causes(part, CHOOSE, every, measures.settings, names)
            case "readouts":
                listed = measures.pairings(self.chosen, others=False)
                return on(CHOOSE, preset.readouts, measures.methods, listed)
            case "methods":
                listed = measures.pairings(self.chosen, others=True)
                return on(REPORT, every, measures.methods, listed)
            case "specificity":
                return on(REPORT, preset.specificity, measures.specificity, self.chosen)
            case "metrics-choose" | "metrics-report":
                half = part.removeprefix("metrics-")
                counts = preset.metrics_choose if half == CHOOSE else preset.metrics_report
                return self.on_causes(part, half, counts, measures.metrics, names, self.chosen)
            case "rivals":
                named = {measures.CHOSEN: self.chosen, **measures.BY_READOUT}
                listed = measures.against_rivals(named | {"Occlusion": measures.OCCLUSION})
                return on(CHOOSE, preset.rivals, measures.methods, listed)
            case "shapley":  # Only the facts are short enough.
                listed = measures.against_rivals(measures.SHAPLEY)
                return on(CHOOSE, (0, preset.rivals[1], 0), measures.methods, listed)
            case "fillers":
                return pd.concat([self.fillers(half, names) for half in (CHOOSE, REPORT)])
        return self.planted()

    def fillers(self, half: str, names: list[str]) -> pd.DataFrame:
        count, words = self.size(self.preset.problems), self.preset.problem_words
        rows = filler_measures.problems(self.options, half, words)[:count]

        def run(name: str) -> Iterable[Any]:
            return filler_measures.fillers(self.load(name), rows)

        return self.kept(f"fillers-{half}", (count, words), run, names).assign(half=half)

    def planted(self) -> pd.DataFrame:
        listed = cause_measures.pairings(self.chosen, others=True)
        del listed["Rarest word", "log_odds"]  # These ids say nothing of frequency.
        sizes = self.preset.planted_steps, self.size(self.preset.planted_rows)
        found = [
            study.kept(
                self.options,
                f"planted/{index}-{seed}",
                (sizes, _stable(listed)),
                functools.partial(planted_shortcuts.measure, name, seed, *sizes, listed),
            )
            for index, name in enumerate(planted_shortcuts.SHORTCUTS)
            for seed in range(self.preset.planted_seeds)
        ]
        return pd.concat(found, ignore_index=True)


def _stable(settings: Any) -> str:
    """Their text, without the addresses of functions."""
    return re.sub(r" at 0x\w+", "", repr(settings))


def run(options: argparse.Namespace) -> Iterator[str]:
    measured = Study(options)
    names = measured.names if options.only is None else [measured.names[options.only]]
    with warnings.catch_warnings():
        # Zeros, discarded rows and unspecific scores are what is being measured.
        warnings.simplefilter("ignore", ma.MechattrWarning)
        found = {part: measured.records(part, names) for part in options.parts or PARTS}
    if options.parts is None and options.only is None:
        yield from tables.everything(found)


if __name__ == "__main__":
    flags: dict[str, Any] = {
        "--second": {"default": "HuggingFaceTB/SmolLM2-135M-Instruct", "help": "another model"},
        "--parts": {"nargs": "+", "choices": PARTS, "help": "only measure these"},
        "--only": {
            "type": int,
            "choices": [0, 1],
            "help": "only the first or the second model",
        },
    }
    study.main(run, __doc__, "openai-community/gpt2", PRESETS, flags)
