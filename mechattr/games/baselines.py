"""What stands in for a token that is absent."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.model import Model
from mechattr.core.prompts import as_ids
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen

_ROLES = ("pad", "mask", "unk", "eos")
NEUTRAL = "space"
"""In a decoder, the filler that best told relevant sentences from others in the study."""
_Named = Literal["mean", "zero", "space", "neutral", "pad", "mask", "unk", "eos"]
Baseline = _Named | int | Callable[..., Any]
"""The mean or zero embedding, a token by role or id, or `(model, example) -> [pos, d_model]`."""
Removal = Baseline | Literal["delete"]


def by_model(model: Model, choice: Any, *, classifier: str, decoder: str) -> Any:
    """`choice`, or if that is None the default for this kind of model."""
    default = classifier if model.engine.backend.is_classifier else decoder
    return default if choice is None else choice


def embeddings(
    model: Model, example: Example, baseline: Any, special: bool = False
) -> Float[Tensor, "pos d_model"]:
    """The baseline at each position. Unless `special`, BOS and the template keep their own."""
    own = model.engine.backend.embed(example.tokens)
    vectors = torch.as_tensor(_vectors(model, example, baseline)).detach().to(own)
    if vectors.shape not in ((), own.shape[1:], own.shape):
        raise MechattrError(
            f"The baseline has shape {list(vectors.shape)}; it must be {list(own.shape[1:])} or "
            f"{list(own.shape)}."
        )
    return torch.where((example.special & (not special))[:, None].to(own.device), own, vectors)


def _vectors(model: Model, example: Example, baseline: Any) -> Any:
    backend = model.engine.backend
    if callable(baseline):
        return baseline(model, example)
    if baseline == "neutral":
        baseline = "mask" if backend.is_classifier else NEUTRAL
    if baseline == "zero":
        return 0.0
    if baseline == "mean":
        chunks = torch.arange(backend.cfg.d_vocab).split(4096)
        return sum(widen(backend.embed(ids)).sum(0) for ids in chunks) / backend.cfg.d_vocab
    if baseline == "space":
        baseline = _space(backend.tokenizer)
    if isinstance(baseline, str):
        if baseline not in _ROLES:
            raise unknown("baseline", baseline, get_args(_Named))
        role, baseline = baseline, getattr(backend.tokenizer, f"{baseline}_token_id", None)
        if baseline is None:
            raise MechattrError(
                f"This model has no {role} token. Set `baseline` to 'mean', 'zero' or a token id."
            )
    return backend.embed(torch.tensor(as_ids(backend, baseline, "baseline")))[0]


def _space(tokenizer: Any) -> int | str:
    """WordPiece has no token for a space, so padding stands in."""
    ids = [] if tokenizer is None else tokenizer.encode(" ", add_special_tokens=False)
    return ids[0] if ids else "pad"
