"""Digests of methods, metrics, edits and models, which are the same in every process."""

import argparse
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import logging
import re
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import pydantic
import torch
import xxhash
from torch import Tensor, nn

from mechattr.core.basis import Basis
from mechattr.core.intervention import Edit
from mechattr.features.functions import FunctionCoder
from mechattr.runs import functions
from mechattr.runtime.model import Model
from mechattr.support.numerics import hash_tensors

_SPELLED = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, slice),
    *(enum.Enum, PurePath, datetime.date, datetime.timedelta, np.dtype, torch.dtype),
)
_OF_NO_EFFECT = (torch.device, logging.Logger)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_OF_EVERY_MODULE = set(vars(nn.Module()))


class Fingerprint(pydantic.BaseModel):
    """For each part of a thing, its digest: several, if running it was seen to change that part."""

    parts: dict[str, list[str]]
    unknown: list[str] = []
    """The types of whatever it holds that has no digest."""
    python: str | None = None
    """The version that compiled a user's code in it, if it has any."""


def fingerprint(thing: Any) -> Fingerprint:
    """Of a dict, the parts are its items."""
    walk = _Walk(functions.package_of(_maker(thing)))
    try:
        named = thing if type(thing) is dict else walk.parts(thing)
        parts = {name: [walk.digest(part, thing)] for name, part in named.items()}
    except RecursionError:
        return Fingerprint(parts={}, unknown=["values nested too deeply"])
    python = "{}.{}".format(*sys.version_info) if walk.has_code else None
    return Fingerprint(parts=parts, unknown=sorted(walk.unknown), python=python)


def of_tensors(tensors: Iterable[Tensor]) -> str:
    """A model's weights are too many for the slower hash that results store of their edits."""
    return hash_tensors(tensors, xxhash.xxh3_128)


def of_tokenizer(tokenizer: Any) -> str:
    if tokenizer is None:
        return ""
    content = [tokenizer.get_vocab(), tokenizer.chat_template]
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def _maker(thing: Any) -> Any:
    while isinstance(thing, functools.partial):
        thing = thing.func
    return thing if isinstance(thing, types.FunctionType | types.MethodType) else type(thing)


class _Walk:
    def __init__(self, own_package: str) -> None:
        self.own_package, self.has_code = own_package, False
        self.unknown: set[str] = set()
        # Each value is kept, so that no other takes its id.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, thing: Any, owner: Any = None) -> str:
        if owner is not None:
            self._seen[id(owner)] = owner, "itself"
        if isinstance(thing, _SPELLED):
            return _hashed(repr(str(thing) if isinstance(thing, str) else thing))
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "itself"
            self._seen[id(thing)] = thing, self._of_new(thing)
        return self._seen[id(thing)][1]

    def _of_new(self, thing: Any) -> str:
        if isinstance(thing, Tensor):
            return of_tensors([thing])
        if isinstance(thing, np.ndarray) and thing.dtype != object:
            return xxhash.xxh3_128_hexdigest(
                f"{thing.dtype}{thing.shape}".encode() + thing.tobytes()
            )
        if isinstance(thing, np.ndarray | np.generic):
            return self.digest(thing.tolist())
        if isinstance(thing, set | frozenset):
            return _hashed(sorted(map(self.digest, thing)))
        if isinstance(thing, list | tuple | deque) and not callable(thing):
            return _hashed([self.digest(item) for item in thing])
        return _hashed([(name, self.digest(part)) for name, part in self.parts(thing).items()])

    def parts(self, thing: Any) -> dict[str, Any]:
        """What decides its behaviour, by the names that a user knows."""
        match thing:
            case types.FunctionType():
                return self._of_function(thing)
            case types.MethodType():
                return {"code": thing.__func__, "self": thing.__self__}
            case functools.partial():
                bound = {f"argument {name}": x for name, x in sorted(thing.keywords.items())}
                return self.parts(thing.func) | {"arguments": thing.args} | bound
            case type():
                return self._of_class(thing)
            case types.ModuleType():
                return {"name": thing.__name__}
            case types.BuiltinFunctionType():
                owner = None if isinstance(thing.__self__, type) else thing.__self__
                is_method = isinstance(owner, dict | list | set | Tensor | re.Pattern | str)
                return {"name": thing.__name__, "self": owner if is_method else None}
            case types.MethodDescriptorType() | types.WrapperDescriptorType() | np.ufunc():
                return {"name": thing.__name__}
            case property():
                return {"code": thing.fget}
            case functools.cached_property():
                return {"code": thing.func}
            case re.Pattern():
                return {"pattern": thing.pattern, "flags": thing.flags}
            case pd.DataFrame() | pd.Series():
                return {"cells": thing.to_csv()}
            case torch.Generator():
                return {"state": thing.get_state()}
        return self._of_ours(thing) or self._of_instance(thing)

    def _of_ours(self, thing: Any) -> dict[str, Any]:
        """These hold caches, or closures that stand for values which they also list."""
        match thing:
            case Edit():
                values = (thing.change, thing.values) if thing.tensors is None else thing.tensors
                return {"kind": thing.kind, "site": thing.site, "values": values}
            case Model():
                return {"weights": of_tensors(thing.weights), "edits": thing.intervention.edits}
            case FunctionCoder():
                return {"functions": thing.functions, "centre": thing.centre, "site": thing.site}
            case Basis() if thing.digest():
                return {"role": thing.role, "values": thing.digest()}
        return {}

    def _of_function(self, function: types.FunctionType) -> dict[str, Any]:
        if not functions.is_library(function, self.own_package):
            self.has_code = True
            bound = functions.bound_values(function, self.own_package)
            return bound | {"code": functions.steps(function.__code__)}
        if hasattr(function, "__wrapped__"):
            return self.parts(function.__wrapped__)
        name = function.__code__.co_name
        # The names of these, and their order, may differ in another release of the library.
        values = sorted(map(self.digest, functions.enclosed(function).values()))
        return {"type": f"{functions.package_of(function)}.{name}", "values": values}

    def _of_class(self, cls: type) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if functions.is_library(base, self.own_package):
                found["type"] = f"{functions.package_of(base)}.{base.__name__}"
            else:
                found |= {name: x for name, x in vars(base).items() if _is_written(base, name)}
        return dict(sorted(found.items()))

    def _of_instance(self, thing: Any) -> dict[str, Any]:
        cls = type(thing)
        is_users = not functions.is_library(cls, self.own_package)
        found = {"type": cls}
        if isinstance(thing, _SPELLED + _OF_NO_EFFECT):
            return found if isinstance(thing, _OF_NO_EFFECT) else {"value": thing}
        if isinstance(thing, nn.Module):
            weights = of_tensors([*thing.parameters(), *thing.buffers()])
            return found | {"weights": weights} | self._of_layers(thing, is_users)
        if is_users or isinstance(thing, _NAMESPACES):
            items = {"items": list(thing.items())} if isinstance(thing, dict) else {}
            return found | _attributes(thing) | items
        if dataclasses.is_dataclass(thing):
            return found | {one.name: getattr(thing, one.name) for one in dataclasses.fields(thing)}
        if isinstance(thing, Mapping) or hasattr(thing, "cache_dict"):
            return {"items": list(thing.items())}
        if hasattr(thing, "__wrapped__"):
            return self.parts(thing.__wrapped__)
        if hasattr(thing, "get_vocab"):
            return {"tokenizer": of_tokenizer(thing)}
        if functions.package_of(cls) == "mechattr":
            return found | _attributes(thing)
        self.unknown.add(cls.__name__)
        return found

    def _of_layers(self, module: nn.Module, is_users: bool) -> dict[str, Any]:
        """A library's layer has its settings as plain attributes. A user's may hold anything."""
        own = {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE}
        if not is_users:
            own = {name: x for name, x in own.items() if isinstance(x, int | float | Tensor)}
        has_own_layers = is_users or isinstance(module, nn.Sequential | nn.ModuleList)
        return dict(sorted(own.items())) | {"layers": [*module.children()] * has_own_layers}


def _is_written(cls: type, name: str) -> bool:
    """As against what Python, or `dataclass`, adds to a class."""
    if name.startswith("__"):
        start = "__post_init__" if dataclasses.is_dataclass(cls) else "__init__"
        return name in (start, "__call__", "__getitem__", "__getattr__", "__enter__")
    is_field = inspect.isdatadescriptor(vars(cls)[name])
    return isinstance(vars(cls)[name], property) or not (is_field or name.startswith("_abc_"))


def _attributes(thing: Any) -> dict[str, Any]:
    members = (vars(cls).items() for cls in type(thing).__mro__)
    slots = [n for own in members for n, x in own if isinstance(x, types.MemberDescriptorType)]
    names = [*getattr(thing, "__dict__", ()), *(n for n in slots if not n.startswith("__"))]
    found = {f".{name}": getattr(thing, name, None) for name in sorted(names)}
    return found | ({"items": list(thing)} if isinstance(thing, tuple | list) else {})


def _hashed(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(content).encode())
