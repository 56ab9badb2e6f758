"""What a GPU would pay for beside its arithmetic, counted on any machine: launches and waits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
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
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if not any(x in self.on_device for x in given):
            return result
        if name in TO_THE_HOST:
            self.count += 1
            return result.clone() if name == "cpu" else result
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.on_device[x] = None
        return result


class Launches(TorchDispatchMode):
    """Operations on floating-point tensors that are no views. Each is about one kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        is_view = func.is_view or "_unsafe_view" in str(func)
        made = (x for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.count += not is_view and any(x.is_floating_point() for x in made)
        return result
