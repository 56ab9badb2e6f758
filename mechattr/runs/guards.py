"""What keeps a row's work to itself: its seeds, its warnings and its failures."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from mechattr.core.score import UNDEFINED
from mechattr.runs.records import Explanation, Record, Result
from mechattr.support.errors import MechattrError, MechattrWarning, printable
from mechattr.support.seeds import stream
from mechattr.support.settings import has_setting

Row = TypeVar("Row")
Found = TypeVar("Found")


@contextlib.contextmanager
def seeded(thing: Any, key: object) -> Iterator[Any]:
    """Its own seed, and torch's for a user's function, come from the example and nothing else."""
    seed = stream(getattr(thing, "seed", 0), key).initial_seed()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield _with_seed(thing, key)


def _with_seed(thing: Any, key: object) -> Any:
    if has_setting(thing, "base"):  # A method that wraps another.
        thing = dataclasses.replace(thing, base=_with_seed(thing.base, key))
    if has_setting(thing, "seed"):
        return dataclasses.replace(thing, seed=stream(thing.seed, key).initial_seed())
    return thing


@contextlib.contextmanager
def collecting_warnings(*records: Record) -> Iterator[None]:
    """They are kept for the first record, but for the doubts that are stored as flags."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", MechattrWarning)
        yield
    stored = {flag for record in records for flag in _flags(record)} if caught else set()
    for warning in caught:
        message = str(warning.message)
        if warning.category is not MechattrWarning or not any(flag in message for flag in stored):
            records[0].warnings.append((warning.category, message))


def _flags(record: Record) -> Iterator[str]:
    for explanation in record.methods.values():
        yield from cast(list[str], (explanation.attribution or {}).get("flags", []))
        for result in explanation.results:
            yield from result.flags
            if result.value is None:
                yield UNDEFINED


@contextlib.contextmanager
def recording(entry: Record | Explanation | Result) -> Iterator[None]:
    """A failure becomes the entry's reason."""
    try:
        yield
    except Exception as error:
        entry.error = printable(
            str(error) if isinstance(error, MechattrError) else f"{type(error).__name__}: {error}"
        )


def attempted(
    rows: Sequence[Row], compute: Callable[[Sequence[Row]], Sequence[Found]]
) -> list[tuple[Row, Found]]:
    """Each row with its result, for those that can be computed together.

    The others are left to be computed alone, which records why they fail. So are all, if a user's
    code draws from torch's generator, as each row has a seed of its own for that.
    """
    if len(rows) < 2:
        return []
    with torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        try:
            found = list(zip(rows, compute(rows), strict=True))
            return found if state.equal(torch.get_rng_state()) else []
        except Exception:
            half = len(rows) // 2
    return attempted(rows[:half], compute) + attempted(rows[half:], compute)
