"""The number that is explained: a function of the logits, or the activation at a site."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, get_args

import pydantic
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.address import Address
from mechattr.support.errors import MechattrError, unknown

_LOGITS_AT_ONCE = 2**22
"""Beyond this many, allocating a copy of the logits takes longer than their softmax."""

RIVALS = 20

TokenReadout = Literal["logit", "log_prob", "probability", "log_odds", "rivals"]
NamedReadout = Literal[TokenReadout, "kl"]
Readout = NamedReadout | Callable[..., Any] | pydantic.InstanceOf[Address]


Head = Literal["softmax", "sigmoid", "value"]
"""What the outputs are: rival logits, a logit for each of several labels, or plain numbers."""


DEFAULT_READOUT: Final = "log_odds"
"""Of an example with no foil. `Example.usual_readout` has the whole rule."""


@dataclass(frozen=True)
class StoredReadout:
    """What a file says of a readout function, which it cannot hold."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, logits: Tensor) -> Tensor:
        raise self.refusal()

    def refusal(self) -> MechattrError:
        return MechattrError(
            f"This example's readout is the function {self.name!r}, and a file holds only its "
            "name. Give the function again, as in "
            "`attribution.example = attribution.example.reading(fn)`."
        )


@dataclass(frozen=True)
class AnyOf:
    members: tuple[Any, ...]


def any_of(members: Iterable[str | int]) -> AnyOf:
    """A target or foil that is a set of tokens or classes, whose probabilities are added.

    Each member is one token's text or id. The set's "logit" is the log-sum-exp of its members'.
    """
    listed = members.tolist() if hasattr(members, "tolist") else members
    if isinstance(listed, str | bytes) or not isinstance(listed, Iterable):
        raise MechattrError("ma.any_of takes a list, as in ma.any_of([' he', ' she']).")
    # A Python set has no order that lasts from one process to the next.
    ordered = tuple(sorted(listed, key=str) if isinstance(listed, set | frozenset) else listed)
    if not ordered:
        raise MechattrError("ma.any_of got no members. Give at least one token or class.")
    return AnyOf(ordered)


def check_readout(readout: object) -> None:
    if not (callable(readout) or isinstance(readout, Address) or readout in get_args(NamedReadout)):
        others = ["a function of the logits", "a site"]
        raise unknown("readout", readout, [*get_args(NamedReadout), *others])


def readout_name(readout: Readout) -> str:
    if isinstance(readout, str):
        return readout
    if isinstance(readout, Address):
        return readout.label
    return getattr(readout, "__name__", type(readout).__name__)


def reads_tokens(readout: Readout) -> bool:
    """Whether it reads the target's own token, and not the whole prediction."""
    return isinstance(readout, str) and readout != "kl"


def as_rivals(logits: Float[Tensor, "*batch"], head: Head) -> Float[Tensor, "*batch 2"]:
    """Outputs that stand alone, each as the logits of its label and of that label's absence."""
    if head == "value":
        raise MechattrError(
            "This model's output is a plain number, and has no probability. Use readout='logit', "
            "with a method or metric that follows the readout."
        )
    return torch.stack([logits, torch.zeros_like(logits)], dim=-1)


def is_large(logits: Sequence[Tensor]) -> bool:
    return sum(x.numel() for x in logits if x.is_cpu) > _LOGITS_AT_ONCE


def of_tokens(
    logits: Float[Tensor, "*batch target vocab"],
    sets: Sequence[Sequence[int]],
    readout: Readout,
    head: Head = "softmax",
) -> Float[Tensor, "*batch target"]:
    """The readout of one set of ids for each target. Most sets hold a single id."""
    if head != "softmax":
        own = of_tokens(logits, sets, "logit")
        if readout in ("logit", "log_odds", "rivals"):
            return own
        return of_tokens(as_rivals(own, head), [[0]] * len(sets), readout)
    if logits.ndim > 2 and is_large([logits]) and readout != "logit":
        return torch.stack([of_tokens(one, sets, readout) for one in logits])
    values = logits if readout in ("logit", "log_odds") else logits.log_softmax(-1)
    if all(len(ids) == 1 for ids in sets):
        own = values[..., list(range(len(sets))), [ids[0] for ids in sets]]
    else:
        totals = [values[..., row, list(ids)].logsumexp(-1) for row, ids in enumerate(sets)]
        own = torch.stack(totals, dim=-1)
    if readout == "probability":
        return own.exp()
    if readout == "log_odds":
        # From the logits, since 1 - p rounds to 0 for a confident answer.
        return own - logits.masked_fill(membership(sets, logits), -math.inf).logsumexp(-1)
    return own


def rivals_of(
    clean: Float[Tensor, "target vocab"], sets: Sequence[Sequence[int]]
) -> Int[Tensor, "target rival"]:
    """Each target's likeliest other answers, the likeliest first."""
    count = min(RIVALS, clean.shape[1] - max(map(len, sets)))
    return clean.masked_fill(membership(sets, clean), -math.inf).topk(count).indices


def over_rivals(
    logits: Float[Tensor, "*batch target vocab"],
    sets: Sequence[Sequence[int]],
    clean: Float[Tensor, "target vocab"],
) -> Float[Tensor, "*batch target"]:
    """log p(target), less the mean log p of the rivals that it had in the clean run.

    A broken sentence lowers the rivals too, while losing the cause lowers the target alone.
    """
    rivals = rivals_of(clean.detach(), sets).to(logits.device)
    theirs = logits[..., torch.arange(len(sets))[:, None], rivals]
    return of_tokens(logits, sets, "logit") - theirs.mean(dim=-1)


def membership(
    sets: Sequence[Sequence[int]], logits: Float[Tensor, "*batch target vocab"]
) -> Bool[Tensor, "target vocab"]:
    is_member = logits.new_zeros(logits.shape[-2:], dtype=torch.bool)
    rows = [row for row, ids in enumerate(sets) for _ in ids]
    is_member[rows, [id_ for ids in sets for id_ in ids]] = True
    return is_member


def negative_kl(
    logits: Float[Tensor, "*batch target vocab"],
    clean: Float[Tensor, "target vocab"],
    head: Head = "softmax",
) -> Float[Tensor, "*batch target"]:
    """-KL(clean ‖ this run). Like every readout, it falls when the prediction is damaged."""
    if head != "softmax":
        logits, clean = as_rivals(logits, head), as_rivals(clean, head)
    log_p = clean.to(logits).log_softmax(-1)
    each = (log_p.exp() * (logits.log_softmax(-1) - log_p)).sum(-1)
    return each if head == "softmax" else each.sum(-1)


def of_function(
    logits: Float[Tensor, "*batch target vocab"], fn: Callable[..., Any]
) -> Float[Tensor, "*batch target"]:
    """The user's function sees a copy of the logits, as one [row, vocab] matrix."""
    rows = logits.reshape(-1, logits.shape[-1]).clone()
    values = fn(rows)
    if not isinstance(values, Tensor) or values.shape != rows.shape[:1]:
        got = list(values.shape) if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise MechattrError(
            f"The readout {readout_name(fn)} gave {got} for logits of shape {list(rows.shape)}. It "
            "must give a tensor with one number for each row, as `logits[..., 7]` does."
        )
    return values.to(logits.dtype).reshape(logits.shape[:-1])
