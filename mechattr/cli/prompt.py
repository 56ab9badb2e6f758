"""The arguments that the commands on one prompt have in common, and the example that they make."""

import argparse
from pathlib import Path
from typing import Any

from mechattr.cli import arguments, outputs
from mechattr.support.errors import MechattrError


def parser(command: str, summary: str, saved: str, *usual: Any) -> argparse.ArgumentParser:
    made = arguments.parser(command, summary, "PROMPT", "the text that the model is given", *usual)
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


def check(options: argparse.Namespace) -> None:
    if not options.input:
        raise MechattrError(
            f'The prompt is empty or missing. Try: mechattr {options.command} "The sky is"'
        )
    if options.max_tokens is not None and options.max_tokens < 1:
        raise MechattrError("--max-tokens must be at least 1.")
    outputs.check(options.out, options.kinds)


def example(model: Any, options: argparse.Namespace) -> Any:
    prompt = [{"role": "user", "content": options.input}] if options.chat else options.input
    if options.target is not None or options.pair is not None or model.is_classifier:
        given = {"foil": options.foil, "gold": options.gold, "pair": options.pair}
        return model.example(prompt, options.target, readout=options.readout, **given)
    start = model.example(prompt, gold=options.gold) if options.gold else prompt
    return model.generate(
        start,
        options.max_tokens,
        temperature=options.temperature,
        seed=options.seed or 0,
        foil=options.foil,
        readout=options.readout,
    )
