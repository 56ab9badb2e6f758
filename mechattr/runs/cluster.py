"""Reaching or starting Ray, and sharing out what is free on it."""

import contextlib
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from mechattr.support.errors import MechattrError

Nodes = list[dict[str, float]]
SECONDS_BETWEEN_NOTICES = 30
_LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Under `uv run`, Ray would send the working folder, data and all, to the cluster.
_UPLOADS_FOLDER = "ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV"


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
