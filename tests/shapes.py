"""The checker that jaxtyping applies to the whole package during the tests."""

import inspect
from typing import get_args

from beartype import BeartypeConf, beartype
from jaxtyping import AbstractArray, jaxtyped


def is_shaped(hint):
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(is_shaped, get_args(hint)))


def where_shaped(**settings):
    """`jaxtyped`, which slows every call, for only those functions that have a shape to check."""

    def decorate(thing):
        is_plain = inspect.isfunction(thing) and not any(
            map(is_shaped, thing.__annotations__.values())
        )
        return thing if is_plain else jaxtyped(**settings)(thing)

    return decorate


def checked(fn):
    """Shapes only. Other bad arguments must reach the package's own checks, as a user's do."""
    fn.__annotations__ = {
        name: hint for name, hint in fn.__annotations__.items() if is_shaped(hint)
    }
    # By default it would draw from the global random state, which the tests watch.
    return beartype(fn, conf=BeartypeConf(is_random=False))
