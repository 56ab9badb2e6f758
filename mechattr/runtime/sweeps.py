"""Sweeps as values that wait, so that those of many examples and metrics can share batches."""

from collections.abc import Iterable, Iterator

from mechattr.core.sweeps import Pending, T, together
from mechattr.core.sweeps import Sweep as Sweep
from mechattr.core.sweeps import whole_logits as whole_logits
from mechattr.runtime import budget
from mechattr.runtime.groups import run
from mechattr.runtime.view import View
from mechattr.support.numerics import to_host


def tokens_in_window(view: View) -> int:
    """Enough work to sort into full batches."""
    return 16 * budget.Sizer(view).tokens()


def results(
    view: View, waiting: Iterable[Pending[T]], grad: bool = False, clean_from: View | None = None
) -> Iterator[T]:
    """Each result in turn. Only a few batches' worth wait at a time.

    Without `grad`, they are finished on the host.
    """

    enough, waiting = tokens_in_window(view), iter(waiting)
    while window := _next_window(waiting, enough):
        whole = together(window)
        found = run(view, whole.sweeps, grad, clean_from)
        yield from whole.finish(found if grad else to_host(found))


def _next_window(waiting: Iterator[Pending[T]], enough: int) -> list[Pending[T]]:
    window, tokens = [], 0
    for one in waiting:
        window.append(one)
        tokens += one.tokens
        if tokens >= enough:
            break
    return window
