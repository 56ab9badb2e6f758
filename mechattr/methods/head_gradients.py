"""Each target's gradient at its own position's head outputs, in one backward pass.

In a causal model the path from z_t to the target read at t never leaves position t. So if no
gradient may cross positions, the gradient of the *sum* of all targets at z_t is that of target t
alone. Only attention crosses positions: cut its keys and values, then give each position back its
own. The prompt before the first position read needs no gradient at all, and is a cached prefix.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.backend import Hook
from mechattr.core.engine import Engine
from mechattr.core.example import Example
from mechattr.core.gradients import Taps, differentiable, pull_back, trace
from mechattr.core.site import hook_name
from mechattr.support.numerics import widen


class Heads(NamedTuple):
    """What one layer's heads hold at the positions read, with the gradient at their output."""

    layer: int
    q: Float[Tensor, "target head d_head"]
    k: Float[Tensor, "pos kv_head d_head"]
    v: Float[Tensor, "pos kv_head d_head"]
    gradient: Float[Tensor, "target ..."]
    pattern: Float[Tensor, "target head pos"] | None


class Rules(NamedTuple):
    """Hooks, and a context for the forward pass, that change only the backward pass."""

    hooks: Sequence[Hook] = ()
    context: Any = contextlib.nullcontext()


def head_gradients(
    engine: Engine, example: Example, points: Mapping[int, str], patterns: bool, rules: Rules
) -> Iterator[Heads]:
    """`points` names, for each layer, the hook point at which to take the gradient."""
    seen: dict[tuple[str, int], list[Tensor]] = defaultdict(list)

    def watch(kind: str, layer: int) -> Hook:
        return Hook(
            hook_name(kind, layer), lambda x: seen[kind, layer].append(x[0].detach()), watches=True
        )

    keys_and_values = [watch(kind, layer) for kind in "kv" for layer in points]
    queries = [watch("q", layer) for layer in points]
    read = example.read_positions
    start = int(read[0]) if engine.shortcuts else 0
    attention: dict[int, Tensor] = {}

    def watch_pattern(layer: int) -> Hook:
        def keep(pattern: Tensor) -> None:
            attention[layer] = widen(pattern.detach()[0, :, read - start].transpose(0, 1))

        return Hook(hook_name("pattern", layer), keep, watches=True)

    if patterns:
        queries += map(watch_pattern, points)
    hooks = [*rules.hooks, *keys_and_values, *queries]
    if engine.shortcuts:
        prefix = engine.prefix(example, start, keys_and_values)
        gradients = _one_pass(engine, example, points, hooks, rules.context, prefix)
    else:
        gradients = _pass_per_target(engine, example, points, hooks, rules.context)
    for layer, w in zip(points, gradients, strict=True):
        q, k, v = (widen(torch.cat(seen.pop((kind, layer)))) for kind in "qkv")
        yield Heads(layer, q[read - start], k, v, w.to(q.device), attention.pop(layer, None))


def _pass_per_target(
    engine: Engine, example: Example, points: Mapping[int, str], hooks: list[Hook], rules: Any
) -> list[Tensor]:
    def at_own_position(gradients: dict[str, Tensor], targets: slice) -> Tensor:
        read = example.read_positions[targets]
        return torch.stack(
            [g[torch.arange(len(read)), 0, read].cpu() for g in gradients.values()], 1
        )

    run = trace(engine, example, list(points.values()), hooks, rules=rules)
    return list(run.of_each(at_own_position).unbind(dim=1))


def _one_pass(
    engine: Engine,
    example: Example,
    points: Mapping[int, str],
    hooks: list[Hook],
    rules: Any,
    prefix: Any,
) -> list[Tensor]:
    read, taps = example.read_positions, Taps()
    start = int(read[0])
    hooks = hooks + [hook for layer in points for hook in _stay_in_position(layer, start)]
    hooks += map(taps.hook, points.values())
    with differentiable():
        tokens = example.tokens[None, start:-1].clone()
        with rules:
            logits = engine.run([example], tokens, read[None].clone(), hooks, prefix, start)
        values = example.read(logits)
        tapped = [taps.found[name] for name in points.values()]
        gradients = pull_back(values, tapped, torch.ones_like(values))
    engine.backend.usage.backward += 1
    return [gradient[0] for gradient in gradients]


def _stay_in_position(layer: int, start: int) -> list[Hook]:
    held: dict[str, Tensor] = {}

    def cut_keys(k: Tensor) -> Tensor:
        held.update(k=k, cut=k.detach().requires_grad_())
        return held["cut"]

    def cut_values(v: Tensor) -> Tensor:
        held.update(v=v)
        return v.detach()

    def own_key(scores: Tensor) -> Tensor:
        return _OwnKey.apply(scores, held["k"], held["cut"], start)

    def own_weight(pattern: Tensor) -> None:
        held.update(weight=pattern.detach().diagonal(start, -2, -1).transpose(1, 2)[..., None])

    def own_value(z: Tensor) -> Tensor:
        v = held["v"].repeat_interleave(z.shape[2] // held["v"].shape[2], dim=2)
        return z + (held["weight"] * (v - v.detach())).to(z.dtype)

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
