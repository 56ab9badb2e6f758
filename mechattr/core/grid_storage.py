"""The format of a grid. `docs/formats.md` describes it."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import pydantic
import torch

from mechattr.core import storage
from mechattr.core.site import Site
from mechattr.core.site_storage import StoredSite, site_content
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike

FORMAT, VERSION = "mechattr.grid", 2
T = TypeVar("T")
_Axis = Literal["target", "layer", "head", "pos", "span", "feature", "site"]


class _Grid(pydantic.BaseModel):
    format: str
    version: int
    method: str
    settings: str | None
    site: StoredSite
    axes: dict[_Axis, list[int | str | StoredSite]]
    dtype: Literal["float32", "float64"]
    scores: list[pydantic.FiniteFloat]
    prompts: list[str]
    each: list[list[pydantic.FiniteFloat]] | None
    example: dict[str, Any] | None
    origin: storage.Origin | None

    @pydantic.model_validator(mode="before")
    @classmethod
    def _migrated(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("version") != 1:
            return data
        return data | {
            "settings": storage.earlier_settings(data.get("method"), data.get("example"))
        }


def save(path: PathLike, grid: Mapping[str, Any]) -> None:
    scores, each, example = grid["scores"], grid["each"], grid["example"]
    axes = {
        axis: [site_content(entry) if isinstance(entry, Site) else entry for entry in entries]
        for axis, entries in grid["axes"].items()
    }
    content = {
        **grid,
        "site": site_content(grid["site"]),
        "axes": axes,
        "dtype": "float64" if scores.dtype == torch.float64 else "float32",
        "scores": storage.short(scores.flatten()),
        "each": None if each is None else storage.short(each.reshape(len(each), -1)),
        "example": example and storage.example_content(example),
    }
    storage.save(path, storage.checked("grid", _Grid, format=FORMAT, version=VERSION, **content))


def load(path: PathLike, build: Callable[..., T]) -> T:
    return storage.load(path, FORMAT, VERSION, lambda data: build(**_fields(data)))


def _fields(data: Any) -> dict[str, Any]:
    stored = _Grid.model_validate(data)
    axes = {
        axis: [entry.site() if isinstance(entry, StoredSite) else entry for entry in entries]
        for axis, entries in stored.axes.items()
    }
    shape, dtype = torch.Size(map(len, axes.values())), getattr(torch, stored.dtype)
    rows = stored.each or []
    if any(len(row) != shape.numel() for row in [stored.scores, *rows]):
        raise MechattrError("its scores do not fill its axes")
    if len(rows) != len(stored.prompts):
        raise MechattrError("it has not one row for each prompt")
    return {
        "scores": torch.tensor(stored.scores, dtype=dtype).view(shape),
        "axes": axes,
        "site": stored.site.site(),
        "example": stored.example and storage.example_from(stored.example),
        "method": stored.method,
        "settings": stored.settings,
        "each": torch.tensor(rows, dtype=dtype).view(len(rows), *shape) if rows else None,
        "prompts": tuple(stored.prompts),
        "origin": stored.origin and stored.origin.model_dump(),
    }
