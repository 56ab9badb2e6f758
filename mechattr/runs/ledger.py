"""What made a folder's results, and whether this run may add to them."""

from collections.abc import Callable, Mapping
from typing import Any

from mechattr.core import storage
from mechattr.runs.fingerprints import Fingerprint, fingerprint
from mechattr.runs.folder import Folder
from mechattr.runs.identity import Identity, edits_of
from mechattr.runs.job import Job
from mechattr.runs.records import VERSION, Data, Explanation, Header
from mechattr.runs.task import Task
from mechattr.support.errors import MechattrError, warn
from mechattr.support.settings import describe
from mechattr.text.chats import TODAY

_ABSENT = [""]


class Ledger:
    """Making one checks all that needs no model."""

    def __init__(self, folder: Folder, job: Job) -> None:
        self.folder, self.job, self.stored = folder, job, folder.claim()
        self.made_by = dict(self.stored.made_by) if self.stored else {}
        self._used: dict[str, tuple[Callable[[], Any], Fingerprint]] = {}
        if self.stored:
            self._require_same_task(self.stored)
        if not isinstance(readout := job.task.readout, str):
            self._enter("readout", lambda: readout, is_in_use=lambda: True, is_plain=False)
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
        if models:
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
        header.version = VERSION  # The rows that follow are written in it.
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

        self._enter(
            f"{kind} {name}",
            lambda: things[name],
            is_in_use=lambda: self.folder.holds(is_its),
            is_plain=name == describe(things[name]),
        )

    def _enter(
        self, key: str, thing: Callable[[], Any], is_in_use: Callable[[], bool], is_plain: bool
    ) -> None:
        """The name of one that `is_plain`, and has no code of the user's, says all about it."""
        then, now = self.made_by.get(key), fingerprint(thing())
        self._used[key] = thing, now
        says_all = then is None and is_plain and not (now.python or now.unknown)
        is_same = then is not None and not (differing(then, now) or now.unknown)
        if self.stored and not (says_all or is_same) and is_in_use():
            remedy = "Choose a new folder" if key == "readout" else "Give this one a new name"
            self.made_by[key] = compared(then, now, f"the {key} of {self.folder.path}", remedy)
        elif not is_same:
            self.made_by[key] = now.model_copy(deep=True)

    def _require_same_task(self, stored: Header) -> None:
        # An older folder lacks the newer settings, and was run with their defaults.
        then, now = _task_content(Task()) | stored.task, _task_content(self.job.task)
        changed = [f"{k}={then[k]!r}, not {now.get(k)!r}" for k in then if then[k] != now.get(k)]
        if changed:
            raise MechattrError(
                f"{self.folder.path} was run with other settings ({', '.join(changed)}). Choose a "
                "new folder."
            )

    def _require_same_model(self, header: Header, model: Identity) -> None:
        out = self.folder.path
        then, now = (about.get("chat_options", {}) for about in (header.model, model.about))
        # A folder from an earlier release stored no date.
        if then != now and (then or now != {"today": TODAY}):
            raise MechattrError(
                f"{out} was run with the chat options {then}, not {now}. Give those, or a new "
                "folder."
            )
        other = differing(self.made_by.get("model", model.contents), model.contents)
        # Another release of TransformerLens holds the same weights in other tensors.
        may_be_layout = bool(other) and model.libraries not in header.libraries
        if not model.answers_like(header) or (other and not may_be_layout):
            raise MechattrError(
                f"{out} was run with another model, precision or edits: {header.model['name']} in "
                f"{header.model['dtype']}, which differs in its {' and '.join(other) or 'logits'}. "
                "Choose a new folder."
            )
        known = self.made_by.setdefault("model", model.contents).parts
        for part in other:
            _warn(f"the model of {out}", f"other libraries hold its {part} otherwise")
            known[part] = [*known[part], *model.contents.parts[part]]
        edits = self.made_by.get("edits")
        if self.stored and (edits or model.edits.parts):
            what = f"the edited model of {out}"
            self.made_by["edits"] = compared(edits, model.edits, what, "Choose a new folder")
        else:
            self.made_by["edits"] = model.edits.model_copy(deep=True)


def differing(then: Fingerprint, now: Fingerprint) -> list[str]:
    return [
        part
        for part in then.parts | now.parts
        if now.parts.get(part, _ABSENT)[0] not in then.parts.get(part, _ABSENT)
    ]


def compared(then: Fingerprint | None, now: Fingerprint, what: str, remedy: str) -> Fingerprint:
    """Refuses another thing, and warns where it cannot tell. It gives what to store."""
    if then is None:
        _warn(what, "an earlier release recorded only its name or count")
        return now.model_copy(deep=True)
    parts = differing(then, now)
    if parts and None not in (then.python, now.python) and then.python != now.python:
        _warn(what, f"Python {then.python} compiled it, and this is {now.python}")
        return now.model_copy(deep=True)
    if settings := [part for part in parts if len(then.parts.get(part, _ABSENT)) == 1]:
        named = "type" if "type" in settings else ", ".join(x.lstrip(".") for x in settings[:4])
        raise MechattrError(
            f"This is not {what}: another model, function or setting made the stored results. "
            f"They differ in: {named}. {remedy}."
        )
    if parts:
        _warn(what, f"its {', '.join(parts)} changes as it runs")
    elif now.unknown:
        _warn(what, f"it holds what cannot be compared ({', '.join(now.unknown)})")
    return then


def _warn(what: str, reason: str) -> None:
    warn(
        f"Cannot tell whether this is {what}, as {reason}. The stored results are kept. If it has "
        "changed, run into a new folder."
    )


def _task_content(task: Task) -> dict[str, Any]:
    return vars(task) | {"readout": storage.readout_content(task.readout)}
