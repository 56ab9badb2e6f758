"""The files that a command writes: refused before the work if they would destroy something."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from mechattr.support.errors import MechattrError, inert
from mechattr.support.files import check_writable

_BEGINNINGS = {
    # Pages of earlier releases have no generator, and are known by their empty icon.
    "page": rb'<!doctype html>.*(?:content="mechattr"|<link rel="icon" href="data:,">\s*<title>)',
    "table": rb'\xef\xbb\xbf"method","metric",',
    "MIB circuit": rb'\s*\{\s*"cfg":\s*\{\s*"n_layers"',
}
_HEAD = 1024


def check(paths: Sequence[Path], kinds: dict[str, str], source: str | None = None) -> None:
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
