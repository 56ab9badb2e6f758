"""`ma.run`: methods by metrics over a data set, resumable at any moment.

1. Go through the data once, to count its rows and find its faults before the model loads.
2. Check that this run may add to the folder, and find the rows that are left (`resuming.py`).
3. Show the first row, and the passes that it took.
4. Give the rest to the `Job`, here or on Ray, and store each row as it comes.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import torch

from mechattr.core import storage
from mechattr.core.example import Example
from mechattr.core.readouts import readout_name
from mechattr.core.units import text_of
from mechattr.data.cells import class_index
from mechattr.data.tables import Kind, Rows, rows_of
from mechattr.data.task import Task
from mechattr.methods.base import Method
from mechattr.methods.recommended import recommended
from mechattr.metrics.base import Metric
from mechattr.metrics.necessity import Necessity
from mechattr.metrics.soft import PiSoftNC, PiSoftNS
from mechattr.runs.folder import Data, Folder, Record, RunHeader
from mechattr.runs.job import CountedRow, Job, Work, recording
from mechattr.runs.results import Run
from mechattr.runs.resuming import Entry, Provenance, RowsToDo
from mechattr.runs.workers import Cluster, Workers
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError, inert, unknown
from mechattr.support.files import PathLike, public_name
from mechattr.support.settings import describe

Source = PathLike | Iterable[Any]
"""A file, `hf:NAME:SPLIT`, a table, or rows."""
T = TypeVar("T")
Several: TypeAlias = T | Sequence[T] | Mapping[str, T]


Store = Callable[[Record], None]


_FIRST_ROWS = 20
_MOST_LABELS = 10_000


_MOST_CHARACTERS = 600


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
    course = Runner(job, folder, rows, limit, Cluster(workers, ray_address) if remote else None)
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


def usual_metrics(seed: int = 0) -> list[Metric]:
    """A run's: the one that agrees best with known causes, and then the Grad-ELLM paper's."""
    soft = [dataclasses.replace(kind.small(), seed=seed) for kind in (PiSoftNC, PiSoftNS)]
    return [Necessity(), *soft]


class Runner:
    def __init__(
        self, job: Job, folder: Folder, rows: Rows, limit: int | None, cluster: Cluster | None
    ) -> None:
        self.job, self.folder, self.rows, self.limit = job, folder, rows, limit
        self.cluster, self.data = cluster, summarise_data(rows, job.task, limit)
        self._warned: set[str] = set()

    def _choose_method(self) -> None:
        """The recommended one for this kind of model."""
        stored = self.folder.claim()
        if stored:
            is_classifier = bool(stored.model.get("is_classifier"))
        elif self.cluster:
            with Cluster(1, self.cluster.address).workers(self.job, 1) as worker:
                is_classifier = bool(worker.identities()[0].classes)
        else:
            is_classifier = self.job.model.is_classifier
        method = recommended(is_classifier, self.job.task.readout)
        self.job.methods = {describe(method): method}

    def try_first_row(self) -> None:
        self.folder.require_no_strangers()
        if self.cluster:
            self.cluster = Cluster(1, self.cluster.address) if self.cluster.is_running else None
        failures: list[Record] = []
        with contextlib.ExitStack() as stack:
            self._begin(stack, print)
            is_shown = self._show_first(self._works(failures.append), failures.append, print)
        if failures and not is_shown:
            raise MechattrError(f"No row can be run. Row {failures[0].row}: {failures[0].error}")

    def complete(self) -> int:
        """Do every row that is left, and return how many the data have up to the limit."""
        say = functools.partial(print, file=sys.stderr, flush=True)
        with self.folder.writing(), contextlib.ExitStack() as stack:
            header = self._begin(stack, say)
            if not self.ledger.stored:
                self.folder.clear()
            self.folder.write_header(header)
            stack.callback(self._note_changes, header)
            works = self._works(self.backlog.store)
            self._show_first(works, self.backlog.store, say)
            bar = stack.enter_context(progress("rows", total=self.data.count))
            for record in self.worker.process_all(works):
                self.backlog.store(record)
                self._pass_on(record)
                bar.update(self.backlog.done - bar.n)
        if not self.backlog.has_succeeded:
            reason = self.backlog.first_failure or "There are no rows"
            reason = reason.removesuffix(".")
            raise MechattrError(f"Nothing succeeded. {reason}. Put that right, and run again.")
        return self.backlog.read

    def _begin(self, stack: contextlib.ExitStack, say: Callable[[str], None]) -> RunHeader:
        """Check the folder, the labels and the model, and start any workers."""
        if not self.job.methods:
            self._choose_method()
        self.ledger = Provenance(self.folder, self.job)
        resumes = self.ledger.stored is not None
        self.backlog = RowsToDo(self.job, self.folder, self.rows, self.limit, resumes)
        is_counted = self.rows.kind not in (Kind.REMOTE, Kind.ITERATOR)
        say(_about_data(self.data, len(self.folder.numbers()) if resumes else 0, is_counted))
        self.entries: Iterator[Entry] = iter(self.backlog)
        self.worker: Job | Workers = self.job
        if self.cluster and (not resumes or self._has_work()):
            self.worker = stack.enter_context(self.cluster.workers(self.job, self.data.count))
        elif self.cluster and self.cluster.is_running:  # The model may not fit on this machine.
            one = Cluster(1, self.cluster.address)
            self.worker = stack.enter_context(one.workers(self.job, 1))
        models = self.worker.identities()
        self.classes = models[0].classes
        if self.classes:
            self.data.require_classes(self.classes)
        source = public_name(self.data.source) if self.rows.kind is Kind.FILE else self.data.source
        data = Data(source=source, rows=self.data.count if is_counted else None)
        return self.ledger.header(models, data, is_here=self.worker is self.job)

    def _has_work(self) -> bool:
        read: list[Entry] = []
        for entry in self.entries:
            read.append(entry)
            if entry[1] is not None:
                break
        self.entries = itertools.chain(read, self.entries)
        return any(request is not None for _, request in read)

    def _works(self, store: Store) -> Iterator[Work]:
        """The rows that need the model. The others are stored with their reason."""
        for record, request in self.entries:
            if request is not None and _is_labelled_right(record, request, self.classes):
                yield record, request
            else:
                store(record)

    def _show_first(self, works: Iterable[Work], store: Store, say: Callable[[str], None]) -> bool:
        for record, request in works:
            record = self.worker.ask(record, request)
            if record.error:
                store(record)
                continue
            say(_about_example(record))
            trial = self.worker.trial(record, request)
            say(_about_passes(trial, self.data.count and self.data.count - record.row))
            store(trial.record)
            self._pass_on(trial.record)
            return True
        say("No row is left to run.")
        return False

    def _pass_on(self, record: Record) -> None:
        for category, message in record.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, category, stacklevel=4)

    def _note_changes(self, header: RunHeader) -> None:
        if self.ledger.note_changes():
            self.folder.write_header(header)


def _is_labelled_right(record: Record, request: object, classes: Sequence[str]) -> bool:
    label = getattr(request, "label", None)
    if not classes or label is None:
        return True
    record.label_class = None
    with recording(record):
        record.label_class = class_index(classes, label)
    return record.label_class is not None


@dataclass(frozen=True)
class DataSummary:
    source: str
    count: int | None
    """Of the rows to run, or at most so many where the source streams."""
    labels: dict[str, int]
    """Each with the first row that has it."""

    def require_classes(self, classes: Sequence[str]) -> None:
        """One label that names no class puts the others in doubt, as 1 and 2 do for 0 and 1."""
        for label, row in self.labels.items():
            try:
                class_index(classes, label)
            except MechattrError as error:
                raise MechattrError(
                    f"The label in row {row} of {self.source} names no class. {error} Write the "
                    "labels as those names, or as their numbers from 0."
                ) from None


def summarise_data(rows: Rows, task: Task, limit: int | None) -> DataSummary:
    if rows.count == 0:
        raise MechattrError("There are no examples to run.")
    count = min(filter(None, (rows.count, limit)), default=None)
    if rows.kind is Kind.ITERATOR or (rows.kind is Kind.LIST and not task.label):
        return DataSummary(rows.name, count, {})
    # Counting a hub data set would download it twice: its first rows must do.
    most = min(limit or _FIRST_ROWS, _FIRST_ROWS) if rows.kind is Kind.REMOTE else limit
    seen, is_usable, fault, labels = 0, False, "It has no rows.", dict[str, int]()
    for seen, row in enumerate(itertools.islice(rows, most), 1):
        try:
            label = None if isinstance(row, Example) else task.request(row).label
        except MechattrError as error:
            fault = str(error) if seen == 1 else fault
            continue
        is_usable = True
        if label is not None and len(labels) < _MOST_LABELS:
            labels.setdefault(label, seen - 1)
    if not is_usable and rows.kind is not Kind.LIST:
        raise MechattrError(f"No row of {rows.name} can be used. {fault}")
    return DataSummary(rows.name, count if rows.kind is Kind.REMOTE else seen, labels)


def _about_data(data: DataSummary, stored: int, is_counted: bool) -> str:
    count = "an unknown number of" if data.count is None else f"{data.count:,}"
    bound = "" if is_counted or data.count is None else "up to "
    resumed = f" The folder has {stored:,} already." if stored else ""
    rows = "row" if data.count == 1 else "rows"
    return f"Data: {inert(data.source)}, {bound}{count} {rows}.{resumed}"


def _about_example(record: Record) -> str:
    example = storage.example_from(record.example)
    lines = {"prompt": _quoted(example.prompt)}
    own = _stretches(example, example.user_text.nonzero()[:, 0].tolist())
    if "".join(own).strip() != example.prompt.strip():
        lines["explained"] = ", ".join(map(_quoted, own))
    is_plain = not (example.has_foil or example.target_set) and example.output
    target = example.output if is_plain else " ".join(example.target_labels)
    lines["target"] = f"{_quoted(target)}, read as {readout_name(example.readout)}"
    if example.gold:
        lines["rationale"] = ", ".join(map(_quoted, _stretches(example, list(example.gold))))
    if record.label is not None:
        lines["label"] = _quoted(record.label)
    heading = f"Row {record.row}, as the model sees it ({example.n_prompt:,} tokens):"
    return "\n".join([heading, *(f"  {name:<10}{text}" for name, text in lines.items())])


def _about_passes(trial: CountedRow, left: int | None) -> str:
    """`left` counts the trial's own row."""
    text = f"Passes: that row took {trial.forward:,} forward and {trial.backward:,} backward"
    if left and left > 1:
        forward, backward = trial.forward * left, trial.backward * left
        text += f", so {left:,} rows will take about {forward:,} and {backward:,}"
    failures = (
        f"  Failed: {', '.join(filter(None, names)) or 'the row'}: {inert(reason)}"
        for *names, reason in trial.record.reasons()
    )
    return "\n".join([f"{text}.", *failures])


def _stretches(example: Example, positions: list[int]) -> list[str]:
    groups = itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0])
    runs = ([position for _, position in group] for _, group in groups)
    return [text_of(example, (run[0], run[-1] + 1)) for run in runs]


def _quoted(text: str) -> str:
    if len(text) <= _MOST_CHARACTERS:
        return repr(text)
    half = _MOST_CHARACTERS // 2
    return f"{text[:half]!r} … {len(text) - 2 * half:,} more characters … {text[-half:]!r}"
