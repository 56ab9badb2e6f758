"""Many short prompts: our speed as ratios to peers. See docs/speed.md."""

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
from worker import SAME_KERNEL, Worker

PEERS = {
    "padded": "transformers",
    "with_lens": "TransformerLens",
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
    Row("a_run", "A run of Input x Gradient with Deletion, {rows} rows", "ours", "evaluated"),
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
    Row("generating", "Generating 64 tokens", "padded"),
]


def line(row: Row, workers: dict[str, Worker], case: dict[str, Any], repeats: int) -> list[str]:

    def both(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        with ThreadPoolExecutor(2 if given["together"] and row.peer != "ours" else 1) as pool:
            first = pool.submit(workers["ours"], "ours", row.job, given)
            second = pool.submit(workers[row.peer], row.peer, row.peer_job or row.job, given)
        ours, theirs = first.result(), second.result()
        if error := ours.get("error") or theirs.get("error"):
            sys.exit(f"{row.job} failed: {error}")
        return ours, theirs

    warm = case | {"prompts": 2, "rows": 2, "pairs": 1, "steps": 2, "new_tokens": 2, "budget": 40}
    both(warm | {"tokens": case["tokens"][:26], "n_prompt": 24, "cuts": [0, 12, 24, 26]})
    rounds = (
        (*both(case), workers["ours"]("ours", row.job, case | SAME_KERNEL)) for _ in range(repeats)
    )
    ours, theirs, same_kernel = map(list, zip(*rounds, strict=True))
    difference = "–"
    if row.job not in ("many_grad_ellm", "eap_ig"):  # Their peers only set the pace.
        gap = np.linalg.norm(np.subtract(ours[0]["result"], theirs[0]["result"]))
        difference = f"{gap / np.linalg.norm(theirs[0]['result']):.0e}"
    counted = Operations(case["model"]).of_many(row.job, case)
    cells = table.line(ours, same_kernel, theirs, counted, case["rates"])
    title = row.title.format(**case, four_times=4 * case["pairs"])
    return [title, PEERS[row.peer], *cells, difference]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    add = parser.add_argument
    add("--together", action="store_true", help="run both sides at once, for a noisy machine")
    add("--jobs", nargs="+", choices=[row.job for row in MANY], help="default: all")
    for name, default in {"prompts": 64, "rows": 200, "pairs": 8, "repeats": 3}.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    rows = [row for row in MANY if row.job in (options.jobs or [row.job])]
    for model in options.models:
        case = cases.case(options, model, 128, 32)
        case |= {name: getattr(options, name) for name in ("prompts", "rows", "pairs", "together")}
        case |= {"steps": 4, "draws": 1, "budget": 1280, "layer": 1, "new_tokens": 32}
        with contextlib.ExitStack() as stack:
            workers = {}
            for side in {"ours", *(row.peer for row in rows)}:
                worker = Worker(sys.executable)
                workers[side] = stack.enter_context(contextlib.closing(worker))
            case["rates"] = workers["ours"]("ours", "matmul_rates", case)["result"]
            print(table.heading(case, case["rates"]))
            for row in rows:
                print(f"| {' | '.join(line(row, workers, case, options.repeats))} |", flush=True)


if __name__ == "__main__":
    main()
