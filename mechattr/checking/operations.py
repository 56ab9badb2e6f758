"""Finding and editing an activation in the plain model by its value, so that no name is needed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechattr.core.site import kind_of
from mechattr.support.numerics import widen

_MASKED = -1e4
"""Lower attention scores are all the same."""


@dataclass(frozen=True)
class Match:
    number: int
    """Among the tensors that the pass's operations give."""
    is_transposed: bool
    """Whether its heads come before its positions, where ours do not, or the other way round."""


class _EachResult(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.number = -1

    def see(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return tuple(map(self._next, result)) if type(result) is tuple else self._next(result)

    def _next(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            return x
        self.number += 1
        return self.see(x)


class Finder(_EachResult):
    """After a pass, `matches` has the first result that equals each of `wanted`."""

    def __init__(self, wanted: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.matches: dict[str, Match] = {}
        self.keys = {
            name: x.shape[-1] for name, x in wanted.items() if kind_of(name) == "attn_scores"
        }
        self.layouts: dict[int, list[tuple[str, bool, Tensor]]] = {}
        for name, x in wanted.items():
            for is_transposed in (False, True)[: 1 + (x.ndim == 4)]:
                flat = _comparable(x.transpose(1, 2) if is_transposed else x, self.keys.get(name))
                self.layouts.setdefault(x.numel(), []).append((name, is_transposed, flat))
        self.share = max(1e-3, 16 * max(torch.finfo(x.dtype).eps for x in wanted.values()))

    def see(self, x: Tensor) -> Tensor:
        open_ = [one for one in self.layouts.get(x.numel(), ()) if one[0] not in self.matches]
        for name, is_transposed, own in open_:
            flat = _comparable(x, self.keys.get(name))
            if (flat - own).norm() <= self.share * own[own > _MASKED].norm():
                self.matches.setdefault(name, Match(self.number, is_transposed))
        return x


class Editor(_EachResult):
    """Replaces one result of a pass by `change` of it."""

    def __init__(self, match: Match, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.match, self.change = match, change

    def see(self, x: Tensor) -> Tensor:
        return self.change(x) if self.number == self.match.number else x


def _comparable(x: Tensor, keys: int | None) -> Tensor:
    """Attention scores, in rows of `keys`, may differ by a shift that softmax ignores."""
    x = widen(x.detach()).cpu()
    if keys is None:
        return x.flatten()
    rows = x.reshape(-1, keys)
    return (rows - rows.amax(dim=1, keepdim=True)).flatten().clamp(min=_MASKED)
