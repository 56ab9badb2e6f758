"""Texts in which one word decides what a sentiment classifier says.

A word is the cause if its opposite flips the class, and no other word of the list does so.
"""

import argparse
import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import known_causes
import public_data

import mechattr as ma

TASKS = ("Reviews", "Asides")
MOST_WORDS = 30
# Model-labelled.
_OPPOSITES = """good bad  great terrible  best worst  better worse  funny dull  beautiful ugly
    love hate  loved hated  wonderful awful  excellent poor  interesting boring  smart stupid
    brilliant dreadful  fun tedious  perfect flawed  amazing horrible  strong weak  fresh stale
    charming annoying  enjoyable painful  entertaining tiresome  well badly  nice nasty
    fine lousy  original predictable  success failure  masterpiece mess  powerful feeble
    clever silly  impressive disappointing  moving lifeless  fascinating bland""".split()
PAIRS = list(zip(_OPPOSITES[::2], _OPPOSITES[1::2], strict=True))
_NO_ADJECTIVES = {"love", "loved", "well", "success", "masterpiece", "best", "better"}


class Row(NamedTuple):
    task: str
    text: str
    cause: tuple[int, int]
    half: str


def _swaps(text: str) -> Iterator[tuple[tuple[int, int], str, str]]:
    """The characters of each word of the list, the text with its opposite, and the pair's half."""
    for pair in PAIRS:
        for word, opposite in (pair, pair[::-1]):
            for found in re.finditer(rf"(?<![\w-]){word}(?![\w-])", text):
                swapped = text[: found.start()] + opposite + text[found.end() :]
                yield found.span(), swapped, known_causes.half_of(pair[0])


def _reviews(options: argparse.Namespace) -> Iterator[str]:
    """Sentences as people wrote them, which often hold other opinions too."""
    for name in ("sst2", "eraser_movie_sentences", "imdb"):
        for row in public_data.rows(name, options.data):
            yield from (row["text"][a:b].strip() for a, b in ma.sentences(row["text"]))


def _asides(options: argparse.Namespace) -> Iterator[str]:
    """A short opinion before or after a fact, which is full of rare words."""
    adjectives = [word for pair in PAIRS if pair[0] not in _NO_ADJECTIVES for word in pair]
    for row in public_data.rows("feverous_claims", options.data):
        rng = random.Random(row["text"])
        yield " ".join(rng.sample([row["text"], f"I find that {rng.choice(adjectives)}."], 2))


def confirmed(model: Any, options: argparse.Namespace, task: str, half: str) -> Iterator[Row]:
    for text in dict.fromkeys({"Reviews": _reviews, "Asides": _asides}[task](options)):
        swaps = list(_swaps(text))
        if not 5 <= len(text.split()) <= MOST_WORDS or all(one[2] != half for one in swaps):
            continue
        own = model.example(text).targets
        flips = [one for one in swaps if model.example(one[1]).targets != own]
        if len(flips) == 1 and flips[0][2] == half:
            yield Row(task, text, flips[0][0], half)
