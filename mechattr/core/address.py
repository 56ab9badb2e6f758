"""What an address is looked up in, and the plainest kind of address."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from mechattr.support.errors import MechattrError


@dataclass(frozen=True, eq=False)
class Layout:
    """A model's sizes and hook points."""

    n_layers: int
    n_heads: int
    n_kv_heads: int
    points: Mapping[str, nn.Module]
    d_model: int
    d_head: int
    d_mlp: int
    n_experts: int
    withheld: Mapping[str, str]
    """Points that do not hold what their names say, each with the reason."""

    def point(self, name: str) -> nn.Module:
        if name not in self.points:
            reason = f", as {self.withheld[name]}" if name in self.withheld else ""
            raise MechattrError(
                f"This needs the hook point {name}, which this model does not have{reason}. "
                "InputXGradient, IntegratedGradients and Occlusion need none inside the blocks."
            )
        return self.points[name]


class Address:
    """Some hook points, whole. A `Site` also knows their axes."""

    def names(self, layout: Layout) -> dict[int, str]:
        raise NotImplementedError

    def first_layer(self, layout: Layout) -> int:
        """No block below this one holds any of the points."""
        return 0

    @property
    def label(self) -> str:
        return repr(self)


@dataclass(frozen=True)
class HookNames(Address):
    """A TransformerLens hook name, or a filter of names."""

    wanted: str | Callable[[str], bool]

    def __repr__(self) -> str:
        return self.wanted if isinstance(self.wanted, str) else "a filter of hook names"

    def names(self, layout: Layout) -> dict[int, str]:
        wanted = self.wanted
        matches = [wanted] if isinstance(wanted, str) else list(filter(wanted, layout.points))
        # A bridge lists most points under two names.
        unique = {layout.point(name): name for name in matches}
        if not unique:
            raise MechattrError("The name filter matches nothing in model.hooked.hook_dict.")
        return dict(enumerate(unique.values()))


@dataclass(frozen=True)
class NamedPoint:
    """A hook point under the name that it was asked for by, as `cache[hook.name]` expects."""

    name: str
    point: nn.Module

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.point, attribute)
