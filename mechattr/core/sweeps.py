"""Sweeps as values that wait, so that those of many examples and metrics can share batches.

A `Sweep` is one example under the variants of some edits. A `Pending` is a result that needs some
sweeps. Making either runs nothing: `model.run` does.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch import Tensor

from mechattr.core.edits import NO_EDITS, Intervention
from mechattr.core.example import Example
from mechattr.core.site import Site

ALL = slice(None)

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True, eq=False)
class Sweep:
    """One example under each variant of some edits."""

    example: Example
    edits: Intervention = NO_EDITS
    read: Callable[[Tensor], Tensor] | None = None
    """Shrinks [variant, target, vocab] logits. The default is the example's readout."""
    targets: slice = field(default_factory=lambda: ALL)
    under: Intervention = NO_EDITS
    """More edits of the model, which hold in the clean run too."""
    at: Sequence[int] | None = None
    """The positions to read, in place of the targets'."""

    @property
    def site(self) -> Site | None:
        """What it reads in place of the logits."""
        return self.example.whole.readout_site if self.read is None else None


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A result that waits for some sweeps, so that those of many results can share batches."""

    sweeps: Sequence[Sweep]
    finish: Callable[[Sequence[Tensor]], T]

    def then(self, fn: Callable[[T], U]) -> "Pending[U]":
        return Pending(self.sweeps, lambda found: fn(self.finish(found)))

    @property
    def tokens(self) -> int:
        """A measure of the work."""
        return sum(sweep.edits.variants * len(sweep.example.tokens) for sweep in self.sweeps)


def pending(sweep: Sweep) -> Pending[Tensor]:
    return Pending([sweep], lambda found: found[0])


def ready(result: T) -> Pending[T]:
    return Pending([], lambda _: result)


def together(several: Iterable[Pending[T]]) -> Pending[list[T]]:
    listed = list(several)

    def finish(found: Sequence[Tensor]) -> list[T]:
        results = iter(found)
        return [one.finish(list(itertools.islice(results, len(one.sweeps)))) for one in listed]

    return Pending([sweep for one in listed for sweep in one.sweeps], finish)


def contrast(
    example: Example, targets: slice, of: Callable[[Example, slice], Pending[Tensor]]
) -> Pending[Tensor]:
    """`of(example, targets)`, as [variant, target], less the same for a whole foil's sequence."""
    if not example.whole_foil:
        return of(example, targets)
    counted = example.pairing[targets].any(dim=0).nonzero()[:, 0].tolist()
    if not counted:  # These targets are past the foil's end.
        return of(example.without_foil(), targets)
    rivals = slice(counted[0], counted[-1] + 1)
    both = [of(example.without_foil(), targets), of(example.rival(), rivals)]
    return together(both).then(lambda found: example.less_foil(found[0], found[1], targets, rivals))


def readouts(
    example: Example,
    edits: Intervention = NO_EDITS,
    targets: slice = ALL,
    under: Intervention = NO_EDITS,
) -> Pending[Tensor]:
    """The explained quantity, as [variant, target]."""
    return contrast(example, targets, lambda one, own: pending(Sweep(one, edits, None, own, under)))


def readout_of(
    example: Example, targets: slice, clean: Tensor | None
) -> Callable[[Tensor], Tensor] | None:
    """A sweep's `read` for the example's readout, with KL from `clean`. A site needs none."""
    if example.readout_site is not None:
        return None
    return functools.partial(example.read, targets=targets, clean=clean)


def whole_logits(logits: Tensor) -> Tensor:
    return logits


def totals(example: Example, edits: Intervention = NO_EDITS) -> Pending[Tensor]:
    """The example's score under each variant."""
    return readouts(example, edits).then(example.total)


def target_logits(example: Example) -> Pending[Tensor]:
    """[target, vocab], from one teacher-forced pass."""
    return pending(Sweep(example, read=whole_logits)).then(lambda logits: logits[0])


def clean_run(example: Example) -> Pending[Any]:
    """What `example.read` needs as `clean`: the target's logits for KL and rivals, or else None."""
    return target_logits(example) if example.needs_clean_run else ready(None)
