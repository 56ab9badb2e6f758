"""How a result shows in a notebook."""

import sys
from typing import Any, ClassVar

from mechattr.support.errors import MechattrError


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(ipython) and hasattr(ipython.get_ipython(), "kernel")  # type: ignore[union-attr]


class Drawn:
    _view: ClassVar[str]
    """Its function in `ma.viz`, which is above every result in the layers and so goes by name."""

    def frame(self) -> Any:
        raise NotImplementedError

    def _ipython_display_(self) -> None:
        print(repr(self))
        if not in_notebook():
            return
        from IPython.display import display

        try:
            display(getattr(sys.modules["mechattr"].viz, self._view)(self))
        except MechattrError:  # Such as a score with no curve.
            display(self.frame())
