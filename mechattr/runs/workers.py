"""A job on Ray. Workers hold the models; only the caller reads the data and writes the folder."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import torch

from mechattr.runs.folder import Record
from mechattr.runs.identity import Identity
from mechattr.runs.job import Job, Work
from mechattr.support.errors import MechattrError

_ATTEMPTS = 3
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


class _Worker:
    """Ray restarts a lost one with the same job, which builds its model again when it is used."""

    def __init__(self, job: Job, threads: int) -> None:
        torch.set_num_threads(threads)
        self.job = job

    def identities(self) -> list[Identity]:
        return self.job.identities()

    def complete(self, work: Work) -> Record:
        return self.job.complete(*work)


class Workers:
    """Stands in for a `Job`, with one row in flight on each worker."""

    def __init__(self, ray: Any, actors: list[Any]) -> None:
        self.ray, self.actors = ray, actors

    def identities(self) -> list[Identity]:
        try:
            found = [actor.identities.remote() for actor in self.actors]
            return [identity for one in found for identity in self._result(one)]
        except self.ray.exceptions.RayActorError as error:
            raise MechattrError(
                "A worker did not start. It needs memory for its own model, and must be able to "
                f"import your methods and metrics. ({str(error).strip().splitlines()[-1]})"
            ) from error

    def complete_all(self, works: Iterable[Work]) -> Iterator[Record]:
        idle, busy = list(self.actors), dict[Any, tuple[Any, Record]]()

        def next_done() -> Record:
            (done,), _ = self.ray.wait(list(busy))
            actor, record = busy.pop(done)
            idle.append(actor)
            try:
                return self._result(done)
            except (self.ray.exceptions.RayActorError, self.ray.exceptions.OutOfMemoryError):
                record.error = f"Its worker was lost {_ATTEMPTS} times. It may need more memory."
                return record

        for work in works:
            actor = idle.pop()
            busy[actor.complete.remote(work)] = actor, work[0]
            if not idle:
                yield next_done()
        while busy:
            yield next_done()

    def _result(self, pending: Any) -> Any:
        try:
            return self.ray.get(pending)
        except self.ray.exceptions.RayTaskError as error:
            raise error.cause from None


@contextlib.contextmanager
def on_ray(job: Job, count: int | None, address: str | None) -> Iterator[Workers]:
    """`count` workers on the cluster at `address`, on the caller's own, or on a new local one."""
    try:
        import ray
    except ImportError:
        raise MechattrError("Workers need Ray. Install it: pip install 'mechattr[ray]'") from None
    with contextlib.ExitStack() as undo:
        if not ray.is_initialized():
            undo.callback(ray.shutdown)
            if address:
                _connect(ray, address)
            else:
                _start_local(ray, max(count or 1, torch.get_num_threads()))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, cpus, gpus = shares(nodes, count)
        worker = ray.remote(
            num_cpus=cpus, num_gpus=gpus, max_restarts=-1, max_task_retries=_ATTEMPTS - 1
        )(_Worker)
        actors = []
        for _ in range(count):
            try:
                actors.append(worker.remote(job, cpus))
            except TypeError as error:
                raise MechattrError(
                    "The model's function, the methods and the metrics go to the workers, and one "
                    "cannot be sent. Build what it holds inside the function."
                ) from error
            undo.callback(ray.kill, actors[-1])
        yield Workers(ray, actors)


def shares(nodes: list[dict[str, float]], count: int | None) -> tuple[int, int, float]:
    """The number of workers, by default one for each GPU or node, and each one's CPUs and GPUs."""
    usable = [node for node in nodes if node.get("CPU")]
    usable = [node for node in usable if node.get("GPU")] or usable
    cpus, gpus = ([int(node.get(kind, 0)) for node in usable] for kind in ("CPU", "GPU"))
    count = count or sum(gpus) or len(usable)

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
