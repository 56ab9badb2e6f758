"""The shortcuts inside one pass, each beside the capability that it needs.

`probes.py` tries each on the model. Padding is in `budget.py`, the cached prefix in `groups.py`,
and Grad-ELLM's single backward pass in `head_gradients.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.adapters.hooks import Hook
from mechattr.core.intervention import Capability
from mechattr.core.site import EMBED, UNEMBED_INPUT, hook_name
from mechattr.runtime.batch import Batch
from mechattr.runtime.view import View


@dataclass(frozen=True, repr=False)
class Shortcuts:
    """Those that a view takes, and for each of the others the reason why it does not."""

    available: tuple[str, ...]
    missing: Mapping[str, str]

    def __repr__(self) -> str:
        lines = [f"{name}: yes" for name in self.available]
        lines += [f"{name}: no, as {reason}" for name, reason in self.missing.items()]
        return "\n".join(lines)


def report(view: View) -> Shortcuts:
    shortcuts = [one for one in Capability if one not in (Capability.NEURONS, Capability.EDGES)]
    reasons = {one.value: view.why_not(one) for one in shortcuts}
    missing = {name: reason for name, reason in reasons.items() if reason is not None}
    return Shortcuts(tuple(name for name in reasons if name not in missing), missing)


def at_reads(x: Tensor, reads: Int[Tensor, "row read"]) -> Tensor:
    return x[torch.arange(len(x))[:, None], reads]


def unembed_only_reads(view: View, reads: Int[Tensor, "row read"]) -> list[Hook]:
    if not view.allows(Capability.UNEMBEDDING):
        return []
    return [Hook(UNEMBED_INPUT, lambda x: at_reads(x, reads), first=True)]


def last_mlp_only_at_reads(
    view: View, reads: Int[Tensor, "row read"], width: int, others: Sequence[Hook]
) -> list[Hook]:
    """Unless one of the `others` needs the last block beyond its attention."""
    block = f"blocks.{view.adapter.cfg.n_layers - 1}."
    inside = (hook.name for hook in others if hook.name.startswith(block))
    is_needed = any(".attn." not in name and "resid_pre" not in name for name in inside)
    if is_needed or reads.shape[1] >= width or not view.allows(Capability.LAST_MLP):
        return []
    if not view.is_causal:
        return [Hook(block + "hook_resid_mid", lambda x: x[:, :1])]
    # Each position takes the output of a read there, or else a row of zeros that is added last.
    count = reads.shape[1]
    slots = torch.full((len(reads), width), count)
    slots.scatter_(1, reads, torch.arange(count).expand_as(reads))

    def spread(x: Tensor) -> Tensor:
        return at_reads(torch.nn.functional.pad(x, (0, 0, 0, 1)), slots)

    return [
        Hook(block + view.adapter.mlp_input, lambda x: at_reads(x, reads)),
        Hook(block + "hook_mlp_out", spread),
    ]


def resume_at_layer(batch: Batch) -> list[Hook]:
    """Whoever set `first_layer` has asked for `Capability.LAYERS`."""
    if (residual := batch.residual) is None:
        return []
    return [Hook(hook_name("resid_pre", batch.first_layer), lambda x: residual.to(x), first=True)]


class Finished(BaseException):
    """Ends a pass whose later blocks nobody reads. No library's `except Exception` may take it."""


def finish_after(layer: int) -> Hook:
    """Layer -1 is the embedding."""

    def finish(_: Tensor) -> None:
        raise Finished

    name = EMBED if layer < 0 else hook_name("resid_post", layer)
    return Hook(name, finish, last=True, watches=True)
