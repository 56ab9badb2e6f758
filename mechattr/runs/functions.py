"""What a Python function does, and the values that it is bound to."""

import dis
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any

_INSTALLED = tuple(
    {sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")}
)
_ALWAYS_LIBRARIES = {"mechattr", "numpy", "torch", *sys.stdlib_module_names}
_READS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


def package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return (name or "").partition(".")[0]


def is_library(thing: Any, own_package: str) -> bool:
    """Whether a function, class or module is known by its name, and its code is not followed.

    A user's `own_package` is followed even where it is installed.
    """
    if isinstance(thing, types.FunctionType):
        # Not `__module__`, which a decorator copies from what it wraps.
        package = thing.__globals__.get("__name__", "").partition(".")[0]
    else:
        package = package_of(thing)
    if package in ("__main__", ""):
        return False
    if package in _ALWAYS_LIBRARIES:
        return True
    module = sys.modules.get(package)
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    is_installed = place.startswith(_INSTALLED) or f"{os.sep}site-packages{os.sep}" in place
    return package != own_package and is_installed


def steps(code: types.CodeType) -> list[Any]:
    """Its instructions, which its name, comments, docstring and place in a file do not change."""
    listed: list[Any] = [code.co_names, code.co_argcount, code.co_kwonlyargcount]
    for step in dis.get_instructions(code):
        is_constant = step.opcode in dis.hasconst
        value = code.co_consts[step.arg or 0] if is_constant else step.arg
        listed.append((step.opname, steps(value) if isinstance(value, types.CodeType) else value))
    return listed


def enclosed(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It has not been assigned yet.
            continue
    return found


def bound_values(function: types.FunctionType, own_package: str) -> dict[str, Any]:
    """Its defaults, and what it reads from enclosing functions and from its module."""
    codes = list(_nested(function.__code__))
    every = (step for code in codes for step in dis.get_instructions(code))
    names = [step.argval for step in every if step.opname in _READS_GLOBAL]
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    found |= enclosed(function) | vars(function)
    attributes = sorted({name for code in codes for name in code.co_names})
    waiting = list(found.items())
    seen = set()
    # Of a user's own module, what the code names: `helpers.SCALE`.
    for name, value in waiting:
        if isinstance(value, types.ModuleType) and value not in seen:
            seen.add(value)
            if not is_library(value, own_package):
                waiting += [(f"{name}.{a}", vars(value)[a]) for a in attributes if a in vars(value)]
    return dict(waiting) | {"defaults": (function.__defaults__, function.__kwdefaults__)}


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)
