"""The run folder: `run.json`, and a file for each row. `docs/formats.md` describes them.

Every file is replaced whole, so a run that is killed leaves only finished rows behind.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import filelock
import pydantic

from mechattr.core import earlier_defaults, storage
from mechattr.core.results import Attribution
from mechattr.runs.identity import Fingerprint
from mechattr.support.errors import MechattrError, printable, warn
from mechattr.support.files import DRAFTS, PathLike, write_text

_LOCK = ".lock"
_LONGEST_GAP = 100_000


VERSION = 3
_SERIES = (("steps",), ("grid",), ("curve",))
_Text = Annotated[str, pydantic.BeforeValidator(lambda x: printable(x) if type(x) is str else x)]


class Data(pydantic.BaseModel):
    source: str
    rows: int | None


class RunHeader(pydantic.BaseModel):
    format: Literal["mechattr.run"] = "mechattr.run"
    version: int = VERSION
    task: dict[str, pydantic.JsonValue]
    model: dict[str, pydantic.JsonValue]
    probe: list[float]
    methods: list[str] = []
    metrics: list[str] = []
    settings: dict[str, str | None] = {}
    """Of each "method NAME" and "metric NAME", with the defaults. None is a user's function."""
    libraries: list[dict[str, str]] = []
    data: list[Data] = []
    made_by: dict[str, Fingerprint] = {}

    @pydantic.field_validator("model")
    @classmethod
    def _names_a_model(cls, model: dict[str, Any]) -> dict[str, Any]:
        _About.model_validate(model)
        return model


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


def readable(content: Any) -> Result:
    """JSON holds NaN as null. That costs the one score, and not its row."""
    try:
        return Result.model_validate(content)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        if fault["input"] is not None or fault["loc"][:1] not in _SERIES:
            raise
        reason = (
            f"The score has NaN or an infinity in `{fault['loc'][0]}`. Leave such a step out, and "
            "count it in `undefined`."
        )
        return Result(metric=content["metric"], shuffled=content["shuffled"], error=reason)


class MethodRecord(pydantic.BaseModel):
    error: str | None = None
    attribution: dict[str, pydantic.JsonValue] | None = None
    seconds: float | None = None
    results: list[Annotated[Result, pydantic.BeforeValidator(readable)]] = []

    def take(self, attribution: dict[str, pydantic.JsonValue], seconds: float) -> None:
        self.attribution, self.seconds, self.error = attribution, seconds, None

    def put(self, result: Result) -> None:
        """In the place of any earlier result of its metric."""
        by_key = {(one.metric, one.shuffled): one for one in (*self.results, result)}
        self.results = [by_key[key] for key in sorted(by_key)]


class Record(pydantic.BaseModel):
    row: int
    digest: str | None = None
    id: _Text | None = None
    label: _Text | None = None
    label_class: int | None = None
    readout: Fingerprint | None = None
    error: _Text | None = None
    example: dict[str, pydantic.JsonValue] | None = None
    methods: dict[str, MethodRecord] = {}
    warnings: list[tuple[type[Warning], str]] = pydantic.Field(default=[], exclude=True)
    """Raised while the row was computed, perhaps in a worker. They are passed on, not stored."""

    def is_whole(self) -> bool:
        """Whether its example and its attributions can be opened."""
        try:
            if self.example is not None:
                storage.example_from(self.example)
            for found in self.methods.values():
                if found.attribution is not None:
                    storage.from_content(found.attribution, Attribution)
        except (ValueError, MechattrError):
            return False
        return True

    def reasons(self) -> list[tuple[str, str, str]]:
        """Each failure's method, metric and reason. A blank method or metric stands for all."""
        errors = [("", "", self.error)]
        for name, found in self.methods.items():
            errors += [(name, "", found.error), *((name, r.metric, r.error) for r in found.results)]
        return [(method, metric, why) for method, metric, why in dict.fromkeys(errors) if why]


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

    def claim(self) -> RunHeader | None:
        """The header, unless nothing has succeeded here: then any run may have the folder."""
        header = self.header()
        return header if header and self.holds(lambda _, found: bool(found.attribution)) else None

    def holds(self, is_wanted: Callable[[str, MethodRecord], bool]) -> bool:
        """Whether any row has a method that `is_wanted`. A damaged row counts, as it may have."""
        records = map(self._read, self.numbers())
        return any(
            not record or any(itertools.starmap(is_wanted, record.methods.items()))
            for record in records
        )

    def header(self) -> RunHeader | None:
        file = self.path / "run.json"
        if not file.is_file():
            return None
        try:
            content = json.loads(file.read_bytes())
            if content["version"] <= VERSION:
                return self._migrated(RunHeader.model_validate(content))
        except (OSError, ValueError, LookupError, TypeError):
            raise MechattrError(
                f"{file} is damaged. Restore it, or run into a new folder."
            ) from None
        raise MechattrError(
            f"{self.path} has format version {content['version']}, newer than the {VERSION} that "
            "this mechattr reads. Upgrade mechattr to open it."
        )

    def _migrated(self, header: RunHeader) -> RunHeader:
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

    def write_header(self, header: RunHeader) -> None:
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
        """Whether the file is someone else's, and not a row's own that was cut short."""
        start = self._file(row).read_bytes()[:32] if self._file(row).is_file() else b"?"
        own = b'{"row":%d,' % row
        return not self._read(row) and start[: len(own)] != own[: len(start)]

    def _file(self, row: int) -> Path:
        return self.path / "rows" / f"{row:06}.json"


class _About(pydantic.BaseModel):
    name: str | None
    dtype: str
    edits: int
