"""Prompts whose cause is known, and how well an attribution finds it.

LongRA's antecedents are from Vafa et al. 2021, and the facts from Hernandez et al. 2024.
"""

import argparse
import random
import zlib
from dataclasses import dataclass
from typing import Any

import public_data
import torch

import mechattr as ma

TASKS = ("LongRA", "Facts", "Decoys")
CHOOSE, REPORT = "choose", "report"
TOP = 3
# Model-labelled: openings with rare words, which bear on no answer.
DECOYS = (
    "Notes by Quillon Zabriskie.",
    "The kerfuffle was forgotten.",
    "Here ends the palimpsest.",
    "Please ignore the flibbertigibbet.",
    "Transcribed on a dulcimer.",
    "With apologies to Thaddeus.",
    "That was serendipitous.",
    "Never mind the gobbledygook.",
)


@dataclass(frozen=True)
class Row:
    """A prompt, with the characters of its cause and of a part that should get no credit."""

    id: str
    task: str
    group: str
    prompt: str
    answer: str
    cause: tuple[int, int]
    distractor: tuple[int, int] | None = None

    @property
    def cause_text(self) -> str:
        return self.prompt[slice(*self.cause)]

    @property
    def half(self) -> str:
        return half_of(self.cause_text)


def half_of(text: str) -> str:
    """By the text, so that a cause which two rows share is in one half only."""
    return (CHOOSE, REPORT)[zlib.crc32(text.casefold().encode()) % 2]


def candidates(options: argparse.Namespace) -> list[Row]:
    analogies = [
        Row(
            row["id"],
            "LongRA",
            row["category"],
            row["prompt"],
            row["target"],
            tuple(row["antecedent_span"]),
            tuple(row["distractor_span"]),
        )
        for row in public_data.rows("longra", options.data)
    ]
    facts = [
        _fact(row)
        for name in ("relations_factual", "relations_attributes")
        for row in public_data.rows(name, options.data)
        if row["relation"] in public_data.RELATIONS[name]
    ]
    return [*analogies, *facts, *map(_with_decoy, facts)]


def _fact(row: public_data.Row) -> Row:
    start = row["template"].index("{}")
    cause = start, start + len(row["subject"])
    return Row(row["id"], "Facts", row["relation"], row["prompt"], row["answer"], cause)


def _with_decoy(row: Row) -> Row:
    decoy = random.Random(row.id).choice(DECOYS)
    shift = len(decoy) + 1
    cause = row.cause[0] + shift, row.cause[1] + shift
    prompt = f"{decoy} {row.prompt}"
    return Row(f"{row.id}-decoy", "Decoys", row.group, prompt, row.answer, cause, (0, len(decoy)))


def is_confirmed(model: Any, row: Row, rows: list[Row]) -> bool:
    """The answer is among the model's top three, and leaves them with another row's cause."""
    answer = first_token(model, row)
    if not _predicts(model, row.prompt, answer):
        return False
    rivals = [other for other in rows if other.group == row.group and other.answer != row.answer]
    if not rivals:
        return False
    start, end = row.cause
    other_cause = random.Random(row.id).choice(rivals).cause_text
    return not _predicts(model, row.prompt[:start] + other_cause + row.prompt[end:], answer)


def _predicts(model: Any, prompt: str, token: int) -> bool:
    return token in model.logits(prompt)[-1].topk(TOP).indices


def first_token(model: Any, row: Row) -> int:
    return model.example(row.prompt, f" {row.answer}").targets[0]


def example_of(model: Any, row: Row) -> Any:
    spans = {"distractor": row.distractor} if row.distractor else {}
    target = [first_token(model, row)]
    return model.example(
        row.prompt, target, readout="logit", gold=[row.cause], spans=spans, id=row.id
    )


def rarest_word(model: Any, example: Any) -> Any:
    """A baseline that reads no answer. BPE numbers its tokens from the common to the rare."""
    words = ma.Uniform()(model, example).by(ma.words)
    rarity = [example.tokens[first:stop].max() for first, stop in words.columns.runs]
    scores = torch.stack(rarity) * words.visible
    return ma.Attribution(example, scores, columns=words.columns, method="rarest word")


def known_cause(model: Any, example: Any) -> Any:
    """The positive control: 1 on the cause, and 0 elsewhere."""
    return ma.Attribution(example, example.is_gold * example.visible, method="known cause")


def likeliest_wrong(model: Any, example: Any) -> Any:
    """1 on the most salient tokens outside the cause, as many of them as the cause has."""
    outside = example.user_text & ~example.is_gold
    salience = ma.Saliency()(model, example).scores[0].where(outside, -torch.inf)
    chosen = salience.topk(min(len(example.gold), int(outside.sum()))).indices
    scores = torch.zeros_like(salience).index_fill(0, chosen, 1)
    return ma.Attribution(example, scores[None], method="likeliest wrong")


def truth(attribution: Any) -> dict[str, float]:
    """Scores are summed into words, and the highest signed score ranks first.

    A word that ties with the best of the cause counts as ahead of it, so no tie is a hit.
    """
    example, pooled = attribution.example, attribution.by(ma.words)
    is_text = pooled.columns.any(example.user_text)
    scores, is_cause = pooled.scores[0, is_text], pooled.columns.any(example.is_gold)[is_text]
    ahead = int((scores[~is_cause] >= scores[is_cause].max()).sum())
    found = {
        "hit": float(ahead == 0),
        "rank": 1.0 + ahead,
        "beaten": 1 - ahead / max(1, int((~is_cause).sum())),
        "chance": float(is_cause.float().mean()),
    }
    if "distractor" in example.spans and scores.any():
        inside = torch.zeros_like(example.special)
        inside[slice(*example.spans["distractor"])] = True
        mass = scores.abs()
        found["distractor"] = float(mass[pooled.columns.any(inside)[is_text]].sum() / mass.sum())
    return found
