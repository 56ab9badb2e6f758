"""Progress bars, on stderr and only for work that turns out to be long."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A tqdm bar that appears after two seconds. `TQDM_DISABLE=1` turns it off."""
    # Stacked bars move the cursor, which only litters a log file.
    position = None if sys.stderr.isatty() else 0
    return tqdm(items, desc=label, total=total, delay=2, leave=False, position=position)
