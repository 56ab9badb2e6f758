"""The run folder: `run.json`, and a file for each row.

Every file is replaced whole, so a run that is killed leaves only finished rows behind.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import pydantic

from mechattr.core import earlier_defaults, storage
from mechattr.runs.records import VERSION, Explanation, Header, Record
from mechattr.support.errors import MechattrError, warn
from mechattr.support.files import DRAFTS, PathLike, write_text

_LOCK = ".lock"
_LONGEST_GAP = 100_000


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against a second writer. The lock goes with the process that has it."""
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.require_no_strangers()
            lock.acquire()
        except filelock.Timeout:
            raise MechattrError(
                f"Another run is writing to {self.path}. Wait for it, or choose another folder."
            ) from None
        except OSError as error:
            raise MechattrError(f"Cannot write to {self.path}: {error.strerror}.") from None
        try:
            for draft in self.path.rglob(DRAFTS):
                draft.unlink()
            yield
        finally:
            lock.release()

    def require_no_strangers(self) -> None:
        if any(self.path.glob("[!.]*")) and not (self.path / "run.json").exists():
            raise MechattrError(f"{self.path} holds other files and no run. Choose a new folder.")

    def claim(self) -> Header | None:
        """The header, unless nothing has succeeded here: then any run may have the folder."""
        header = self.header()
        return header if header and self.holds(lambda _, found: bool(found.attribution)) else None

    def holds(self, is_wanted: Callable[[str, Explanation], bool]) -> bool:
        """Whether any row has such a method. A damaged one may."""
        records = map(self._read, self.numbers())
        return any(
            not record or any(itertools.starmap(is_wanted, record.methods.items()))
            for record in records
        )

    def header(self) -> Header | None:
        file = self.path / "run.json"
        if not file.is_file():
            return None
        try:
            content = json.loads(file.read_bytes())
            if content["version"] <= VERSION:
                return self._migrated(Header.model_validate(content))
        except (OSError, ValueError, LookupError, TypeError):
            raise MechattrError(
                f"{file} is damaged. Restore it, or run into a new folder."
            ) from None
        raise MechattrError(
            f"{self.path} has format version {content['version']}, newer than the {VERSION} that "
            "this mechattr reads. Upgrade mechattr to open it."
        )

    def _migrated(self, header: Header) -> Header:
        """Versions 1 and 2 left out the settings that were at their defaults."""
        if header.version < 3:
            records = filter(None, map(self._read, self.numbers()))
            example = next((record.example for record in records if record.example), None)
            header.task = {**earlier_defaults.TASK, **header.task}
            header.settings = {
                f"{kind} {name}": storage.earlier_settings(name, example)
                for kind, names in (("method", header.methods), ("metric", header.metrics))
                for name in names
            }
        return header

    def write_header(self, header: Header) -> None:
        write_text(self.path / "run.json", header.model_dump_json(indent=1) + "\n")

    def record(self, row: int) -> Record | None:
        record = self._read(row)
        if not record and self._file(row).exists():
            warn(f"{self._file(row)} is damaged. Running again computes that row afresh.")
        return record

    def numbers(self) -> list[int]:
        """Of the rows that have a file, in order."""
        names = (file.stem for file in self.path.glob("rows/*.json"))
        numbers = sorted(int(n) for n in names if n.isdecimal() and n == f"{int(n):06}")
        for before, number in itertools.pairwise([-1, *numbers]):
            is_apart = number - before > 1
            if number - before > _LONGEST_GAP or (is_apart and self._is_foreign(number)):
                raise MechattrError(f"{self._file(number)} is no row of this run. Move it away.")
        return numbers

    def count(self, limit: int | None = None) -> int:
        """The rows up to the last that is stored, but no more than `limit`."""
        stored = 1 + max(self.numbers(), default=-1)
        return stored if limit is None else min(stored, limit)

    def records(self, limit: int | None = None) -> Iterator[Record]:
        """A row that is lost counts as failed."""
        for row in range(self.count(limit)):
            yield self.record(row) or Record(row=row, error="Its file is damaged or missing.")

    def write(self, record: Record) -> None:
        with contextlib.suppress(OSError):  # The write that follows says what is wrong.
            (self.path / "rows").mkdir(exist_ok=True)
        write_text(self._file(record.row), record.model_dump_json() + "\n")

    def clear(self) -> None:
        for row in self.numbers():
            self._file(row).unlink()

    def _read(self, row: int) -> Record | None:
        try:
            record = Record.model_validate_json(self._file(row).read_bytes())
        except (FileNotFoundError, pydantic.ValidationError):
            return None
        except OSError as error:
            raise MechattrError(f"Cannot read {self._file(row)}: {error.strerror}.") from None
        return record if record.row == row and record.is_whole() else None

    def _is_foreign(self, row: int) -> bool:
        """As against a row's own file that is torn."""
        start = self._file(row).read_bytes()[:32] if self._file(row).is_file() else b"?"
        own = b'{"row":%d,' % row
        return not self._read(row) and start[: len(own)] != own[: len(start)]

    def _file(self, row: int) -> Path:
        return self.path / "rows" / f"{row:06}.json"
