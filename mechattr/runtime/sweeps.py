"""Sweeps as values that wait, so that those of many examples and metrics can share batches."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS, Intervention
from mechattr.runtime import budget
from mechattr.runtime.batch import ALL
from mechattr.runtime.groups import run
from mechattr.runtime.groups import whole_logits as whole_logits
from mechattr.runtime.starts import Sweep as Sweep
from mechattr.runtime.view import View
from mechattr.support.numerics import to_host

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A result that waits for some sweeps, so that those of many results can share batches."""

    sweeps: Sequence[Sweep]
    finish: Callable[[Sequence[Tensor]], T]

    def then(self, fn: Callable[[T], U]) -> "Pending[U]":
        return Pending(self.sweeps, lambda found: fn(self.finish(found)))

    def result(self, view: View, grad: bool = False, clean_from: View | None = None) -> T:
        return self.finish(run(view, self.sweeps, grad, clean_from))

    @property
    def tokens(self) -> int:
        """A measure of the work."""
        return sum(sweep.edits.variants * len(sweep.example.tokens) for sweep in self.sweeps)


def pending(sweep: Sweep) -> Pending[Tensor]:
    return Pending([sweep], lambda found: found[0])


def together(several: Iterable[Pending[T]]) -> Pending[list[T]]:
    listed = list(several)

    def finish(found: Sequence[Tensor]) -> list[T]:
        results = iter(found)
        return [one.finish(list(itertools.islice(results, len(one.sweeps)))) for one in listed]

    return Pending([sweep for one in listed for sweep in one.sweeps], finish)


def tokens_in_window(view: View) -> int:
    """Enough work to sort into full batches."""
    return 16 * budget.Sizer(view).tokens()


def results(
    view: View, waiting: Iterable[Pending[T]], grad: bool = False, clean_from: View | None = None
) -> Iterator[T]:
    """Each result in turn. Only a few batches' worth wait at a time.

    Without `grad`, they are finished on the host.
    """

    def finished(window: list[Pending[T]]) -> list[T]:
        whole = together(window)
        found = run(view, whole.sweeps, grad, clean_from)
        return whole.finish(found if grad else to_host(found))

    enough = tokens_in_window(view)
    window: list[Pending[T]] = []
    tokens = 0
    for one in waiting:
        window.append(one)
        tokens += one.tokens
        if tokens >= enough:
            yield from finished(window)
            window, tokens = [], 0
    yield from finished(window)


def contrast(
    example: Example, targets: slice, of: Callable[[Example, slice], Pending[Tensor]]
) -> Pending[Tensor]:
    """`of(example, targets)`, as [variant, target], less the same for a whole foil's sequence."""
    if not example.whole_foil:
        return of(example, targets)
    pairing = example.pairing[targets]
    if not (counted := pairing.any(dim=0).nonzero()[:, 0].tolist()):  # Past the foil's end.
        return of(example.without_foil(), targets)
    rivals = slice(counted[0], counted[-1] + 1)

    def subtract(both: list[Tensor]) -> Tensor:
        own, rival = both
        return own - rival @ pairing[:, rivals].T.to(rival)

    both = [of(example.without_foil(), targets), of(example.rival(), rivals)]
    return together(both).then(subtract)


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


def clean_logits(view: View, example: Example) -> Float[Tensor, "target vocab"]:
    """One teacher-forced pass, which serves every target."""
    return pending(Sweep(example, read=whole_logits)).result(view)[0]


def logits_to_compare(view: View, example: Example) -> Float[Tensor, "target vocab"] | None:
    """What `example.read` needs as `clean`, to read variants of the example."""
    return clean_logits(view, example) if example.needs_clean_run else None
