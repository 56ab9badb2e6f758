"""Methods that remove or rewrite whole sentences.

Perturbation, CLP and Infill are the base methods of CAGE (arXiv 2512.15663), and overwrite one at a
time. ARC-JSD (Li et al., arXiv 2505.16415) deletes one at a time, and ContextCite (Cohen-Wang et
al., arXiv 2409.00729) random sets of them.
"""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.adapters.loading import load_masked_lm
from mechattr.core.example import Example, Span, require_prediction
from mechattr.core.results import Attribution
from mechattr.core.sweeps import target_logits
from mechattr.core.units import Grouping, Units, group, output_rows, output_units, sentences
from mechattr.games.game import leave_one_out
from mechattr.games.tokens import NEUTRAL, Baseline, Removal, TokenGame, likelihood, source_units
from mechattr.methods.base import method
from mechattr.methods.perturbation import Players
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import require_few_masks, stream, widen
from mechattr.support.settings import Settings, describe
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


def masked_lm_fill(name: str, before: str, sentence: str, after: str) -> str:
    """Mask every token of the sentence, and take the top word at each in one pass.

    The model sees as much of the text on either side as it can hold, the nearest first.
    """
    filler, tokenizer = load_masked_lm(name)
    if not (words := sentence.strip()):
        return sentence
    lead, _, trail = sentence.partition(words)
    left, own, right = tokenizer(
        [before, lead + words, trail + after],
        add_special_tokens=False,
        split_special_tokens=True,
        verbose=False,
    )["input_ids"]
    limit = min(tokenizer.model_max_length, filler.config.max_position_embeddings - 2) - 2
    if (room := limit - len(own)) < 0:
        raise MechattrError(
            f"A sentence has {len(own)} tokens, and {name} takes {limit}. Use smaller units, or a "
            "longer masked model."
        )
    right = right[: max(room // 2, room - len(left))]
    left = left[max(0, len(left) - (room - len(right))) :]
    opening, *_, closing = tokenizer("")["input_ids"]
    ids = torch.tensor([[opening, *left, *[tokenizer.mask_token_id] * len(own), *right, closing]])
    with torch.no_grad():
        logits = filler(ids).logits[0, 1 + len(left) :][: len(own), : len(tokenizer)]
    logits[:, tokenizer.all_special_ids] = -torch.inf
    return lead + tokenizer.decode(logits.argmax(dim=-1)).strip() + trail


@dataclass(frozen=True, kw_only=True)
class ARCJSD(Settings):
    """The Jensen-Shannon divergence of each prediction, with and without a sentence of the prompt.

    It takes a pass for each sentence, and is never negative. `context` is as in `ContextCite`.
    """

    units: Players = sentences
    context: str | None = None
    baseline: Removal = "delete"

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        require_prediction(example)
        example = example.reading("log_prob")
        units = group(example, self.units)
        playing = source_units(example, units, self.context)
        game = TokenGame.of(model, example, units, playing, self.baseline)
        clean = widen(model.run(target_logits(example))).softmax(dim=-1)

        def divergence(logits: Tensor) -> Tensor:
            other, entropy = widen(logits).softmax(dim=-1), torch.special.entr
            gaps = entropy((clean + other) / 2) - (entropy(clean) + entropy(other)) / 2
            return gaps.sum(dim=-1).relu()

        masks = ~torch.eye(len(game.players), dtype=torch.bool)
        return game.attribution(game.values(masks, read=divergence).T)


@dataclass(frozen=True, kw_only=True)
class ContextCite(Settings):
    """The weights of a sparse linear fit, from which sentences are kept to an output's log-odds.

    Each of `ablations` masks keeps a sentence with probability 0.5 and deletes the rest. All serve
    every sentence of the output, which itself always stays. `context`, a span's name or a piece of
    the prompt, keeps the query out of it; by default it is the span named "context", if any. If the
    example has a foil, or reads "kl" or a function, the fit is to that instead of the log-odds.
    """

    units: Players = sentences
    context: str | None = None
    ablations: Annotated[int, pydantic.Field(ge=2)] = 64
    alpha: Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] = 0.01
    baseline: Removal = "delete"
    seed: int = 0

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        units = group(example, self.units)
        playing = source_units(example, units, self.context)
        require_few_masks(self.ablations, len(example.tokens), "ablations")
        rng = stream("context-cite", self.seed)
        masks = torch.rand(self.ablations, int(playing.sum()), generator=rng) < 0.5
        asked = example.reading_log_prob()
        samples = {
            "sources": playing.nonzero()[:, 0].tolist(),
            "masks": masks.int().tolist(),
            "less_foil": example.has_foil,
            "log_probs": likelihood(model, asked, units, playing, self.baseline)(masks).tolist(),
        }
        return self._fitted(example, units, output_units(example, units), samples)

    def refit(self, attribution: Attribution, rows: Grouping) -> Attribution:
        """Cite other parts of the output, such as `{"claim": "in 1889"}`, with no new pass."""
        if "log_probs" not in attribution.checks:
            raise MechattrError("Only an attribution from ContextCite can be refitted.")
        example = attribution.example
        units, wanted = group(example, self.units), output_rows(example, rows)
        if units.cuts != attribution.columns.cuts:
            raise MechattrError("Refit the attribution as it was made, with the same `units`.")
        result = self._fitted(example, units, wanted, attribution.checks)
        result.origin, result.settings = attribution.origin, attribution.settings
        return result

    def _fitted(
        self, example: Example, units: Units, rows: Units, samples: dict[str, Any]
    ) -> Attribution:
        from sklearn.exceptions import ConvergenceWarning  # It is slow to import.

        masks = torch.tensor(samples["masks"]).bool()
        log_probs = torch.tensor(samples["log_probs"], dtype=torch.float64)
        scores = torch.zeros(len(rows), len(units))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ConvergenceWarning)
            for row, (first, stop) in zip(scores, rows.runs, strict=True):
                as_odds = example.reading_log_prob().readout == "log_prob"
                as_odds &= not samples.get("less_foil")  # A contrast is the log of odds already.
                span = log_probs[:, first:stop]
                row[samples["sources"]] = weights(masks, span, self.alpha, as_odds).float()
        flags = []
        if any(warning.category is ConvergenceWarning for warning in caught):
            flags.append("the fit did not converge; raise `alpha` or `ablations`")
        return Attribution(
            example,
            scores,
            columns=units,
            rows=rows,
            method=describe(self),
            checks=samples,
            flags=flags,
        )


def log_odds(log_probs: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    log_probs = log_probs.clamp(max=-1e-12)
    return log_probs - (-log_probs.expm1()).log()


def weights(
    masks: Bool[Tensor, "mask source"],
    values: Float[Tensor, "mask target"],
    alpha: float,
    as_odds: bool = True,
) -> Float[Tensor, "source"]:
    """LASSO on standardised masks, for the whole span's value divided by its length.

    With `as_odds` the values are log-probabilities, and the span's value is its log-odds.
    """
    from sklearn.linear_model import Lasso
    from sklearn.preprocessing import StandardScaler

    total, length = values.sum(dim=1), values.shape[1]
    if as_odds:
        total = log_odds(total)
    scaler = StandardScaler()
    fit = Lasso(alpha, random_state=0)  # Unseeded, it would move numpy's global state.
    fit.fit(scaler.fit_transform(masks.double().numpy()), total.numpy() / length)
    return torch.from_numpy(fit.coef_ * length / scaler.scale_)
