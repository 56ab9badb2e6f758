"""`ma.run`: methods by metrics over a data set, resumable at any moment."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch

from mechattr.methods.base import Method
from mechattr.metrics.evaluate import Metric, usual_metrics
from mechattr.rows.sources import Kind, rows_of
from mechattr.rows.task import Task
from mechattr.runs.course import Course
from mechattr.runs.folder import Folder
from mechattr.runs.job import Job
from mechattr.runs.results import Run
from mechattr.runs.workers import Cluster
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.files import PathLike
from mechattr.support.settings import describe

Source = PathLike | Iterable[Any]
"""A file, `hf:NAME:SPLIT`, a table, or rows."""
T = TypeVar("T")
Several: TypeAlias = T | Sequence[T] | Mapping[str, T]


def run(
    model: Model | Callable[[], Model],
    examples: Source,
    *,
    methods: Several[Method] | None = None,
    metrics: Several[Metric] | None = None,
    out: PathLike,
    task: Task | None = None,
    limit: int | None = None,
    controls: Collection[str] | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    encoding: str = defaults.ENCODING,
    dry_run: bool = False,
) -> Run:
    """Explain each row by each method, and score it and its shuffled control by each metric.

    `model` is a model, or a function that builds one. `examples` is a file in that `encoding`,
    `hf:NAME:SPLIT`, a data frame, a dict of columns, a Hugging Face data set, or any iterable of
    texts, dicts, chats or examples. `methods` and `metrics` are lists, or dicts that name them.
    By default they are the method of `ma.explain`, and the small `PiSoftNC` and `PiSoftNS`.
    Rows share batches, and are stored in the folder `out` as they are done. A second call computes
    only what is missing. `controls` names the metrics that score the shuffle too (default: all).
    With `workers` above 1, or a `ray_address`, rows run on Ray. If no row succeeds, it raises.

    It first prints the data's size, the first example, and the passes that this one took. A
    `dry_run` stops there, writes nothing, and returns None.
    """
    task, folder = task or Task(), Folder(out)
    named = {} if methods is None else _named("method", methods)
    metrics = _named("metric", usual_metrics(task.seed) if metrics is None else metrics)
    if (methods is not None and not named) or (limit is not None and limit < 1):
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
    rows = rows_of(examples, task.needs, encoding)
    job = Job(build, task, named, metrics, controlled, rows.kind is not Kind.ITERATOR)
    course = Course(job, folder, rows, limit, Cluster(workers, ray_address) if remote else None)
    if dry_run:
        course.try_first_row()
        return cast(Run, None)
    return Run(out, limit=course.complete())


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
