"""What a method spends on one example."""

import statistics
import time
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mechattr.core.example import Example
from mechattr.core.score import Score
from mechattr.methods.base import Method
from mechattr.metrics.common import require_method
from mechattr.runtime.model import Model
from mechattr.support.settings import Count, Settings, describe


@dataclass(frozen=True)
class Cost(Settings):
    """The median seconds of `runs` runs after a warm-up. Lower is better.

    `details` has the "forward" and "backward" passes in sequences, and "peak_bytes": the most held
    at once in tensors that the method made, so not the weights.
    """

    runs: Count = 3

    def __call__(self, model: Model, method: Method, example: Example | None = None) -> Score:
        example = require_method(model, method, example)
        forward, backward = model.usage.forward, model.usage.backward
        with _LiveTensors() as memory:
            method(model, example)
        details = {
            "forward": model.usage.forward - forward,
            "backward": model.usage.backward - backward,
            "peak_bytes": memory.peak,
            "device": str(model.device),
            "tokens": len(example.tokens),
        }
        seconds = []
        for _ in range(self.runs):
            start = time.perf_counter()
            method(model, example)  # Its scores are on the CPU, so the device has finished.
            seconds.append(time.perf_counter() - start)
        return Score(
            metric=describe(self),
            method=describe(method),
            value=statistics.median(seconds),
            higher_is_better=False,
            details=details,
        )


class _LiveTensors(TorchDispatchMode):
    """Counts tensor memory on any device. torch keeps such a figure for CUDA only."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        old = _storages((args, kwargs))
        for key, storage in _storages(result).items():
            if key not in old:
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return result

    def _count(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)


def _storages(tree: Any) -> dict[int, Any]:
    storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}
