"""What keeps a row's work to itself: its seeds, its warnings and its failures."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, cast

from mechattr.core.score import UNDEFINED
from mechattr.runs.records import Explanation, Record, Result
from mechattr.support.errors import MechattrError, MechattrWarning, printable
from mechattr.support.seeds import stream
from mechattr.support.settings import has_setting


def with_seed(thing: Any, key: object) -> Any:
    """A method or metric whose seed comes from its own and the example, and from nothing else."""
    if has_setting(thing, "base"):  # A method that wraps another.
        thing = dataclasses.replace(thing, base=with_seed(thing.base, key))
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
        entry.error = reason_for(error)


def reason_for(error: Exception) -> str:
    is_ours = isinstance(error, MechattrError)
    return printable(str(error) if is_ours else f"{type(error).__name__}: {error}")
