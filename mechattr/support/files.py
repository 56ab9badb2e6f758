"""Writing a file whole or not at all."""

import os
import threading
from pathlib import Path

from mechattr.support.errors import MechattrError

PathLike = str | os.PathLike[str]
DRAFTS = ".mechattr-*.part"


def public_name(name: str) -> str:
    """Of a file or folder, the last component. Results are shared, and paths are private."""
    is_path = os.path.isabs(name) or os.path.exists(name)
    return os.path.basename(os.path.abspath(name)) if is_path else name


def check_writable(path: PathLike) -> None:
    """Raise now if writing `path` would fail later, after the long work."""
    file = Path(path)
    if file.is_dir():
        raise MechattrError(f"Cannot write {file}: it is a folder. Give a file name.")
    if not file.parent.is_dir():
        raise MechattrError(f"Cannot write {file}: there is no folder {file.parent}. Create it.")
    _write(file, b"", keep=False)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: PathLike, data: bytes) -> None:
    """Replace `path` with `data`. A failed write leaves the old file as it was."""
    check_writable(path)
    _write(Path(path), data, keep=True)


def _write(file: Path, data: bytes, keep: bool) -> None:
    real = file.resolve()
    draft = real.with_name(DRAFTS.replace("*", f"{os.getpid()}-{threading.get_ident()}"))
    if real.exists() and not (real.is_file() and os.access(real, os.W_OK)):
        raise MechattrError(f"Cannot write {file}: it is read-only or not a regular file.")
    try:
        try:
            draft.write_bytes(data)
            if keep:
                draft.replace(real)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise MechattrError(
            f"Cannot write {file}: {error.strerror}. Choose another place."
        ) from error
