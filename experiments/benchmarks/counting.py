"""What a GPU would pay for beside its arithmetic, counted on any machine: launches and waits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

TO_THE_HOST = {"cpu", "item", "tolist", "numpy", "equal", "nonzero"}
TO_THE_HOST |= {"__bool__", "__float__", "__int__", "__index__"}


class Transfers(TorchFunctionMode):
    """Whatever is computed from the weights counts as being on the device, until it is fetched."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.count = 0
        self.on_device = WeakIdKeyDictionary(dict.fromkeys(weights))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if not any(x in self.on_device for x in _tensors((args, kwargs))):
            return result
        if name in TO_THE_HOST:
            self.count += 1
            return _fetched(result) if name == "cpu" else result
        self.on_device.update(dict.fromkeys(_tensors(result)))
        return result


class Launches(TorchDispatchMode):
    """Operations on the device's floating-point tensors that are no views: about a kernel each."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.count = 0
        # By storage, as autograd hands back other tensors than it was given.
        self.on_device = set(map(_storage, weights))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_view = func.is_view or "_unsafe_view" in str(func)
        made = _tensors(result)
        if not self.on_device.isdisjoint(map(_storage, _tensors((args, kwargs)))):
            self.on_device.update(map(_storage, made))
            self.count += not is_view and any(x.is_floating_point() for x in made)
        return result


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _fetched(x: torch.Tensor) -> torch.Tensor:
    """A copy that neither count takes to be on the device."""
    with _disable_current_modes():
        return x.clone()


def _storage(x: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(x.untyped_storage())
