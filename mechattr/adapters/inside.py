"""Hook points inside a Hugging Face module's own code, where a bridge has none that can edit."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechattr.adapters.undo import Undo

Around = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]
"""Takes the place of an operation. It gets the operation and its first argument."""


class _AroundFirst(TorchFunctionMode):
    def __init__(self, operation: str, around: Around) -> None:
        super().__init__()
        self.operation, self.around, self.is_done = operation, around, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_done or getattr(func, "__name__", "") != self.operation:
            return func(*args, **kwargs)
        self.is_done = True
        return self.around(lambda x: func(x, *args[1:], **kwargs), args[0])


def _intercept(module: nn.Module, operation: str, around: Around, undo: Undo) -> None:
    forward = module.forward

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        with _AroundFirst(operation, around):
            return forward(*args, **kwargs)

    undo.replace(module, "forward", intercepted)


class Inside:
    """Its `points` fire only in a pass that has opened it."""

    points: dict[str, nn.Module]

    def open(self, undo: Undo) -> None:
        raise NotImplementedError


class Softmax(Inside):
    """The two sides of an attention module's softmax."""

    def __init__(self, attention: nn.Module) -> None:
        self.attention, self.points = (
            attention,
            {"attn_scores": nn.Identity(), "pattern": nn.Identity()},
        )

    def open(self, undo: Undo) -> None:
        scores, pattern = self.points.values()
        _intercept(self.attention, "softmax", lambda softmax, x: pattern(softmax(scores(x))), undo)


class Router(Inside):
    """A router's logits, before it chooses experts by them. It sees the batch as one sequence."""

    def __init__(self, block: nn.Module, router: nn.Module) -> None:
        self.block, self.router, self.points = block, router, {"router": nn.Identity()}

    def open(self, undo: Undo) -> None:
        batches: list[int] = []

        def around(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            logits = linear(x)
            by_position = logits.reshape(batches[-1], -1, logits.shape[-1])
            return self.points["router"](by_position).reshape(logits.shape)

        undo.pre_hook(self.block, lambda _, x: batches.append(len(x[0])))
        _intercept(self.router, "linear", around, undo)
