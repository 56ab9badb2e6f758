"""The inputs that every side is given."""

import argparse
import itertools
import timeit
from typing import Any

import numpy as np
import torch
import transformers

# Model-written, in sentences of about 16 and 8 tokens.
PROMPT = """The old keeper of the northern light climbed the narrow stairs at dusk every
day. He carried a can of oil in one hand and a clean cloth in the other. Far below him the
fishing boats were turning back toward the small stone harbor. A cold wind had been rising
from the west since early in the afternoon. His daughter had written to say that she would
come home before the winter. He kept her letter in his coat and read it again on the top
step. The glass was thick with salt and it took him an hour to clean. When the lamp was lit
he saw one boat still far out on the water.""".replace("\n", " ")
OUTPUT = """ He rang the great bell three times. The boat turned slowly toward the sound. Men ran
down to the harbor wall. His daughter was standing at the bow.""".replace("\n", " ")
GIVING = "When {} and {} went to the store, {} gave a drink to"
NAMES = "Mary John Anna Tom Sarah David Kate Paul".split()


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    add("--models", nargs="+", default=models, help="default: %(default)s")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", default="float32")
    add("--threads", type=int, default=torch.get_num_threads())


def case(options: argparse.Namespace, model: str, prompt: int, targets: int) -> dict[str, Any]:
    """Ids, so that all sides see the same, and the positions that end the sentences."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def ids(text: str, count: int) -> list[int]:
        return tokenizer(f"{text} " * (1 + count // 30), add_special_tokens=False)["input_ids"][
            :count
        ]

    tokens = ids(PROMPT, prompt) + ids(OUTPUT, targets)
    ends = (at + 1 for at, id_ in enumerate(tokens) if tokenizer.decode(id_) == ".")
    fixed = {name: getattr(options, name) for name in ("device", "dtype", "threads")}
    cuts = sorted({0, prompt, len(tokens), *ends})
    return fixed | {"model": model, "tokens": tokens, "n_prompt": prompt, "cuts": cuts}


def one_target(case: dict[str, Any]) -> dict[str, Any]:
    """The middle step alone, whose cost is the mean of all the steps'."""
    middle = (case["n_prompt"] + len(case["tokens"])) // 2
    return case | {"tokens": case["tokens"][: middle + 1], "n_prompt": middle}


def short_rows(case: Any, count: int) -> list[list[int]]:
    """Stretches of the text: prompts of 6 to 16 tokens, each with the token that follows it."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(7, 18, count)
    starts = rng.integers(0, len(case.tokens) - lengths + 1)
    return [case.tokens[start : start + n] for start, n in zip(starts, lengths, strict=True)]


def pairs(case: Any, tokenizer: Any, early: bool) -> list[tuple[Any, ...]]:
    """Indirect-object prompts as ids, each with its counterfactual, target and foil.

    The counterfactual has another giver, or if `early` three other names.
    """

    def ids(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    found = []
    for row in range(case.pairs):
        a, b, c, d, e = (NAMES[(row + shift) % len(NAMES)] for shift in range(5))
        other = GIVING.format(c, d, e) if early else GIVING.format(a, b, a)
        found.append((ids(GIVING.format(a, b, b)), ids(other), ids(f" {a}")[0], ids(f" {b}")[0]))
    return found


def planted(masks: Any) -> np.ndarray:
    """A saturating game of 32 players, with interactions among neighbours."""
    rng, x = np.random.default_rng(0), np.asarray(masks, float)
    pairs = (x[:, i] * x[:, j] for i, j in itertools.pairwise(range(32)))
    terms = np.column_stack([x, *pairs]) - np.repeat([0.5, 0.25], [32, 31])
    return np.tanh(terms @ rng.standard_t(2, 63) / 8)


def r2(predict: Any) -> list[float]:
    masks = np.random.default_rng(1).random((1000, 32)) < 0.5
    return [1 - np.mean((np.asarray(predict(masks)) - planted(masks)) ** 2) / planted(masks).var()]


def matmul_rates(_: Any, case: Any) -> list[float]:
    """Operations a second in the best of ten large products: torch's usual one, then oneDNN's."""
    size = 2048 if case.device == "cpu" else 8192
    x = torch.randn(size, size).to(case.device, getattr(torch, case.dtype))
    products = [lambda: (x @ x)[0, 0].item()]
    if case.device == "cpu" and torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    return [2 * size**3 / min(timeit.repeat(one, number=1, repeat=10)) for one in products]


def token_scores(count: int) -> torch.Tensor:
    return torch.rand(count, generator=torch.Generator().manual_seed(0))
