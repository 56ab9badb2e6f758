"""The next token, as `generate` in `transformers` would choose it without beams."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.support.errors import MechattrError
from mechattr.support.numbers import sample, stream, widen
from mechattr.text.prompts import Processor


@dataclass(frozen=True)
class Sampling:
    """Greedy at a temperature of 0."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise MechattrError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not (self.top_k is None or (isinstance(self.top_k, int) and self.top_k >= 1)):
            raise MechattrError(f"top_k must be a whole number of 1 or more, not {self.top_k!r}.")
        if not (self.top_p is None or 0 < self.top_p <= 1):
            raise MechattrError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")
        if not self.temperature and (self.top_k or self.top_p):
            raise MechattrError("top_k and top_p are for sampling. Give a temperature above 0 too.")


GREEDY = Sampling()


class Chooser:
    """For prompts of one length, each with its own generator."""

    def __init__(
        self,
        processor: Processor,
        prompts: Int[Tensor, "batch pos"],
        sampling: Sampling = GREEDY,
        rngs: Sequence[torch.Generator] = (),
    ) -> None:
        self.sampling, self.rngs, self.n_prompt = sampling, rngs, prompts.shape[1]
        # An encoder-decoder's rules look at its answer alone.
        start = torch.tensor(processor.start).expand(len(prompts), -1)
        self.before = start if processor.has_encoder else prompts
        self.rules = list(_rules(processor, prompts, self.before.shape[1]))

    def scores(
        self, tokens: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch vocab"]
    ) -> Float[Tensor, "batch vocab"]:
        """The logits under the model's `generation_config`. `tokens` are all those so far."""
        if self.rules:
            seen = torch.cat([self.before, tokens[:, self.n_prompt :]], dim=1)
            logits = widen(logits).cpu()
            for rule in self.rules:
                logits = rule(seen, logits)
        return logits

    def __call__(
        self, tokens: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch vocab"]
    ) -> Int[Tensor, "batch"]:
        scores, own = self.scores(tokens, logits), self.sampling
        if not own.temperature:
            return scores.argmax(dim=1).cpu()
        scores = widen(scores).cpu()
        scores = (scores - scores.amax(dim=1, keepdim=True)) / own.temperature
        if own.top_k:
            scores = transformers.TopKLogitsWarper(own.top_k)(tokens, scores)
        if own.top_p:
            scores = transformers.TopPLogitsWarper(own.top_p)(tokens, scores)
        return sample(scores, 1.0, self.rngs)


class PairedChooser(Chooser):
    """A draw depends only on the row's seed, the sentence's number and the place in it.

    So two texts that differ in one sentence go on alike, as far as the model lets them.
    """

    def __init__(
        self,
        processor: Processor,
        prompts: Int[Tensor, "batch pos"],
        sampling: Sampling,
        seeds: Sequence[tuple[int, ...]],
    ) -> None:
        super().__init__(processor, prompts, sampling)
        self.seeds, self.places, self.seen = seeds, [(0, 0)] * len(seeds), self.n_prompt
        self.tokenizer = processor.tokenizer

    def __call__(
        self, tokens: Int[Tensor, "batch pos"], logits: Float[Tensor, "batch vocab"]
    ) -> Int[Tensor, "batch"]:
        for ids in tokens[:, self.seen :].T.tolist():
            self.places = [
                (sentence + 1, 0) if self._ends_a_sentence(id_) else (sentence, place + 1)
                for id_, (sentence, place) in zip(ids, self.places, strict=True)
            ]
        self.seen, pairs = tokens.shape[1], zip(self.seeds, self.places, strict=True)
        self.rngs = [stream("paired", *seed, *place) for seed, place in pairs]
        return super().__call__(tokens, logits)

    def _ends_a_sentence(self, id_: int) -> bool:
        """A rough rule, which changes only how closely the texts are paired."""
        return bool(self.tokenizer and re.search(r"[.!?。\n]", self.tokenizer.decode([id_])))


def _rules(processor: Processor, prompts: Tensor, n_before: int) -> Iterator[Any]:
    """In the order in which `transformers` applies them."""
    given, stops = processor.generation_settings, sorted(processor.stop_ids)
    if refused := given.keys() & {"guidance_scale", "watermarking_config", "stop_strings"}:
        raise MechattrError(
            f"This model's generation_config sets {min(refused)}, which is not followed here. "
            "Generate with transformers, and give that answer as the target."
        )
    if value := given.get("sequence_bias"):
        yield transformers.SequenceBiasLogitsProcessor(value)
    if value := given.get("encoder_repetition_penalty"):
        yield transformers.EncoderRepetitionPenaltyLogitsProcessor(float(value), prompts)
    if value := given.get("repetition_penalty"):
        yield transformers.RepetitionPenaltyLogitsProcessor(float(value))
    if value := given.get("no_repeat_ngram_size"):
        yield transformers.NoRepeatNGramLogitsProcessor(value)
    if value := given.get("encoder_no_repeat_ngram_size"):
        yield transformers.EncoderNoRepeatNGramLogitsProcessor(value, prompts)
    if value := given.get("bad_words_ids"):
        yield transformers.NoBadWordsLogitsProcessor(value, stops)
    # `min_length` and the rules below count a forced first token, which is in our start.
    n_given = 1 if processor.has_encoder else n_before
    if stops and (value := given.get("min_new_tokens")):
        yield transformers.MinLengthLogitsProcessor(n_given + value, stops)
    elif stops and (value := given.get("min_length")):
        yield transformers.MinLengthLogitsProcessor(value, stops)
    if (value := given.get("forced_bos_token_id")) is not None:
        yield transformers.ForcedBOSTokenLogitsProcessor(value)
    if stops and (value := given.get("exponential_decay_length_penalty")):
        yield transformers.ExponentialDecayLengthPenalty(value, stops, n_given)
    if value := given.get("suppress_tokens"):
        yield transformers.SuppressTokensLogitsProcessor(value)
    if value := given.get("begin_suppress_tokens"):
        yield transformers.SuppressTokensAtBeginLogitsProcessor(value, n_before)
