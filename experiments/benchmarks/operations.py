"""Floating-point operations in matrix products: what a peer does, and what the job needs."""

import itertools
from types import SimpleNamespace
from typing import Any

import cases
import torch
import transformers


class Operations:
    def __init__(self, name: str) -> None:
        config = transformers.AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
        sizes = {
            n: w.numel()
            for n, w in weights.items()
            if w.ndim == 2 and (".h." in n or ".layers." in n)
        }
        self.layers, self.width = config.num_hidden_layers, config.hidden_size
        self.blocks, self.vocab = sum(sizes.values()), config.vocab_size
        self.last_mlp = sum(size for name, size in sizes.items() if ".0.mlp." in name)
        self.name, self.heads = name, config.num_attention_heads

    def whole(self, length: int) -> float:
        return self.part(length, 0, length)

    def part(self, length: int, start: int, reads: int) -> float:
        """From position `start`, with the last MLP and the unembedding at `reads` positions."""
        fed = length - start
        each = self.blocks - self.last_mlp + 2 * self.layers * length * self.width
        return 2 * (fed * each + min(reads, fed) * (self.last_mlp + self.width * self.vocab))

    def back(self, length: int) -> float:
        """One target's backward pass. In the top block only keys and values leave its position."""
        return self.part(length, 0, 1) - 2 * (length - 1) * 2 * self.width * (self.width + length)

    def of_many(self, job: str, case: dict[str, Any]) -> tuple[float | None, float] | None:
        """The same for short prompts. The peer's is None where it is this library."""
        given = SimpleNamespace(**case)

        def lengths(count: int) -> list[int]:
            return [len(row) - 1 for row in cases.short_rows(given, count)]

        def gradient(n: int) -> float:
            return self.part(n, 0, 1) + self.back(n)

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        (prompt, other, *_), *_ = cases.pairs(given, tokenizer, early=False)
        n, first = len(prompt), [a == b for a, b in zip(prompt, other, strict=False)].index(False)

        def heads(start: int) -> float:
            """Each head's pass begins at its own layer's output."""
            above = (self.part(n, start, 1) - self.part(n, start, 0)) + self.part(n, start, 0) / 2
            return given.pairs * (2 * self.part(n, 0, 1) + self.layers * self.heads * above)

        short, patched = lengths(given.prompts), given.pairs * self.layers * self.heads
        padded = 2 * len(short) * self.part(max(short), 0, 1)
        curves = (2 * self.part(m, j, 1) for m in lengths(given.rows) for j in range(m))
        passes = sum(self.part(m, 0, 1) for m in lengths(20))
        return {
            "many_gradients": (padded, sum(map(gradient, short))),
            "own_gradients": (None, sum(map(gradient, short))),
            "many_grad_ellm": (
                padded,
                sum(self.part(m, 0, 1) + 0.7 * self.part(m, m - 1, 1) for m in short),
            ),
            "a_run": (None, sum(map(gradient, lengths(given.rows))) + sum(curves)),
            "heads": (patched * self.whole(n), heads(first)),
            "heads_early": (patched * self.whole(n), heads(1)),
            "own_sweep": (None, heads(1)),
            "eap_ig": (40 * given.pairs * self.part(n, 0, 1), self.eap_ig(n, 4 * given.pairs)),
            "short_passes": (passes, passes),
        }.get(job)

    def eap_ig(self, length: int, pairs: int) -> float:
        """Five steps and the counterfactual, without the products that score the edges."""
        return pairs * (6 * self.part(length, 0, 1) + 5 * self.back(length))

    def of(self, job: str, case: dict[str, Any]) -> tuple[float, float] | None:
        """The peer's and ours. A backward pass to the input costs about a forward one."""
        n, first = len(case["tokens"]) - 1, case["n_prompt"] - 1
        t, runs = n - first, list(itertools.pairwise(case["cuts"]))
        steps, once = sum(map(self.whole, range(first + 1, n + 1))), self.part(n, 0, t)
        gradients = 2 * steps, once + sum(map(self.back, range(first + 1, n + 1)))
        masked, new = 2 + 38 * case["draws"], case["new_tokens"]
        pairs = sum((i + 1) * self.whole(b - 1) for i, (a, b) in enumerate(runs) if a > first)
        decoding = sum(self.part(first + 1 + i, first + i, 1) for i in range(new))
        return {
            "grad_ellm": (1.7 * steps, once + self.part(n, first, t) * 0.7),
            "attention": (self.whole(n), once),
            "value_zeroing": (
                n * self.whole(n),
                once + sum(self.part(n, max(j, first), 0) for j in range(n)),
            ),
            "occlusion": (
                sum(m * self.whole(m) for m in range(first + 1, n + 1)),
                once + sum(self.part(n, j, t) for j in range(n)),
            ),
            "saliency": gradients,
            "input_x_gradient": gradients,
            "integrated_gradients": (
                case["steps"] * gradients[0],
                case["steps"] * gradients[1] + 2 * once,
            ),
            "pi_soft": (masked * steps, masked * once),
            "pi_soft_fixed": (masked * steps, masked * once),
            "cage": (pairs, once + sum(self.part(n, a, t) for a, _ in runs)),
            "patchscopes": (
                (self.layers - 1) * (self.part(first, 0, 0) + decoding),
                2 * self.part(first, 0, 0) + self.layers * decoding,
            ),
            "plain_pass": (self.whole(n + 1), self.whole(n + 1)),
        }.get(job)
