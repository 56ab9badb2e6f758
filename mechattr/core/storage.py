"""Versioned JSON, and the formats of an attribution and a site. See `docs/formats.md`."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic
import torch

from mechattr.core import earlier_defaults
from mechattr.core.example import Example, Span
from mechattr.core.readouts import Head, NamedReadout, Readout, StoredReadout, readout_name
from mechattr.core.site import Role, Site, StoredBasis
from mechattr.core.units import Units
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike, write_text
from mechattr.support.numbers import widen

FORMAT, VERSION = "mechattr.attribution", 3
T = TypeVar("T")
_Id = Annotated[int, pydantic.Field(ge=0, lt=2**31)]


# What an example of version 1 has for the keys that version 2 added.
_ADDED_TO_EXAMPLE: dict[str, Any] = {
    "target_set": [],
    "foil_set": [],
    "whole_foil": [],
    "segments": [],
    "cut_off": False,
}


class _Header(pydantic.BaseModel):
    format: str
    version: Annotated[int, pydantic.Field(ge=1)]


class _Readout(pydantic.BaseModel):
    kind: Literal["function", "site"]
    name: str
    address: dict[str, pydantic.JsonValue]


class _Edit(pydantic.BaseModel):
    kind: str
    sites: list[str]
    digest: str | None


class Origin(pydantic.BaseModel):
    name: str | None
    revision: str | None
    dtype: str
    edits: list[_Edit]


class _Example(pydantic.BaseModel):
    tokens: list[_Id]
    n_prompt: int
    text: str
    offsets: tuple[Span, ...]
    labels: tuple[str, ...]
    special: list[bool]
    targets: tuple[_Id, ...]
    foils: tuple[Annotated[int, pydantic.Field(ge=-1)], ...]
    target_labels: tuple[str, ...]
    output: str
    readout: NamedReadout | _Readout
    spans: dict[str, Span]
    gold: tuple[int, ...]
    counterfactual: "_Example | None"
    id: str | None
    target_set: tuple[_Id, ...]
    foil_set: tuple[_Id, ...]
    whole_foil: tuple[_Id, ...]
    segments: tuple[_Id, ...]
    cut_off: bool
    head: Head = "softmax"
    read_at: int = 0
    has_encoder: bool = False

    @pydantic.model_serializer(mode="wrap")
    def _without_absent(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        """Runs know a row that is an example by this content, so a decoder's stays as it was."""
        return {key: x for key, x in dump(self).items() if key != "has_encoder" or x}

    @property
    def is_of_an_encoder(self) -> bool:
        return self.n_prompt == len(self.tokens) and self.read_at == 0

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, data: Any) -> Any:
        """Version 1 is told by its keys, since the examples in a run's rows have no version."""
        if isinstance(data, dict) and not data.keys() & _ADDED_TO_EXAMPLE.keys():
            return data | _ADDED_TO_EXAMPLE
        return data


class _Attribution(_Header):
    method: str
    settings: str | None
    example: _Example
    rows: Units
    columns: Units
    dtype: Literal["float32", "float64"]
    scores: list[list[float]]
    checks: dict[str, pydantic.JsonValue]
    flags: tuple[str, ...]
    origin: Origin | None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrated(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("version") not in (1, 2):
            return data
        added = {"settings": earlier_settings(data.get("method"), data.get("example"))}
        return data | added | ({"origin": None} if data["version"] == 1 else {})


def earlier_settings(name: Any, example: Any) -> str | None:
    """The settings that an older file's name stood for. They differ for an encoder's example."""
    try:
        is_encoder = _Example.model_validate(example).is_of_an_encoder
    except pydantic.ValidationError:
        return None
    return earlier_defaults.settings_of(str(name), is_encoder)


def content(fields: Mapping[str, Any]) -> dict[str, Any]:
    """An attribution's fields as JSON data."""
    scores = {"scores": short(fields["scores"]), "dtype": str(fields["scores"].numpy().dtype)}
    given = {**fields, **scores, "example": _plain(fields["example"])}
    return checked("attribution", _Attribution, format=FORMAT, version=VERSION, **given)


def short(numbers: torch.Tensor) -> list[Any]:
    """Through text, a float32 takes only the digits that identify it."""
    return widen(numbers * 1.0).numpy().astype(str).astype(float).tolist()


def checked(what: str, schema: type[pydantic.BaseModel], **fields: Any) -> dict[str, Any]:
    """JSON data, which is known to load again."""
    try:
        return schema(**fields).model_dump(mode="json")
    except pydantic.ValidationError as error:
        raise MechattrError(f"Cannot store this {what}: {_first_fault(error)}.") from None


def from_content(data: Any, build: Callable[..., T]) -> T:
    return build(**_fields(_Attribution.model_validate(data)))


def example_content(example: Example) -> dict[str, Any]:
    return _Example(**_plain(example)).model_dump(mode="json")


def readout_content(readout: Readout) -> str | dict[str, Any]:
    """A function is stored by its name alone, so that opening a file runs no code."""
    if isinstance(readout, str):
        return readout
    if isinstance(readout, Site):
        return {"kind": "site", "name": readout.label, "address": site_content(readout)}
    return {"kind": "function", "name": readout_name(readout), "address": {}}


def example_from(data: Any) -> Example:
    return _example(_Example.model_validate(data))


def save(path: PathLike, data: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(data, ensure_ascii=False, separators=(",", ":")) + "\n")


def load(path: PathLike, kind: str, newest: int, build: Callable[[Any], T]) -> T:
    """`build(data)` for a file of the format `kind`, up to version `newest`."""
    with require_readable(path, kind, newest) as check:
        check(data := json.loads(Path(path).read_bytes()))
        return build(data)


class _NewerError(MechattrError):
    pass


@contextlib.contextmanager
def require_readable(
    path: PathLike, kind: str, newest: int, fault: type[Exception] = ValueError
) -> Iterator[Callable[[Any], None]]:
    """Gives a check for the file's header, and says what is wrong if reading it fails."""

    def check(data: Any) -> None:
        header = _Header.model_validate(data)
        if header.format != kind:
            raise MechattrError(f"its format is {header.format}")
        if header.version > newest:
            raise _NewerError(
                f"{path} has format version {header.version}, newer than the {newest} that this "
                "mechattr reads. Upgrade mechattr to open it."
            )

    try:
        yield check
    except _NewerError:
        raise
    except OSError as error:
        raise MechattrError(
            f"Cannot read {path}: {error.strerror or error}. Check the path."
        ) from None
    except (ValueError, RecursionError, MechattrError, fault) as error:
        reason = _first_fault(error) if isinstance(error, pydantic.ValidationError) else error
        what = kind.removeprefix("mechattr.")
        raise MechattrError(
            f"{path} is damaged or is not a saved {what} ({reason}). Save it again."
        ) from None


def _first_fault(error: pydantic.ValidationError) -> str:
    fault = error.errors()[0]
    return f"{'.'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg']}"


def _plain(example: Example) -> dict[str, Any]:
    other = example.counterfactual and _plain(example.counterfactual)
    lists = {"tokens": example.tokens.tolist(), "special": example.special.tolist()}
    readout = readout_content(example.readout)
    return {**vars(example), **lists, "counterfactual": other, "readout": readout}


def _example(stored: _Example) -> Example:
    if len(stored.tokens) != len(stored.special):
        raise MechattrError("`tokens` and `special` differ in length")
    live: dict[str, Any] = {
        "tokens": torch.tensor(stored.tokens, dtype=torch.long),
        "special": torch.tensor(stored.special, dtype=torch.bool),
        "counterfactual": stored.counterfactual and _example(stored.counterfactual),
    }
    if isinstance(stored.readout, _Readout):
        live["readout"] = _readout(stored.readout)
    return Example(**{**dict(stored), **live})


def _readout(stored: _Readout) -> Readout:
    if stored.kind == "site":
        return StoredSite.model_validate(stored.address).site()
    return StoredReadout(stored.name)


def _fields(stored: _Attribution) -> dict[str, Any]:
    example = _example(stored.example)
    for units, size in ((stored.rows, len(example.targets)), (stored.columns, len(example.tokens))):
        rising = all(a < b for a, b in itertools.pairwise(units.cuts))
        if not (
            len(units.cuts) == len(units) + 1 > 1
            and rising
            and units.cuts[:: len(units)] == (0, size)
        ):
            raise MechattrError("its units do not cover the example")
    scores = torch.tensor(stored.scores, dtype=getattr(torch, stored.dtype))
    same = ("method", "settings", "rows", "columns", "checks", "flags")
    kept = {name: getattr(stored, name) for name in same}
    origin = stored.origin and stored.origin.model_dump()
    return {**kept, "example": example, "scores": scores, "origin": origin}


class _Basis(pydantic.BaseModel):
    name: str
    role: Role
    digest: str | None


class StoredSite(pydantic.BaseModel):
    """`features` and `basis` are written only where a site has them."""

    model_config = pydantic.ConfigDict(extra="forbid")

    kind: str
    layers: list[int] | None
    heads: list[int] | None
    positions: list[int] | str | None
    features: list[int] | None = None
    basis: _Basis | None = None

    @pydantic.model_serializer(mode="wrap")
    def _without_absent(self, dump: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        optional = ("features", "basis")
        return {k: v for k, v in dump(self).items() if k not in optional or v is not None}

    def site(self) -> Site:
        site = Site(self.kind, self.layers, self.heads, self.positions, self.features)
        if self.basis is None:
            return site
        return site.in_basis(StoredBasis(self.basis.name, self.basis.role, self.basis.digest))


def site_content(site: Site) -> dict[str, Any]:
    fields = {name: getattr(site, name) for name in StoredSite.model_fields}
    if (basis := site.basis) is not None:
        fields["basis"] = _Basis(name=basis.name, role=basis.role, digest=basis.digest())
    return StoredSite(**fields).model_dump(mode="json")
