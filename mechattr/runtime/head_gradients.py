"""Each target's gradient at its own position's head outputs, in one backward pass.

In a causal model the path from z_t to the target read at t never leaves position t. So if no
gradient may cross positions, the gradient of the *sum* of all targets at z_t is that of target t
alone. Only attention crosses positions: cut its keys and values, then give each position back its
own. The prompt before the first position read needs no gradient at all, and is a cached prefix.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.adapters.adapter import Hook, Undo
from mechattr.core.edits import Capability
from mechattr.core.example import Example
from mechattr.core.site import hook_name
from mechattr.runtime import passes
from mechattr.runtime.gradients import NO_RULES, Rules, Taps, trace
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.passes import at_reads
from mechattr.runtime.state import ModelState
from mechattr.support.numbers import differentiable, finite, pull_back, widen


class Heads(NamedTuple):
    """What one layer's heads hold at the positions read, with the gradient at their output."""

    q: Float[Tensor, "target head d_head"]
    k: Float[Tensor, "pos kv_head d_head"]
    v: Float[Tensor, "pos kv_head d_head"]
    gradient: Float[Tensor, "target ..."]
    pattern: Float[Tensor, "target head pos"] | None


def head_gradients(
    model: ModelState,
    examples: Sequence[Example],
    points: Mapping[int, str],
    patterns: bool,
    rules: Rules | None,
) -> Iterator[tuple[int, list[Heads]]]:
    """Each layer, with the heads of every example of one batch. None may have a whole foil.

    `points` names, for each layer, the hook point at which to take the gradient.
    """
    rules = rules or NO_RULES
    reads_sites = any(example.readout_site for example in examples)
    in_one_pass = model.allows(Capability.ONE_BACKWARD) and not reads_sites
    parts = [Part(e, model.stop(e), e.read_positions.tolist()) for e in examples]
    has_prefix = in_one_pass and model.allows(Capability.PREFIX)
    offset = min(example.n_prompt for example in examples) - 1 if has_prefix else 0
    reads = Batch(parts, offset).reads()
    assert reads is not None
    seen: dict[tuple[str, int], list[Tensor]] = defaultdict(list)

    def watch(kind: str, layer: int) -> Hook:
        def keep(x: Tensor) -> None:
            x = x.detach().transpose(1, 2) if kind == "pattern" else x.detach()
            seen[kind, layer].append(x if kind in ("k", "v") else at_reads(x, reads))

        return Hook(hook_name(model.layout.attending(kind), layer), keep, watches=True)

    keys_and_values = [watch(kind, layer) for kind in ("k", "v") for layer in points]
    kinds = ("q", "pattern") if patterns else ("q",)
    watchers = [*keys_and_values, *(watch(kind, layer) for kind in kinds for layer in points)]
    watched = rules._replace(hooks=[*rules.hooks, *watchers])
    if in_one_pass:
        prefix = passes.prefix(model, examples, offset, keys_and_values)
        found = _one_pass(model, Batch(parts, offset, prefix), points, watched)
        gradients = [at_reads(gradient, reads) for gradient in found]
    else:
        gradients = _pass_per_target(model, examples, reads, points, watched)
    for layer, w in zip(points, gradients, strict=True):
        q, k, v = (widen(torch.cat(seen.pop((kind, layer)), dim=1)) for kind in ("q", "k", "v"))
        pattern = widen(seen.pop(("pattern", layer))[0]) if patterns else None
        w, heads = w.to(q.device), []
        for row, part in enumerate(parts):
            targets, keys = slice(len(part.example.targets)), slice(part.stop)
            own = None if pattern is None else pattern[row, targets, :, keys]
            heads.append(Heads(q[row, targets], k[row, keys], v[row, keys], w[row, targets], own))
        yield layer, heads


def _pass_per_target(
    model: ModelState,
    examples: Sequence[Example],
    reads: Tensor,
    points: Mapping[int, str],
    rules: Rules,
) -> list[Tensor]:
    """Each layer's [example, target, ...]."""

    def at_own_position(gradients: dict[str, Tensor], targets: slice) -> Tensor:
        read = reads[:, targets].T
        index = torch.arange(len(read))[:, None], torch.arange(len(examples)), read
        return torch.stack([gradient[index].cpu() for gradient in gradients.values()], dim=1)

    run = trace(model, examples, list(points.values()), rules=rules)
    return list(run.of_each(at_own_position).movedim(0, 2))


def _one_pass(
    model: ModelState, batch: Batch, points: Mapping[int, str], rules: Rules
) -> list[Tensor]:
    """Each layer's [example, pos, ...]."""
    model = model.without(Capability.CHECKPOINTS)  # The cuts go back through their own block.
    taps = Taps()
    cuts = [hook for layer in points for hook in _stay_in_position(layer, batch.offset)]
    hooks = [*rules.hooks, *cuts, *map(taps.hook, points.values())]
    with differentiable(), model.adapter.lock, Undo() as undo, undo:
        model.adapter.freeze(undo)
        logits = batch.split(passes.run(model, batch, hooks, rules=rules.context))
        pairs = zip(batch.parts, logits, strict=True)
        values = finite(torch.cat([part.example.read(own)[0] for part, own in pairs]))
        tapped = [taps.found[name] for name in points.values()]
        gradients = pull_back(values, tapped, torch.ones_like(values))
    for part in batch.parts:
        model.usage.add("backward", part.example, 1, part.stop - batch.offset)
    return gradients


def _stay_in_position(layer: int, start: int) -> list[Hook]:
    kept: dict[str, Tensor] = {}

    def cut_keys(k: Tensor) -> Tensor:
        kept.update(k=k, cut=k.detach().requires_grad_())
        return kept["cut"]

    def cut_values(v: Tensor) -> Tensor:
        kept.update(v=v)
        return v.detach()

    def own_key(scores: Tensor) -> Tensor:
        return _OwnKey.apply(scores, kept["k"], kept["cut"], start)

    def own_weight(pattern: Tensor) -> None:
        kept.update(weight=pattern.detach().diagonal(start, -2, -1).transpose(1, 2)[..., None])

    def own_value(z: Tensor) -> Tensor:
        v = kept["v"].repeat_interleave(z.shape[2] // kept["v"].shape[2], dim=2)
        return z + (kept["weight"] * (v - v.detach())).to(z.dtype)

    return [
        Hook(hook_name("k", layer), cut_keys),
        Hook(hook_name("v", layer), cut_values),
        Hook(hook_name("attn_scores", layer), own_key, first=True),
        Hook(hook_name("pattern", layer), own_weight),
        Hook(hook_name("z", layer), own_value, first=True),
    ]


class _OwnKey(torch.autograd.Function):
    """Sends the gradient of each query's score on its own key, and no other, to the live keys.

    It goes back through the model's own graph from the scores to the cut keys, so rotary, QK-norm
    and soft caps need no formula here.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, live: Tensor, cut: Tensor, start: int) -> Tensor:
        ctx.graph = scores, cut, start
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        scores, cut, start = ctx.graph
        diagonal = gradient.triu(start).tril(start)
        return gradient, pull_back(scores, [cut], diagonal)[0].to(cut.dtype), None, None
