"""One prompt, continued under many patches at once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core import prompts
from mechattr.core.backend import Hook
from mechattr.core.engine import in_batches
from mechattr.core.example import Example
from mechattr.core.generation import Stream, by_length, is_stop, streams_per_batch
from mechattr.core.model import Model
from mechattr.core.site import hook_name
from mechattr.lenses.decoding import BALOR, as_decoding
from mechattr.lenses.scope import as_scope
from mechattr.lenses.states import decoder
from mechattr.support.errors import MechattrError, warn
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream


@dataclass(frozen=True)
class Patch:
    """States for the placeholders, after block `layer`. One state serves them all."""

    layer: int
    states: Float[Tensor, "_slot d_model"]
    word: str | None = None
    """The plain word, for BALOR. It also names the row's random stream."""


class Reader:
    def __init__(self, model: Model, prompt: Any, decode: Any, max_tokens: int | None) -> None:
        self.engine, self.scope, self.decode = decoder(model), as_scope(prompt), as_decoding(decode)
        self.max_tokens = self.scope.max_tokens if max_tokens is None else max_tokens
        if self.max_tokens < 1:
            raise MechattrError("max_tokens must be at least 1.")
        self.prompt, self.slots = self.scope.encode(self.engine.backend)
        self.size = streams_per_batch(self.engine, self.prompt, self.max_tokens)

    @property
    def last_useful_layer(self) -> int:
        """A patch after the last block reaches no other position."""
        return self.engine.backend.cfg.n_layers - 1 - (self.prompt.n_prompt - 1 not in self.slots)

    def hooks(self, patches: Sequence[Patch | None], offset: int = 0) -> list[Hook]:
        """Positions are absolute, so with a cache they are patched once, and without at each step.

        They follow the user's edits, as recording does, so a run's own state changes nothing.
        """

        def hook(layer: int) -> Hook:
            def overwrite(x: Tensor) -> Tensor:
                x = x.clone()
                for row, patch in enumerate(patches):
                    if patch and patch.layer == layer:
                        x[row, [slot - offset for slot in self.slots]] = patch.states.to(x)
                return x

            return Hook(hook_name("resid_post", layer), overwrite)

        layers = {patch.layer for patch in patches if patch} if offset <= self.slots[0] else ()
        return list(map(hook, layers))

    def read(
        self, patches: Sequence[Patch | None], first_logits: list[Tensor] | None = None
    ) -> list[Example]:
        """The prompt with its continuation, for each patch. None is the unpatched prompt."""
        backend, real = self.engine.backend, list(filter(None, patches))
        for count in {len(patch.states) for patch in real} - {1, len(self.slots)}:
            raise MechattrError(
                f"There are {count} states for {len(self.slots)} placeholders. Give one state, or "
                "one for each {x}."
            )
        if any(patch.layer > self.last_useful_layer for patch in real):
            warn(
                "A patch after the last block changes no other position, and the placeholder is "
                "not the prompt's last token. Choose an earlier `into_layer`."
            )
        words = dict.fromkeys(patch.word for patch in real if isinstance(self.decode, BALOR))
        plain = {word: self.scope.with_word(backend, word) for word in words}
        sizes = [streams_per_batch(self.engine, one, self.max_tokens) for one in plain.values()]

        def run(rows: slice) -> list[list[int]]:
            batch = patches[rows]
            contrasts = {i: plain[p.word] for i, p in enumerate(batch) if p and p.word in plain}
            return self._decode(batch, contrasts, first_logits)

        size = max(1, min([self.size, *sizes]) // 2) if plain else self.size
        outputs = itertools.chain.from_iterable(in_batches(len(patches), size, run, "readings"))
        return [prompts.with_target(backend, self.prompt, ids) for ids in outputs]

    def _decode(
        self,
        patches: Sequence[Patch | None],
        contrasts: dict[int, Example],
        first_logits: list[Tensor] | None,
    ) -> list[list[int]]:
        decode: Any = self.decode
        engine, steps, rows = self.engine, self.max_tokens, [self.prompt] * len(patches)
        patched = Stream(engine, rows, steps, lambda at: self.hooks(patches, at), self.slots[0])
        plain = []
        for group in by_length(contrasts):
            tokens = torch.stack([contrasts[row].tokens for row in group])
            shared = int((tokens == tokens[0]).all(dim=0).cumprod(dim=0).sum())
            plain.append(
                (group, Stream(engine, [contrasts[r] for r in group], steps, shared=shared))
            )
        own_rngs, plain_rngs = (
            [stream(name, decode.seed, patch and patch.word) for patch in patches]
            for name in ("patched", "plain")
        )
        ended = torch.zeros(len(patches), 1, dtype=torch.bool)

        def choose(logits: Tensor) -> Tensor:
            logits, priors = widen(logits), [one.logits() for _, one in plain]
            for (group, _), prior in zip(plain, priors, strict=True):
                logits[group] = decode.combine(
                    logits[group], logits[group].where(ended[group], prior)
                )
            if first_logits is not None and patched.tokens.shape[1] == self.prompt.n_prompt:
                first_logits.extend(logits)
            chosen = decode.choose(logits, own_rngs)
            for (group, one), prior in zip(plain, priors, strict=True):
                ids = chosen[group]
                if decode.mode == "divided":
                    ids = decode.choose(prior, [plain_rngs[row] for row in group])
                    ended[group] |= is_stop(engine, ids)[:, None]
                one.append(ids)
            return chosen

        return patched.finish(steps, choose)
