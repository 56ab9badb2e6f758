"""The run folder: `run.json`, and a file for each row. `docs/formats.md` describes both.

Every file is replaced whole, so a run that is killed leaves only finished rows behind.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock
import pydantic

from mechattr.support.errors import MechattrError, warn
from mechattr.support.files import DRAFTS, PathLike, write_text

VERSION = 2
_LOCK = ".lock"


class Header(pydantic.BaseModel):
    format: Literal["mechattr.run"] = "mechattr.run"
    version: int = VERSION
    task: dict[str, pydantic.JsonValue]
    model: dict[str, pydantic.JsonValue]
    probe: list[float]
    methods: list[str] = []
    metrics: list[str] = []
    libraries: list[dict[str, str]] = []


class Result(pydantic.BaseModel):
    """One metric of one method, or of its shuffled control. `value` is null if it is undefined."""

    metric: str
    shuffled: bool
    error: str | None = None
    value: float | None = None
    higher_is_better: bool | None = None
    steps: dict[int, float] = {}
    undefined: int = 0
    grid: list[float] | None = None
    curve: list[float] | None = None
    details: dict[str, pydantic.JsonValue] = {}
    flags: list[str] = []


class Explanation(pydantic.BaseModel):
    error: str | None = None
    attribution: dict[str, pydantic.JsonValue] | None = None
    seconds: float | None = None
    results: list[Result] = []

    def take(self, attribution: dict[str, pydantic.JsonValue], seconds: float) -> None:
        self.attribution, self.seconds, self.error = attribution, seconds, None

    def put(self, result: Result) -> None:
        """In the place of any earlier result of its metric."""
        by_key = {(one.metric, one.shuffled): one for one in (*self.results, result)}
        self.results = [by_key[key] for key in sorted(by_key)]


class Record(pydantic.BaseModel):
    row: int
    digest: str | None = None
    id: str | None = None
    label: str | None = None
    error: str | None = None
    example: dict[str, pydantic.JsonValue] | None = None
    methods: dict[str, Explanation] = {}
    warnings: list[tuple[type[Warning], str]] = pydantic.Field(default=[], exclude=True)
    """Raised while the row was computed, perhaps in a worker. They are passed on, not stored."""


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder against a second writer. The lock goes with the process that has it."""
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            strangers = [file for file in self.path.iterdir() if not file.name.startswith(".")]
            if strangers and not (self.path / "run.json").exists():
                raise MechattrError(
                    f"{self.path} holds other files and no run. Choose a new folder."
                )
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

    def header(self) -> Header | None:
        file = self.path / "run.json"
        if not file.is_file():
            return None
        try:
            content = json.loads(file.read_bytes())
            if content["version"] <= VERSION:
                return Header.model_validate(content)
        except (OSError, ValueError, LookupError, TypeError):
            raise MechattrError(
                f"{file} is damaged. Restore it, or run into a new folder."
            ) from None
        raise MechattrError(
            f"{self.path} has format version {content['version']}, newer than the {VERSION} that "
            "this mechattr reads. Upgrade mechattr to open it."
        )

    def write_header(self, header: Header) -> None:
        write_text(self.path / "run.json", header.model_dump_json(indent=1) + "\n")

    def record(self, row: int) -> Record | None:
        try:
            return Record.model_validate_json(self._file(row).read_bytes())
        except FileNotFoundError:
            return None
        except pydantic.ValidationError:
            warn(f"{self._file(row)} is damaged. Running again computes that row afresh.")
            return None

    def records(self) -> Iterator[Record]:
        """Every row up to the last that is stored. One that is lost counts as failed."""
        names = (file.stem for file in self.path.glob("rows/*.json"))
        for row in range(1 + max((int(name) for name in names if name.isdecimal()), default=-1)):
            yield self.record(row) or Record(row=row, error="Its file is damaged or missing.")

    def write(self, record: Record) -> None:
        with contextlib.suppress(OSError):  # The write that follows says what is wrong.
            (self.path / "rows").mkdir(exist_ok=True)
        write_text(self._file(record.row), record.model_dump_json() + "\n")

    def _file(self, row: int) -> Path:
        return self.path / "rows" / f"{row:06}.json"
