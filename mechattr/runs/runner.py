"""`ma.run`: methods by metrics over a data set, resumable at any moment."""

import collections
import contextlib
import dataclasses
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias, TypeVar

import torch

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.metrics.evaluate import Metric
from mechattr.runs import readers
from mechattr.runs.folder import VERSION, Folder, Header, Record
from mechattr.runs.identity import Identity
from mechattr.runs.job import Job, Work, digest
from mechattr.runs.results import Run
from mechattr.runs.task import Request, Task, row_id
from mechattr.runs.workers import on_ray
from mechattr.runtime.attributing import Method
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.files import PathLike
from mechattr.support.progress import progress
from mechattr.support.settings import describe
from mechattr.text.chats import TODAY

Source = PathLike | Iterable[Any]
"""A file, `hf:NAME:SPLIT`, a data frame, or rows."""
T = TypeVar("T")
Several: TypeAlias = T | Sequence[T] | Mapping[str, T]


def run(
    model: Model | Callable[[], Model],
    examples: Source,
    *,
    methods: Several[Method],
    metrics: Several[Metric] = (),
    out: PathLike,
    task: Task | None = None,
    limit: int | None = None,
    controls: Collection[str] | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
) -> Run:
    """Explain each row by each method, and score it and its shuffled control by each metric.

    `model` is a model, or a function that builds one. `examples` is a file, `hf:NAME:SPLIT`, or
    any iterable of texts, dicts, chats or examples. `methods` and `metrics` are lists, or dicts
    that name them. Rows share batches, and are stored in the folder `out` as they are done. A
    second call computes only what is missing. `controls` names the metrics that score the shuffle
    too (default: all). With `workers` above 1, or a `ray_address`, rows run on Ray.
    """
    task, folder = task or Task(), Folder(out)
    methods, metrics = _named("method", methods), _named("metric", metrics)
    if not methods or (limit is not None and limit < 1):
        raise MechattrError("A run needs at least one method, and a limit of at least 1.")
    if workers is not None and workers < 1:
        raise MechattrError(f"A run needs at least 1 worker, not {workers}.")
    builds = callable(model) and not isinstance(model, torch.nn.Module)
    build: Any = model if builds else lambda: model
    remote = bool(ray_address) or (workers or 1) > 1
    if remote and not builds:
        raise MechattrError(
            "Each worker builds its own model. Give a function, as in lambda: ma.load(name)."
        )
    controlled = frozenset(metrics if controls is None else controls)
    if strangers := controlled - set(metrics):
        raise unknown("metric among the controls", min(strangers), metrics)
    reads_ahead = isinstance(examples, os.PathLike | Sized)
    job = Job(build, task, methods, metrics, controlled, reads_ahead)
    rows, total = _rows(examples, task, limit)
    with folder.writing(), contextlib.ExitStack() as stack:
        if stored := folder.header():
            _check_task(stored, task, out)
        worker = stack.enter_context(on_ray(job, workers, ray_address)) if remote else job
        folder.write_header(_header(stored, job, worker.identities(), out))
        bar = stack.enter_context(progress("rows", total=total))
        warned = set()
        for record in worker.complete_all(_unfinished(job, folder, rows, bar)):
            folder.write(record)
            bar.update()
            for category, message in record.warnings:
                if message not in warned:
                    warned.add(message)
                    warnings.warn(message, category, stacklevel=2)
    return Run(out)


def _unfinished(job: Job, folder: Folder, rows: Iterable[Any], bar: Any) -> Iterator[Work]:
    """The rows that need the model. Those that cannot be read are stored with their reason."""
    prompts_seen = collections.Counter[str]()
    for number, row in enumerate(rows):
        stored = folder.record(number)
        try:
            request = row if isinstance(row, Example) else job.task.request(row)
            label = getattr(request, "label", None)
            record = Record(row=number, digest=digest(request), id=request.id, label=label)
        except MechattrError as error:
            request, record = None, Record(row=number, id=row_id(row), error=str(error))
        if job.task.temperature and isinstance(request, Request):
            prompt = digest(Request(request.prompt))
            request = dataclasses.replace(request, repeat=prompts_seen[prompt])
            prompts_seen[prompt] += 1
        if stored and stored.example:
            if stored.digest != record.digest:
                raise MechattrError(
                    f"Row {number} is not the one stored in {folder.path}: the data have changed. "
                    "Choose a new folder."
                )
            record = stored
        if request is None:
            folder.write(record)
        elif job.lacks(record):
            yield record, request
            continue
        bar.update()


def _named(what: str, things: Any) -> dict[str, Any]:
    if not isinstance(things, Mapping):
        listed = list(things) if isinstance(things, list | tuple) else [things]
        things = {describe(thing): thing for thing in listed}
        if len(things) < len(listed):
            raise MechattrError(f"Two {what}s have the same name. Give a dict that names them.")
    for name, thing in things.items():
        if isinstance(thing, type) or not callable(thing):
            raise MechattrError(f"{name} is not a {what}. Build one, as in ma.GradELLM().")
    return dict(things)


def _rows(examples: Any, task: Task, limit: int | None) -> tuple[Iterable[Any], int | None]:
    """The rows, and their count if it can be known. A file's faults are found before the work."""
    if hasattr(examples, "itertuples"):
        examples = examples.to_dict("records")
    if not isinstance(examples, str | os.PathLike):
        total = len(examples) if isinstance(examples, Sized) else None
        if total == 0:
            raise MechattrError("There are no examples to run.")
        return itertools.islice(examples, limit), min(filter(None, (total, limit)), default=None)

    def read() -> Iterable[Any]:
        return itertools.islice(
            readers.read(os.fspath(examples), task.is_header, task.wanted), limit
        )

    # Counting a hub data set would download it twice: its first rows must do.
    remote = os.fspath(examples).startswith("hf:")
    count, usable, fault = 0, False, "It has no rows."
    for count, row in enumerate(itertools.islice(read(), 20 if remote else None), 1):
        try:
            usable = usable or bool(task.request(row))
        except MechattrError as error:
            fault = str(error) if count == 1 else fault
    if not usable:
        raise MechattrError(f"No row of {examples} can be used. {fault}")
    return read(), limit if remote else count


def _task_content(task: Task) -> dict[str, Any]:
    return vars(task) | {"readout": storage.readout_content(task.readout)}


def _check_task(stored: Header, task: Task, out: PathLike) -> None:
    # A folder from an earlier release lacks the newer settings, and was run with their defaults.
    then = _task_content(Task()) | stored.task
    now = _task_content(task)
    changed = [f"{k}={then[k]!r}, not {now.get(k)!r}" for k in then if then[k] != now.get(k)]
    if changed:
        raise MechattrError(
            f"{out} was run with other settings ({', '.join(changed)}). Choose a new folder."
        )


def _header(stored: Header | None, job: Job, models: list[Identity], out: PathLike) -> Header:
    first = models[0]
    header = stored or Header(task=_task_content(job.task), model=first.about, probe=first.probe)
    header.version = VERSION  # The rows that follow are written in it.
    then, now = (about.get("chat_options", {}) for about in (header.model, first.about))
    # A folder from an earlier release stored no date.
    if then != now and (then or now != {"today": TODAY}):
        raise MechattrError(
            f"{out} was run with the chat options {then}, not {now}. Give those, or a new folder."
        )
    if not first.matches(header):
        raise MechattrError(
            f"{out} was run with another model, precision or edits: {header.model['name']} in "
            f"{header.model['dtype']}, whose logits on a probe differ. Choose a new folder."
        )
    if not all(model.matches(header) for model in models):
        raise MechattrError("The workers built different models. Seed whatever is random in them.")
    for model in models:
        if model.libraries not in header.libraries:
            header.libraries.append(model.libraries)
    header.methods = list(dict.fromkeys([*header.methods, *job.methods]))
    header.metrics = list(dict.fromkeys([*header.metrics, *job.metrics]))
    return header
