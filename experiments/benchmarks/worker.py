"""One library in a process of its own, so that it has its own versions and its own peak memory.

A request and a reply are each a line of JSON. A side is a module with `load(case)`, and functions
`(loaded, case) -> numbers` to time.
"""

import ctypes
import importlib
import json
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

SAME_KERNEL = {"onednn": False}
"""Added to a case, it has our side multiply as the peers do. See docs/speed.md."""


class Worker:
    def __init__(self, python: str) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([python, __file__], stdin=pipe, stdout=pipe, text=True)

    def __call__(self, side: str, job: str, case: dict[str, Any]) -> dict[str, Any]:
        assert self.process.stdin
        assert self.process.stdout
        print(json.dumps([side, job, case]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or '{"error": "its process ended"}')

    def close(self) -> None:
        self.process.communicate()


def measured(work: Callable[[], Any], device: str) -> dict[str, Any]:
    """Seconds, and the peak megabytes above those in use before. A CPU's need Linux with glibc."""
    if device == "cpu":
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    else:
        torch.cuda.reset_peak_memory_stats()
    before, start = _peak(device), time.perf_counter()
    result = torch.as_tensor(work()).double().cpu()
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "memory": _peak(device) - before, "result": result.tolist()}


def _peak(device: str) -> float:
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def serve() -> None:
    replies, sys.stdout, loaded = sys.stdout, sys.stderr, None
    for line in sys.stdin:
        side, job, fields = json.loads(line)
        case = SimpleNamespace(**fields)
        torch.set_num_threads(case.threads)
        torch.backends.mkldnn.enabled = fields.get("onednn", True)
        try:
            module = importlib.import_module(side)
            loaded = loaded or module.load(case)
            reply = measured(lambda: getattr(module, job)(loaded, case), case.device)  # noqa: B023
        except Exception as error:  # A peer's failure is a result.
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {str(error)[:80]}"}
        torch.cuda.empty_cache()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
