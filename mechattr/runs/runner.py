"""`ma.run`: methods by metrics over a data set, resumable at any moment."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping, Sized
from importlib import metadata
from typing import Any

import torch

from mechattr.core.checks import require_model
from mechattr.core.errors import MechattrError
from mechattr.core.example import Example
from mechattr.core.files import PathLike
from mechattr.core.model import Model
from mechattr.core.progress import progress
from mechattr.core.settings import describe
from mechattr.runs import readers
from mechattr.runs.folder import Folder, Header, Record
from mechattr.runs.job import Job, digest
from mechattr.runs.results import Run
from mechattr.runs.task import Task, row_id

_LIBRARIES = ("mechattr", "torch", "transformer-lens", "transformers")


def run(
    model: Any,
    examples: Any,
    *,
    methods: Any,
    metrics: Any = (),
    out: PathLike,
    task: Task | None = None,
    limit: int | None = None,
) -> Run:
    """Explain each row by each method, and score it and its shuffled control by each metric.

    `model` is a model, or a function that builds one. `examples` is a file, `hf:NAME:SPLIT`, or
    any iterable of texts, dicts, chats or examples. `methods` and `metrics` are lists, or dicts
    that name them. Each row is stored in the folder `out` as soon as it is done, and a second call
    computes only what is missing.
    """
    task, folder = task or Task(), Folder(out)
    methods, metrics = _named("method", methods), _named("metric", metrics)
    if not methods or (limit is not None and limit < 1):
        raise MechattrError("A run needs at least one method, and a limit of at least 1.")
    rows, total = _rows(examples, task, limit)
    with folder.writing():
        stored = folder.header()
        if stored and (changed := _differences(stored.task, dataclasses.asdict(task))):
            raise MechattrError(
                f"{out} was run with other settings ({changed}). Choose a new folder."
            )
        model = model() if callable(model) and not isinstance(model, torch.nn.Module) else model
        require_model(model)
        folder.write_header(_header(stored, model, task, methods, metrics, out))
        job = Job(model, task, methods, metrics)
        for number, row in enumerate(progress("rows", rows, total)):
            _do(job, folder, number, row)
    return Run(out)


def _do(job: Job, folder: Folder, number: int, row: Any) -> None:
    stored = folder.record(number)
    try:
        request = row if isinstance(row, Example) else job.task.request(row)
        record = Record(row=number, digest=digest(request), id=request.id)
    except MechattrError as error:
        request, record = None, Record(row=number, id=row_id(row), error=str(error))
    if stored and stored.example:
        if stored.digest != record.digest:
            raise MechattrError(
                f"Row {number} is not the one stored in {folder.path}: the data have changed. "
                "Choose a new folder."
            )
        record = stored
    if request is None or job.complete(record, request):
        folder.write(record)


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


def _differences(stored: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={stored[key]!r}, not {now.get(key)!r}"
        for key in stored
        if stored[key] != now.get(key)
    )


def _header(
    stored: Header | None,
    model: Model,
    task: Task,
    methods: Iterable[str],
    metrics: Iterable[str],
    out: PathLike,
) -> Header:
    hooked, backend = model.hooked, model.engine.backend
    config = getattr(getattr(hooked, "original_model", None), "config", None)
    about = {
        "name": getattr(hooked.cfg, "source", None)
        or getattr(config, "name_or_path", None)
        or getattr(hooked.cfg, "model_name", None),
        "revision": getattr(hooked.cfg, "revision", None),
        "dtype": str(backend.embedding.dtype).removeprefix("torch."),
        "edits": len(model.engine.intervention.edits),
    }
    header = stored or Header(task=dataclasses.asdict(task), model=about, probe=_probe(model))
    if stored:
        then, now = torch.tensor(stored.probe), torch.tensor(_probe(model))
        tolerance = max(1e-4, 4 * torch.finfo(backend.embedding.dtype).eps) * then.abs().max()
        same = all(stored.model[key] == about[key] for key in ("dtype", "edits"))
        if not (same and then.shape == now.shape and (then - now).abs().max() <= tolerance):
            raise MechattrError(
                f"{out} was run with another model, precision or edits: {stored.model['name']} in "
                f"{stored.model['dtype']}, whose logits on a probe differ. Choose a new folder."
            )
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    header.libraries += [versions] * (versions not in header.libraries)
    header.methods = list(dict.fromkeys([*header.methods, *methods]))
    header.metrics = list(dict.fromkeys([*header.metrics, *metrics]))
    return header


def _probe(model: Model) -> list[float]:
    """A sample of the logits on fixed ids. An edit has no other fingerprint."""
    cfg = model.hooked.cfg
    ids = torch.arange(min(32, cfg.n_ctx)) * 7919 % cfg.d_vocab
    try:
        logits = model.logits(ids)
    except (MechattrError, IndexError, RuntimeError):
        # Edits that need a span or a counterfactual cannot run on bare ids; they are only counted.
        logits = Model(model.hooked).logits(ids)
    return logits[:, :: max(1, logits.shape[1] // 4)].flatten().float().tolist()
