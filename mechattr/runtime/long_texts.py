"""What keeps a long pass's memory linear in its length, and the refusal where nothing can.

Attention is fused in every layer whose pattern no hook needs. Where the graph for a backward pass
would be too large, each block keeps only its input, and runs again on the way back.
"""

from collections.abc import Collection, Sequence

import psutil

from mechattr.adapters.adapter import Hook
from mechattr.core.edges import has_circuit
from mechattr.core.edits import Capability
from mechattr.core.site import hook_name
from mechattr.runtime import budget
from mechattr.runtime.hooks import Batch
from mechattr.runtime.state import ModelState
from mechattr.support.batches import OutOfMemoryError

_CPU_GRAPH = 2**31
"""Bytes of graph that a CPU may hold. Running blocks again doubles the time of a backward pass."""
_COPIES_IN_A_LAYER = 3
"""Of its scores or its pattern, in eager attention."""


def is_long(model: ModelState, batch: Batch) -> bool:
    return (batch.stop - batch.offset) * batch.stop >= model.long_from**2


def fused_layers(model: ModelState, batch: Batch, hooks: Sequence[Hook]) -> list[int]:
    if not (is_long(model, batch) and model.allows(Capability.FUSED)):
        return []
    eager = layers_of_patterns(model, [hook.name for hook in hooks if not hook.if_eager])
    return [layer for layer in range(model.layout.n_layers) if layer not in eager]


def layers_of_patterns(model: ModelState, names: Collection[str]) -> set[int]:
    """By the hook points themselves, as a raw hook may use another name for one."""
    layout = model.layout
    points = {layout.point(name) for name in names}
    return {
        layer
        for layer in range(layout.n_layers)
        for kind in ("attn_scores", "pattern")
        if layout.points.get(hook_name(kind, layer)) in points
    }


def is_checkpointed(model: ModelState, batch: Batch, n_fused: int) -> bool:
    """For a pass that builds a graph. A cache and a circuit carry state, and cannot run twice."""
    if batch.cache is not None or any(has_circuit(part.edits) for part in batch.parts):
        return False
    cfg = model.adapter.cfg
    floats = sum(batch.sizes) * batch.stop * cfg.n_layers * (8 * cfg.d_model + 4 * (cfg.d_mlp or 0))
    size = 4 * floats + _COPIES_IN_A_LAYER * (cfg.n_layers - n_fused) * _pattern_bytes(model, batch)
    if model.memory is None and not model.adapter.gpus:
        # A machine that holds a large model has room for a graph of that size too.
        fits = size <= _CPU_GRAPH or size <= sum(weight.nbytes for weight in model.weights)
    else:
        fits = size <= budget.memory(model)
    return not fits and model.allows(Capability.CHECKPOINTS)


def goes_back_in_batches(model: ModelState, batch: Batch) -> bool:
    """torch cannot batch the backward pass of the fused kernel, a checkpoint or experts."""
    return not (model.layout.n_experts or is_long(model, batch) or is_checkpointed(model, batch, 0))


def require_room_to_run(model: ModelState, batch: Batch, n_eager: int) -> None:
    """So many layers' attention is held at once."""
    _require_room(model, batch, _COPIES_IN_A_LAYER * n_eager)


def require_room_to_keep(model: ModelState, batch: Batch, names: Collection[str]) -> None:
    if is_long(model, batch) and (kept := len(layers_of_patterns(model, names))):
        _require_room(model, batch, _COPIES_IN_A_LAYER + kept)


def _require_room(model: ModelState, batch: Batch, patterns: int) -> None:
    """A CPU gives no error when it runs out: the process swaps, or is killed."""
    if not (patterns and is_long(model, batch)):
        return
    needed, gpus = patterns * _pattern_bytes(model, batch), model.adapter.gpus
    free = sum(map(budget.free_memory, gpus)) if gpus else psutil.virtual_memory().available
    if needed <= free:
        return
    if reason := model.why_not(Capability.FUSED):
        cause, remedy = f"Attention is not fused here, as {reason}", "Shorten the text."
    else:
        cause = "This reads or edits whole attention patterns"
        remedy = "Shorten the text, or use a method that needs none, such as GradELLM or AttnLRP."
    raise OutOfMemoryError(
        f"{cause}, so memory grows with the square of the text: {needed / 1e9:,.1f} GB for "
        f"{batch.stop:,} tokens, where {free / 1e9:,.1f} GB are free. {remedy}"
    )


def _pattern_bytes(model: ModelState, batch: Batch) -> int:
    return 4 * sum(batch.sizes) * model.layout.n_heads * (batch.stop - batch.offset) * batch.stop
