"""The command line. Nothing here imports torch before it is needed, so help is instant."""

import argparse
import atexit
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

import mechattr as ma
from mechattr.cli import arguments
from mechattr.cli.arguments import SUMMARIES
from mechattr.cli.circuit import circuit
from mechattr.cli.cite import cite
from mechattr.cli.commands import explain, graph, interactions, patchscope
from mechattr.cli.neurons import neurons
from mechattr.cli.runs import report, run
from mechattr.support.errors import MechattrError, MechattrWarning, inert


def check(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("mechattr check", description=SUMMARIES["check"])
    parser.add_argument("name", nargs="?", metavar="MODEL", help="a hub name or a folder")
    arguments.add_model(parser)
    options = parser.parse_args(argv)
    found = ma.check(options.name or options.model, **arguments.loading_options(options))
    print(found)
    if not found.passed:
        raise MechattrError("This model differs from plain transformers where it is marked WRONG.")


_COMMANDS = {
    "explain": explain,
    "cite": cite,
    "graph": graph,
    "interactions": interactions,
    "patchscope": patchscope,
    "circuit": circuit,
    "neurons": neurons,
    "run": run,
    "report": report,
    "check": check,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mechattr",
        description=metadata.metadata("mechattr")["Summary"],
    )
    parser.add_argument("--version", action="version", version=metadata.version("mechattr"))
    commands = parser.add_subparsers(dest="command", required=True)
    # Each command parses its own arguments, because its flags depend on the methods chosen.
    for name, summary in SUMMARIES.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    if argv is None:  # As a process, whose last collection would take a second to free nothing.
        atexit.register(gc.freeze)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every pipe can carry "π" or "→".
    try:
        with warnings.catch_warnings(), _collecting_seldom():
            warnings.simplefilter("default", MechattrWarning)
            warnings.showwarning = _show_warning
            _COMMANDS[chosen.command](rest)
    except MechattrError as error:
        print(f"mechattr: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """The libraries make a million objects that last, and Python would go through them often."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000, *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(inert(f"mechattr: warning: {message}"), file=sys.stderr)
