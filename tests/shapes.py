"""The checker that jaxtyping applies to the whole package during the tests."""

from typing import get_args

from beartype import BeartypeConf, beartype
from jaxtyping import AbstractArray


def is_shaped(hint):
    is_array = isinstance(hint, type) and issubclass(hint, AbstractArray)
    return is_array or any(map(is_shaped, get_args(hint)))


def checked(fn):
    """Shapes only. Other bad arguments must reach the package's own checks, as a user's do."""
    fn.__annotations__ = {
        name: hint for name, hint in fn.__annotations__.items() if is_shaped(hint)
    }
    # By default it would draw from the global random state, which the tests watch.
    return beartype(fn, conf=BeartypeConf(is_random=False))
