"""The findings of ProxySPEX (arXiv 2505.17495), beside ours. It needs shapiq and mechattr[spex].

--model is a sentiment classifier whose last class is the positive one. Two copies with different
--parts can share a folder; a last run with all of them then only writes the tables.
"""

import argparse
import functools
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import interaction_games as games
import interaction_measures as measures
import interaction_tables as tables
import pandas as pd
import public_data
import study

import mechattr as ma

LENGTHS = {"short": (16, 32), "long": (64, 128)}


@dataclass(frozen=True)
class Preset:
    rows: dict[str, int]
    """For each part, how many games it measures."""
    test_masks: dict[str, int]
    spex_alphas: dict[str, tuple[int, ...]]
    sentences: int | None = None
    """Of a HotpotQA context."""
    judge: int = 100_000
    exact_words: int = 16
    head_rows: tuple[int, int] = (120, 111)
    head_words: int | None = None
    head_masks: int = 5000
    training_rows: int = 1000
    orders: dict[str, tuple[int, ...]] = field(
        default_factory=lambda: {"short": (2, 3), "long": (2,), "hotpot": (2, 3)}
    )


def parts(**rows: int) -> dict[str, int]:
    return {name.replace("_", "-"): count for name, count in rows.items()}


SMALL = parts(
    fits_short=20,
    fits_long=2,
    fits_hotpot=2,
    spex_short=2,
    spex_long=1,
    spex_hotpot=1,
    shapiq_short=8,
    shapiq_long=1,
    terms_short=10,
    removal_short=8,
    shapley_short=3,
    exact=6,
    heads=3,
    data=4,
)
PRESETS = {
    "two-cores": Preset(
        SMALL,
        test_masks={"short": 1000, "long": 1000, "hotpot": 150},
        spex_alphas={"short": (2, 4, 6, 8, 16, 32), "long": (2, 4), "hotpot": (8,)},
        sentences=12,
        judge=6000,
        exact_words=12,
        head_rows=(24, 100),
        head_words=12,
        head_masks=600,
        training_rows=100,
    ),
    "paper": Preset(
        dict.fromkeys(SMALL, 20) | {"heads": 3},
        test_masks=dict.fromkeys(["short", "long", "hotpot"], 1000),
        spex_alphas=dict.fromkeys(["short", "long", "hotpot"], (2, 4, 6, 8, 16, 32, 64)),
        orders={"short": (2, 3), "long": (2,), "hotpot": (2,)},
    ),
}


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.preset = options, options.preset
        self.load = functools.cache(functools.partial(ma.load, dtype="bfloat16"))

    def rows(self, name: str, least: int = 0, most: int | None = None) -> list[public_data.Row]:
        found = public_data.rows(name, self.options.data)
        return [row for row in found if least <= len(row.get("text", "").split()) <= (most or 1e9)]

    def samples(self, name: str, game: ma.Game, count: int, seed: int = 0) -> ma.Samples:
        return games.evaluated(self.options.out / "samples" / f"{name}.json", game, count, seed)

    def case(self, kind: str, row: int) -> measures.Case:
        if kind == "hotpot":
            reader = self.load(self.options.reader)
            game = games.question_game(reader, self.rows("hotpotqa")[row], self.preset.sentences)
        else:
            review = self.rows("imdb", *LENGTHS[kind])[row]
            game = games.review_game(self.load(self.options.model), review)
        samples = self.samples(f"{kind}-{row}", game, games.budget(game, 8))
        test = self.samples(f"{kind}-{row}-test", game, self.preset.test_masks[kind] + 2, seed=1)
        game.calls = 0
        return measures.Case(games.Remembering(game, samples, test), samples, test)

    def exact(self, row: int) -> measures.Records:
        words = self.preset.exact_words
        game = games.review_game(
            self.load(self.options.model), self.rows("sst2", words, words)[row]
        )
        everything = self.samples(f"exact-{row}", game, 2**words)
        yield from measures.shapley_errors(games.Remembering(game, everything), 2**words)
        yield from measures.hierarchy(everything)

    def heads(self, group: int) -> measures.Records:
        """The first, middle or last two layers."""
        model, (fit, test) = self.load(self.options.model), self.preset.head_rows
        first = (model.hooked.cfg.n_layers - 2) * group // 2
        game = functools.partial(games.pruning_game, model, layers=[first, first + 1])
        fitted = self.rows("sst2", 0, self.preset.head_words)[:fit]
        tested = [row for row in self.rows("sst2") if row not in fitted][:test]
        margin = game(fitted, value="margin")
        samples = self.samples(f"heads-{group}", margin, self.preset.head_masks)
        tests = {value: game(tested, value=value) for value in ("margin", "accuracy")}
        for record in measures.pruning(margin, samples, tests):
            yield {"layers": f"{first}, {first + 1}", **record}

    def measure(self, part: str, row: int) -> measures.Records:
        preset, (what, _, kind) = self.preset, part.partition("-")
        case = functools.partial(self.case, kind, row)
        ways: dict[str, Callable[[], measures.Records]] = {
            "fits": lambda: measures.fits(case(), preset.orders[kind]),
            "spex": lambda: measures.spex(case(), preset.spex_alphas[kind]),
            "shapiq": lambda: measures.against_shapiq(case(), 8 if kind == "short" else 4),
            "terms": lambda: measures.terms_kept(case()),
            "removal": lambda: measures.removal(case()),
            "shapley": lambda: measures.shapley_errors(case().game, preset.judge),
            "exact": lambda: self.exact(row),
            "heads": lambda: self.heads(row),
            "data": lambda: measures.training_data(preset.training_rows, row),
        }
        return ways[what]()

    def records(self, part: str) -> pd.DataFrame:
        count = min(self.preset.rows[part], self.options.rows or self.preset.rows[part])
        settings = self.options.reader, vars(self.preset) | {"rows": None}
        found = [
            study.kept(
                self.options, f"{part}/{row}", settings, functools.partial(self.measure, part, row)
            ).assign(row=row)
            for row in range(count)
        ]
        return pd.concat(found, ignore_index=True)


def run(options: argparse.Namespace) -> Iterator[str]:
    measured = Study(options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*the fit is poor")  # How poor is what is measured.
        found = {part: measured.records(part) for part in options.parts or options.preset.rows}
    if found.keys() == options.preset.rows.keys():
        yield from tables.everything(found, options.out)


if __name__ == "__main__":
    flags: dict[str, Any] = {
        "--reader": {"default": "HuggingFaceTB/SmolLM2-135M-Instruct", "help": "for HotpotQA"},
        "--parts": {"nargs": "+", "choices": list(SMALL), "help": "only measure these"},
    }
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    study.main(run, __doc__, model, PRESETS, flags)
