"""Each target's gradient at its own position's head outputs, in one backward pass.

In a causal model the path from z_t to the target read at t never leaves position t. So if no
gradient may cross positions, the gradient of the *sum* of all targets at z_t is that of target t
alone. Only attention crosses positions: cut its keys and values, then give each position back its
own. The prompt before the first position read needs no gradient at all, and is a cached prefix.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.adapters.adapter import Hook, Undo
from mechattr.core.edits import Capability
from mechattr.core.example import Example, Unread, read_together
from mechattr.core.site import EMBED, hook_name, layer_of
from mechattr.runtime import passes
from mechattr.runtime.gradients import Rules, Taps, trace
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.passes import at_reads
from mechattr.runtime.state import ModelState
from mechattr.support.numbers import differentiable, finite, pull_back, widen


class Heads(NamedTuple):
    """What one layer's heads hold at the positions read, with the gradient at their output.

    Past an example's own targets and positions, it is padding.
    """

    q: Float[Tensor, "example target head d_head"]
    k: Float[Tensor, "example pos kv_head d_head"]
    v: Float[Tensor, "example pos kv_head d_head"]
    gradient: Float[Tensor, "example target ..."]
    pattern: Float[Tensor, "example target head pos"] | None


Layers = Iterator[tuple[int, Heads]]


def head_gradients(
    model: ModelState,
    examples: Sequence[Example],
    points: Mapping[int, str],
    patterns: bool,
    rules: Rules,
) -> Layers:
    """Each layer, with the heads of one batch. No example may have a whole foil.

    `points` names, for each layer, the hook point at which to take the gradient.
    """
    if any(e.readout_site for e in examples) or not model.allows(Capability.ONE_BACKWARD):
        return head_and_input_gradients(model, examples, points, patterns, rules)[0]
    offset = min(e.n_prompt for e in examples) - 1 if model.allows(Capability.PREFIX) else 0
    watch = _Watch(model, examples, points, patterns, offset)
    prefix = passes.prefix(model, examples, offset, watch.hooks("k", "v"))
    found = _one_pass(model, Batch(watch.parts, offset, prefix), points, watch.added_to(rules))
    return watch.layers([at_reads(gradient, watch.reads) for gradient in found])


def head_and_input_gradients(
    model: ModelState,
    examples: Sequence[Example],
    points: Mapping[int, str],
    patterns: bool,
    rules: Rules,
) -> tuple[Layers, Float[Tensor, "example target pos"]]:
    """The same from a backward pass for each target, with the norm of its input times gradient."""
    watch = _Watch(model, examples, points, patterns, 0)
    run = trace(model, examples, [EMBED, *points.values()], rules=watch.added_to(rules))
    embedded = widen(run.activations[EMBED])

    def side_by_side(gradients: dict[str, Tensor], targets: slice) -> Tensor:
        read = watch.reads[:, targets].T
        own = torch.arange(len(read))[:, None], torch.arange(len(examples)), read
        heads = (gradients[name][own].flatten(2).to(embedded) for name in points.values())
        return torch.cat([(gradients[EMBED] * embedded).norm(dim=-1), *heads], dim=2)

    found, width = run.of_each(side_by_side).transpose(0, 1), embedded.shape[1]
    return watch.layers(found[..., width:].chunk(len(points), dim=2)), found[..., :width]


class _Watch:
    """Keeps every key and value, and the queries and patterns of the positions read."""

    def __init__(
        self,
        model: ModelState,
        examples: Sequence[Example],
        layers: Collection[int],
        patterns: bool,
        offset: int,
    ) -> None:
        self.layout, self.watched, self.patterns = model.layout, layers, patterns
        self.parts = [Part(e, model.stop(e), e.read_positions.tolist()) for e in examples]
        self.reads = cast(Tensor, Batch(self.parts, offset).reads())
        self.seen: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        self.n_passes = 2 if offset else 1

    def hooks(self, *kinds: str) -> list[Hook]:
        return [self._hook(kind, layer) for kind in kinds for layer in self.watched]

    def added_to(self, rules: Rules) -> Rules:
        kinds = ("q", "k", "v", "pattern") if self.patterns else ("q", "k", "v")
        return rules._replace(hooks=[*rules.hooks, *self.hooks(*kinds)])

    def layers(self, gradients: Sequence[Tensor]) -> Layers:
        for layer, w in zip(self.watched, gradients, strict=True):
            q, k, v = (self._taken(kind, layer) for kind in ("q", "k", "v"))
            pattern = self._taken("pattern", layer) if self.patterns else None
            yield layer, Heads(q, k, v, w.to(q.device), pattern)

    def _hook(self, kind: str, layer: int) -> Hook:
        def keep(x: Tensor) -> None:
            x = x.detach().transpose(1, 2) if kind == "pattern" else x.detach()
            if len(seen := self.seen[kind, layer]) < self.n_passes:  # A checkpoint runs again.
                seen.append(x if kind in ("k", "v") else at_reads(x, self.reads))

        return Hook(hook_name(self.layout.attending(kind), layer), keep, watches=True)

    def _taken(self, kind: str, layer: int) -> Tensor:
        return widen(torch.cat(self.seen.pop((kind, layer)), dim=1))


def _one_pass(
    model: ModelState, batch: Batch, points: Mapping[int, str], rules: Rules
) -> list[Tensor]:
    """Each layer's [example, pos, ...]."""
    model = model.without(Capability.CHECKPOINTS)  # The cuts go back through their own block.
    taps = Taps()
    cuts = [hook for layer in points for hook in _stay_in_position(layer, batch.offset)]
    reached = [hook for hook in rules.hooks if (layer_of(hook.name) or 0) >= min(points)]
    hooks = [*reached, *cuts, *map(taps.hook, points.values())]
    with differentiable(), model.adapter.lock, Undo() as undo, undo:
        model.adapter.freeze(undo)
        logits = batch.split(passes.run(model, batch, hooks, rules=rules.context))
        unread = [Unread(part.example, own) for part, own in zip(batch.parts, logits, strict=True)]
        values = finite(torch.cat(read_together(unread), dim=1))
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
