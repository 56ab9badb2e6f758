"""What stands in for a token that is absent."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen
from mechattr.text.prompts import as_ids

_ROLES = ("pad", "mask", "unk", "eos")
NEUTRAL = "space"
"""In a decoder, the filler that best told relevant sentences from others in the study."""
_Named = Literal["mean", "zero", "space", "neutral", "pad", "mask", "unk", "eos"]
Baseline = _Named | int | Callable[..., Any]
"""The mean or zero embedding, a token by role or id, or `(model, example) -> [pos, d_model]`."""
Removal = Baseline | Literal["delete"]
Choice = TypeVar("Choice")


def by_model(
    model: Model, choice: Choice | None, *, classifier: _Named, decoder: _Named
) -> Choice | _Named:
    """`choice`, or if that is None the default for this kind of model."""
    default = decoder if model.adapter.is_causal else classifier
    return default if choice is None else choice


def ends_a_text(model: Model, baseline: Baseline | None) -> bool:
    """Whether it is a decoder's mark between documents, which often serves as UNK and PAD too."""
    tokenizer = model.adapter.tokenizer
    if not model.adapter.is_causal or tokenizer is None:
        return False
    is_role = isinstance(baseline, str) and baseline in _ROLES
    token = getattr(tokenizer, f"{baseline}_token_id", None) if is_role else baseline
    if not isinstance(token, int):
        return False
    return token in (tokenizer.eos_token_id, tokenizer.get_added_vocab().get("<|endoftext|>"))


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
        own = model.adapter.embed(example.tokens)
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
    adapter = model.adapter
    if baseline == "neutral":
        baseline = NEUTRAL if adapter.is_causal else "mask"
    if baseline == "zero":
        return 0.0
    if baseline == "mean":
        chunks = torch.arange(adapter.cfg.d_vocab).split(4096)
        return sum(widen(adapter.embed(ids)).sum(0) for ids in chunks) / adapter.cfg.d_vocab
    if baseline == "space":
        baseline = _space(adapter.tokenizer)
    if isinstance(baseline, str):
        if baseline not in _ROLES:
            raise unknown("baseline", baseline, get_args(_Named))
        role, baseline = baseline, getattr(adapter.tokenizer, f"{baseline}_token_id", None)
        if baseline is None:
            raise MechattrError(
                f"This model has no {role} token. Set `baseline` to 'mean', 'zero' or a token id."
            )
    return adapter.embed(torch.tensor(as_ids(adapter, baseline, "baseline")))[0]


def _space(tokenizer: Any) -> int | str:
    """WordPiece has no token for a space, so padding stands in."""
    ids = [] if tokenizer is None else tokenizer.encode(" ", add_special_tokens=False)
    return ids[0] if ids else "pad"
