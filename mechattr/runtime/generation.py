"""Greedy and seeded decoding under the model's edits, and its own answers as targets."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.edits import NO_EDITS, Capability, Intervention
from mechattr.core.example import Example, by_length
from mechattr.core.readouts import Readout
from mechattr.core.sweeps import Sweep, whole_logits
from mechattr.runtime import passes
from mechattr.runtime.budget import BatchSizer
from mechattr.runtime.choosing import Chooser, PairedChooser, Sampling
from mechattr.runtime.hooks import Batch, Part, SourceActivations
from mechattr.runtime.state import ModelState
from mechattr.runtime.sweeps import run
from mechattr.support.batches import in_order, progress, slices
from mechattr.support.numbers import finite, stream
from mechattr.text import prompts, targets
from mechattr.text.targets import Answer

Seed = tuple[int, ...]


class Stream:
    """Prompts of one length that grow a token at a time, with a key-value cache where that is safe.

    Row i is variant i of `edits`. The rows must be alike before position `shared`, which is then
    run only once.
    """

    def __init__(
        self,
        model: ModelState,
        batch: Sequence[Example],
        max_tokens: int,
        edits: Intervention = NO_EDITS,
        shared: int = 0,
    ) -> None:
        self.model, self.edits = model, edits
        self.prompts, self.max_tokens = batch, max_tokens
        self.tokens = torch.stack([prompt.tokens for prompt in batch])
        # Sites resolve against the longest that an example can become.
        self.drafts = [
            (prompts.with_target(model.processor, prompt, [0] * max_tokens), list(rows))
            for prompt, rows in itertools.groupby(range(len(batch)), batch.__getitem__)
        ]
        self.shared = min(shared, batch[0].n_prompt - 1) if len(batch) > 1 else 0
        self.sources: SourceActivations = {}
        self.offset, self.cache, self.has_begun = 0, None, False

    def begin_with(self, ids: Sequence[int]) -> None:
        """Every row's output, where the rows are alike in all. It is shared too."""
        for id_ in ids:
            self.append(torch.full([len(self.tokens)], id_))
        self.drafts = [(self._draft(rows[0]), rows) for _, rows in self.drafts]
        self.shared += len(ids) * bool(self.shared)

    def _begin(self) -> None:
        model, rows, self.has_begun = self.model, len(self.tokens), True
        wanted = itertools.product(self._parts(), model.intervention.edits)
        self.sources = passes.with_sources(model, wanted, {})
        if not model.allows(Capability.PREFIX):
            is_plain = not (model.intervention.edits or self.edits.edits or model.has_user_hooks())
            if model.has_encoder and is_plain:  # Then the source is encoded only once.
                self.cache = model.adapter.new_cache(rows)
            return
        self.offset, self.cache = self.shared, model.adapter.new_cache(rows)
        if self.offset:
            prefix = passes.prefix(model, [self.drafts[0][0]], self.offset)
            self.cache = model.adapter.cache_from(prefix, [0] * rows, self.offset, grows=True)

    def logits(self) -> Float[Tensor, "batch vocab"]:
        """For the next token. Call it once between two calls of `append`."""
        return self._logits_on_device().cpu()

    @torch.no_grad()
    def _logits_on_device(self) -> Float[Tensor, "batch vocab"]:
        if not self.has_begun:
            self._begin()
        batch = Batch(self._parts(), self.offset, self.cache, ids=self.tokens, sources=self.sources)
        if self.cache is not None and not self.model.has_encoder:
            self.offset = self.tokens.shape[1]
        return finite(passes.run(self.model, batch)[:, 0])

    def _parts(self) -> list[Part]:
        length = self.tokens.shape[1]
        return [Part(draft, length, [length - 1], self.edits, rows) for draft, rows in self.drafts]

    def append(self, ids: Int[Tensor, "batch"]) -> None:
        self.tokens = torch.cat([self.tokens, ids[:, None]], dim=1)
        if self.model.has_circuit:  # The counterfactual is run on the new tokens too.
            self.drafts = [(self._draft(row), [row]) for row in range(len(self.tokens))]

    def _draft(self, row: int) -> Example:
        prompt = self.prompts[row]
        new = self.tokens[row, prompt.n_prompt :].tolist()
        padded = new + [0] * (self.max_tokens - len(new))
        return prompts.with_target(self.model.processor, prompt, padded)

    def is_stop(self, ids: Int[Tensor, "*shape"]) -> Tensor:
        return torch.isin(
            ids, torch.tensor(sorted(self.model.processor.stop_ids), dtype=torch.long)
        )

    def finish(
        self, max_tokens: int, choose: Callable[[Tensor, Tensor], Tensor]
    ) -> list[list[int]]:
        """Each row's new ids, up to and including EOS. `choose` takes the ids so far and logits."""
        n_prompt = self.prompts[0].n_prompt
        for _ in progress("generating", range(max_tokens)):
            self.append(choose(self.tokens, self._logits_on_device()))
            ended = self.is_stop(self.tokens[:, n_prompt:])
            if ended.any(dim=1).all():
                break
        kept = ended.cumsum(dim=1) - ended.long() == 0
        return [
            row[keep].tolist() for row, keep in zip(self.tokens[:, n_prompt:], kept, strict=True)
        ]


def streams_per_batch(model: ModelState, example: Example, max_tokens: int, shared: int = 0) -> int:
    """How many continuations of this prompt fit the budget. Raises if it would get too long.

    Their first `shared` positions are run only once.
    """
    what = (
        f"The prompt ({example.n_prompt} tokens) with all but the last of {max_tokens} to generate"
    )
    model.processor.check_fits(example.n_prompt + max_tokens - 1, what, example.n_prompt)
    if model.has_encoder:
        return BatchSizer(model, "decoding").rows(example.n_prompt + max_tokens, 1)
    if not model.allows(Capability.PREFIX):
        return 1
    # Of all its positions, no more than the rest of the prompt is fed at once.
    return BatchSizer(model, "decoding").rows(example.n_prompt + max_tokens, 1, shared + max_tokens)


def generate(
    model: ModelState,
    examples: Sequence[Example],
    max_tokens: int,
    sampling: Sampling,
    seeds: Sequence[Seed],
) -> list[list[int]]:
    """Each prompt's new ids, up to and including EOS. Prompts of equal length share a batch."""
    groups = list(by_length(dict(enumerate(examples))))
    sizes = [streams_per_batch(model, examples[group[0]], max_tokens) for group in groups]
    outputs: dict[int, list[int]] = {}
    for indices, size in zip(groups, sizes, strict=True):
        for attempt in slices(len(indices), size, "prompts"):
            with attempt as rows:
                batch = [examples[index] for index in indices[rows]]
                rngs = [stream("sample", *seeds[index]) for index in indices[rows]]
                growing = Stream(model, batch, max_tokens)
                choose = Chooser(model.processor, growing.tokens, sampling, rngs)
                decoded = growing.finish(max_tokens, choose)
                outputs.update(zip(indices[rows], decoded, strict=True))
    return in_order(outputs)


def branches(
    model: ModelState,
    example: Example,
    begun: Sequence[int],
    max_tokens: int,
    temperature: float,
    seeds: Sequence[Seed],
) -> list[list[int]]:
    """An output for each seed, which has `begun` first. They share the pass on that."""
    prompt, sampling, found = example.without_target(), Sampling(temperature), []
    size = streams_per_batch(model, prompt, max_tokens, prompt.n_prompt)
    for attempt in slices(len(seeds), size, "rollouts"):
        with attempt as rows:
            batch = [prompt] * len(seeds[rows])
            growing = Stream(model, batch, max_tokens, shared=prompt.n_prompt)
            choose = PairedChooser(model.processor, growing.tokens, sampling, seeds[rows])
            growing.begin_with(begun)
            found += growing.finish(max_tokens - len(begun), choose)
    return found


def seeds_for(examples: Sequence[Example], seed: int) -> list[Seed]:
    """A prompt's first draw depends on the seed alone, and each repeat also on its number."""
    seen = collections.Counter[tuple[int, ...]]()
    seeds: list[Seed] = []
    for example in examples:
        prompt = tuple(example.tokens.tolist())
        seeds.append((seed, seen[prompt]) if seen[prompt] else (seed,))
        seen[prompt] += 1
    return seeds


def predicted_classes(
    model: ModelState,
    prompts: Sequence[Example],
    foils: Sequence[Answer | None],
    readout: Readout | None,
) -> list[Example]:
    sweeps = [Sweep(prompt, read=whole_logits, at=[prompt.read_at]) for prompt in prompts]
    found = zip(prompts, run(model, sweeps), foils, strict=True)
    return [
        targets.with_class(model.processor, prompt, int(logits.argmax()), foil, readout)
        for prompt, logits, foil in found
    ]


def continuations(
    model: ModelState,
    prompts: Sequence[Example],
    foils: Sequence[Answer | None],
    max_tokens: int,
    sampling: Sampling,
    seeds: Sequence[Seed],
    readout: Readout | None,
) -> list[Example]:
    outputs = generate(model, prompts, max_tokens, sampling, seeds)
    adapter, done = model.adapter, []
    for prompt, ids, foil in zip(prompts, outputs, foils, strict=True):
        example = targets.with_answer(adapter.processor, prompt, ids, foil, readout)
        targets.warn_of_split_space(adapter.processor, example, generated=True)
        done.append(dataclasses.replace(example, cut_off=ids[-1] not in adapter.processor.stop_ids))
    return done
