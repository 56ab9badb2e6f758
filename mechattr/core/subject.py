"""What a result is about, so that its page can say so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mechattr.core.example import Example


@dataclass(frozen=True, eq=False)
class Subject:
    origin: Mapping[str, Any] | None = None
    """The model and its edits, if they were recorded."""
    example: Example | None = None
    """The first of `count`."""
    count: int = 1
    measure: str | None = None
    """What was measured, if that is not just the example's readout."""
    target: int | None = None
    """The one of the example's targets that it is about, if not all."""

    @classmethod
    def of(
        cls, origin: Mapping[str, Any], examples: Sequence[Example], measure: str | None = None
    ) -> "Subject":
        return cls(origin, examples[0], len(examples), measure)


UNKNOWN = Subject()
