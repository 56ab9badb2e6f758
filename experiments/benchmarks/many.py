"""Many short prompts: our speed as ratios to peers and to an earlier release. See docs/speed.md."""

import argparse
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cases
import numpy as np
import table
from operations import Operations
from speed import ROWS
from worker import Worker

PEERS = {
    "padded": "transformers",
    "with_lens": "TransformerLens",
    "earlier": "the earlier release",
    "ours": "the built-in",
}


@dataclass(frozen=True)
class Row:
    job: str
    title: str
    peer: str
    peer_job: str | None = None
    """If the peer's has another name."""


MANY = [
    Row("many_gradients", "Input x Gradient, {prompts} prompts", "padded"),
    Row("many_grad_ellm", "Grad-ELLM, {prompts} prompts", "padded", "many_gradients"),
    Row("a_run", "A run of Input x Gradient with Deletion, {rows} rows", "earlier"),
    Row("heads", "Every head patched, {pairs} pairs", "with_lens"),
    Row("heads_early", "The same, if the pairs differ from their second token", "with_lens"),
    Row(
        "own_gradients",
        "The manual's gradient method, {prompts} prompts",
        "ours",
        "many_gradients",
    ),
    Row(
        "own_sweep",
        "The manual's sweep, on the pairs that differ early",
        "ours",
        "heads_early",
    ),
    Row("eap_ig", "EAP-IG with 5 steps, {four_times} pairs", "padded"),
    Row("short_passes", "One short pass, 20 times", "padded"),
]
LONG = [Row(row.job, row.title, "earlier") for row in ROWS]


def line(row: Row, workers: dict[str, Worker], case: dict[str, Any], repeats: int) -> list[str]:
    side = "ours" if row.peer == "earlier" else row.peer

    def both(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        with ThreadPoolExecutor(2 if given["together"] and row.peer != "ours" else 1) as pool:
            first = pool.submit(workers["ours"], "ours", row.job, given)
            second = pool.submit(workers[row.peer], side, row.peer_job or row.job, given)
        ours, theirs = first.result(), second.result()
        if error := ours.get("error") or theirs.get("error"):
            sys.exit(f"{row.job} failed: {error}")
        return ours, theirs

    warm = case | {"prompts": 2, "rows": 2, "pairs": 1, "steps": 2, "new_tokens": 2, "budget": 40}
    both(warm | {"tokens": case["tokens"][:26], "n_prompt": 24, "cuts": [0, 12, 24, 26]})
    if row.job.startswith("pi_soft"):
        case = cases.one_target(case)
    ours, theirs = map(list, zip(*(both(case) for _ in range(repeats)), strict=True))
    difference = "–"
    if row.job not in ("many_grad_ellm", "eap_ig"):  # Their peers only set the pace.
        gap = np.linalg.norm(np.subtract(ours[0]["result"], theirs[0]["result"]))
        difference = f"{gap / np.linalg.norm(theirs[0]['result']):.0e}"
    counted = Operations(case["model"]).of_many(row.job, case)
    cells = table.line(ours, theirs, counted, case["rates"])
    title = row.title.format(**case, four_times=4 * case["pairs"])
    return [title, PEERS[row.peer], *cells, difference]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    add = parser.add_argument
    add("--earlier", metavar="FOLDER", help="a checkout of the release to compare with")
    add("--long", action="store_true", help="compare it on the rows of speed.py instead")
    add("--together", action="store_true", help="run both sides at once, for a noisy machine")
    add("--jobs", nargs="+", choices=[row.job for row in MANY + LONG], help="default: all")
    for name, default in {"prompts": 64, "rows": 200, "pairs": 8, "repeats": 3}.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    if options.long and not options.earlier:
        parser.error("--long needs --earlier.")
    rows = [
        row for row in (LONG if options.long else MANY) if row.job in (options.jobs or [row.job])
    ]
    rows = [row for row in rows if options.earlier or row.peer != "earlier"]
    for model in options.models:
        case = cases.case(options, model, 128, 32)
        case |= {name: getattr(options, name) for name in ("prompts", "rows", "pairs", "together")}
        case |= {"steps": 4, "draws": 1, "budget": 1280, "layer": 1, "new_tokens": 32}
        with contextlib.ExitStack() as stack:
            workers = {}
            for side in {"ours", *(row.peer for row in rows)}:
                worker = Worker(sys.executable, options.earlier if side == "earlier" else None)
                workers[side] = stack.enter_context(contextlib.closing(worker))
            case["rates"] = workers["ours"]("ours", "matmul_rates", case)["result"]
            print(table.heading(case, case["rates"]))
            for row in rows:
                print(f"| {' | '.join(line(row, workers, case, options.repeats))} |", flush=True)


if __name__ == "__main__":
    main()
