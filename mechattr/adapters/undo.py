"""Changes to the user's modules that are taken back, even if Ctrl-C comes at the worst moment."""

import functools
from collections.abc import Callable
from typing import Any, Self

from torch import nn


class Undo:
    """Use it as `with Undo() as undo, undo:`, so that it is left twice.

    An interrupt can fall inside the first `__exit__`, and the second then finishes its work. For
    the same reason each way back is noted before its change is made, and may be taken twice.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()

    def later(self, step: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(functools.partial(step, *arguments))

    def replace(self, module: nn.Module, name: str, value: Any) -> None:
        own = vars(module)
        if name in own:  # accelerate puts a `forward` there, to move the inputs to their device.
            self.later(own.update, {name: own[name]})
        else:
            self.later(own.pop, name, None)
        own[name] = value

    def hook(self, module: nn.Module, fn: Callable[..., Any], prepend: bool = False) -> None:
        self.later(_remove, module._forward_hooks, fn)
        module.register_forward_hook(fn, prepend=prepend)

    def pre_hook(self, module: nn.Module, fn: Callable[..., Any]) -> None:
        self.later(_remove, module._forward_pre_hooks, fn)
        module.register_forward_pre_hook(fn)


def _remove(hooks: dict[int, Any], fn: Callable[..., Any]) -> None:
    for key in [key for key, own in hooks.items() if own is fn]:
        del hooks[key]
