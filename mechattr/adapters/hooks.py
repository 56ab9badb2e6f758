"""Raw hooks. Only the runtime and the gradient rules make them; all else makes edits."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Hook:
    """A function at one hook point, for one pass. It returns a replacement, or None to watch."""

    name: str
    fn: Callable[[Tensor], Tensor | None]
    first: bool = False
    """Run before the user's own hooks, instead of after them."""
    last: bool = False
    """Run after all the others, to see what the model goes on with."""
    watches: bool = False
    """Never replaces, so nothing need be written back."""
