"""Work in batches, which are halved when memory runs out, and its progress."""

import collections
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from mechattr.support.errors import MechattrError


def progress(label: str, items: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A tqdm bar that appears after two seconds. `TQDM_DISABLE=1` turns it off."""
    # Stacked bars move the cursor, which only litters a log file.
    position = None if sys.stderr.isatty() else 0
    return tqdm(items, desc=label, total=total, delay=2, leave=False, position=position)


class OutOfMemoryError(MechattrError, torch.OutOfMemoryError):
    """The user's to put right, unless an outer batch can still be halved."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Apple's GPUs raise a plain `RuntimeError`."""
    is_apples = isinstance(error, RuntimeError) and "MPS backend out of memory" in str(error)
    return is_apples or isinstance(error, torch.OutOfMemoryError)


T = TypeVar("T")


class Attempt:
    """One batch. `with attempt as rows:` gives its rows, and notes it if memory runs out."""

    def __init__(self, rows: Sequence[int]) -> None:
        self.rows: Any = rows
        self.size, self.ran_out = len(rows), False

    def __enter__(self) -> Any:
        return self.rows

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.ran_out = is_out_of_memory(error)
        if self.ran_out and self.size == 1:
            if isinstance(error, OutOfMemoryError):  # It names the cause already.
                return False
            raise OutOfMemoryError(
                "One sequence does not fit in memory. Shorten it, or load the model in bfloat16."
            ) from error
        return self.ran_out


def attempts(planned: Iterable[Sequence[int]], label: str) -> Iterator[Attempt]:
    """Each batch in turn. If memory runs out, it comes again in halves, and so do the later ones.

        for attempt in attempts(planned, "examples"):
            with attempt as rows:
                found |= work_on(rows)

    Do the work in a function, so that its tensors are freed before the next batch.
    """
    queue = collections.deque(planned)
    most = max(map(len, queue), default=0)
    with progress(label, total=sum(map(len, queue))) as bar:
        while queue:
            rows = queue.popleft()
            yield (attempt := Attempt(rows[:most]))
            if attempt.ran_out:
                most = attempt.size // 2
                queue.appendleft(rows)
                continue
            if len(rows) > attempt.size:
                queue.appendleft(rows[attempt.size :])
            bar.update(attempt.size)


def slices(count: int, size: int, label: str) -> Iterator[Attempt]:
    """As `attempts`, where the rows are consecutive slices of `range(count)`."""
    planned = (range(first, min(first + size, count)) for first in range(0, count, size))
    for attempt in attempts(planned, label):
        attempt.rows = slice(attempt.rows.start, attempt.rows.stop)
        yield attempt


def in_order(found: Mapping[int, T]) -> list[T]:
    """The results of all the rows, which the batches took in another order."""
    return [found[row] for row in range(len(found))]
