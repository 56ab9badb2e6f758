"""The base methods of CAGE (arXiv 2512.15663) that overwrite one sentence at a time."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example, Span, require_prediction
from mechattr.core.sweeps import target_logits
from mechattr.core.units import group, sentences
from mechattr.games.baselines import NEUTRAL, Baseline
from mechattr.games.game import leave_one_out
from mechattr.games.method import Players
from mechattr.games.tokens import TokenGame
from mechattr.methods.base import method
from mechattr.methods.fillers import masked_lm_fill
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.support.settings import Settings
from mechattr.text import prompts


@dataclass(frozen=True, kw_only=True)
class Perturbation(Settings):
    """The drop in each target's log-probability when a sentence is overwritten with `baseline`.

    Sentences of the output are overwritten too, and one pass for each serves every later target.
    `length_weighted` multiplies by the sentence's number of tokens, as the authors' code does. If
    the example reads "kl" or a function, that takes the log-probability's place.
    """

    units: Players = sentences
    baseline: Baseline = NEUTRAL
    length_weighted: bool = False

    @classmethod
    def published(cls) -> Self:
        """As the authors' code. EOS also ends a document, so it hides the earlier text too."""
        return cls(baseline="eos", length_weighted=True)

    def drops(self, model: Model, game: TokenGame) -> Float[Tensor, "player target"]:
        return leave_one_out(game)

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        example = example.reading_log_prob()
        units = group(example, self.units)
        playing = units.any(~example.special & example.visible[-1])
        game = TokenGame.of(model, example, units, playing, self.baseline)
        scores = self.drops(model, game).T
        if self.length_weighted:
            scores = scores * units.owners[~example.special].bincount()[game.columns]
        return game.attribution(scores)


@dataclass(frozen=True, kw_only=True)
class CLP(Perturbation):
    """As `Perturbation`, but KL(clean ‖ overwritten) over the vocabulary, which is never negative.

    `measure="published"` is what the authors' code calls KL, though it is no divergence: the drop
    in p(y) · Σ_v (log p(y) - log p(v)), for the target y.
    """

    measure: Literal["kl", "published"] = "kl"

    @classmethod
    def published(cls) -> Self:
        return cls(baseline="eos", length_weighted=True, measure="published")

    def drops(self, model: Model, game: TokenGame) -> Float[Tensor, "player target"]:
        is_own_measure = game.example.readout == "kl" and self.measure == "kl"
        require_prediction(game.example.reading("log_prob") if is_own_measure else game.example)
        clean = widen(model.run(target_logits(game.example))).log_softmax(dim=-1)

        def kl(log_p: Tensor) -> Tensor:
            return (clean.exp() * (clean - log_p)).sum(dim=-1).relu()

        def sharpness(log_p: Tensor) -> Tensor:
            own = game.example.log_probs(log_p)
            return own.exp() * (own[..., None] - log_p).sum(dim=-1)

        def read(logits: Tensor) -> Tensor:
            log_p = widen(logits).log_softmax(dim=-1)
            return kl(log_p) if self.measure == "kl" else sharpness(clean) - sharpness(log_p)

        return game.values(~torch.eye(len(game.players), dtype=torch.bool), read=read)


@dataclass(frozen=True, kw_only=True)
class Infill(Perturbation):
    """As `Perturbation`, with the sentence rewritten. The CAGE paper calls this ReAGent.

    `filler` names a masked language model, or is a function `(before, sentence, after) -> text`. It
    is called once for each sentence and shown no output after it, which could leak the answer. Its
    text is cut, or padded with `baseline`, to the sentence's number of tokens.
    """

    filler: str | Callable[[str, str, str], Any] = "FacebookAI/roberta-base"

    def drops(self, model: Model, game: TokenGame) -> Float[Tensor, "player target"]:
        assert game.fill is not None
        example, runs = game.example, game.units.runs
        for column in progress("filling", game.columns):
            first, stop = runs[column]
            positions = first + (~example.special[first:stop]).nonzero()[:, 0]
            if ids := self._rewritten(model, example, runs[column])[: len(positions)]:
                game.fill[positions[: len(ids)]] = model.embed_ids(torch.tensor(ids))
        return super().drops(model, game)

    def _rewritten(self, model: Model, example: Example, run: Span) -> list[int]:
        first, stop = run
        before, own, after = (
            _plain_text(example, *part) for part in ((0, first), run, (stop, example.n_prompt))
        )
        if isinstance(self.filler, str):
            text = masked_lm_fill(self.filler, before, own, after)
        elif not isinstance(text := self.filler(before, own, after), str):
            raise MechattrError(f"The filler must return text, not a {type(text).__name__}.")
        if text == own:  # Generated ids need not be those that their text would get.
            return example.tokens[first:stop][~example.special[first:stop]].tolist()
        context = dataclasses.replace(prompts.bare([0]), text=before)
        processor = model.processor
        return prompts.continuation(processor, context, text, "filling") if text.strip() else []


def _plain_text(example: Example, first: int, stop: int) -> str:
    """The characters of these tokens, with a line break where a template came between them."""
    pieces: list[str] = []
    cursor = example.offsets[first - 1][1] if first else 0
    for position in range(first, stop):
        end = example.offsets[position][1]
        if not example.special[position]:
            if pieces and example.special[position - 1]:
                pieces.append("\n")
            pieces.append(example.text[cursor:end])
        cursor = end
    return "".join(pieces)
