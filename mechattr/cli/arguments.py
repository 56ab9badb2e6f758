"""The arguments that commands have in common: the model, the prompt, and the files to write."""

import argparse
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mechattr as ma
from mechattr.cli import catalog
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, inert
from mechattr.support.files import check_writable

SUMMARIES = {
    "explain": "explain a model's answer to one prompt, and say how far to trust the explanation",
    "cite": "answer a question from documents, and find the passages that each claim rests on",
    "graph": "trace a model's answer through its reasoning back to the prompt",
    "interactions": "find the words that change a model's answer together",
    "patchscope": "read a word's hidden state at each layer, plainly and with BALOR",
    "circuit": "find a circuit on half of a file's prompt pairs, and test it on the rest",
    "neurons": "trace one answer through the model's neurons, and test the graph by removing them",
    "run": "score methods over a data set; the same command resumes, or adds what is missing",
    "report": "print the table of a run, and write it as a page or as CSV",
    "check": "compare a model with plain transformers, and list what works on it",
}
DEFAULT_MODEL = "openai-community/gpt2"
_EPILOG = f"""Methods: {", ".join(catalog.METHODS)}. Metrics: {", ".join(catalog.METRICS)}.
NAME.PRESET takes a preset (grad-ellm.published, saliency.inseq, pi-soft-nc.small), and module:Name
is your own. Each setting is a flag: --steps 16 sets it wherever it exists, and
--integrated-gradients.steps 16 in one method. To list them: --method NAME --help."""


_ABOUT_METHOD = "the recommended one for the model"


_BEGINNINGS = {
    # Pages of earlier releases have no generator, and are known by their empty icon.
    "page": rb'<!doctype html>.*(?:content="mechattr"|<link rel="icon" href="data:,">\s*<title>)',
    "table": rb'\xef\xbb\xbf"method","metric",',
    "MIB circuit": rb'\s*\{\s*"cfg":\s*\{\s*"n_layers"',
    "Neuronpedia graph": rb'\s*\{\s*"metadata":.*"generator":\s*\{\s*"name":\s*"mechattr"',
}
_HEAD = 1024


@dataclass(frozen=True)
class Usual:
    """What a command uses where no name is given: those of its Python call, and their help."""

    method: Callable[[], Any]
    metrics: Callable[[], Sequence[Any]]
    about_method: str
    about_metrics: str


def _recommended() -> Any:
    from mechattr.methods.recommended import recommended

    return recommended()


def _usual_metrics() -> Sequence[Any]:
    from mechattr.runs.run import usual_metrics

    return usual_metrics()


FOR_A_RUN = Usual(
    _recommended, _usual_metrics, _ABOUT_METHOD, "necessity, and the small presets of pi-soft"
)
FOR_A_VERDICT = Usual(_recommended, list, _ABOUT_METHOD, "the verdict, to which any are added")


def parser(
    command: str,
    summary: str,
    metavar: str,
    about: str,
    usual: Usual,
    max_tokens: int | None = defaults.SHORT_ANSWER,
    about_max_tokens: str = "",
) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        prog=f"mechattr {command}",
        description=summary,
        epilog=_EPILOG,
        add_help=False,
        allow_abbrev=False,
    )
    made.set_defaults(command=command, usual=usual)
    add = made.add_argument
    add("input", nargs="?", metavar=metavar, help=about)
    add("-h", "--help", action="store_true", help="show this message")
    add(
        "--method",
        "--methods",
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"default: {usual.about_method}",
    )
    add(
        "--metrics",
        "--metric",
        nargs="*",
        metavar="NAME",
        help=f"default: {usual.about_metrics}; give none to skip scoring",
    )
    add_readout(made)
    add_answer(made, max_tokens, about_max_tokens or str(max_tokens or defaults.WHOLE_ANSWER))
    add_model(made)
    return made


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help="hub name or folder, of a model or of a peft adapter (default: %(default)s)",
    )
    add("--device", help="default: cuda where there is one")
    add("--device-map", metavar="MAP", help="such as auto: split the model over the GPUs")
    add("--dtype", help="default: the checkpoint's own with CUDA, and otherwise float32")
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
    parser.add_argument("--encoding", default=defaults.ENCODING, metavar="NAME", help=about)


def _chat_option(text: str) -> tuple[str, Any]:
    name, is_set, value = text.partition("=")
    if not is_set:
        raise argparse.ArgumentTypeError(f"write NAME=VALUE, not {text!r}")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def add_readout(parser: argparse.ArgumentParser) -> None:
    about = (
        f"{', '.join(catalog.READOUTS)}, or module:name for a function (default: the log of the "
        "target's odds, against all other answers or against the foil)"
    )
    parser.add_argument("--readout", type=catalog.readout, metavar="NAME", help=about)


def add_answer(parser: argparse.ArgumentParser, max_tokens: int | None, about: str) -> None:
    """How the model is asked. `about` says what the default of `max_tokens` comes to."""
    add = parser.add_argument
    add("--chat", action="store_true", help="send the prompt as a user's message")
    add(
        "--max-tokens",
        type=int,
        default=max_tokens,
        metavar="N",
        help=f"to generate (default: {about})",
    )
    add(
        "--temperature",
        type=float,
        default=0.0,
        help="above 0, sample instead of taking the top token",
    )
    add("--top-k", type=int, metavar="N", help="sample from only the likeliest N tokens")
    add("--top-p", type=float, metavar="P", help="or from the likeliest that add up to P")
    add("--seed", type=int, help="for sampling, methods and metrics (default: 0)")


def parse(
    parser: argparse.ArgumentParser,
    argv: Sequence[str],
    check: Callable[[argparse.Namespace], None],
) -> tuple[argparse.Namespace, dict[str, Any], dict[str, Any]]:
    """Refuse what can be refused before importing torch, then add the chosen names' flags.

    There is no method if none is named and no flag sets one: Python then chooses by the model.
    """
    own, settings = catalog.split_settings(parser, argv)
    options = parser.parse_args(own)
    for names in (options.method, options.metrics):
        # A list of names takes in the input that follows it.
        if options.input is None and not options.help and len(names or ()) > 1:
            options.input = names.pop()
    methods, metrics = options.method or [], options.metrics or []
    for name in methods:
        catalog.check_name("method", name, catalog.METHODS)
    for name in metrics:
        catalog.check_name("metric", name, catalog.METRICS)
    if not options.help:
        check(options)
    explaining = {name: catalog.find(name) for name in methods}
    scoring = {name: catalog.find(name) for name in metrics}
    if not options.help or methods or metrics:
        explaining = explaining or catalog.named([options.usual.method()])
        if options.metrics is None:
            scoring = catalog.named(options.usual.metrics())
    catalog.add_flags(parser, explaining | scoring)
    if options.help:
        parser.print_help()
        parser.exit()
    given = vars(parser.parse_args(settings))
    flags = {flag: text for flag, text in given.items() if flag not in options}
    flags["seed"] = options.seed
    built = {name: catalog.configured(name, one, flags) for name, one in explaining.items()}
    if not methods and all(built[name] is explaining[name] for name in built):
        built = {}
    return options, built, {n: catalog.configured(n, one, flags) for n, one in scoring.items()}


def load_model(options: argparse.Namespace) -> Any:
    return ma.load(options.model, **loading_options(options))


def loading_options(options: argparse.Namespace) -> dict[str, Any]:
    given = {
        name: getattr(options, name)
        for name in ("device", "device_map", "dtype", "trust_remote_code")
    }
    return given | {"chat_options": dict(options.chat_option)}


def prompt_parser(command: str, summary: str, saved: str, *usual: Any) -> argparse.ArgumentParser:
    made = parser(command, summary, "PROMPT", "the text that the model is given", *usual)
    made.set_defaults(kinds={".html": "page", ".json": saved})
    add_target(made, f"a .html page or a .json {saved}")
    about = "a piece of the human rationale"
    made.add_argument("--gold", action="append", default=[], metavar="TEXT", help=about)
    return made


def add_target(parser: argparse.ArgumentParser, written: str) -> None:
    add = parser.add_argument
    add("--target", help="the text or class to explain (default: the model's own answer)")
    add("--pair", metavar="TEXT", help="a classifier's second sentence")
    add("--foil", help="explain the target as against this text or class")
    add("--out", action="append", default=[], type=Path, metavar="FILE", help=written)


def check_prompt(options: argparse.Namespace) -> None:
    if not options.input:
        raise MechattrError(
            f'The prompt is empty or missing. Try: mechattr {options.command} "The sky is"'
        )
    if options.max_tokens is not None and options.max_tokens < 1:
        raise MechattrError("--max-tokens must be at least 1.")
    check_outputs(options.out, options.kinds)


def prompt_example(model: Any, options: argparse.Namespace) -> Any:
    prompt = [{"role": "user", "content": options.input}] if options.chat else options.input
    if options.target is not None or options.pair is not None or model.is_classifier:
        given = {"foil": options.foil, "gold": options.gold, "pair": options.pair}
        return model.example(prompt, options.target, readout=options.readout, **given)
    start = model.example(prompt, gold=options.gold) if options.gold else prompt
    return model.generate(
        start,
        options.max_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        seed=options.seed or 0,
        foil=options.foil,
        readout=options.readout,
    )


def check_outputs(paths: Sequence[Path], kinds: dict[str, str], source: str | None = None) -> None:
    """`kinds` has what each suffix stands for. Only a file of that kind is replaced."""
    for path in paths:
        if (kind := kinds.get(path.suffix.lower())) is None:
            raise MechattrError(
                f"Cannot tell what to write to {path}. End it in {' or '.join(kinds)}."
            )
        check_writable(path)
        if source and path.exists() and os.path.exists(source) and path.samefile(source):
            raise MechattrError(f"{path} is the input, which would be lost. Choose another name.")
        if path.exists() and path.stat().st_size and not _is_of_kind(path, kind):
            raise MechattrError(
                f"{path} exists, and is no {kind} that mechattr wrote. Choose another name, or "
                "delete it first."
            )


def _is_of_kind(path: Path, kind: str) -> bool:
    stored = rb'\s*\{\s*"format":\s*"mechattr\.%b"' % kind.encode()
    with path.open("rb") as file:
        return bool(re.match(_BEGINNINGS.get(kind, stored), file.read(_HEAD), re.DOTALL))


def say_written(path: Path) -> None:
    print(inert(f"Wrote {path}"))
