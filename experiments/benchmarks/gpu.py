"""The GPU tests, and then time and memory on a random model of Llama-3.1-8B's shape.

Each job is timed in turn with plain `transformers`, on the same weights and with fused attention.
It downloads nothing. See docs/speed.md.
"""

import argparse
import cProfile
import pstats
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import random_llama
import tokenizers
import torch
import transformers
from counting import Launches, Transfers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from worker import measured

import mechattr as ma

_TOKENS_IN_A_BATCH = 2**14


class Job(NamedTuple):
    name: str
    title: str
    ours: Callable[[], Any]
    about_peer: str
    peer: Callable[[], Any]


class Plain:
    """Padded batches, which unembed only the position that is read."""

    def __init__(self, weights: Any) -> None:
        self.weights = weights

    def forward(self, prompts: Sequence[Tensor]) -> Tensor:
        size = max(1, _TOKENS_IN_A_BATCH // max(map(len, prompts)))
        with torch.no_grad():
            batches = (prompts[first : first + size] for first in range(0, len(prompts), size))
            return torch.cat([self._logits(some, self._embedded(some))[:, 5] for some in batches])

    def and_back(self, prompts: Sequence[Tensor]) -> Tensor:
        x = self._embedded(prompts).requires_grad_()
        (gradient,) = torch.autograd.grad(self._logits(prompts, x)[:, 5].sum(), x)
        return (gradient * x.detach()).sum(dim=(1, 2))

    def generate(self, prompt: Tensor, count: int) -> Tensor:
        ids = prompt[None].to(self.weights.device)
        return self.weights.generate(ids, max_new_tokens=count, do_sample=False, pad_token_id=0)

    def _embedded(self, prompts: Sequence[Tensor]) -> Tensor:
        ids = pad_sequence(list(prompts), batch_first=True).to(self.weights.device)
        return self.weights.get_input_embeddings()(ids)

    def _logits(self, prompts: Sequence[Tensor], x: Tensor) -> Tensor:
        states = self.weights.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
        last = states[torch.arange(len(x)), torch.tensor([len(ids) - 1 for ids in prompts])]
        return self.weights.get_output_embeddings()(last)


def jobs(model: Any, plain: Plain, options: argparse.Namespace) -> Iterator[Job]:
    rng, layout = torch.Generator().manual_seed(0), model.layout

    def ids(count: int) -> Tensor:
        return torch.randint(10, model.hooked.cfg.d_vocab, [count], generator=rng)

    def totals(method: Any, examples: Sequence[Any]) -> list[Tensor]:
        return [one.scores.sum() for one in ma.attribute(model, method, examples)]

    default, text = ma.GradLRP(), ids(options.long)
    long = model.example(text, ids(1))
    yield Job(
        "grad-ellm",
        f"Grad-ELLM, {len(text):,} tokens",
        lambda: totals(ma.GradELLM.recommended(), [long]),
        "one pass",
        lambda: plain.forward([text]),
    )
    yield Job(
        "long",
        f"The default explanation, {len(text):,} tokens",
        lambda: totals(default, [long]),
        "one pass",
        lambda: plain.forward([text]),
    )
    prompts = [ids(6 + row % 11) for row in range(options.prompts)]
    short, count = [model.example(prompt, [5]) for prompt in prompts], len(prompts)
    yield Job(
        "scores",
        f"Scores, {count} short prompts",
        lambda: model.score(short),
        "one batch",
        lambda: plain.forward(prompts),
    )
    yield Job(
        "default",
        f"The default explanation, {count} short prompts",
        lambda: totals(default, short),
        "one batch, and back",
        lambda: plain.and_back(prompts),
    )
    yield Job(
        "gradients",
        f"Input x Gradient, {count} short prompts",
        lambda: totals(ma.InputXGradient(), short),
        "one batch, and back",
        lambda: plain.and_back(prompts),
    )
    texts = [ids(15) for _ in range(options.pairs)]
    pairs = [model.example(one, [5], foil=[6], counterfactual=ids(15)) for one in texts]
    n_heads = layout.n_layers * layout.n_heads
    yield Job(
        "heads",
        f"A sweep of {n_heads:,} heads, 15 tokens",
        lambda: ma.activation_patching(model, pairs[0], "z").scores.sum(),
        "a pass for each, batched",
        lambda: plain.forward(texts[:1] * n_heads),
    )
    yield Job(
        "eap",
        f"EAP-IG with 5 steps, {len(pairs)} pairs of 15 tokens",
        lambda: ma.EAPIG(steps=5)(model, pairs).scores[:1],
        "five batches, and back",
        lambda: torch.stack([plain.and_back(texts) for _ in range(5)]),
    )
    yield Job(
        "pass",
        "One short pass, 20 times",
        lambda: torch.stack([model.score(one) for one in short[:20]]),
        "the same",
        lambda: torch.cat([plain.forward([one]).cpu() for one in prompts[:20]]),
    )
    yield Job(
        "generate",
        f"Generating {options.new} tokens",
        lambda: model.generate(texts[0], options.new).tokens,
        "`generate`",
        lambda: plain.generate(texts[0], options.new),
    )


def benchmark(weights: Any, options: argparse.Namespace) -> None:
    warnings.simplefilter("ignore", ma.MechattrWarning)
    weights.requires_grad_(False)
    model, device = ma.load(weights, tokenizer=stand_in_tokenizer()), weights.device.type
    name = "CPU" if device == "cpu" else torch.cuda.get_device_name()
    size = sum(weight.nbytes for weight in weights.parameters()) / 1e9
    print(f"\n{name}, {weights.dtype}; {size:.1f} GB of weights\n")
    print("| Work | Peer | Ours | Ratio [least; most] | GB (ours / peer) |\n|---|---|---|---|---|")
    for job in jobs(model, Plain(weights), options):
        if job.name not in (options.jobs or [job.name]):
            continue
        both = ([measured(work, device) for work in (job.ours, job.peer)] for _ in range(100))
        _, *rounds = (next(both) for _ in range(1 + options.repeats))  # The first one warms up.
        ratios = sorted(theirs["seconds"] / ours["seconds"] for ours, theirs in rounds)
        seconds = statistics.median(ours["seconds"] for ours, _ in rounds)
        ratio = f"{statistics.median(ratios):.2f}x [{ratios[0]:.2f}; {ratios[-1]:.2f}]"
        memory = " / ".join(f"{one['memory'] / 1e3:.1f}" for one in rounds[-1])
        print(f"| {job.title} | {job.about_peer} | {seconds:.3g} s | {ratio} | {memory} |")
        if options.profiles:
            profile(job, device, options.profiles / f"{job.name}.txt")


def count(options: argparse.Namespace) -> None:
    """On a narrow model with as many layers and heads, in batches as large as a GPU's."""
    warnings.simplefilter("ignore", ma.MechattrWarning)
    weights = random_llama.narrow().requires_grad_(False)
    model = ma.load(weights, tokenizer=stand_in_tokenizer(), batch_size=1024, memory=2**33)
    on_device = [*model.weights, *weights.parameters(), *weights.buffers()]
    print("| Work | Launches (ours / peer) | Waits (ours / peer) |\n|---|---|---|")
    for job in jobs(model, Plain(weights), options):
        if job.name not in (options.jobs or [job.name]):
            continue
        job.ours()  # The first call also tries the shortcuts.
        launches, waits = [], []
        for work in (job.ours, job.peer):
            with Launches(on_device) as launched, Transfers(on_device) as moved:
                work()
            launches.append(f"{launched.count:,}")
            waits.append(f"{moved.count:,}")
        print(f"| {job.title} | {' / '.join(launches)} | {' / '.join(waits)} |", flush=True)


def profile(job: Job, device: str, path: Path) -> None:
    """Where Python spends its time, and then the device."""
    with path.open("w") as file:
        with cProfile.Profile() as python:
            measured(job.ours, device)
        stats = pstats.Stats(python, stream=file)
        stats.sort_stats("tottime").print_stats(25).sort_stats("cumtime").print_stats(
            "mechattr", 40
        )
        if device != "cpu" and job.name not in ("pass", "generate"):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as card:
                measured(job.ours, device)
            file.write(card.key_averages().table(sort_by="self_device_time_total", row_limit=16))


def stand_in_tokenizer() -> Any:
    """The jobs give ids, so any will do."""
    words = ["<unk>", "<s>", "</s>", "a", *(f"<{number}>" for number in range(4, 100))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>")
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a model to use in place of the random one, on a CPU if there is no GPU")
    add("--count", action="store_true", help="only count launches and waits, on any machine")
    add("--no-tests", action="store_true")
    add("--jobs", nargs="+", metavar="NAME", help="default: all")
    add("--profiles", type=Path, metavar="FOLDER", help="write each job's profile there")
    sizes = {"long": 32_000, "prompts": 256, "pairs": 100, "new": 64, "repeats": 3}
    for name, default in sizes.items():
        add(f"--{name}", type=int, default=default, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    if options.count:
        count(options)
        return 0
    if not (options.model or torch.cuda.is_available()):
        parser.error("torch sees no GPU.")
    status = 0
    if not options.no_tests:
        tests = [sys.executable, "-m", "pytest", "-q", "-n", "8", "tests/test_cuda.py"]
        status = subprocess.run(tests, cwd=Path(__file__).parents[2]).returncode
    if options.model:
        weights = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        weights = weights.cuda() if torch.cuda.is_available() else weights.float()
    else:
        weights = random_llama.build()
    benchmark(weights, options)
    return status


if __name__ == "__main__":
    sys.exit(main())
