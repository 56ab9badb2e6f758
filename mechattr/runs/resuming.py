"""What resuming does.

`Provenance` refuses to add to a folder that another task, model, method or metric made. `RowsToDo`
then reads the data beside the stored rows, refuses one that has changed, and gives those that lack
something.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.readouts import DEFAULT_READOUT
from mechattr.data.cells import Cells
from mechattr.data.tables import Rows
from mechattr.data.task import Request, Task, digest
from mechattr.runs.folder import VERSION, Data, Folder, MethodRecord, Record, RunHeader
from mechattr.runs.identity import Fingerprint, Identity, edits_of, fingerprint
from mechattr.runs.job import Job
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import mismatch
from mechattr.support.settings import spelled_out

_ABSENT = [""]


Entry = tuple[Record, Request | Example | None]
"""With no request, the row cannot be read, and the record says why."""


class Provenance:
    """What made a folder's results. Building it refuses another task, method or metric."""

    def __init__(self, folder: Folder, job: Job) -> None:
        self.folder, self.job, self.stored = folder, job, folder.claim()
        self.made_by = dict(self.stored.made_by) if self.stored else {}
        self._used: dict[str, tuple[Callable[[], Any], Fingerprint]] = {}
        if self.stored:
            self._require_same_version(self.stored)
            self._require_same_task(self.stored)
        if not isinstance(readout := job.task.readout, str | None):
            self._enter("readout", lambda: readout, is_in_use=lambda: True)
        for name in job.methods:
            self._enter_named("method", name, job.methods)
        for name in job.metrics:
            self._enter_named("metric", name, job.metrics)

    def header(self, models: list[Identity], data: Data, is_here: bool) -> RunHeader:
        """The header to store, unless the models are not the folder's. `is_here`: not on Ray."""
        header = self.stored
        if header is None:
            task, first = _task_content(self.job.task), models[0]
            header = RunHeader(task=task, model=first.about, probe=first.probe)
        self._require_same_model(header, models[0])
        if is_here:
            self._used["edits"] = lambda: edits_of(self.job.model), models[0].edits
        for model in models:
            is_alike = (model.contents, model.edits) == (models[0].contents, models[0].edits)
            if not (is_alike and _answers_like(model, header)):
                raise MechattrError(
                    "The workers built different models. Seed whatever is random in them."
                )
            if model.libraries not in header.libraries:
                header.libraries.append(model.libraries)
        for kind, things in (("method", self.job.methods), ("metric", self.job.metrics)):
            header.settings |= {f"{kind} {name}": spelled_out(one) for name, one in things.items()}
        header.methods = list(dict.fromkeys([*header.methods, *self.job.methods]))
        header.metrics = list(dict.fromkeys([*header.metrics, *self.job.metrics]))
        header.data = [*(one for one in header.data if one.source != data.source), data]
        header.made_by = self.made_by
        return header

    def note_changes(self) -> bool:
        """Note the parts that running changed, such as a function's cache: they are no settings."""
        changed = False
        for key, (thing, before) in self._used.items():
            after = fingerprint(thing()) if before.python else before
            known = self.made_by[key].parts
            for part in differing(before, after):
                known[part] = [known.get(part, _ABSENT)[0], after.parts.get(part, _ABSENT)[0]]
                changed = True
        return changed

    def _enter_named(self, kind: str, name: str, things: Mapping[str, Any]) -> None:
        def is_its(method: str, found: MethodRecord) -> bool:
            if kind == "method":
                return method == name and bool(found.attribution)
            return any(result.metric == name and not result.error for result in found.results)

        self._enter(f"{kind} {name}", lambda: things[name], lambda: self.folder.holds(is_its))

    def _enter(self, key: str, thing: Callable[[], Any], is_in_use: Callable[[], bool]) -> None:
        then, now = self.made_by.get(key), fingerprint(thing())
        self._used[key] = thing, now
        if then is not None and not (differing(then, now) or now.unknown):
            return
        if then is not None and is_in_use():
            remedy = "Choose a new folder" if key == "readout" else "Give this one a new name"
            require_same(then, now, f"the {key} of {self.folder.path}", remedy)
        self.made_by[key] = now.model_copy(deep=True)

    def _require_same_version(self, stored: RunHeader) -> None:
        if stored.version < VERSION:
            raise MechattrError(
                f"An earlier release wrote {self.folder.path}, under other defaults, so new rows "
                "would not compare with its own. It is unchanged, and `mechattr report` or ma.Run "
                "still opens it. To go on, run into a new folder; its report lists its settings."
            )

    def _require_same_task(self, stored: RunHeader) -> None:
        then, now = stored.task, _task_content(self.job.task)
        changed = [f"{k}={then[k]!r}, not {now.get(k)!r}" for k in then if then[k] != now.get(k)]
        if changed:
            raise MechattrError(
                f"{self.folder.path} was run with other settings ({', '.join(changed)}). Choose a "
                "new folder."
            )

    def _require_same_model(self, header: RunHeader, model: Identity) -> None:
        out = self.folder.path
        then, now = (about.get("chat_options", {}) for about in (header.model, model.about))
        if then != now:
            raise MechattrError(
                f"{out} was run with the chat options {then}, not {now}. Give those, or a new "
                "folder."
            )
        known = self.made_by.setdefault("model", model.contents)
        # Another release of a library may have settings that this one lacks.
        both = known.parts.keys() & model.contents.parts.keys()
        other = [part for part in differing(known, model.contents) if part in both]
        if other or not _answers_like(model, header):
            is_upgraded = self.stored and model.libraries not in header.libraries
            hint = " Other versions of its libraries can cause that too." if is_upgraded else ""
            raise MechattrError(
                f"{out} was run with another model, precision or edits: {header.model['name']} in "
                f"{header.model['dtype']}, which differs in its "
                f"{' and '.join(other[:4]) or 'logits'}.{hint} Choose a new folder."
            )
        if (edits := self.made_by.get("edits")) is not None:
            require_same(edits, model.edits, f"the edited model of {out}", "Choose a new folder")
        else:
            self.made_by["edits"] = model.edits.model_copy(deep=True)


def differing(then: Fingerprint, now: Fingerprint) -> list[str]:
    return [
        part
        for part in then.parts | now.parts
        if now.parts.get(part, _ABSENT)[0] not in then.parts.get(part, _ABSENT)
    ]


def require_same(then: Fingerprint, now: Fingerprint, what: str, remedy: str) -> None:
    """Refuse to resume if the stored fingerprint differs, or if the two cannot be compared."""
    parts = differing(then, now)
    settings = [part for part in parts if len(then.parts.get(part, _ABSENT)) == 1]
    if parts and None not in (then.python, now.python) and then.python != now.python:
        reason = f"Python {then.python} compiled it, and this is {now.python}"
    elif settings:
        named = "type" if "type" in settings else ", ".join(x.lstrip(".") for x in settings[:4])
        raise MechattrError(
            f"This is not {what}: another model, function or setting made the stored results. "
            f"They differ in: {named}. {remedy}."
        )
    elif parts:
        reason = f"its {', '.join(parts)} changes as it runs"
    elif now.unknown:
        reason = f"it holds what cannot be compared ({', '.join(now.unknown)})"
    else:
        return
    raise MechattrError(f"Cannot tell whether this is {what}, as {reason}. {remedy}.")


def _task_content(task: Task) -> dict[str, Any]:
    """With a foil and no readout, each row takes the log of its target's odds against that foil."""
    usual = DEFAULT_READOUT if task.foil is None else "odds_against_foil"
    readout = usual if task.readout is None else storage.readout_content(task.readout)
    return vars(task) | {"readout": readout, "readout_is_default": task.readout is None}


def _answers_like(model: Identity, header: RunHeader) -> bool:
    """Sample logits can tell two models apart, as by their configs. They cannot prove them one."""
    then, now = torch.tensor(header.probe), torch.tensor(model.probe)
    dtype = getattr(torch, model.about["dtype"])
    return (
        all(header.model[key] == model.about[key] for key in ("dtype", "edits"))
        and then.shape == now.shape
        and not mismatch(now, then, dtype, scale=then, share=1e-4, roundings=4)
    )


class RowsToDo:
    """The rows of the data that the folder lacks something of. Only `store` writes."""

    def __init__(
        self, job: Job, folder: Folder, rows: Rows, limit: int | None, resumes: bool
    ) -> None:
        self.job, self.folder, self.rows, self.limit = job, folder, rows, limit
        self.read = 0
        self.done = 0
        """How many rows so far need nothing more."""
        self.has_succeeded, self.first_failure = False, ""
        self._numbers = set(folder.numbers() if resumes else ())
        self._last_readout: tuple[Any, Fingerprint | None] = None, None

    def __iter__(self) -> Iterator[Entry]:
        prompts_seen = collections.Counter[str]()
        for number, row in enumerate(itertools.islice(self.rows, self.limit)):
            self.read = number + 1
            record, request = self._fresh(number, row)
            if self.job.task.temperature and isinstance(request, Request):
                prompt = digest(Request(request.prompt))
                request = dataclasses.replace(request, repeat=prompts_seen[prompt])
                prompts_seen[prompt] += 1
            stored = self.folder.record(record.row) if record.row in self._numbers else None
            if stored and stored.example:
                self._require_same_row(stored, record)
                record = stored
            is_known_fault = request is None and stored and stored.error == record.error
            if is_known_fault or (request is not None and not self.job.lacks(record)):
                self._count(record)
            else:
                yield record, request

    def store(self, record: Record) -> None:
        self.folder.write(record)
        self._count(record)

    def _count(self, record: Record) -> None:
        self.done += 1
        found = (one for name, one in record.methods.items() if name in self.job.methods)
        self.has_succeeded = self.has_succeeded or any(one.attribution for one in found)
        if not self.first_failure:
            own = (why for name, _, why in record.reasons() if name in ("", *self.job.methods))
            self.first_failure = next((f"Row {record.row}: {why}" for why in own), "")

    def _fresh(self, number: int, row: Any) -> Entry:
        try:
            request = row if isinstance(row, Example) else self.job.task.request(row)
        except MechattrError as error:
            return Record(row=number, id=_id_of(row), error=str(error)), None
        label = request.label if isinstance(request, Request) else None
        record = Record(row=number, id=request.id, label=label)
        if record.id != request.id:
            record.error = f"The id '{record.id}' holds half of a character. Give valid text."
            return record, None
        record.digest = digest(request)
        if isinstance(request, Example) and not isinstance(request.readout, str):
            if self._last_readout[0] is not request.readout:
                self._last_readout = request.readout, fingerprint(request.readout)
            record.readout = self._last_readout[1]
        return record, request

    def _require_same_row(self, stored: Record, record: Record) -> None:
        out = self.folder.path
        if stored.digest != record.digest:
            raise MechattrError(
                f"Row {stored.row} is not the one stored in {out}: the data have changed. Choose a "
                "new folder."
            )
        if stored.readout and record.readout:
            what = f"the readout of the rows of {out}"
            require_same(stored.readout, record.readout, what, "Choose a new folder")


def _id_of(row: Any) -> str | None:
    try:
        return row.id if isinstance(row, Cells) else None
    except MechattrError:
        return None
