"""Whether the verdict confirms explanations that name a known cause, and refutes the others.

The way of removing words is compared on one half of the rows, and the verdict is reported on the
other. Copies with different --only can share a folder; a last run without it writes the tables.

    python experiments/studies/verdict_study.py --out verdict
"""

import argparse
import dataclasses
import functools
import itertools
import random
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import known_causes
import pandas as pd
import planted_shortcuts
import public_data
import study
import torch
from known_causes import CHOOSE, REPORT, TASKS, Row

import mechattr as ma

Record = dict[str, Any]


class Preset(NamedTuple):
    """Sizes are for each model. A triple is for LongRA, Facts and Decoys."""

    choose: tuple[int, int, int] = (5, 20, 20)
    report: tuple[int, int, int] = (40, 40, 40)
    long_rows: int = 6
    long_words: int = 100
    seeds: int = 3
    steps: int = 1000
    planted_rows: int = 30


PRESETS = {"two-cores": Preset(), "large": Preset((300,) * 3, (300,) * 3, 100, 700, 10, 3000, 200)}
REMOVALS: tuple[Any, ...] = ("neutral", "delete")
CAUSE, DISTRACTOR, WRONG, DEFAULT = "The cause", "A distractor's word", "Salient", "The default"
OUTCOMES = {"confirmed": "Better", "refuted": "Worse"}


def naming(example: Any, first: int, stop: int) -> Any:
    scores = torch.zeros(1, len(example.tokens))
    scores[0, first:stop] = 1
    return ma.Attribution(example, scores)


def explanations(model: Any, example: Any) -> dict[str, Any]:
    found = {
        CAUSE: known_causes.known_cause(model, example),
        WRONG: known_causes.likeliest_wrong(model, example),
        DEFAULT: ma.explain(model, example, metrics=[]).attribution,
    }
    words = found[CAUSE].by(ma.words).columns.runs
    others = [run for run in words if example.user_text[run[0]] and run[0] not in example.gold]
    found["The first other word"] = naming(example, *others[0])
    if span := example.spans.get("distractor"):
        inside = [run for run in others if span[0] <= run[0] < span[1]]
        found[DISTRACTOR] = naming(example, *random.Random(example.prompt).choice(inside))
    random_scores = ma.Random()(model, example)
    is_hit = known_causes.truth(random_scores)["hit"]
    return found | {f"Random, {'on' if is_hit else 'off'} the cause": random_scores}


def judged(model: Any, named: Mapping[str, Any], removal: Any = "neutral") -> Iterator[Record]:
    """`ma.Necessity` is the verdict's test, and here all the explanations share its passes."""
    scores = ma.evaluate(model, list(named.values()), [ma.Necessity(baseline=removal)])
    for name, (score,) in zip(named, scores, strict=True):
        (reason,) = score.details["reasons"]
        yield {"explanation": name, "reason": reason, "share": score.value}


def confirmed(model: Any, every: list[Row], half: str, counts: Any) -> Iterator[Row]:
    for task, count in zip(TASKS, counts, strict=True):
        own = (row for row in every if (row.task, row.half) == (task, half))
        good = (row for row in own if known_causes.is_confirmed(model, row, every))
        yield from itertools.islice(good, count)


def _example(model: Any, row: Row) -> Any:
    return known_causes.example_of(model, row).reading("log_odds")


def removals(model: Any, options: argparse.Namespace) -> Iterator[Record]:
    every = known_causes.candidates(options)
    for row in confirmed(model, every, CHOOSE, options.preset.choose):
        named = explanations(model, _example(model, row))
        for removal in REMOVALS:
            about = {"row": row.id, "task": row.task, "removal": removal}
            yield from (about | one for one in judged(model, named, removal))


def verdicts(model: Any, options: argparse.Namespace) -> Iterator[Record]:
    every = known_causes.candidates(options)
    for row in confirmed(model, every, REPORT, options.preset.report):
        named = explanations(model, _example(model, row))
        about = {"row": row.id, "task": row.task}
        yield from (about | one for one in judged(model, named))
        if row.task == "Facts":
            twice = _example(model, _stated_twice(row))
            named = {"One of two copies": known_causes.known_cause(model, twice)}
            yield from (about | one for one in judged(model, named))


def _stated_twice(row: Row) -> Row:
    """The cause is now the subject's first mention."""
    opening = "We turn to "
    prompt = f"{opening}{row.cause_text}. {row.prompt}"
    cause = len(opening), len(opening) + len(row.cause_text)
    return dataclasses.replace(row, prompt=prompt, cause=cause)


def long_prompts(model: Any, options: argparse.Namespace) -> Iterator[Record]:
    """LongRA with public facts before it, so that the other words have to be searched."""
    facts = " ".join(row["text"] for row in public_data.rows("feverous_claims", options.data))
    opening = " ".join(facts.split()[: options.preset.long_words]) + ". "
    every = [
        dataclasses.replace(
            row,
            prompt=opening + row.prompt,
            cause=(row.cause[0] + len(opening), row.cause[1] + len(opening)),
            distractor=(0, len(opening) - 1),
        )
        for row in known_causes.candidates(options)
        if row.task == "LongRA"
    ]
    for row in confirmed(model, every, REPORT, (options.preset.long_rows, 0, 0)):
        named = explanations(model, _example(model, row))
        chosen = {name: named[name] for name in (CAUSE, DISTRACTOR, DEFAULT)}
        yield from ({"row": row.id, "task": "Long"} | one for one in judged(model, chosen))


def costs(model: Any, options: argparse.Namespace) -> Iterator[Record]:
    """Forward passes of the verdict, and of the small π-Soft metrics with their controls."""
    every, usage = known_causes.candidates(options), model.adapter.usage
    for row in confirmed(model, every, REPORT, (1, 3, 3)):
        counts = []
        for metrics in ([], None, [ma.PiSoftNC.small(), ma.PiSoftNS.small()]):
            before = usage.forward
            ma.explain(model, _example(model, row), metrics=metrics)
            counts.append(usage.forward - before)
        yield {"task": row.task, "Verdict": counts[1] - counts[0], "π-Soft": counts[2] - counts[1]}


def planted(preset: Preset, name: str, seed: int) -> Iterator[Record]:
    """A model may give one class whenever the plant is missing. It then is no cause of that."""
    weights, rng = planted_shortcuts.trained(name, seed, preset.steps), random.Random(seed)
    rows = [planted_shortcuts.SHORTCUTS[name](rng) for _ in range(500)]
    if not planted_shortcuts.has_learned(*planted_shortcuts.accuracies(weights, rows, rng)):
        return
    model = planted_shortcuts.loaded(weights)
    for index, row in enumerate(rows[: preset.planted_rows]):
        example = planted_shortcuts.example_of(model, row)
        named = explanations(model, example)
        for at, word in enumerate(row.words, 1):
            if word in planted_shortcuts.DECOYS:
                named[DISTRACTOR] = naming(example, at, at + 1)
        without = " ".join(planted_shortcuts.without_plant(row, rng).words)
        about = {"row": f"{name} {seed} {index}", "task": name}
        about |= {"flips": model.example(without).targets != example.targets}
        yield from (about | one for one in judged(model, named))


def _share(is_so: pd.Series) -> str:
    """With its interval. A prompt is resampled whole: with its decoy, and on both models."""
    prompts = is_so.astype(float).groupby(lambda row: row.removesuffix("-decoy"))
    found = study.interval(
        prompts.sum(), prompts.count(), statistic=lambda hits, rows: hits.sum() / rows.sum()
    )
    return "{:.0%} [{:.0%}, {:.0%}]".format(*found)


def table(records: pd.DataFrame) -> str:
    lines = []
    for name, own in records.groupby("explanation", sort=False):
        outcomes = own.set_index("row")["reason"].map(OUTCOMES).fillna("Undecided")
        shares = (_share(outcomes == one) for one in ("Better", "Undecided", "Worse"))
        lines.append([name, str(len(own)), *shares])
    text = study.table(["Explanation", "n", "Better", "Undecided", "Worse"], lines)
    shares = records.pivot_table("share", ["model", "row"], "explanation").droplevel("model")
    if WRONG in shares:
        lead = shares[CAUSE] - shares[WRONG]
        preferred = _share((lead > 0) + (lead == 0) / 2)
        text += f"\n\nThe cause is preferred to the most salient wrong words in {preferred}."
    return text


def run(options: argparse.Namespace) -> Iterator[str]:
    preset, load = options.preset, functools.lru_cache(maxsize=1)(ma.load)
    if options.rows:
        few = {name: (options.rows,) * len(TASKS) for name in ("choose", "report")}
        options.preset = preset = preset._replace(**few, planted_rows=options.rows)
    names = list(dict.fromkeys([options.model, options.second]))
    parts: dict[str, list[pd.DataFrame]] = {}
    with warnings.catch_warnings(action="ignore", category=ma.MechattrWarning):
        for number, name in enumerate(names):
            if options.only not in (None, number):
                continue
            for measure in (verdicts, removals, long_prompts, costs):

                def records(measure: Any = measure, name: str = name) -> Iterator[Record]:
                    return measure(load(name), options)

                found = study.kept(options, f"{measure.__name__}-{number}", (name, preset), records)
                model = name.rstrip("/").rpartition("/")[2]
                parts.setdefault(measure.__name__, []).append(found.assign(model=model))
        # The thresholds were chosen with even seeds.
        models = itertools.product(planted_shortcuts.SHORTCUTS, range(1, 2 * preset.seeds, 2))
        for name, seed in models if not options.only else ():
            measure = functools.partial(planted, preset, name, seed)
            found = study.kept(options, f"planted/{name} {seed}", preset, measure)
            parts.setdefault("planted", []).append(found.assign(model="planted"))
    if options.only is None:
        yield from _tables({part: pd.concat(frames) for part, frames in parts.items()})


def _tables(found: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    for removal, own in found["removals"].groupby("removal", sort=False):
        yield from [f"## The half to choose on, with the baseline {removal}", table(own)]
    yield from ["## The half to report on", table(found["verdicts"])]
    for model, own in found["verdicts"].groupby("model", sort=False):
        yield from [f"### {model}", table(own)]
    yield from ["## Long prompts", table(found["long_prompts"])]
    yield "## Forward passes for one target"
    yield study.shown(found["costs"].groupby("task", sort=False)[["Verdict", "π-Soft"]].max())
    if found["planted"].empty:
        yield "No model learned its shortcut."
        return
    yield from ["## Planted shortcuts", table(found["planted"])]
    yield "### Only the texts whose answer changes when common words take the plants' place"
    yield table(found["planted"].query("flips"))


if __name__ == "__main__":
    flags: dict[str, Any] = {
        "--second": {"default": "HuggingFaceTB/SmolLM2-135M-Instruct", "help": "another model"},
        "--only": {"type": int, "choices": [0, 1], "help": "only the first or the second model"},
    }
    study.main(run, __doc__, "openai-community/gpt2", PRESETS, flags)
