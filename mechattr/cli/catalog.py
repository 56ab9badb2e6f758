"""Methods and metrics by name, with a flag for each of their dataclass fields."""

import argparse
import ast
import dataclasses
import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import mechattr as ma
from mechattr.support.errors import MechattrError, unknown

METHODS = """grad-lrp grad-ellm attention rollout saliency input-x-gradient integrated-gradients
    deep-lift attn-lrp gim value-zeroing reagent occlusion kernel-shap partition-shap perturbation
    clp infill attention-x-ig context-cite arc-jsd at2 proxy-spex cage random uniform""".split()
METRICS = """necessity soft-nc soft-ns pi-soft-nc pi-soft-ns deletion insertion comprehensiveness
    sufficiency auprc token-f1 token-class-mass seed-stability baseline-stability
    input-stability cost coverage rise mas top-k-drop lds specificity""".split()
READOUTS = ("log_odds", "logit", "log_prob", "probability", "rivals", "kl")
_PRESETS = ("recommended", "published", "small", "inseq", "cage")
_FUNCTIONS = ("words", "sentences", "fixed", "fixed-experts", "dynamic", "hellinger", "masked-lm")


def _key(name: str) -> str:
    return name.replace("-", "").replace("_", "").lower()


def check_name(what: str, name: str, known: Sequence[str]) -> None:
    if ":" not in name and _key(name.partition(".")[0]) not in map(_key, known):
        raise unknown(what, name, [*known, "module:Name"])


def find(name: str) -> Any:
    """`grad-ellm`, `grad-ellm.published` or `module:Name`, built with its defaults."""
    if ":" in name:
        thing = _plug_in(name)
        return thing() if isinstance(thing, type) else thing
    base, _, preset = name.partition(".")
    # A class sorts before a function of the same name: CAGE, not cage.
    thing = getattr(ma, min(public for public in dir(ma) if _key(public) == _key(base)))
    if preset:
        presets = [known for known in _PRESETS if hasattr(thing, known)]
        if preset not in presets:
            raise unknown(f"preset of {base}", preset, presets)
        return getattr(thing, preset)()
    return thing() if isinstance(thing, type) else thing


def named(things: Sequence[Any]) -> dict[str, Any]:
    """Our own methods or metrics, each under the name that its flags begin with."""
    names = {_key(name): name for name in (*METHODS, *METRICS)}
    return {names[_key(type(thing).__name__)]: thing for thing in things}


def _plug_in(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise MechattrError(f"Cannot import {name}: {error}. Write it as module:Name.") from error


def _fields(thing: Any) -> list[str]:
    return (
        [f.name for f in dataclasses.fields(thing) if f.init]
        if dataclasses.is_dataclass(thing)
        else []
    )


def split_settings(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The parser's own arguments, and the flags that it does not know yet, each with its value."""
    own, settings, rest = list[str](), list[str](), iter(argv)
    for word in rest:
        flag = word.partition("=")[0]
        if word == "--":
            own += [word, *rest]
        elif re.fullmatch(r"--\w\S*", flag) and flag not in parser._option_string_actions:
            settings.append(word if "=" in word else f"{word}={next(rest, '')}")
        else:
            own.append(word)
    return own, settings


def add_flags(parser: argparse.ArgumentParser, chosen: Mapping[str, Any]) -> None:
    """`--NAME.field` sets one; `--field` sets it in all that have it."""
    for name, thing in chosen.items():
        group = parser.add_argument_group(f"settings of {name}")
        for field in _fields(thing):
            now, flag = getattr(thing, field), field.replace("_", "-")
            shown = str(getattr(now, "__name__", now)).replace("%", "%%")
            spellings = dict.fromkeys(
                f"--{prefix}.{flag}" for prefix in (name.partition(".")[0], name)
            )
            for spelling in spellings:
                _add(
                    group,
                    spelling,
                    f"default: {shown}" if spelling == next(iter(spellings)) else None,
                )
            _add(group, f"--{flag}", None)


def _add(group: Any, flag: str, text: str | None) -> None:
    if flag not in group._option_string_actions:
        group.add_argument(flag, metavar="VALUE", help=text or argparse.SUPPRESS)


def configured(name: str, thing: Any, flags: Mapping[str, Any]) -> Any:
    changes = {}
    for field in _fields(thing):
        for flag in (field, f"{name.partition('.')[0]}.{field}", f"{name}.{field}"):
            if (text := flags.get(flag.replace("-", "_"))) is not None:
                ours = type(thing).__module__.startswith("mechattr.")
                text = str(text)
                changes[field] = _own_value(field, text) if ours else value(text)
    return dataclasses.replace(thing, **changes) if changes else thing


def _own_value(field: str, text: str) -> Any:
    """`base` names a method, and `context` and `of` may quote the text, whatever it looks like."""
    if field == "base":
        check_name("method", text, METHODS)
        return find(text)
    if field == "context" or (field == "of" and not re.fullmatch(r"[-\d\s,()\[\]]+", text)):
        return text
    return value(text)


def readout(text: str) -> Any:
    """The type of `--readout`. Nothing here needs torch, unless a plug-in does."""
    if ":" in text:
        return find(text)
    if text not in READOUTS:
        raise argparse.ArgumentTypeError(str(unknown("readout", text, [*READOUTS, "module:name"])))
    return text


def value(text: str) -> Any:
    """A Python literal, one of our functions, a plug-in, or the text itself."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        if text in _FUNCTIONS or ":" in text:
            return find(text)
        return {"true": True, "false": False, "none": None, "tokens": None}.get(text, text)
