"""The command line. Nothing here imports torch before it is needed, so help is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from mechattr.cli import explain
from mechattr.core.errors import MechattrError, MechattrWarning


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mechattr",
        description=metadata.metadata("mechattr")["Summary"],
    )
    parser.add_argument("--version", action="version", version=metadata.version("mechattr"))
    commands = parser.add_subparsers(dest="command", required=True)
    # The command parses its own arguments, because its flags depend on the methods chosen.
    commands.add_parser("explain", help=explain.SUMMARY, add_help=False)
    _, rest = parser.parse_known_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("default", MechattrWarning)
            warnings.showwarning = _show_warning
            explain.run(rest)
    except MechattrError as error:
        print(f"mechattr: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    print(f"mechattr: warning: {message}", file=sys.stderr)
