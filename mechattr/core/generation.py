"""Greedy and seeded decoding, under the model's edits."""

import itertools
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core import prompts
from mechattr.core.engine import Engine, finite, in_batches
from mechattr.core.example import Example, widen
from mechattr.core.progress import progress
from mechattr.core.seeds import stream


def generate(
    engine: Engine, examples: Sequence[Example], max_tokens: int, temperature: float, seed: int
) -> list[list[int]]:
    """Each prompt's new ids, up to and including EOS. Prompts of equal length share a batch."""
    for example in examples:
        what = f"The prompt ({example.n_prompt} tokens) with {max_tokens} to generate"
        engine.backend.check_fits(example.n_prompt + max_tokens, what)
    outputs: dict[int, list[int]] = {}
    order = sorted(range(len(examples)), key=lambda index: examples[index].n_prompt)
    for length, group in itertools.groupby(order, key=lambda index: examples[index].n_prompt):
        indices = list(group)
        size = engine.rows_per_batch(length + max_tokens, 1, start=1) if engine.shortcuts else 1

        def run(rows: slice, indices: list[int] = indices) -> dict[int, list[int]]:
            batch = [examples[index] for index in indices[rows]]
            decoded = _decode(engine, batch, max_tokens, temperature, seed)
            return dict(zip(indices[rows], decoded, strict=True))

        for done in in_batches(len(indices), size, run, "prompts"):
            outputs |= done
    return [outputs[index] for index in range(len(examples))]


@torch.no_grad()
def _decode(
    engine: Engine, batch: list[Example], max_tokens: int, temperature: float, seed: int
) -> list[list[int]]:
    # Sites resolve against the longest that the example can become.
    drafts = [prompts.with_target(engine.backend, prompt, [0] * max_tokens) for prompt in batch]
    streams = [stream("sample", seed) for _ in batch]
    stop_ids = torch.tensor(sorted(engine.backend.stop_ids), dtype=torch.long)
    cache = engine.backend.new_cache(len(batch)) if engine.shortcuts else None
    tokens, offset, n_prompt = (
        torch.stack([prompt.tokens for prompt in batch]),
        0,
        batch[0].n_prompt,
    )
    for _ in progress("generating", range(max_tokens)):
        length = tokens.shape[1]
        read = torch.tensor([[length - 1]])
        logits = finite(engine.run(drafts, tokens[:, offset:], read, (), cache, offset))[:, 0].cpu()
        chosen = [_choose(row, temperature, rng) for row, rng in zip(logits, streams, strict=True)]
        tokens = torch.cat([tokens, torch.tensor(chosen)[:, None]], dim=1)
        offset = 0 if cache is None else length
        ended = torch.isin(tokens[:, n_prompt:], stop_ids)
        if ended.any(dim=1).all():
            break
    kept = ended.cumsum(dim=1) - ended.long() == 0
    return [row[keep].tolist() for row, keep in zip(tokens[:, n_prompt:], kept, strict=True)]


def _choose(logits: Float[Tensor, "vocab"], temperature: float, rng: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    weights = ((widen(logits) - logits.max()) / temperature).softmax(-1)
    return int(torch.multinomial(weights, 1, generator=rng))
