"""mechattr's speed as ratios to its peers, in one interleaved run. See docs/speed.md."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import cases
import numpy as np
from operations import Operations
from table import HEADER, heading, line, median
from worker import SAME_KERNEL, Worker

NAMES = {"published": "as published", "libraries": "Captum", "with_inseq": "Inseq"}
NAMES |= {"with_tracer": "FlashTrace"}
BOTH = ("with_inseq", "libraries")


@dataclass(frozen=True)
class Row:
    job: str
    title: str
    peers: tuple[str, ...]
    kind: Literal["per step", "all at once", "one step", "once"]
    """A peer that works per step is timed on the middle one, and that is multiplied."""
    fallback: tuple[str, ...] = ()


ROWS = [
    Row("grad_ellm", "Grad-ELLM", ("published",), "per step"),
    Row("attention", "Attention", ("with_inseq",), "all at once"),
    Row("occlusion", "Occlusion", ("with_inseq",), "per step", ("libraries",)),
    Row("value_zeroing", "Value Zeroing", ("with_inseq",), "all at once"),
    Row("saliency", "Saliency", BOTH, "per step"),
    Row("input_x_gradient", "Input x Gradient", BOTH, "per step"),
    Row("integrated_gradients", "IG", BOTH, "per step"),
    Row("pi_soft", "π-Soft-NC and NS", ("published",), "one step"),
    Row("pi_soft_fixed", "The same, fixed routing", ("published",), "one step"),
    Row("cage", "CAGE", ("published",), "once"),
    Row("default_graph", "CAGE's default", ("with_tracer",), "once"),
    Row("patchscopes", "Patchscopes sweep", ("published",), "once"),
    Row("plain_pass", "A pass with no edits", ("published",), "once"),
    Row("proxyspex", "ProxySPEX fitting", ("libraries",), "once"),
]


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
        pythons |= {"with_tracer": options.flashtrace}
        self.workers = {
            side: stack.enter_context(contextlib.closing(Worker(python)))
            for side, python in pythons.items()
            if python
        }
        self.workers["libraries"] = self.workers["published"]  # They share a plain model.
        self.rates = self.must("published", "matmul_rates", self.case)["result"]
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
        own = own[-1:] if self.options.one_target else own
        theirs = ["one"] if row.kind == "per step" else own
        runs: dict[Any, list[Any]] = {(side, size): [] for side in ("ours", "same") for size in own}
        runs |= {(peer, size): [] for peer in peers for size in theirs}
        for _ in range(self.options.repeats):
            for (side, size), replies in runs.items():
                case = both[size] | (SAME_KERNEL if side == "same" else {})
                replies.append(self.must("ours" if side == "same" else side, row.job, case))
        for size in own:
            timed = size if size in theirs else "one"
            peer = min(peers, key=lambda side: median(runs[side, timed], "seconds"))
            times = self.options.targets if timed != size else 1
            times = self.operations.layers - 1 if row.job == "patchscopes" else times
            ours, others = runs["ours", size], runs[peer, timed]
            agrees, difference = self.compare(row, ours[0]["result"], others[0]["result"])
            counted = self.operations.of(row.job, both[size])
            yield [
                f"{row.title}, one target"
                if size == "one" and row.kind != "one step"
                else row.title,
                "shapiq" if row.job == "proxyspex" else NAMES[peer],
                *line(ours, runs["same", size], others, counted, self.rates, times),
                difference + ", **differs**" * (not agrees),
            ]

    def compare(self, row: Row, ours: Any, theirs: Any) -> tuple[bool, str]:
        if row.job == "proxyspex":
            return ours >= theirs, f"R² {ours[0]:.3f} / {theirs[0]:.3f}"
        if row.job == "default_graph":  # They are different methods.
            return True, "–"
        if row.job == "patchscopes":
            same = np.cumprod([a == b for a, b in zip(ours, theirs, strict=False)]).sum()
            return ours == theirs, f"{same} of {len(theirs)} tokens equal"
        gap = float(np.linalg.norm(np.subtract(ours, theirs)) / np.linalg.norm(theirs))
        # Inseq compares the last block's outputs after the final norm, and we before it.
        loose = self.options.dtype != "float32" or row.job == "value_zeroing"
        return gap < (0.1 if loose else 0.01), f"{gap:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    add = parser.add_argument
    add(
        "--inseq",
        metavar="PYTHON",
        help="an interpreter that has Inseq; without it Inseq is left out",
    )
    add("--flashtrace", metavar="PYTHON", help="likewise; it takes no GPT-2")
    add("--rows", nargs="+", choices=[row.job for row in ROWS], help="default: all")
    add("--one-target", action="store_true", help="leave out the long answer")
    sizes = {"prompt": 128, "targets": 32, "repeats": 3, "steps": 4, "draws": 1, "budget": 1280}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    for model in options.models:
        with contextlib.ExitStack() as stack:
            bench = Bench(options, model, stack)
            print(heading(bench.case, bench.rates))
            for row in (row for row in ROWS if row.job in (options.rows or [row.job])):
                for cells in bench.lines(row):
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
