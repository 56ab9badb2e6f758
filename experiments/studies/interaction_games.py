"""The games of the ProxySPEX study, and their evaluated masks, which are kept in its folder."""

import math
import re
import time
from pathlib import Path
from typing import Any

import torch
from public_data import Row

import mechattr as ma


def budget(game: ma.Game, alpha: float) -> int:
    n = len(game.players)
    return math.ceil(alpha * n * math.log2(n))


def evaluated(file: Path, game: ma.Game, count: int, seed: int = 0) -> ma.Samples:
    """The game at `count` masks. Only those that `file` lacks are run."""
    if file.exists():
        samples = ma.Samples.load(file).extend(game, count)
    else:
        samples = ma.Samples.draw(game, count, seed=seed)
    file.parent.mkdir(parents=True, exist_ok=True)
    samples.save(file)
    return samples[:count]


class Remembering(ma.Game):
    """A game that runs each mask once, and counts the processor time that this takes."""

    def __init__(self, game: ma.Game, *known: ma.Samples) -> None:
        super().__init__(self._values, game.players)
        self.game, self.seconds = game, 0.0
        self.known = {
            bytes(mask): value
            for samples in known
            for mask, value in zip(samples.masks.numpy(), samples.values.tolist(), strict=True)
        }

    def _values(self, masks: torch.Tensor) -> torch.Tensor:
        keys = [bytes(mask) for mask in masks.contiguous().numpy()]
        if new := {key: row for row, key in enumerate(keys) if key not in self.known}:
            start = time.process_time()
            values = self.game.scalar(masks[list(new.values())]).tolist()
            self.known.update(zip(new, values, strict=True))
            self.seconds += time.process_time() - start
        return torch.tensor([self.known[key] for key in keys], dtype=torch.float64)


def spaced(text: str) -> list[tuple[int, int]]:
    """The paper's words, which keep their punctuation."""
    return [match.span() for match in re.finditer(r"\S+", text)]


def review_game(classifier: Any, row: Row) -> ma.Game:
    """The logit of the last class, the positive one, with absent words as [UNK]."""
    example = classifier.example(row["text"], classifier.hooked.cfg.classes[-1], readout="logit")
    return ma.token_game(classifier, example, spaced, baseline="unk")


def question_game(model: Any, row: Row, sentences: int | None) -> ma.Game:
    """The mean log-probability of the answer, given the gold sentences and the shortest others."""
    texts = [text.strip() for text in row["sentences"]]
    gold = row["gold_sentence_indices"]
    ranked = sorted(range(len(texts)), key=lambda index: (index not in gold, len(texts[index])))
    prompt, spans = "", {}
    for index in sorted([index for index in ranked if texts[index]][:sentences]):
        spans[f"sentence {index}"] = (len(prompt), len(prompt) + len(texts[index]))
        prompt += texts[index] + "\n"
    prompt += f"\nQuestion: {row['question']}\nAnswer:"
    example = model.example(prompt, f" {row['answer']}", readout="log_prob", spans=spans)
    return ma.token_game(model, example, list(spans), baseline="mean")


def pruning_game(classifier: Any, rows: list[Row], layers: list[int], value: Any) -> Any:
    classes = classifier.hooked.cfg.classes
    labels = {"negative": classes[0], "positive": classes[-1]}
    examples = [
        classifier.example(row["text"], labels[row["label_text"]], readout="logit") for row in rows
    ]
    return ma.head_game(classifier, examples, layers, value=value)
