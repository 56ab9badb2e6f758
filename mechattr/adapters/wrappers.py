"""A bridge's wrappers step aside for one pass, wherever no hook needs them.

A bridge puts a wrapper with hook points around every module, and writes norms and attention out
step by step. On a short text that takes a third of the time. What the user reaches through
`model.hooked` stays in place: only the references of `transformers` to its own modules change.
"""

import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn
from transformer_lens.hook_points import HookPoint

from mechattr.adapters.adapter import Undo

_INSIDE = "_original_component"


class Slot(NamedTuple):
    """Where a module of `transformers` holds a wrapper, in the place of a module of its own."""

    table: dict[str, Any]
    name: str
    wrapper: nn.Module


class BlockWrappers:
    def __init__(self, block: nn.Module, sites: Collection[nn.Module]) -> None:
        """A hook at any point but those of the `sites` keeps all the block's wrappers."""
        self.block, self.slots = block, list(_slots(_inside(block)))
        self.wrappers = {slot.wrapper for slot in self.slots}
        self.norms = {one for one in self.wrappers if "hook_scale" in one._modules}
        self.needs = {point: own for point, own in self._needs(block, block) if point in sites}
        self.split = {one: parts for one in self.wrappers if (parts := self._split_off(one))}
        self.tables = [one._modules for one in block.modules() if one._modules]
        self.built = [dict(table) for table in self.tables]
        points = [x for table in self.built for name, x in table.items() if name[:5] == "hook_"]
        self.has_plain_points = all(type(point) is HookPoint for point in points)
        self.attributes = list(map(vars, points))

    def step_aside(self, hooked: Collection[nn.Module], keeps_norms: bool, undo: Undo) -> None:
        """`hooked` are those of this block's points that have a hook."""
        if self._is_spliced():
            return
        staying = {one for one in self.wrappers if "forward" in vars(one)}
        staying.update(one for one, parts in self.split.items() if _has_own_weights(one, parts))
        for point in hooked:
            staying |= self.needs.get(point, self.wrappers)
        if keeps_norms:
            staying |= self.norms
        else:  # So a norm rounds alike, whether or not its wrapper stays.
            for norm in staying & self.norms:
                if norm.hook_scale not in hooked and norm.hook_normalized not in hooked:
                    undo.replace(norm, "use_native_layernorm_autograd", True)
        undo.later(self._step_back)
        for table, name, wrapper in self.slots:
            if wrapper not in staying:
                table[name] = _inside(wrapper)
        if not (hooked or staying or "forward" in vars(self.block)):
            undo.replace(self.block, "forward", _inside(self.block))

    def _step_back(self) -> None:
        for table, name, wrapper in self.slots:
            table[name] = wrapper

    def _is_spliced(self) -> bool:
        """Whether a module or a hook point was replaced, as SAELens does to add a dictionary."""
        is_patched = any(map(operator.contains, self.attributes, itertools.repeat("forward")))
        return is_patched or not self.has_plain_points or self.tables != self.built

    def _needs(self, module: nn.Module, owner: nn.Module) -> Iterator[tuple[nn.Module, set[Any]]]:
        """A wrapper's input and output need it alone. Any other point needs all that it calls."""
        called = self.wrappers.intersection(owner.modules())
        for name, child in module.named_children():
            if not isinstance(child, HookPoint):
                yield from self._needs(child, child if child in self.wrappers else owner)
            elif module is owner and name in ("hook_in", "hook_out"):
                yield child, {owner}
            else:
                yield child, called

    def _split_off(self, wrapper: nn.Module) -> list[nn.Module]:
        """The wrappers that it calls in the place of a fused layer."""
        parts = (one for one in wrapper.children() if _INSIDE in one._modules)
        return [one for one in parts if one not in self.wrappers]


def _inside(wrapper: Any) -> nn.Module:
    return wrapper._modules[_INSIDE]


def _slots(module: nn.Module) -> Iterator[Slot]:
    for name, child in module.named_children():
        if _INSIDE in child._modules:
            yield Slot(module._modules, name, child)
            yield from _slots(_inside(child))
        else:
            yield from _slots(child)


def _has_own_weights(wrapper: nn.Module, parts: list[nn.Module]) -> bool:
    """Copies, which the user may have changed while the fused layer stayed as it was."""
    layers = (one._modules.get(_INSIDE) or one for one in _inside(wrapper).children())
    return not _storages(map(_inside, parts)) <= _storages(layers)


def _storages(layers: Iterator[nn.Module]) -> set[int]:
    weights = (weight for layer in layers for weight in layer._parameters.values())
    return {weight.untyped_storage().data_ptr() for weight in weights if weight is not None}
