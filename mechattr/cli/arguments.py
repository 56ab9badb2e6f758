"""The arguments that the commands which run a model have in common."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import catalog, defaults
from mechattr.support.errors import MechattrError
from mechattr.support.files import check_writable

DEFAULT_MODEL = "openai-community/gpt2"
_EPILOG = f"""Methods: {", ".join(catalog.METHODS)}. Metrics: {", ".join(catalog.METRICS)}.
NAME.PRESET takes a preset (grad-ellm.published, saliency.inseq, pi-soft-nc.small), and module:Name
is your own. Each setting is a flag: --steps 16 sets it wherever it exists, and
--integrated-gradients.steps 16 in one method. To list them: --method NAME --help."""


def parser(
    command: str,
    summary: str,
    metavar: str,
    about: str,
    method: str = defaults.METHOD,
    metrics: Sequence[str] = ("pi-soft-nc.small", "pi-soft-ns.small"),
    max_tokens: int = 4,
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        prog=f"mechattr {command}",
        description=summary,
        epilog=_EPILOG,
        add_help=False,
        allow_abbrev=False,
    )
    made.set_defaults(command=command, usual_method=method, usual_metrics=metrics)
    add = made.add_argument
    add("input", nargs="?", metavar=metavar, help=about)
    add("-h", "--help", action="store_true", help="show this message")
    add(
        "--method",
        "--methods",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"default: {method}",
    )
    add(
        "--metrics",
        "--metric",
        nargs="*",
        metavar="NAME",
        help=f"default: {' '.join(metrics)}; give none to skip scoring",
    )
    add(
        "--class-defaults",
        action="store_true",
        help="use the Python classes' defaults: the logit, plain grad-ellm, EOS as the filler, "
        "and metrics that ignore a foil",
    )
    add_answer(made, max_tokens)
    add_model(made)
    return made


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="hub name or folder (default: %(default)s)")
    add("--device", help="default: cuda where there is one")
    add("--device-map", metavar="MAP", help="such as auto: split the model over the GPUs")
    add("--dtype", default="float32", help="default: %(default)s")
    add("--trust-remote-code", action="store_true", help="run the code that comes with the model")
    add(
        "--chat-option",
        action="append",
        default=[],
        type=_chat_option,
        metavar="NAME=VALUE",
        help="for the chat template, as in enable_thinking=false",
    )


def add_encoding(parser: argparse.ArgumentParser) -> None:
    about = "of a text file, such as cp1252 or utf-16 (default: %(default)s)"
    parser.add_argument("--encoding", default="utf-8", metavar="NAME", help=about)


def _chat_option(text: str) -> tuple[str, Any]:
    name, is_set, value = text.partition("=")
    if not is_set:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def add_answer(parser: argparse.ArgumentParser, max_tokens: int, readout: str = "log_odds") -> None:
    """How the model is asked, and unless `readout` is empty, what is read from it."""
    add = parser.add_argument
    if readout:
        about = f"{', '.join(catalog.READOUTS)}, or module:name for a function (default: {readout})"
        add("--readout", type=catalog.readout, metavar="NAME", help=about)
    add("--chat", action="store_true", help="send the prompt as a user's message")
    add(
        "--max-tokens",
        type=int,
        default=max_tokens,
        metavar="N",
        help="to generate (default: %(default)s)",
    )
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="above 0, sample instead of taking the top token",
    )
    add("--seed", type=int, help="for sampling, methods and metrics (default: 0)")


def parse(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    check: Callable[[argparse.Namespace], None],
) -> tuple[argparse.Namespace, dict[str, Any], dict[str, Any]]:
    """Refuse what can be refused before importing torch, then add the chosen names' flags."""
    own, settings = catalog.split_settings(parser, argv)
    options = parser.parse_args(own)
    for names in (options.method, options.metrics):
        # A list of names takes in the input that follows it.
        if options.input is None and not options.help and len(names or ()) > 1:
            options.input = names.pop()
    methods = options.method or [defaults.method(options, settings)]
    metrics = options.usual_metrics if options.metrics is None else options.metrics
    for name in methods:
        catalog.check_name("method", name, catalog.METHODS)
    for name in metrics:
        catalog.check_name("metric", name, catalog.METRICS)
    if not options.help:
        check(options)
    chosen = {}
    if not options.help or options.method or options.metrics:
        chosen = {name: catalog.find(name, options.class_defaults) for name in (*methods, *metrics)}
    catalog.add_flags(parser, chosen)
    if options.help:
        parser.print_help()
        parser.exit()
    given = vars(parser.parse_args(settings))
    flags = {flag: text for flag, text in given.items() if flag not in options}
    flags["seed"] = options.seed
    built = {
        name: catalog.configured(name, thing, flags, options.class_defaults)
        for name, thing in chosen.items()
    }
    following = {name: defaults.for_the_question(built[name], options) for name in metrics}
    return options, {name: built[name] for name in methods}, following


def check_outputs(paths: Sequence[Path], *suffixes: str) -> None:
    for path in paths:
        if path.suffix.lower() not in suffixes:
            raise MechattrError(
                f"Cannot tell what to write to {path}. End it in {' or '.join(suffixes)}."
            )
        check_writable(path)


def load_model(options: argparse.Namespace) -> Any:
    return ma.load(options.model, **loading_options(options))


def loading_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: getattr(options, name)
        for name in ("device", "device_map", "dtype", "trust_remote_code")
    }
    return given | {"chat_options": dict(options.chat_option)}
