"""Greedy and seeded decoding, under the model's edits."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core import prompts
from mechattr.core.backend import Hook
from mechattr.core.engine import Engine, in_batches
from mechattr.core.example import Example
from mechattr.support.numerics import finite, widen
from mechattr.support.progress import progress
from mechattr.support.seeds import stream


class Stream:
    """Prompts of one length that grow a token at a time, with a key-value cache where that is safe.

    `hooks(offset)` gives the hooks of a pass that is fed the positions from `offset` on. The rows
    must be alike before position `shared`, which is then run only once.
    """

    def __init__(
        self,
        engine: Engine,
        batch: Sequence[Example],
        max_tokens: int,
        hooks: Callable[[int], Sequence[Hook]] = lambda _: (),
        shared: int = 0,
    ) -> None:
        self.engine, self.hooks = engine, hooks
        self.tokens = torch.stack([prompt.tokens for prompt in batch])
        # Sites resolve against the longest that an example can become.
        self.drafts = [
            prompts.with_target(engine.backend, prompt, [0] * max_tokens)
            for prompt in (batch if len(set(batch)) > 1 else batch[:1])
        ]
        self.offset, self.cache = 0, None
        if engine.shortcuts:
            self.offset = min(shared, batch[0].n_prompt - 1) if len(batch) > 1 else 0
            prefix = engine.prefix(self.drafts[0], self.offset) if self.offset else None
            self.cache = engine.backend.new_cache(len(batch), prefix)

    @torch.no_grad()
    def logits(self) -> Float[Tensor, "batch vocab"]:
        """For the next token. Call it once between two calls of `append`."""
        offset, length = self.offset, self.tokens.shape[1]
        fed, read = self.tokens[:, offset:], torch.tensor([[length - 1]])
        self.offset = 0 if self.cache is None else length
        found = self.engine.run(self.drafts, fed, read, self.hooks(offset), self.cache, offset)
        return finite(found[:, 0]).cpu()

    def append(self, ids: Int[Tensor, "batch"]) -> None:
        self.tokens = torch.cat([self.tokens, ids[:, None]], dim=1)

    def finish(self, max_tokens: int, choose: Callable[[Tensor], Tensor]) -> list[list[int]]:
        """Each row's new ids, up to and including EOS. `choose` takes logits to ids."""
        n_prompt = self.tokens.shape[1]
        for _ in progress("generating", range(max_tokens)):
            self.append(choose(self.logits()))
            ended = is_stop(self.engine, self.tokens[:, n_prompt:])
            if ended.any(dim=1).all():
                break
        kept = ended.cumsum(dim=1) - ended.long() == 0
        return [
            row[keep].tolist() for row, keep in zip(self.tokens[:, n_prompt:], kept, strict=True)
        ]


def is_stop(engine: Engine, ids: Int[Tensor, "*shape"]) -> Tensor:
    return torch.isin(ids, torch.tensor(sorted(engine.backend.stop_ids), dtype=torch.long))


def streams_per_batch(engine: Engine, example: Example, max_tokens: int) -> int:
    """How many continuations of this prompt fit the budget. Raises if it would get too long."""
    what = (
        f"The prompt ({example.n_prompt} tokens) with all but the last of {max_tokens} to generate"
    )
    engine.backend.check_fits(example.n_prompt + max_tokens - 1, what)
    return (
        engine.rows_per_batch(example.n_prompt + max_tokens, 1, start=1) if engine.shortcuts else 1
    )


def by_length(examples: dict[int, Example]) -> Iterator[list[int]]:
    """The keys, in groups whose prompts are equally long."""
    order = sorted(examples, key=lambda key: examples[key].n_prompt)
    return (
        list(group) for _, group in itertools.groupby(order, lambda key: examples[key].n_prompt)
    )


def generate(
    engine: Engine, examples: Sequence[Example], max_tokens: int, temperature: float, seed: int
) -> list[list[int]]:
    """Each prompt's new ids, up to and including EOS. Prompts of equal length share a batch."""
    groups = list(by_length(dict(enumerate(examples))))
    sizes = [streams_per_batch(engine, examples[group[0]], max_tokens) for group in groups]
    seeds = _seeds(examples, seed)
    outputs: dict[int, list[int]] = {}
    for indices, size in zip(groups, sizes, strict=True):

        def run(rows: slice, indices: list[int] = indices) -> dict[int, list[int]]:
            batch = [examples[index] for index in indices[rows]]
            rngs = [stream("sample", *seeds[index]) for index in indices[rows]]
            decoded = Stream(engine, batch, max_tokens).finish(
                max_tokens, lambda logits: sample(logits, temperature, rngs)
            )
            return dict(zip(indices[rows], decoded, strict=True))

        for done in in_batches(len(indices), size, run, "prompts"):
            outputs |= done
    return [outputs[index] for index in range(len(examples))]


def _seeds(examples: Sequence[Example], seed: int) -> list[tuple[int, ...]]:
    """A prompt's first draw depends on the seed alone, and each repeat also on its number."""
    seen = collections.Counter[tuple[int, ...]]()
    seeds: list[tuple[int, ...]] = []
    for example in examples:
        prompt = tuple(example.tokens.tolist())
        seeds.append((seed, seen[prompt]) if seen[prompt] else (seed,))
        seen[prompt] += 1
    return seeds


def sample(
    logits: Float[Tensor, "batch vocab"], temperature: float, rngs: Sequence[torch.Generator]
) -> Int[Tensor, "batch"]:
    if temperature == 0:
        return logits.argmax(dim=1)
    weights = ((widen(logits) - logits.amax(dim=1, keepdim=True)) / temperature).softmax(-1)
    drawn = zip(weights, rngs, strict=True)
    return torch.cat([torch.multinomial(row, 1, generator=rng) for row, rng in drawn])
