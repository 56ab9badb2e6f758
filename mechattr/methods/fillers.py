"""Rewriting a sentence with a masked language model."""

import torch

from mechattr.adapters.loading import load_masked_lm
from mechattr.support.errors import MechattrError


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
