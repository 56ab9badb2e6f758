"""Is the sentence that is cited first a gold one? On HotpotQA, with the model's own answers.

The method that shortlists is chosen on the even rows, and everything is reported on the odd ones.
AT2 is fitted on MoreHopQA. Copies with different --part can share a folder; a last run with none
then only writes the tables.
"""

import argparse
import functools
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd
import public_data
import study

import mechattr as ma

CHOOSE, REPORT = "choose", "report"
ASK = "Answer from the text above, in one sentence.\nQuestion:"
CITE, ARC_JSD = "`ma.cite`", "ARC-JSD"


@dataclass(frozen=True)
class Preset:
    rows: int = 77
    fitted_on: int = 12
    ablations: int = 32


PRESETS = {"two-cores": Preset(), "large": Preset(2000, 100, 256)}


class Question:
    """A row as a chat with the model's answer. The context is its paragraphs."""

    def __init__(self, model: Any, row: public_data.Row) -> None:
        self.documents = [""] * len(row["titles"])
        self.gold = []
        pairs = zip(row["sentences"], row["sentence_paragraph"], strict=True)
        for number, (sentence, paragraph) in enumerate(pairs):
            self.documents[paragraph] = f"{self.documents[paragraph]} {sentence}".strip()
            if number in row.get("gold_sentence_indices", ()):
                end = len(self.documents[paragraph])
                self.gold.append((paragraph, end - len(sentence), end))
        context = "\n\n".join(self.documents)
        self.chat = [{"role": "user", "content": f"{context}\n\n{ASK} {row['question']}"}]
        self.example = model.generate(self.chat, spans={"context": context})
        self.start = self.example.text.index(context)

    def is_gold(self, document: int, start: int, end: int) -> bool:
        return any(own == document and a <= (start + end) / 2 < b for own, a, b in self.gold)

    def ranked(self, attribution: Any) -> list[bool]:
        """Whether each sentence of the context is gold, by its score for the whole answer."""
        pooled, (first, stop) = attribution.by(ma.sentences), self.example.spans["context"]
        scored = zip(pooled.scores.sum(dim=0).tolist(), pooled.columns.runs, strict=True)
        runs = [run for _, run in sorted(scored, reverse=True) if first <= run[0] < stop]
        return [self._is_gold_run(*run) for run in runs]

    def _is_gold_run(self, first: int, stop: int) -> bool:
        start, end = self.example.offsets[first][0], self.example.offsets[stop - 1][1]
        shift = self.start
        for document, text in enumerate(self.documents):
            if self.is_gold(document, start - shift, end - shift):
                return True
            shift += len(text) + 2
        return False


def word_overlap(model: Any, example: Any) -> Any:
    """The share of words that a sentence and the answer have in common. It needs no model."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    layout, answer = ma.Uniform()(model, example).by(ma.sentences), words(example.output)
    shares = [len(words(one) & answer) / len(words(one) | answer) for one in layout.labels]
    scores = layout.visible * layout.scores.new_tensor(shares)
    return ma.Attribution(example, scores, columns=layout.columns, rows=layout.rows)


def timed(work: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def measured(
    model: Any, row: public_data.Row, methods: dict[str, Any], shortlists: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    question = Question(model, row)
    example = question.example
    _, plain = timed(lambda: model.log_probs(example))
    about = {"row": row["id"], "tokens": len(example.tokens)}
    for name, method in methods.items():
        attribution, seconds = timed(functools.partial(method, model, example))
        ranked = question.ranked(attribution)
        figures = {"hit": ranked[0], "listed": any(ranked[:6]), "passes": seconds / plain}
        yield about | {"method": name, "chance": sum(ranked) / len(ranked), **figures}
    for name, method in shortlists.items():
        given = model, question.chat, question.documents, example.output
        cited, seconds = timed(functools.partial(ma.cite, *given, method=method))
        drops = cited.frame(tested=True).groupby(["document", "start", "end"])["drop"].sum()
        ranked = [question.is_gold(*one) for one in drops.sort_values(ascending=False).index]
        figures = {"hit": ranked[0], "listed": any(ranked[:6]), "passes": seconds / plain}
        yield about | {"method": name, "outcomes": [one.outcome for one in cited.claims], **figures}


def fitted(options: argparse.Namespace, model: Any) -> Any:
    count = min(options.preset.fitted_on, options.rows or options.preset.fitted_on)

    def fit() -> list[dict[str, Any]]:
        rows = public_data.rows("morehopqa", options.data)[:count]
        return [
            {"weights": ma.AT2().fit(model, [Question(model, r).example for r in rows]).weights}
        ]

    return ma.AT2(weights=study.kept(options, "at2", count, fit)["weights"][0])


def records(options: argparse.Namespace, model: Any, half: str) -> pd.DataFrame:
    preset = options.preset
    methods = {
        "Grad-ELLM, recommended": ma.GradELLM.recommended(),
        "AT2": fitted(options, model),
        "Attention": ma.Attention(),
        "Word overlap": word_overlap,
    }
    shortlists: dict[str, Any] = {CITE: None}
    if half == CHOOSE:
        shortlists[f"{CITE}, Grad-ELLM alone"] = ma.GradELLM.recommended()
    else:
        methods |= {ARC_JSD: ma.ARCJSD(), "ContextCite": ma.ContextCite(ablations=preset.ablations)}
    rows = public_data.rows("hotpotqa", options.data)[: options.rows or preset.rows]
    rows = rows[half == REPORT :: 2]
    if options.part is not None:
        rows = rows[options.part :: 2]
    found = [
        study.kept(
            options,
            f"{half}/{row['id']}",
            preset,
            functools.partial(measured, model, row, methods, shortlists),
        )
        for row in rows
    ]
    return pd.concat(found, ignore_index=True)


def percent(values: Any) -> str:
    return "{:.0%} [{:.0%}, {:.0%}]".format(*study.interval(values.astype(float)))


def table(found: pd.DataFrame) -> Iterator[str]:
    yield (
        f"{found['row'].nunique()} rows of {found['tokens'].mean():.0f} tokens on average. Chance "
        f"is {found['chance'].mean():.0%}."
    )
    header = ["Method", "The top sentence is gold [95%]", "One of the top six is", "Plain passes"]
    lines = [
        [name, percent(own["hit"]), f"{own['listed'].mean():.0%}", f"{own['passes'].mean():.1f}"]
        for name, own in found.groupby("method", sort=False)
    ]
    yield study.table(header, lines)


def run(options: argparse.Namespace) -> Iterator[str]:
    model = ma.load(options.model)
    found = {half: records(options, model, half) for half in options.halves}
    for half, own in found.items():
        yield f"## To {half}"
        yield from table(own)
    if REPORT in found:
        hits = found[REPORT].pivot(index="row", columns="method", values="hit").astype(float)
        yield f"{CITE} less {ARC_JSD}: {percent(hits[CITE] - hits[ARC_JSD])}."
        counts = found[REPORT]["outcomes"].dropna().explode().value_counts()
        yield "Claims: " + ", ".join(f"{count} {name}" for name, count in counts.items()) + "."


if __name__ == "__main__":
    flags: dict[str, Any] = {
        "--halves": {"nargs": "+", "choices": [CHOOSE, REPORT], "default": [CHOOSE, REPORT]},
        "--part": {"type": int, "choices": [0, 1], "help": "only every other row of each half"},
    }
    study.main(run, __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", PRESETS, flags)
