"""Whether an explanation is of this answer, or would be the same for any other."""

import dataclasses
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import NO_FOIL, Example
from mechattr.core.readouts import readout_name, reads_tokens
from mechattr.core.score import Score
from mechattr.methods.base import Method, attribute_one
from mechattr.metrics.common import mean, require_method
from mechattr.runtime.model import Model
from mechattr.support.seeds import stream
from mechattr.support.settings import Count, Settings, describe
from mechattr.text.prompts import special_ids

TOO_ALIKE = 0.8
"""From this correlation up, an explanation is flagged."""
_FEWEST_UNITS = 3


@dataclass(frozen=True, kw_only=True)
class Specificity(Settings):
    """How alike the explanations of the target and of unrelated `answers` are. Lower is better.

    It is the mean Pearson correlation over the user's text, and 0.8 or more is flagged. The
    unrelated answers are random tokens, or a classifier's other classes. A method that takes a norm
    or never looks at the target is alike by construction: `details["by_construction"]` says so,
    and it is not flagged.
    """

    answers: Count = 3
    seed: int = 0

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        return self.of(model, method, attribute_one(method, model, example))

    def of(self, model: Model, method: Method, attribution: Attribution) -> Score:
        """The same, for an attribution that `method` has already made."""
        example, flags = attribution.example, []
        steps: dict[int, float] = {}
        by_construction = bool(getattr(getattr(method, "base", method), "norm", False))
        if reads_tokens(example.readout):
            others = [
                attribute_one(method, model, other) for other in self._unrelated(model, example)
            ]
            by_construction |= all(other.scores.equal(attribution.scores) for other in others)
            steps = _correlations(attribution, others)
            if len(steps) < len(example.targets):
                flags.append(f"constant scores, or under {_FEWEST_UNITS} units of text")
        else:
            flags.append(f"the readout {readout_name(example.readout)} does not use the target")
        alike = sum(correlation >= TOO_ALIKE for correlation in steps.values())
        if alike and not by_construction:
            flags.append(f"unrelated answers get like scores at {alike} of {len(steps)} targets")
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=mean(steps.values()),
            higher_is_better=False,
            steps=steps,
            undefined=len(example.targets) - len(steps),
            details={"by_construction": by_construction},
            flags=tuple(flags),
        )

    def _unrelated(self, model: Model, example: Example) -> list[Example]:
        """Examples that read other ids. What is fed stays, so one call serves every target."""
        pool = _unrelated_ids(model, example)
        rng = stream("unrelated", self.seed, example.tokens.tolist())
        drawn = pool[torch.randperm(len(pool), generator=rng)].tolist()
        others = []
        for index in range(min(self.answers, len(drawn))):
            # A foil that stayed would make the two explanations alike for a good reason.
            rival = example.targets[0] if example.is_classification else drawn[-1 - index]
            other = dataclasses.replace(
                example,
                targets=(drawn[index],) * len(example.targets),
                foils=tuple(NO_FOIL if foil == NO_FOIL else rival for foil in example.foils),
                target_set=(),
                foil_set=(),
                whole_foil=(),
            )
            others.append(other)
        return others


def _unrelated_ids(model: Model, example: Example) -> Tensor:
    processor = model.processor
    related = {*example.targets, *example.target_set}
    if processor.is_classifier:
        size = len(processor.cfg.classes)
    else:
        # A model's table is often padded with rows that no text has.
        size = min(processor.cfg.d_vocab, len(processor.tokenizer or range(processor.cfg.d_vocab)))
        related |= {*example.tokens.tolist(), *example.foils, *example.foil_set}
        related |= special_ids(processor)
    ids = torch.arange(size)
    return ids[~torch.isin(ids, torch.tensor(sorted(related)))]


def _correlations(attribution: Attribution, others: list[Attribution]) -> dict[int, float]:
    """For each target where one is defined, the mean over the other answers."""
    is_text = attribution.columns.any(attribution.example.user_text)
    steps = {}
    for target, row in enumerate(attribution.rows.owners.tolist()):
        own = attribution.scores[row, is_text]
        theirs = [other.scores[row, is_text] for other in others]
        if len(own) >= _FEWEST_UNITS and _varies(own) and theirs:
            # Scores that vanish for another answer are as unlike these as can be told.
            steps[target] = mean(_pearson(own, x) if _varies(x) else 0.0 for x in theirs)
    return steps


def _varies(scores: Float[Tensor, "unit"]) -> bool:
    return bool(scores.max() > scores.min())


def _pearson(one: Float[Tensor, "unit"], other: Float[Tensor, "unit"]) -> float:
    return float(torch.corrcoef(torch.stack([one, other]).double())[0, 1])
