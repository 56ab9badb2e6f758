"""The order of a run: check the folder, show the first row, and then do the rest."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

from mechattr.methods.recommended import recommended
from mechattr.rows.labels import class_index
from mechattr.rows.sources import Kind, Rows
from mechattr.runs import preview
from mechattr.runs.backlog import Backlog, Entry
from mechattr.runs.folder import Folder
from mechattr.runs.guards import recording
from mechattr.runs.job import Job, Work
from mechattr.runs.ledger import Ledger
from mechattr.runs.records import Data, Header, Record
from mechattr.runs.survey import survey
from mechattr.runs.workers import Cluster, Workers
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.files import public_name
from mechattr.support.settings import describe

Store = Callable[[Record], None]


class Course:
    def __init__(
        self, job: Job, folder: Folder, rows: Rows, limit: int | None, cluster: Cluster | None
    ) -> None:
        self.job, self.folder, self.rows, self.limit = job, folder, rows, limit
        self.cluster, self.data = cluster, survey(rows, job.task, limit)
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
        """It gives the number of rows that were asked for."""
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

    def _begin(self, stack: contextlib.ExitStack, say: Callable[[str], None]) -> Header:
        """Whatever can be refused before the work."""
        if not self.job.methods:
            self._choose_method()
        self.ledger = Ledger(self.folder, self.job)
        resumes = self.ledger.stored is not None
        self.backlog = Backlog(self.job, self.folder, self.rows, self.limit, resumes)
        is_counted = self.rows.kind not in (Kind.REMOTE, Kind.ITERATOR)
        say(preview.of_data(self.data, len(self.folder.numbers()) * resumes, is_counted))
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
            say(preview.of_example(record))
            trial = self.worker.trial(record, request)
            say(preview.of_passes(trial, self.data.count and self.data.count - record.row))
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

    def _note_changes(self, header: Header) -> None:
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
