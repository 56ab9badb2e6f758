"""Which filler lets CAGE tell a problem's own sentences from irrelevant ones."""

import argparse
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import known_causes
import public_data

import mechattr as ma

FILLERS: tuple[Any, ...] = ("eos", "mean", "zero", "space")
PLACES = ("first", "middle", "last")
# Model-labelled: none bears on a sum.
IRRELEVANT = (
    "The sky is grey.",
    "A cat sleeps on the wall.",
    "The river runs through the valley.",
    "Some people enjoy jazz.",
    "The old bridge is made of stone.",
    "It rained in the mountains.",
    "Owls hunt at night.",
    "The museum has a red door.",
)


def problems(options: argparse.Namespace, half: str, words: int | None) -> list[public_data.Row]:
    """Those of several sentences, with at most `words` words in the question and the solution."""
    found = []
    for row in public_data.rows("cage_math", options.data):
        length = len(f"{row['question']} {row['solution']}".split())
        is_usable = len(ma.sentences(row["question"])) > 1 and length <= (words or length)
        if is_usable and known_causes.half_of(row["question"]) == half:
            found.append(row)
    return found


def with_irrelevant(row: public_data.Row, place: str) -> tuple[list[str], int]:
    """The problem's sentences with one more, and where that one is."""
    question, rng = row["question"], random.Random(row["question"])
    sentences = [question[start:end].strip() for start, end in ma.sentences(question)]
    at = {"first": 0, "middle": rng.randrange(1, len(sentences)), "last": len(sentences)}[place]
    return [*sentences[:at], rng.choice(IRRELEVANT), *sentences[at:]], at


def fillers(model: Any, rows: Sequence[public_data.Row]) -> Iterator[dict[str, Any]]:
    return ranks(model, rows, {filler: ma.Perturbation(baseline=filler) for filler in FILLERS})


def ranks(
    model: Any, rows: Sequence[public_data.Row], bases: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """The published solution is the output, so every model is traced through sound reasoning."""
    for row, place in zip(rows, itertools.cycle(PLACES)):
        sentences, at = with_irrelevant(row, place)
        # GSM8K's solutions carry notes for a calculator, as in "2*3=<<2*3=6>>6".
        solution = "".join(part.rpartition(">>")[2] for part in row["solution"].split("<<"))
        example = model.example(" ".join(sentences), f"\n{solution}")
        for filler, base in bases.items():
            graph = ma.cage(model, example, base)
            credit, own = graph.sources(), graph.labels.index(sentences[at])
            others = credit[[node for node in range(len(credit)) if node != own]]
            yield {
                "row": row["id"],
                "place": place,
                "filler": filler,
                "last": float((credit[own] < others).all()),
                "first": float((credit[own] >= others).all()),
                "below": float((credit[own] < others).float().mean()),
                "share": float(credit[own]),
                "chance": 1 / len(credit),
            }
