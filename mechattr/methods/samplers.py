"""Where ReAGent's replacement tokens come from."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechattr.adapters.loading import load_masked_lm
from mechattr.core.example import Example
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.settings import Settings
from mechattr.text.prompts import special_ids


def uniform_tokens(
    model: Model, example: Example, replaced: Bool[Tensor, "batch pos"], rng: torch.Generator
) -> Int[Tensor, "batch pos"]:
    """Any token that is not special, each as likely as the others."""
    processor = model.processor
    # The embedding may have spare rows that no token uses.
    allowed = torch.ones(len(processor.tokenizer or range(processor.cfg.d_vocab)), dtype=torch.bool)
    allowed[sorted(special_ids(processor))] = False
    ids = allowed[: processor.cfg.d_vocab].nonzero()[:, 0]
    return ids[torch.randint(len(ids), replaced.shape, generator=rng)]


@dataclass(frozen=True)
class MaskedLM(Settings):
    """Replacements sampled from a masked language model, as in the ReAGent paper.

    It sees the user's text with the replaced tokens masked, and no further than the last of them
    into the output. It chooses among its words that are one token for the explained model too, so
    the length never changes; a word's leading space is kept.
    """

    name: str = "FacebookAI/roberta-base"

    def __call__(
        self,
        model: Model,
        example: Example,
        replaced: Bool[Tensor, "batch pos"],
        rng: torch.Generator,
    ) -> Int[Tensor, "batch pos"]:
        filler, tokenizer = load_masked_lm(self.name)
        theirs = model.processor.tokenizer
        if theirs is None:
            raise MechattrError("MaskedLM needs the explained model to have a tokenizer.")
        ids = example.tokens.repeat(len(replaced), 1)
        for row, mask in zip(ids, replaced, strict=True):
            positions = mask.nonzero()[:, 0].tolist()
            if not positions:
                continue
            inputs = tokenizer(
                _masked_text(example, positions, tokenizer.mask_token),
                return_tensors="pt",
                verbose=False,
            )
            limit = min(tokenizer.model_max_length, filler.config.max_position_embeddings)
            if (length := inputs["input_ids"].shape[1]) > limit:
                raise MechattrError(
                    f"The text has {length} tokens for {self.name}, which takes {limit}. Use a "
                    "longer masked model, or the default sampler."
                )
            with torch.no_grad():
                logits = filler(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]
            for position, scores in zip(positions, logits, strict=True):
                own, shared = _shared_words(
                    tokenizer, theirs, example.labels[position][:1].isspace()
                )
                row[position] = shared[torch.multinomial(scores[own].softmax(-1), 1, generator=rng)]
        return ids


def _masked_text(example: Example, positions: list[int], mask: str) -> str:
    pieces, cursor = [], 0
    for position in range(max(example.n_prompt, positions[-1] + 1)):
        start, end = example.offsets[position]
        piece = example.text[max(start, cursor) : end]
        if position in positions:
            pieces.append(f" {mask}" if piece[:1].isspace() else mask)
        elif not example.special[position]:
            pieces.append(piece.replace(mask, ""))
        cursor = max(cursor, end)
    return "".join(pieces)


@functools.lru_cache(maxsize=4)
def _shared_words(filler: Any, explained: Any, spaced: bool) -> tuple[Tensor, Tensor]:
    """The ids, in both vocabularies, of the filler's entries that are one token in the other."""
    skipped = set(filler.all_special_ids)
    own = [id_ for id_ in range(len(filler)) if id_ not in skipped]
    words = [text.strip() for text in filler.batch_decode([[id_] for id_ in own])]
    if spaced:
        words = [f" {word}" for word in words]
    encoded = explained(words, add_special_tokens=False)["input_ids"]
    marks = set(explained.all_special_ids)
    pairs = [
        (id_, ids[0])
        for id_, word, ids in zip(own, words, encoded, strict=True)
        if word and "\ufffd" not in word and len(ids) == 1 and ids[0] not in marks
    ]
    if not pairs:
        raise MechattrError("The masked model shares no token with this model. Choose another.")
    return torch.tensor(pairs).unbind(dim=1)  # type: ignore[return-value]
