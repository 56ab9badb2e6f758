"""Candidate answers, whose probabilities say more than the one text that a reading chooses."""

from collections.abc import Iterable, Mapping, Sequence

import regex
import torch

from mechattr.core.example import Example
from mechattr.support.errors import MechattrError
from mechattr.text import prompts
from mechattr.text.processor import Processor

Tokens = tuple[int, ...]
_STARTS_A_WORD = regex.compile(r"[\p{Cased}\d]")


def checked(answers: Sequence[str]) -> list[str]:
    listed = [answers] if isinstance(answers, str) else list(answers)
    are_words = all(isinstance(answer, str) and answer.strip() for answer in listed)
    if not are_words or len(listed) < 2:
        raise MechattrError('Give two or more answers as a list of texts: ["purple", "green"].')
    if len({answer.strip() for answer in listed}) < len(listed):
        raise MechattrError(f"An answer is given twice in {listed}. Give each once.")
    return listed


def spaced(prompt: Example, answer: str) -> str:
    """A word is not glued to the prompt's last one."""
    needs_space = _STARTS_A_WORD.match(answer) and not prompt.text[-1:].isspace()
    return f" {answer}" if needs_space else answer


def encode(processor: Processor, prompt: Example, texts: Iterable[str]) -> list[Tokens]:
    return [tuple(prompts.continuation(processor, prompt, text, "answer")) for text in texts]


def paths(answers: Sequence[Tokens]) -> list[Tokens]:
    """The fewest continuations to feed, so that every token of every answer is predicted."""
    kept: list[Tokens] = []
    for fed in sorted({answer[:-1] for answer in answers}, key=lambda ids: (-len(ids), ids)):
        if not any(longer[: len(fed)] == fed for longer in kept):
            kept.append(fed)
    return kept


def shares(log_probs: Mapping[str, float]) -> dict[str, float]:
    """Each answer's probability, given that one of them is said."""
    values = torch.tensor(list(log_probs.values()), dtype=torch.float64)
    return dict(zip(log_probs, values.softmax(dim=0).tolist(), strict=True))
