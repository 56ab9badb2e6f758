"""Each capability is tried on a few tokens, and must give what the plain pass gives."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mechattr.adapters.adapter import Adapter, Hook, Probe, Undo, why_not
from mechattr.core.edits import Capability
from mechattr.core.example import Example
from mechattr.core.site import EMBED, NEURONS, Site, hook_name
from mechattr.runtime import passes
from mechattr.runtime.gradients import NO_RULES, Taps
from mechattr.runtime.head_gradients import head_gradients
from mechattr.runtime.hooks import Batch, Part
from mechattr.runtime.state import ModelState
from mechattr.support.numbers import differentiable, mismatch, pull_back, widen
from mechattr.text import prompts

_LENGTH = 6


class _Trial(ModelState):
    """Takes one shortcut or none, without asking. Plain modules are tried before the others."""

    long_from = 0

    def __init__(self, adapter: Adapter, shortcut: Capability | None) -> None:
        super().__init__(adapter, TRIALS, memory=1)
        self.shortcut = shortcut

    def why_not(self, shortcut: Capability) -> str | None:
        if shortcut is Capability.UNWRAPPED and shortcut is not self.shortcut:
            return self.lacks(shortcut)
        return None if shortcut is self.shortcut else "it is not on trial"


def _example(adapter: Adapter) -> Example:
    """Fixed ids from all over the vocabulary, the last two of them targets."""
    length = max(2, min(_LENGTH, adapter.cfg.n_ctx))
    ids = [(5 + 7919 * index) % adapter.cfg.d_vocab for index in range(length)]
    if adapter.is_classifier:
        return prompts.bare(ids)
    n_prompt = max(1, length - 2)
    return prompts.bare(ids[:n_prompt], ids[n_prompt:]).reading("log_prob")


def _logits(model: ModelState, batch: Batch, *hooks: Hook) -> Tensor:
    with torch.no_grad():
        return passes.run(model, batch, hooks)


def _last(example: Example, adapter: Adapter) -> Part:
    """All its tokens, read at the last, or in an encoder at the first."""
    length = len(example.tokens)
    return Part(example, length, [length - 1 if adapter.is_causal or adapter.has_encoder else 0])


def _wrappers(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    """Every other block has the hooks that the modules of `transformers` then call."""
    batch, layout = Batch([_last(example, plain.adapter)]), plain.layout
    kinds = ("q", "k", "v", "z", *NEURONS)
    names = [hook_name(kind, layer) for kind in kinds for layer in range(1, layout.n_layers, 2)]
    hooks = [Hook(name, _tilted) for name in names if name in layout.points]
    return _logits(plain.without(Capability.UNWRAPPED), batch, *hooks), _logits(fast, batch, *hooks)


def _tilted(x: Tensor) -> Tensor:
    """Each position is scaled by another amount."""
    return (x.movedim(1, -1) * torch.linspace(0.8, 1, x.shape[1]).to(x)).movedim(-1, 1)


def _padding(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    adapter = plain.adapter
    short = prompts.bare(example.tokens[: len(example.tokens) // 2].tolist())
    parts = [_last(short, adapter), _last(example, adapter)]
    return _logits(plain, Batch(parts[:1]))[0], _logits(fast, Batch(parts))[0]


def _trimming(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    batch = Batch([_last(example, plain.adapter)])
    return _logits(plain, batch), _logits(fast, batch)


def _prefix(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    """From part of a longer prefix, as in a sweep, and from a growing cache, as in generation."""
    adapter, length = plain.adapter, len(example.tokens)
    part, half = _last(example, adapter), length // 2
    prefix = adapter.new_cache(1)
    whole = _logits(fast, Batch([part], cache=prefix))
    twice = Part(example, length, part.reads, variants=(0, 1))
    once = _logits(fast, Batch([twice], half, adapter.cache_from(prefix, [0, 0], half, False)))
    growing = adapter.cache_from(prefix, [0], half, True)
    if half < length - 1:
        _logits(fast, Batch([Part(example, length - 1)], half, growing))
    grown = _logits(fast, Batch([part], length - 1, growing))
    return _logits(plain, Batch([part])).expand(4, -1, -1), torch.cat([whole, once, grown])


def _layers(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    parts, layer = [_last(example, plain.adapter)], plain.adapter.cfg.n_layers - 1
    kept: list[Tensor] = []
    keep = Hook(hook_name("resid_pre", layer), lambda x: kept.append(x.clone()), watches=True)
    expected = _logits(plain, Batch(parts), keep)
    return expected, _logits(fast, Batch(parts, first_layer=layer, residual=kept[0]))


def _one_backward(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    """The gradient in the block before the last has been through one attention layer."""
    points = dict(list(Site(plain.layout.attending("z")).names(plain.layout).items())[-2:])

    def gradients(model: ModelState) -> Tensor:
        found = head_gradients(model, [example], points, False, NO_RULES)
        return torch.stack([heads.gradient[0].flatten(1).cpu() for _, heads in found])

    return gradients(plain), gradients(fast)


def _gradient(plain: ModelState, fast: ModelState, example: Example) -> tuple[Tensor, Tensor]:
    def gradient(model: ModelState) -> Tensor:
        taps, batch = Taps(), Batch([_last(example, model.adapter)])
        with differentiable(), model.adapter.lock, Undo() as undo, undo:
            model.adapter.freeze(undo)
            logits = passes.run(model, batch, [taps.hook(EMBED)])
        return pull_back(logits, [taps.found[EMBED]], logits.detach())[0]

    return gradient(plain), gradient(fast)


def _unwrapped(adapter: Adapter) -> str | None:
    return _compared(_wrappers, Capability.UNWRAPPED, adapter) if adapter.has_wrappers else None


def _fused(adapter: Adapter) -> str | None:
    """Whole and going back, and after a cached prefix, where the mask is no triangle."""
    reason = _compared(_gradient, Capability.FUSED, adapter)
    if reason or why_not(adapter, Capability.PREFIX, TRIALS):
        return reason
    return _compared(_prefix, Capability.FUSED, adapter)


def _compared(
    trial: Callable[[ModelState, ModelState, Example], tuple[Tensor, Tensor]],
    capability: Capability,
    adapter: Adapter,
) -> str | None:
    expected, found = trial(_Trial(adapter, None), _Trial(adapter, capability), _example(adapter))
    gap = mismatch(found, expected, adapter.embedding.dtype, roundings=8)
    return f"a trial differed from the plain pass by {gap:.0%}" if gap else None


def _neurons(adapter: Adapter) -> str | None:
    """An activation acts on each neuron alone, so an edit of one in `pre` moves one in `post`."""
    if getattr(adapter.cfg, "attn_only", False):
        return "it has no MLPs"
    model, layout = _Trial(adapter, None), adapter.layout
    batch = passes.whole(model, [_example(adapter)])
    names = [*Site("pre").names(layout).values(), *Site("post").names(layout).values()]
    post = hook_name("post", 0)
    clean = passes.record(model, batch, names)[post]
    nudge = Site("pre", 0).edit(lambda x: x + (torch.arange(x.shape[-1]) == 0).to(x))
    nudged = passes.record(model.with_edits(nudge), batch, [post])[post]
    moved = (clean != nudged).flatten(0, -2).any(dim=0)
    return None if moved[0] and not moved[1:].any() else "`pre` and `post` are not its neurons"


def _edges(adapter: Adapter) -> str | None:
    """Each input must follow from the weights. Differences between positions have no biases."""
    model, wiring, example = _Trial(adapter, None), adapter.wiring(), _example(adapter)
    graph, point = wiring.graph, adapter.layout.point
    mlps = (stage for stage in graph.stages if stage.kind == "mlp")
    if any(point(stage.stream) is point(stage.inputs[0]) for stage in mlps):
        return "its MLPs read the stream itself, and not through a norm"
    read = [name for stage in graph.stages for name in (stage.stream, *stage.inputs)]
    batch = passes.whole(model, [example])
    seen = passes.record(model, batch, [*graph.source_points, *read])
    outputs = [wiring.output(name, seen[name]) for name in graph.source_points]
    pairs = []
    for stage in graph.stages:
        stream = widen(seen[stage.stream])
        written = [one.total().to(stream) for one in outputs if one.first < stage.n_sources]
        reason = "its stream is not the sum of their outputs"
        pairs.append((reason, stream, torch.stack(written).sum(dim=0)))
        if stage.kind != "logits":
            found = wiring.read(stage, wiring.norm(stage)(stream)[:, None])
            reason = "they do not read the stream through a plain norm"
            pairs += [(reason, seen[name], x) for name, x in zip(stage.inputs, found, strict=True)]
    ids, every = list(range(min(64, adapter.cfg.d_vocab))), Part(example, batch.stop, None)
    logits = _logits(model, Batch([every]))[..., ids]
    reason = "its logits are not the unembedding of the stream"
    pairs.append((reason, logits, wiring.capped(wiring.logits(stream, ids))))
    eps = torch.finfo(adapter.embedding.dtype).eps
    for reason, expected, computed in pairs:
        expected = widen(expected)
        gap = (computed.to(expected) - expected).diff(dim=1).norm()
        if not gap <= 2e-3 * expected.diff(dim=1).norm() + 8 * eps * expected.norm():
            return reason
    return None


_COMPARED = {
    Capability.PADDING: _padding,
    Capability.UNEMBEDDING: _trimming,
    Capability.LAST_MLP: _trimming,
    Capability.PREFIX: _prefix,
    Capability.LAYERS: _layers,
    Capability.ONE_BACKWARD: _one_backward,
    Capability.CHECKPOINTS: _gradient,
}
TRIALS: dict[Capability, Probe] = {
    capability: functools.partial(_compared, trial, capability)
    for capability, trial in _COMPARED.items()
}
TRIALS[Capability.UNWRAPPED] = _unwrapped
TRIALS[Capability.FUSED] = _fused
TRIALS[Capability.NEURONS] = _neurons
TRIALS[Capability.EDGES] = _edges


@dataclass(frozen=True, repr=False)
class Shortcuts:
    """Those that a view takes, and for each of the others the reason why it does not."""

    available: tuple[str, ...]
    missing: Mapping[str, str]

    def __repr__(self) -> str:
        lines = [f"{name}: yes" for name in self.available]
        lines += [f"{name}: no, as {reason}" for name, reason in self.missing.items()]
        return "\n".join(lines)


def shortcuts_of(model: ModelState) -> Shortcuts:
    shortcuts = [one for one in Capability if one not in (Capability.NEURONS, Capability.EDGES)]
    reasons = {one.value: model.why_not(one) for one in shortcuts}
    missing = {name: reason for name, reason in reasons.items() if reason is not None}
    return Shortcuts(tuple(name for name in reasons if name not in missing), missing)
