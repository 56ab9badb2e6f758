"""Digests of methods, metrics, edits and models, which are the same in every process.

A user's function is known by its instructions and the values that it reads. A hash of its pickle
and source would miss the helpers that it imports, and would change with a comment.
"""

import argparse
import dataclasses
import datetime
import dis
import enum
import functools
import inspect
import json
import logging
import os
import re
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
import pydantic
import torch
import xxhash
from torch import Tensor, nn

from mechattr.core.edits import Edit
from mechattr.core.site import Basis
from mechattr.features.coder import FunctionCoder
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import hash_tensors
from mechattr.text import prompts

_CHANGES_NO_RESULT = re.compile(
    r"^_|name|path|source|revision|version|device|dtype|checkpoint|seed|cache|^output_.*s$"
)
_LIBRARIES = ("mechattr", "torch", "transformer-lens", "transformers")


_SPELLED = (
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range, slice),
    *(enum.Enum, PurePath, datetime.date, datetime.timedelta, np.dtype, torch.dtype),
)
_OF_NO_EFFECT = (torch.device, logging.Logger)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
_OF_EVERY_MODULE = set(vars(nn.Module()))


_INSTALLED = tuple(
    {sysconfig.get_path(name) + os.sep for name in ("stdlib", "platstdlib", "purelib", "platlib")}
)
_ALWAYS_LIBRARIES = {"mechattr", "numpy", "torch", *sys.stdlib_module_names}
_READS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")


class Fingerprint(pydantic.BaseModel):
    """For each part of a thing, its digest: several, if running it was seen to change that part."""

    parts: dict[str, list[str]]
    unknown: list[str] = []
    """The types of whatever it holds that has no digest."""
    python: str | None = None
    """The version that compiled a user's code in it, if it has any."""


@dataclass(frozen=True)
class Identity:
    about: dict[str, Any]
    contents: Fingerprint
    edits: Fingerprint
    probe: list[float]
    libraries: dict[str, str]
    classes: tuple[str, ...]

    @classmethod
    def of(cls, model: Model) -> "Identity":
        processor = model.processor
        about = {**model.origin(), "edits": len(model.intervention.edits)}
        about["is_classifier"] = processor.is_classifier
        if processor.chat_options:
            about["chat_options"] = processor.chat_options
        digests = {
            "weights": [of_tensors(model.weights)],
            "tokenizer": [of_tokenizer(processor.tokenizer)],
            **{name: [text] for name, text in _settings(model).items()},
        }
        return cls(
            about,
            Fingerprint(parts=digests),
            fingerprint(edits_of(model)),  # Before the probe, which a hook may keep count of.
            _probe(model),
            {name: metadata.version(name) for name in _LIBRARIES},
            tuple(processor.cfg.classes) if processor.is_classifier else (),
        )


def _settings(model: Model) -> dict[str, str]:
    """What a short probe cannot show, such as a sliding window, or whether text gets a BOS."""
    processor, own = model.processor, getattr(model.original, "config", None)
    config = {} if own is None else own.get_text_config().to_dict()
    found = {"stop tokens": json.dumps(sorted(processor.stop_ids))}
    if settings := processor.generation_settings:
        found["generation_config"] = json.dumps(settings, default=repr)
    if processor.tokenizer is not None:
        found["first tokens"] = json.dumps(prompts.fixed_ids(processor, 4).tokens.tolist())
    for owner, settings in {"config": config, "cfg": vars(processor.cfg)}.items():
        for name, value in settings.items():
            is_plain = isinstance(value, int | float | str | list | tuple | dict | None)
            if is_plain and not _CHANGES_NO_RESULT.search(name):
                found[f"{owner}.{name}"] = json.dumps(value, default=lambda x: type(x).__name__)
    return {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in found.items()}


def edits_of(model: Model) -> dict[str, Any]:
    """By part, with the hooks that were added to `model.hooked`."""
    parts: dict[str, Any] = {}
    for number, edit in enumerate(model.intervention.edits):
        parts[f"kind or site of edit {number}"] = edit.kind, edit.site
        parts[f"values of edit {number}"] = edit
    for number, (place, hook) in enumerate(model.user_hooks()):
        parts[f"place of hook {number}"] = place
        parts[f"hook {number}"] = hook
    return parts


def _probe(model: Model) -> list[float]:
    """A sample of the logits on fixed ids."""
    cfg = model.hooked.cfg
    ids = torch.arange(min(32, cfg.n_ctx)) * 7919 % cfg.d_vocab
    try:
        logits = model.logits(ids)
    except (MechattrError, IndexError, RuntimeError):
        # Edits that need a span or a counterfactual cannot run on bare ids.
        logits = Model(model.hooked).logits(ids)
    return logits[:, :: max(1, logits.shape[1] // 4)].flatten().float().tolist()


def fingerprint(thing: Any) -> Fingerprint:
    """Of a dict, the parts are its items."""
    walk = _Walk(package_of(_maker(thing)))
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
        if not is_library(function, self.own_package):
            self.has_code = True
            bound = bound_values(function, self.own_package)
            return bound | {"code": steps(function.__code__)}
        if hasattr(function, "__wrapped__"):
            return self.parts(function.__wrapped__)
        name = function.__code__.co_name
        # The names of these, and their order, may differ in another release of the library.
        values = sorted(map(self.digest, enclosed(function).values()))
        return {"type": f"{package_of(function)}.{name}", "values": values}

    def _of_class(self, cls: type) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            if is_library(base, self.own_package):
                found["type"] = f"{package_of(base)}.{base.__name__}"
            else:
                found |= {name: x for name, x in vars(base).items() if _is_written(base, name)}
        return dict(sorted(found.items()))

    def _of_instance(self, thing: Any) -> dict[str, Any]:
        cls = type(thing)
        is_users = not is_library(cls, self.own_package)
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
        if package_of(cls) == "mechattr":
            return found | _attributes(thing)
        self.unknown.add(cls.__name__)
        return found

    def _of_layers(self, module: nn.Module, is_users: bool) -> dict[str, Any]:
        """A library's layer has its settings as plain attributes. A user's may hold anything."""
        own = {name: x for name, x in vars(module).items() if name not in _OF_EVERY_MODULE}
        if not is_users:
            own = {name: x for name, x in own.items() if isinstance(x, int | float | Tensor)}
        has_own_layers = is_users or isinstance(module, nn.Sequential | nn.ModuleList)
        layers = list(module.children()) if has_own_layers else []
        return dict(sorted(own.items())) | {"layers": layers}


def _is_written(cls: type, name: str) -> bool:
    """Whether the user wrote this member of the class, and not Python or `dataclass`."""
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
