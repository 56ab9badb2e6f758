"""The command line. Nothing here imports torch before it is needed, so help is instant."""

import argparse
import contextlib
import gc
import io
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

from mechattr.cli import check, circuit, explain, graph, interactions, patchscope, report, run
from mechattr.support.errors import MechattrError, MechattrWarning, inert

_COMMANDS: dict[str, Any] = {
    "explain": explain,
    "graph": graph,
    "interactions": interactions,
    "patchscope": patchscope,
    "circuit": circuit,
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
    for name, command in _COMMANDS.items():
        commands.add_parser(name, help=command.SUMMARY, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every pipe can carry "π" or "→".
    try:
        with warnings.catch_warnings(), _collecting_seldom():
            warnings.simplefilter("default", MechattrWarning)
            warnings.showwarning = _show_warning
            _COMMANDS[chosen.command].run(rest)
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
