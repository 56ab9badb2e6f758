"""A job on Ray. Workers hold the models; only the caller reads the data and writes the folder."""

import collections
import contextlib
import itertools
import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from mechattr.core.example import Example
from mechattr.rows.task import Request
from mechattr.runs import cluster
from mechattr.runs.identity import Identity
from mechattr.runs.job import Job, Trial, Work
from mechattr.runs.records import Record
from mechattr.support.errors import MechattrError

_ATTEMPTS = 3


class _Worker:
    """Ray restarts a lost one with the same job, which builds its model again when it is used."""

    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self.job = job

    def identities(self) -> list[Identity]:
        return self.job.identities()

    def ask(self, work: Work) -> Record:
        return self.job.ask(*work)

    def trial(self, work: Work) -> Trial:
        return self.job.trial(*work)

    def process(self, works: list[Work]) -> tuple[list[Record], int]:
        return list(self.job.process(works)), self.job.rows_at_once


class Workers:
    """Stands in for a `Job`, with one batch of rows in flight on each worker."""

    def __init__(self, ray: Any, actors: list[Any], total: int | None) -> None:
        self.ray, self.actors, self.total = ray, actors, total
        self._losses = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError)

    def identities(self) -> list[Identity]:
        found = [actor.identities.remote() for actor in self.actors]
        patience = {"num_returns": len(found), "timeout": cluster.SECONDS_BETWEEN_NOTICES}
        try:
            while late := self.ray.wait(found, **patience)[1]:
                for ready in set(found) - set(late):
                    self._result(ready)  # One that failed is reason enough to stop.
                cluster.say(
                    f"Waiting for {len(late)} of {len(found)} workers to get their CPUs and GPUs, "
                    "and to load the model."
                )
            return [identity for one in found for identity in self._result(one)]
        except self.ray.exceptions.RayActorError as error:
            raise MechattrError(
                "A worker did not start. It needs memory for its own model, and must be able to "
                f"import your methods and metrics. ({str(error).strip().splitlines()[-1]})"
            ) from error

    def ask(self, record: Record, request: Request | Example) -> Record:
        try:
            return self._result(self.actors[0].ask.remote((record, request)))
        except self._losses:
            return _lost(record)

    def trial(self, record: Record, request: Request | Example) -> Trial:
        try:
            return self._result(self.actors[0].trial.remote((record, request)))
        except self._losses:
            return Trial(_lost(record), 0, 0)

    def process_all(self, works: Iterable[Work]) -> Iterator[Record]:
        waiting, suspects = iter(works), collections.deque[Work]()
        idle, busy, size = list(self.actors), dict[Any, tuple[Any, list[Work]]](), 1
        while True:
            while idle:
                batch = [suspects.popleft()] if suspects else self._next_batch(waiting, size)
                if not batch:
                    break
                actor = idle.pop()
                busy[actor.process.remote(batch)] = actor, batch
            if not busy:
                return
            (done,), _ = self.ray.wait(list(busy))
            actor, batch = busy.pop(done)
            idle.append(actor)
            try:
                records, size = self._result(done)
            except self._losses:
                # One row may be to blame, so each is tried alone.
                records = [_lost(batch[0][0])] if len(batch) == 1 else []
                suspects.extend(() if records else batch)
            yield from records

    def _next_batch(self, waiting: Iterator[Work], size: int) -> list[Work]:
        """Smaller towards the end, so that the workers finish together."""
        if (first := next(waiting, None)) is None:
            return []
        if self.total:
            size = min(size, math.ceil((self.total - first[0].row) / len(self.actors)))
        return [first, *itertools.islice(waiting, max(0, size - 1))]

    def _result(self, pending: Any) -> Any:
        try:
            return self.ray.get(pending)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from None


def _lost(record: Record) -> Record:
    record.error = f"Its worker was lost {_ATTEMPTS} times. It may need more memory."
    return record


@dataclass(frozen=True)
class Cluster:
    count: int | None
    address: str | None

    @property
    def is_running(self) -> bool:
        ray = sys.modules.get("ray")
        return bool(self.address or (ray and ray.is_initialized()))

    @contextlib.contextmanager
    def workers(self, job: Job, total: int | None) -> Iterator[Workers]:
        with (
            cluster.connected(self.address, self.count or 1) as ray,
            contextlib.ExitStack() as undo,
        ):
            nodes = cluster.all_nodes(ray)
            count, cpus, gpus = cluster.free_shares(
                nodes, lambda: cluster.free_nodes(ray), self.count
            )
            worker = ray.remote(
                num_cpus=cpus, num_gpus=gpus, max_restarts=-1, max_task_retries=_ATTEMPTS - 1
            )(_Worker)
            actors = []
            for _ in range(count):
                try:
                    actors.append(worker.remote(job, cpus))
                except TypeError as error:
                    raise MechattrError(
                        "The model's function, the methods and the metrics go to the workers, and "
                        "one cannot be sent. Build what it holds inside the function."
                    ) from error
                undo.callback(ray.kill, actors[-1])
            yield Workers(ray, actors, total)
