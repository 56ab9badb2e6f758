"""Methods and metrics are frozen dataclasses whose fields are checked against their annotations."""

import dataclasses
import functools
import os
import re
from typing import Annotated, Any, cast, get_type_hints

import pydantic

from mechattr.support.errors import MechattrError
from mechattr.support.files import public_name

Count = Annotated[int, pydantic.Field(ge=1)]
Share = Annotated[float, pydantic.Field(gt=0, le=1)]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_FUNCTION = re.compile(r"<function (?:\S*\.)?(\S+) at 0x[0-9a-fA-F]+>")


@dataclasses.dataclass(frozen=True)
class Settings:
    """Refuses a bad setting when the object is built, not after the long work."""

    def __post_init__(self) -> None:
        for name, adapter in _adapters(cast(Any, type(self))).items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, adapter.validate_python(value))
            except pydantic.ValidationError as error:
                reasons = "; or ".join(dict.fromkeys(item["msg"] for item in error.errors()))
                raise MechattrError(
                    f"{type(self).__name__} cannot take {name}={value!r}: {reasons}."
                ) from None


@functools.cache
def _adapters(cls: Any) -> dict[str, Any]:
    hints = get_type_hints(cls, include_extras=True)
    return {
        field.name: pydantic.TypeAdapter(hints[field.name]) for field in dataclasses.fields(cls)
    }


def has_setting(thing: object, name: str) -> bool:
    return dataclasses.is_dataclass(thing) and name in {f.name for f in dataclasses.fields(thing)}


def with_settings(thing: Any, **changes: object) -> Any:
    """A copy of a method or metric for which `has_setting` holds."""
    return dataclasses.replace(thing, **changes)


def spelled_out(thing: Any) -> str | None:
    """With every setting, so that it keeps its meaning when a default changes."""
    return describe(thing, every=True) if dataclasses.is_dataclass(thing) else None


def describe(thing: Any, every: bool = False) -> str:
    """A name with the settings that differ from the defaults: `GradELLM(layers=2)`."""
    if not dataclasses.is_dataclass(thing):
        if hasattr(thing, "__name__"):
            return thing.__name__
        return type(thing).__name__ if callable(thing) else _lasting_repr(thing)
    changed = ", ".join(
        f"{field.name}={describe(getattr(thing, field.name), every)}"
        for field in dataclasses.fields(thing)
        if field.repr and (every or _differs(getattr(thing, field.name), field.default))
    )
    return f"{type(thing).__name__}({changed})" if changed else type(thing).__name__


def _differs(value: Any, default: Any) -> bool:
    return value is not default and (bool(getattr(value, "ndim", 0)) or bool(value != default))


def _lasting_repr(thing: object) -> str:
    """The same in every process: with no address, and a set in order."""
    if isinstance(thing, str):
        return repr(public_name(thing) if os.path.isabs(thing) and os.path.isdir(thing) else thing)
    if isinstance(thing, set | frozenset) and not all(isinstance(x, int) for x in thing):
        return "{" + ", ".join(sorted(map(_lasting_repr, thing))) + "}"
    return _ADDRESS.sub("", _FUNCTION.sub(r"\1", repr(thing)))
