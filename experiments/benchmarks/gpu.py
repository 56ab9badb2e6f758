"""The GPU tests, and then time and memory on a random model of Llama-3.1-8B's shape.

It downloads nothing. See docs/speed.md.
"""

import argparse
import functools
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cases
import random_llama
import tokenizers
import torch
import transformers
from operations import Operations
from table import median
from worker import measured

import mechattr as ma

Job = tuple[str, Callable[[], Any], float]
"""Its title, the work, and the fewest operations that it needs."""


def jobs(model: Any, counts: Operations, options: argparse.Namespace) -> Iterator[Job]:
    rng = torch.Generator().manual_seed(0)

    def ids(count: int) -> list[int]:
        return torch.randint(10, counts.vocab, [count], generator=rng).tolist()

    n, t = options.prompt, options.targets
    long = model.example(ids(n), ids(t), readout="logit")
    yield (
        f"Grad-ELLM, {n:,} + {t} tokens",
        lambda: ma.GradELLM()(model, long).scores,
        counts.part(n + t - 1, 0, t) + 0.7 * counts.part(n + t - 1, n - 1, t),
    )
    scores = ma.Random()(model, model.example(ids(n), ids(1), readout="logit"))
    yield (
        f"One π-Soft-NS curve, {n:,} tokens, one draw",
        lambda: ma.PiSoftNS(draws=1)(model, scores).curve,
        21 * counts.part(n, 0, 1),
    )
    lengths = [6 + row % 11 for row in range(options.prompts)]
    short = [model.example(ids(length), ids(1), readout="logit") for length in lengths]
    yield (
        f"Input x Gradient, {len(short)} short prompts",
        lambda: [one.scores.sum() for one in ma.attribute(model, ma.InputXGradient(), short)],
        sum(counts.part(length, 0, 1) + counts.back(length) for length in lengths),
    )
    pairs = [
        model.example(ids(15), ids(1), foil=ids(1), counterfactual=ids(15))
        for _ in range(options.pairs)
    ]
    yield (
        f"EAP-IG with 5 steps, {len(pairs)} pairs of 15 tokens",
        lambda: ma.EAPIG(steps=5)(model, pairs).scores[:1],
        counts.eap_ig(15, len(pairs)),
    )


def benchmark(folder: str, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", ma.MechattrWarning)
    device, dtype = options.device, options.dtype
    rate = max(cases.matmul_rates(None, SimpleNamespace(device=device, dtype=dtype)))
    model = ma.load(folder, device=device, dtype=dtype)
    weights = torch.cuda.memory_allocated() / 1e9 if device != "cpu" else 0
    name = torch.cuda.get_device_name() if device != "cpu" else "CPU"
    print(f"\n{name}, {dtype}; peak {rate / 1e12:.3g} TFLOP/s; {weights:.1f} GB on the card\n")
    print("| Work | Seconds | Peak GB above the model | Of peak |\n|---|---|---|---|")
    for title, work, operations in jobs(model, Operations(folder), options):
        once = functools.partial(measured, work, device)
        _, *rounds = (once() for _ in range(1 + options.repeats))  # The first one warms up.
        seconds, memory = median(rounds, "seconds"), max(one["memory"] for one in rounds) / 1e3
        share = operations / seconds / rate
        print(f"| {title} | {seconds:.3g} | {memory:.1f} | {share:.0%} |", flush=True)


def stand_in_tokenizer() -> Any:
    """The jobs give ids, so any will do."""
    words = {word: id_ for id_, word in enumerate(["<unk>", "<s>", "</s>", "a"])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<unk>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a model to use in place of the random one")
    add("--device", default="cuda")
    add("--dtype", help="default: bfloat16, and float32 on a CPU")
    add("--no-tests", action="store_true")
    sizes = {"prompt": 1024, "targets": 128, "prompts": 256, "pairs": 100, "repeats": 3}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    # A CPU without bfloat16 instructions takes minutes over one large product in it.
    options.dtype = options.dtype or ("float32" if options.device == "cpu" else "bfloat16")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU.")
    status = 0
    if not options.no_tests:
        tests = [sys.executable, "-m", "pytest", "-q", "-n", "4", "tests/test_cuda.py"]
        status = subprocess.run(tests, cwd=Path(__file__).parents[2]).returncode
    with tempfile.TemporaryDirectory() as folder:
        if not options.model:
            random_llama.save(folder, stand_in_tokenizer())
        benchmark(options.model or folder, options)
    return status


if __name__ == "__main__":
    sys.exit(main())
