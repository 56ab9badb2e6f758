"""`mechattr explain` as a whole process, against a script that only loads the model."""

import argparse
import os
import statistics
import subprocess
import sys
import time

import cases
from table import spread

PROMPT = "The Eiffel Tower is in the city of"
LOAD = """import sys, transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"""
EXPLAIN = "import sys; from mechattr.cli.main import main; sys.exit(main())"
MOMENTS = {"The explanation is printed": "→", "The verdict is printed": "Verdict", "It ends": None}


def times(script: str, arguments: list[str], threads: int) -> dict[str, float]:
    """The seconds until the first line that holds each moment's mark, and the peak "MB"."""
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONIOENCODING": "utf-8"}
    command, found, start = [sys.executable, "-u", "-c", script], {}, time.perf_counter()
    with subprocess.Popen(
        [*command, *arguments], stdout=subprocess.PIPE, encoding="utf-8", env=environment
    ) as process:
        for line in process.stdout or ():
            for moment, mark in MOMENTS.items():
                if mark and mark in line and moment not in found:
                    found[moment] = time.perf_counter() - start
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed.")
    return found | {"It ends": time.perf_counter() - start, "MB": usage.ru_maxrss * 1024 / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases.add_flags(parser)
    parser.add_argument("--repeats", type=int, default=3, metavar="N")
    options = parser.parse_args()
    print("\n| Model | `mechattr explain` | After | Times the script's | MB (ours / script) |")
    print("|---|---|---|---|---|")
    for model in options.models:
        flags = ["--model", model, "--device", options.device, "--dtype", options.dtype]
        rounds = [
            (
                times(LOAD, [model], options.threads),
                times(EXPLAIN, ["explain", PROMPT, *flags], options.threads),
            )
            for _ in range(options.repeats)
        ]
        for moment in MOMENTS:
            seconds = statistics.median(ours[moment] for _, ours in rounds)
            ratios = spread([ours[moment] / loading["It ends"] for loading, ours in rounds])
            memory = " / ".join(f"{one['MB']:.0f}" for one in reversed(rounds[-1]))
            print(f"| {model} | {moment} | {seconds:.3g} s | {ratios} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
