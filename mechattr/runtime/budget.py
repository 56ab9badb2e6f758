"""The one place where batches are sized: to the memory budget, and to keep padding short."""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from mechattr.core.edits import Capability, Reach
from mechattr.core.example import Example
from mechattr.runtime.state import ModelState
from mechattr.support.batches import Attempt, attempts

Work = Literal["forward", "decoding", "kept", "backward", "targets"]
"""A plain pass; passes that grow a cache; a pass whose states are kept in every layer; one that
builds a graph; and going back through that graph for several targets at once."""

_CPU_MEMORY = 2**29
_CPU_STREAM = 3 * 2**18
"""Numbers in the residual stream of one batch. More would leave a CPU's cache."""
_CPU_PASS, _GPU_PASS = 48, 2048
"""What a pass costs before its first token, counted in tokens: mostly, reading the weights."""
_USUAL_LENGTH = 32


class RowShape(NamedTuple):
    """What the size and the time of a batch depend on. Rows are batched in this order."""

    depth: float
    """The cost of a position, where one pass through every block is 1."""
    start: int
    stop: int
    reads: int
    owner: int
    """Without padding, only rows with the same owner share a batch."""


def memory(model: ModelState) -> int:
    """Bytes of activations that one batch may hold."""
    if model.memory is None and (gpus := model.adapter.gpus):
        return min(map(free_memory, gpus)) // 2
    return model.memory or _CPU_MEMORY


@functools.cache
def _keep_freed_memory() -> None:
    """glibc hands free memory back to the system past twice the largest block that it has freed.

    Every layer would then fault its activations in anew, for up to a sixth of the time. It counts
    no block of 32 MiB or more.
    """
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


class BatchSizer:
    """How many rows of some shape go in a batch. It asks the model and the device only once."""

    def __init__(self, model: ModelState, work: Work = "forward", caches: int = 0) -> None:
        """Each row also holds the keys and values of `caches` more."""
        _keep_freed_memory()
        self.model, self.work, self.memory, self.caches = model, work, memory(model), caches
        self.on_gpu = model.adapter.embedding.is_cuda
        self.fixed = 1 if model.reach == Reach.BATCH else model.batch_size
        self.has_circuits = model.has_circuit or model.sweeps_circuits
        self.features = max(model.sweeps_features, model.features_in(model.intervention))
        self.unembeds_all = not model.allows(Capability.UNEMBEDDING)

    def rows(self, stop: int, reads: int, start: int = 0) -> int:
        if self.fixed is not None:
            return self.fixed
        size = self.memory // (4 * self._floats(stop, reads, start))
        if not self.on_gpu and self.work in ("forward", "targets"):
            numbers = (stop - start) * self.model.adapter.cfg.d_model
            if self.work == "targets":  # Its extra copies pay only on short sequences.
                numbers *= 8
            if self.has_circuits:  # Each of a layer's heads reads streams of its own.
                numbers *= max(1, self.model.adapter.cfg.n_heads // 2)
            size = min(size, _CPU_STREAM // numbers)
        return max(1, size)

    def tokens(self) -> int:
        """About how many a batch of short texts holds."""
        return self.rows(_USUAL_LENGTH, 1) * _USUAL_LENGTH

    def plan(self, rows: Sequence[RowShape], copies: int = 1) -> list[list[int]]:
        """The indices of the rows in each batch. Each row takes the room of `copies`.

        A batch is closed when it is full, or when its padding costs more than another pass would.
        """
        mixes = len(rows) < 2 or self.model.allows(Capability.PADDING)
        order = sorted(
            range(len(rows)), key=lambda i: rows[i] if mixes else (rows[i].owner, rows[i])
        )
        tolerated = _GPU_PASS if self.on_gpu else _CPU_PASS
        batches: list[list[int]] = []
        hull, needed = None, 0.0
        for index in order:
            row = rows[index]
            if hull is not None:
                joined, count = _covering(hull, row), len(batches[-1]) + 1
                fits = count * copies <= self.rows(joined.stop, joined.reads, joined.start)
                waste = count * _cost(joined) - needed - _cost(row)
                # A size that the user fixed is kept, whatever the padding.
                is_tidy = self.fixed is not None or waste <= tolerated * joined.depth
                if fits and is_tidy and (mixes or row.owner == hull.owner):
                    batches[-1].append(index)
                    hull, needed = joined, needed + _cost(row)
                    continue
            batches.append([index])
            hull, needed = row, _cost(row)
        return batches

    def _floats(self, stop: int, reads: int, start: int) -> int:
        """An estimate of what one row has alive at the peak."""
        adapter = self.model.adapter
        cfg, fed = adapter.cfg, stop - start
        floats = fed * (8 * cfg.d_model + 4 * (cfg.d_mlp or 0) + 4 * cfg.n_heads * stop)
        if self.has_circuits:
            floats += self._circuit_floats(fed)
        if self.work == "backward":
            floats *= cfg.n_layers
        floats += 6 * fed * self.features
        caches = self.caches + 1 if start or self.work in ("decoding", "kept") else self.caches
        floats += caches * cache_floats(self.model, stop)
        if self.work == "kept":
            floats += cfg.n_layers * stop * (cfg.d_model + max(cfg.d_mlp or 0, cfg.n_heads * stop))
        if not adapter.is_classifier:
            floats += cfg.d_vocab * (4 * reads + (stop if self.unembeds_all else 0))
        return floats

    def _circuit_floats(self, fed: int) -> int:
        """A few copies of one layer's inputs, every source in short, and the mask."""
        cfg = self.model.adapter.cfg
        inputs, mask = 3 * cfg.n_heads, self.model.adapter.edge_graph.is_edge.numel()
        if self.work == "backward":  # It is counted for each layer.
            mask //= cfg.n_layers
        return fed * cfg.d_model * (5 * inputs + 2 * cfg.n_layers) + mask


def cache_floats(model: ModelState, length: int) -> int:
    cfg = model.adapter.cfg
    return 2 * cfg.n_layers * length * model.layout.n_kv_heads * cfg.d_head


def _covering(one: RowShape, other: RowShape) -> RowShape:
    return RowShape(
        max(one.depth, other.depth),
        min(one.start, other.start),
        max(one.stop, other.stop),
        max(one.reads, other.reads),
        one.owner,
    )


def _cost(row: RowShape) -> float:
    return row.depth * (row.stop - row.start)


def free_memory(gpu: torch.device) -> int:
    """What torch holds in reserve is free too."""
    spare = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + spare


def example_batches(
    model: ModelState,
    examples: Sequence[Example],
    work: Work,
    copies: int = 1,
    each_target: bool = False,
) -> Iterator[Attempt]:
    """Each example takes the room of `copies`. With `each_target`, every target costs a pass."""
    rows = []
    for index, example in enumerate(examples):
        reads = len(example.targets)
        rows.append(RowShape(1 + reads if each_target else 1, 0, len(example.tokens), reads, index))
    if any(example.whole_foil for example in examples):
        copies *= 2
    return attempts(BatchSizer(model, work).plan(rows, copies), "examples")
