"""What a run folder's files hold. `docs/formats.md` describes them."""

from typing import Annotated, Any, Literal

import pydantic

from mechattr.core import storage
from mechattr.core.attribution import Attribution
from mechattr.runs.fingerprints import Fingerprint
from mechattr.support.errors import MechattrError, printable

VERSION = 3
_SERIES = (("steps",), ("grid",), ("curve",))
_Text = Annotated[str, pydantic.BeforeValidator(lambda x: printable(x) if type(x) is str else x)]


class Data(pydantic.BaseModel):
    source: str
    rows: int | None


class _About(pydantic.BaseModel):
    name: str | None
    dtype: str
    edits: int


class Header(pydantic.BaseModel):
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


class Explanation(pydantic.BaseModel):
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
    methods: dict[str, Explanation] = {}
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
