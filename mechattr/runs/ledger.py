"""What made a folder's results, and whether this run may add to them."""

from collections.abc import Callable, Mapping
from typing import Any

from mechattr.core import storage
from mechattr.core.readouts import DEFAULT_READOUT
from mechattr.rows.task import Task
from mechattr.runs.fingerprints import Fingerprint, fingerprint
from mechattr.runs.folder import Folder
from mechattr.runs.identity import Identity, edits_of
from mechattr.runs.job import Job
from mechattr.runs.records import VERSION, Data, Explanation, Header
from mechattr.support.errors import MechattrError
from mechattr.support.settings import spelled_out

_ABSENT = [""]


class Ledger:
    """Making one checks all that needs no model."""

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

    def header(self, models: list[Identity], data: Data, is_here: bool) -> Header:
        """With these models, if they are the folder's. `is_here` says that the job holds one."""
        header = self.stored
        if header is None:
            task, first = _task_content(self.job.task), models[0]
            header = Header(task=task, model=first.about, probe=first.probe)
        self._require_same_model(header, models[0])
        if is_here:
            self._used["edits"] = lambda: edits_of(self.job.model), models[0].edits
        for model in models:
            is_alike = (model.contents, model.edits) == (models[0].contents, models[0].edits)
            if not (is_alike and model.answers_like(header)):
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
        """Whatever the run itself changed, such as a function's cache, is no setting of it."""
        changed = False
        for key, (thing, before) in self._used.items():
            after = fingerprint(thing()) if before.python else before
            known = self.made_by[key].parts
            for part in differing(before, after):
                known[part] = [known.get(part, _ABSENT)[0], after.parts.get(part, _ABSENT)[0]]
                changed = True
        return changed

    def _enter_named(self, kind: str, name: str, things: Mapping[str, Any]) -> None:
        def is_its(method: str, found: Explanation) -> bool:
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

    def _require_same_version(self, stored: Header) -> None:
        if stored.version < VERSION:
            raise MechattrError(
                f"An earlier release wrote {self.folder.path}, under other defaults, so new rows "
                "would not compare with its own. It is unchanged, and `mechattr report` or ma.Run "
                "still opens it. To go on, run into a new folder; its report lists its settings."
            )

    def _require_same_task(self, stored: Header) -> None:
        then, now = stored.task, _task_content(self.job.task)
        changed = [f"{k}={then[k]!r}, not {now.get(k)!r}" for k in then if then[k] != now.get(k)]
        if changed:
            raise MechattrError(
                f"{self.folder.path} was run with other settings ({', '.join(changed)}). Choose a "
                "new folder."
            )

    def _require_same_model(self, header: Header, model: Identity) -> None:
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
        if other or not model.answers_like(header):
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
    """Refuses another thing, and also one that it cannot tell from another."""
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
