"""What stands in for a token that is absent."""

from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen
from mechattr.text.prompts import as_ids

_ROLES = ("pad", "mask", "unk", "eos")
NEUTRAL: Final = "neutral"
"""Every method's and metric's default: a space in a decoder, and [MASK] in an encoder."""
_Named = Literal["mean", "zero", "space", "neutral", "pad", "mask", "unk", "eos"]
Baseline = _Named | int | Callable[..., Any]
"""The mean or zero embedding, a token by role or id, or `(model, example) -> [pos, d_model]`."""
Removal = Baseline | Literal["delete"]


def embeddings(
    model: Model, example: Example, baseline: Baseline, special: bool = False
) -> Float[Tensor, "pos d_model"]:
    """The baseline at each position. Unless `special`, BOS and the template keep their own."""
    return embeddings_of_each(model, [example], baseline, special)[0]


def embeddings_of_each(
    model: Model, examples: Sequence[Example], baseline: Baseline, special: bool = False
) -> list[Tensor]:
    shared = None if callable(baseline) else _vector(model, baseline)
    found = []
    for example in examples:
        own = model.embed_ids(example.tokens)
        given = baseline(model, example) if callable(baseline) else shared
        vectors = torch.as_tensor(given).detach().to(own)
        if vectors.shape not in ((), own.shape[1:], own.shape):
            raise MechattrError(
                f"The baseline has shape {list(vectors.shape)}; it must be "
                f"{list(own.shape[1:])} or {list(own.shape)}."
            )
        stays = torch.zeros_like(example.special) if special else example.special
        found.append(torch.where(stays[:, None].to(own.device), own, vectors))
    return found


def _vector(model: Model, baseline: Any) -> Tensor | float:
    processor = model.processor
    if baseline == NEUTRAL:
        baseline = _neutral(model)
    if baseline == "zero":
        return 0.0
    if baseline == "mean":
        chunks = torch.arange(processor.cfg.d_vocab).split(4096)
        return sum(widen(model.embed_ids(ids)).sum(0) for ids in chunks) / processor.cfg.d_vocab
    if baseline == "space":
        baseline = _space(processor.tokenizer)
    if isinstance(baseline, str):
        if baseline not in _ROLES:
            raise unknown("baseline", baseline, get_args(_Named))
        role, baseline = baseline, getattr(processor.tokenizer, f"{baseline}_token_id", None)
        if baseline is None:
            raise MechattrError(
                f"This model has no {role} token. Set `baseline` to 'mean', 'zero' or a token id."
            )
    return model.embed_ids(torch.tensor(as_ids(processor, baseline, "baseline")))[0]


def blank_token(model: Model) -> int:
    """The neutral token, for a changed prompt that must be spelled out, as the mean cannot be."""
    tokenizer = model.processor.tokenizer
    others = (getattr(tokenizer, f"{role}_token_id", None) for role in ("unk", "pad"))
    return next(id_ for id_ in (_neutral(model), *others, 0) if isinstance(id_, int))


def _neutral(model: Model) -> int | str:
    """The mean embedding stands in where the tokenizer has no such token."""
    tokenizer = model.processor.tokenizer
    token = _space(tokenizer) if model.is_causal else getattr(tokenizer, "mask_token_id", None)
    return token if isinstance(token, int) else "mean"


def _space(tokenizer: Any) -> int | str:
    """WordPiece has no token for a space, so padding stands in."""
    ids = [] if tokenizer is None else tokenizer.encode(" ", add_special_tokens=False)
    return ids[0] if ids else "pad"
