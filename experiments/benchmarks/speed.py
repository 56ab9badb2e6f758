"""mechattr's speed as ratios to its peers, in one interleaved run. See docs/speed.md."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import cases
import numpy as np
from operations import Operations
from worker import Worker

NAMES = {"published": "as published", "libraries": "Captum", "with_inseq": "Inseq"}
BOTH = ("with_inseq", "libraries")


@dataclass(frozen=True)
class Row:
    job: str
    title: str
    peers: tuple[str, ...]
    target: float
    kind: Literal["per step", "all at once", "one step", "once"]
    """A peer that works per step is timed on the middle one, and that is multiplied."""
    fallback: tuple[str, ...] = ()


ROWS = [
    Row("grad_ellm", "Grad-ELLM", ("published",), 15, "per step"),
    Row("attention", "Attention", ("with_inseq",), 15, "all at once"),
    Row("occlusion", "Occlusion", ("with_inseq",), 15, "per step", ("libraries",)),
    Row("value_zeroing", "Value Zeroing", ("with_inseq",), 15, "all at once"),
    Row("saliency", "Saliency", BOTH, 3, "per step"),
    Row("input_x_gradient", "Input x Gradient", BOTH, 3, "per step"),
    Row("integrated_gradients", "IG", BOTH, 3, "per step"),
    Row("pi_soft", "π-Soft-NC and NS", ("published",), 3, "one step"),
    Row("pi_soft_fixed", "The same, fixed routing", ("published",), 3, "one step"),
    Row("cage", "CAGE", ("published",), 5, "once"),
    Row("patchscopes", "Patchscopes sweep", ("published",), 5, "once"),
    Row("plain_pass", "A pass with no edits", ("published",), 1 / 1.1, "once"),
    Row("proxyspex", "ProxySPEX fitting", ("libraries",), 5, "once"),
]
HEADER = "Work, Peer, Ours, Ratio [least; most], Target, Bound, MB (ours / peer), Difference".split(
    ", "
)


class Bench:
    def __init__(
        self, options: argparse.Namespace, model: str, stack: contextlib.ExitStack
    ) -> None:
        self.options, self.operations = options, Operations(model)
        settings = {name: getattr(options, name) for name in ("steps", "draws", "budget")}
        settings |= {"layer": self.operations.layers // 2, "new_tokens": options.targets}
        self.case = cases.case(options, model, options.prompt, options.targets) | settings
        self.small = cases.case(options, model, 24, 2) | settings | {"batch": 1, "budget": 40}
        self.small |= {"steps": 2, "draws": 1, "new_tokens": 2}
        pythons = {"ours": sys.executable, "published": sys.executable, "with_inseq": options.inseq}
        self.workers = {
            side: stack.enter_context(contextlib.closing(Worker(python)))
            for side, python in pythons.items()
            if python
        }
        self.workers["libraries"] = self.workers["published"]  # They share a plain model.
        self.rate = self.must("published", "matmul_rate", self.case)["result"]
        self.must("published", "plain_pass", self.case)
        self.case["batch"] = int(self.must("published", "best_batch", self.case)["result"])

    def must(self, side: str, job: str, case: dict[str, Any]) -> dict[str, Any]:
        if "error" in (reply := self.workers[side](side, job, case)):
            sys.exit(f"{side}.{job} failed: {reply['error']}")
        return reply

    def working(self, row: Row, sides: tuple[str, ...]) -> list[str]:
        """Those that run the job on a short input, which also warms them up."""
        warm = self.case if self.options.device != "cpu" and row.job != "proxyspex" else self.small
        warm = warm if row.kind in ("once", "all at once") else cases.one_target(warm)
        return [
            s
            for s in sides
            if s in self.workers and "error" not in self.workers[s](s, row.job, warm)
        ]

    def lines(self, row: Row) -> Iterator[list[str]]:
        peers = self.working(row, row.peers) or self.working(row, row.fallback)
        if not peers or not self.working(row, ("ours",)):
            yield [row.title, "did not run", *["–"] * (len(HEADER) - 2)]
            return
        both = {"whole": self.case, "one": cases.one_target(self.case)}
        own = {"once": ["whole"], "one step": ["one"]}.get(row.kind, list(both))
        theirs = ["one"] if row.kind == "per step" else own
        runs: dict[Any, list[Any]] = {("ours", size): [] for size in own}
        runs |= {(peer, size): [] for peer in peers for size in theirs}
        for _ in range(self.options.repeats):
            for (side, size), replies in runs.items():
                replies.append(self.must(side, row.job, both[size]))
        for size in own:
            timed = size if size in theirs else "one"
            peer = min(peers, key=lambda side: median(runs[side, timed], "seconds"))
            times = self.options.targets if timed != size else 1
            times = self.operations.layers - 1 if row.job == "patchscopes" else times
            yield self.line(
                row, size, peer, runs["ours", size], runs[peer, timed], times, both[size]
            )

    def line(
        self, row: Row, size: str, peer: str, ours: Any, theirs: Any, times: int, case: Any
    ) -> list[str]:
        ratios = [times * b["seconds"] / a["seconds"] for a, b in zip(ours, theirs, strict=True)]
        lone = size == "one" and row.kind != "one step"
        ratio, target = statistics.median(ratios), 1 if lone else row.target
        agrees, difference = self.compare(row, ours[0]["result"], theirs[0]["result"])
        counted, seconds = self.operations.of(row.job, case), median(ours, "seconds")
        bound = "–" if counted is None else f"{counted[0] / counted[1]:.3g}x"
        if counted and row.kind == "one step":
            bound += f"; {counted[1] / seconds / self.rate:.0%} of peak"
        return [
            "… one target" if lone else row.title,
            "shapiq" if row.job == "proxyspex" else NAMES[peer],
            f"{seconds:.3g} s",
            f"{ratio:.3g}x [{min(ratios):.3g}; {max(ratios):.3g}]",
            f"{target:.2g}x, "
            + ("**differs**" if not agrees else "met" if ratio >= target else "**missed**"),
            bound,
            f"{median(ours, 'memory'):.0f} / {median(theirs, 'memory'):.0f}",
            difference,
        ]

    def compare(self, row: Row, ours: Any, theirs: Any) -> tuple[bool, str]:
        if row.job == "proxyspex":
            return ours >= theirs, f"R² {ours[0]:.3f} / {theirs[0]:.3f}"
        if row.job == "patchscopes":
            same = np.cumprod([a == b for a, b in zip(ours, theirs, strict=False)]).sum()
            return ours == theirs, f"{same} of {len(theirs)} tokens equal"
        gap = float(np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs))
        # Inseq compares the last block's outputs after the final norm, and we before it.
        loose = self.options.dtype != "float32" or row.job == "value_zeroing"
        return gap < (0.1 if loose else 0.01), f"{gap:.0e}"


def median(replies: list[dict[str, Any]], key: str) -> float:
    return statistics.median(reply[key] for reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    add = parser.add_argument
    add(
        "--inseq",
        metavar="PYTHON",
        help="an interpreter that has Inseq; without it Inseq is left out",
    )
    add("--rows", nargs="+", choices=[row.job for row in ROWS], help="default: all")
    sizes = {"prompt": 128, "targets": 32, "repeats": 3, "steps": 4, "draws": 1, "budget": 1280}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    for model in options.models:
        with contextlib.ExitStack() as stack:
            bench = Bench(options, model, stack)
            print(
                f"\n{model}, {options.dtype}, {options.device}, {options.threads} threads; peak "
                f"{bench.rate / 1e9:.0f} GFLOP/s; the peers' batch is {bench.case['batch']}\n"
            )
            print(f"| {' | '.join(HEADER)} |\n{'|---' * len(HEADER)}|")
            for row in (row for row in ROWS if row.job in (options.rows or [row.job])):
                for line in bench.lines(row):
                    print(f"| {' | '.join(line)} |", flush=True)


if __name__ == "__main__":
    main()
