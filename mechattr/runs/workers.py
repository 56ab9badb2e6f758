"""A job on Ray. Workers hold the models; only the caller reads the data and writes the folder.

Each worker's share is worked out from what is free. Left to Ray's scheduler, one that asked for a
whole node would wait for as long as another job held any part of it.
"""

import collections
import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from mechattr.core.example import Example
from mechattr.data.task import Request
from mechattr.runs.folder import Record
from mechattr.runs.identity import Identity
from mechattr.runs.job import CountedRow, Job, Work
from mechattr.support.errors import MechattrError

_ATTEMPTS = 3


Nodes = list[dict[str, float]]
SECONDS_BETWEEN_NOTICES = 30
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Under `uv run`, Ray would send the working folder, data and all, to the cluster.
_UPLOADS_FOLDER = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"


class _Worker:
    """Ray restarts a lost one with the same job, which builds its model again when it is used."""

    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self.job = job

    def identities(self) -> list[Identity]:
        return self.job.identities()

    def ask(self, work: Work) -> Record:
        return self.job.ask(*work)

    def trial(self, work: Work) -> CountedRow:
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
        patience = {"num_returns": len(found), "timeout": SECONDS_BETWEEN_NOTICES}
        try:
            while late := self.ray.wait(found, **patience)[1]:
                for ready in set(found) - set(late):
                    self._result(ready)  # One that failed is reason enough to stop.
                say(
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

    def trial(self, record: Record, request: Request | Example) -> CountedRow:
        try:
            return self._result(self.actors[0].trial.remote((record, request)))
        except self._losses:
            return CountedRow(_lost(record), 0, 0)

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
            connected(self.address, self.count or 1) as ray,
            contextlib.ExitStack() as undo,
        ):
            nodes = all_nodes(ray)
            count, cpus, gpus = free_shares(nodes, lambda: free_nodes(ray), self.count)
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


@contextlib.contextmanager
def connected(address: str | None, least_cpus: int) -> Iterator[Any]:
    """Ray: the cluster at `address`, the caller's own, or a new local one."""
    try:
        import ray
    except ImportError:
        raise MechattrError("Workers need Ray. Install it: pip install 'mechattr[ray]'") from None
    with contextlib.ExitStack() as undo:
        if not ray.is_initialized():
            undo.callback(ray.shutdown)
            with mock.patch(_UPLOADS_FOLDER, False):
                if address:
                    _connect(ray, address)
                else:
                    _start_local(ray, max(least_cpus, torch.get_num_threads()))
        yield ray


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def free_nodes(ray: Any) -> Nodes:
    if ray.util.client.ray.is_connected():  # A ray:// address tells only the sum.
        free, nodes = ray.available_resources(), all_nodes(ray)
        parts = {
            kind: free.get(kind, 0) / (sum(node.get(kind, 0) for node in nodes) or 1)
            for kind in ("CPU", "GPU")
        }
        return [{kind: node.get(kind, 0) * parts[kind] for kind in parts} for node in nodes]
    return list(ray._private.state.available_resources_per_node().values())


def all_nodes(ray: Any) -> Nodes:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def free_shares(
    nodes: Nodes, free: Callable[[], Nodes], count: int | None
) -> tuple[int, int, float]:
    """`shares` of what no other job holds. It waits only while not one worker fits."""
    wanted, _, gpus = shares(nodes, count)
    for second in itertools.count():
        usable = [n for n in free() if n.get("CPU", 0) >= 1 and (not gpus or n.get("GPU", 0) >= 1)]
        if usable:
            break
        if second % SECONDS_BETWEEN_NOTICES == 0:
            lacking = "a CPU and a GPU on one node" if gpus else "a CPU"
            say(f"Waiting for {lacking}: other jobs hold them all. `ray status` shows their use.")
        time.sleep(1)
    # Workers share a GPU only if the user asked for that many: each needs its memory.
    room = sum(
        min(int(node["CPU"]), int(int(node["GPU"]) / min(gpus, 1))) if gpus else int(node["CPU"])
        for node in usable
    )
    found = shares(usable, count and min(count, room))
    if found[0] < wanted:
        say(f"Other jobs hold part of the cluster, so {found[0]} of {wanted} workers start.")
    return found


def shares(nodes: Nodes, count: int | None) -> tuple[int, int, float]:
    """The number of workers, by default one for each GPU or node, and each one's CPUs and GPUs."""
    usable = [node for node in nodes if node.get("CPU")]
    usable = [node for node in usable if node.get("GPU")] or usable
    cpus, gpus = ([int(node.get(kind, 0)) for node in usable] for kind in ("CPU", "GPU"))
    count = count or sum(map(min, cpus, gpus)) or len(usable)

    def whole(amounts: list[int]) -> int:
        """The most that each can have, as no worker spans two nodes."""
        sizes = range(1, max(amounts, default=0) + 1)
        return max((s for s in sizes if sum(a // s for a in amounts) >= count), default=0)

    if not whole(cpus):
        raise MechattrError(f"The cluster has {sum(cpus)} CPUs for {count} workers. Ask for fewer.")
    if not any(gpus):
        return count, whole(cpus), 0
    share = whole(gpus) or 1 / math.ceil(count / sum(gpus))
    # Each takes few enough CPUs that its node's GPUs can all be used.
    return count, max(1, min(int(c * share / g) for c, g in zip(cpus, gpus, strict=True))), share


def _connect(ray: Any, address: str) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError) as error:
        raise MechattrError(
            f"Cannot reach Ray at {address}. Check it with `ray status`. ({error})"
        ) from error


def _start_local(ray: Any, cpus: int) -> None:
    """A cluster on the loopback address that calls no other.

    Ray's API server, which workers do not need, asks cloud metadata addresses where it is running
    even with usage statistics off, and no setting leaves it out.
    """
    with (
        mock.patch.dict(os.environ, _LOOPBACK_ONLY),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        ray.init(
            "local",
            num_cpus=cpus,
            object_store_memory=2**28,  # Only rows pass through it.
            log_to_driver=False,
            logging_level="error",
        )
