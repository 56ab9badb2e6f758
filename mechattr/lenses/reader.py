"""One prompt, continued under many patches at once."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS, Edit, Intervention, Place, overwrite
from mechattr.core.site import Site
from mechattr.lenses.decoding import BALOR, Decoding, as_decoding
from mechattr.lenses.scope import ScopePrompt, as_scope
from mechattr.lenses.states import decoder
from mechattr.runtime.budget import in_batches
from mechattr.runtime.generation import Stream, by_length, is_stop, streams_per_batch
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.numerics import widen
from mechattr.support.seeds import stream
from mechattr.text import prompts


@dataclass(frozen=True)
class Patch:
    """States for the placeholders, after block `layer`. One state serves them all."""

    layer: int
    states: Float[Tensor, "_slot d_model"]
    word: str | None = None
    """The plain word, for BALOR. It also names the row's random stream."""


class Reader:
    def __init__(
        self, model: Model, prompt: ScopePrompt, decode: Decoding | None, max_tokens: int | None
    ) -> None:
        self.model, self.scope, self.decode = decoder(model), as_scope(prompt), as_decoding(decode)
        self.adapter = model.adapter
        self.max_tokens = self.scope.max_tokens if max_tokens is None else max_tokens
        if self.max_tokens < 1:
            raise MechattrError("max_tokens must be at least 1.")
        self.prompt, self.slots = self.scope.encode(self.adapter)
        self.size = streams_per_batch(self.model, self.prompt, self.max_tokens, self.slots[0])

    @property
    def last_useful_layer(self) -> int:
        """A patch after the last block reaches no other position."""
        last = self.adapter.cfg.n_layers - 1
        return last if self.prompt.n_prompt - 1 in self.slots else last - 1

    def edits(self, patches: Sequence[Patch | None]) -> Intervention:
        """A variant for each patch.

        They follow the user's edits, as recording does, so a run's own state changes nothing.
        """
        real = [patch for patch in patches if patch]
        if not real:
            return NO_EDITS
        layers = torch.tensor([patch.layer if patch else -1 for patch in patches])
        device = self.adapter.embedding.device
        each = [(patch or real[0]).states.to(device) for patch in patches]
        states = torch.stack([own.expand(len(self.slots), -1) for own in each])

        def values(place: Place) -> list[Tensor]:
            is_here = layers[place.variants] == place.layer
            return [states[place.variants[:, None], place.order], is_here[:, None, None]]

        site = Site("resid_post", sorted({patch.layer for patch in real}), positions=self.slots)
        return Intervention((Edit("patchscope", site, overwrite, values, variants=len(patches)),))

    def read(
        self, patches: Sequence[Patch | None], first_logits: list[Tensor] | None = None
    ) -> list[Example]:
        """The prompt with its continuation, for each patch. None is the unpatched prompt."""
        adapter, real = self.adapter, list(filter(None, patches))
        if wrong := {len(patch.states) for patch in real} - {1, len(self.slots)}:
            raise MechattrError(
                f"There are {min(wrong)} states for {len(self.slots)} placeholders. Give one "
                "state, or one for each {x}."
            )
        if any(patch.layer > self.last_useful_layer for patch in real):
            warn(
                "A patch after the last block changes no other position, and the placeholder is "
                "not the prompt's last token. Choose an earlier `into_layer`."
            )
        words = dict.fromkeys(patch.word for patch in real if isinstance(self.decode, BALOR))
        plain = {word: self.scope.with_word(adapter, word) for word in words}
        sizes = [streams_per_batch(self.model, one, self.max_tokens) for one in plain.values()]

        def run(rows: slice) -> list[list[int]]:
            batch = patches[rows]
            contrasts = {i: plain[p.word] for i, p in enumerate(batch) if p and p.word in plain}
            return self._decode(batch, contrasts, first_logits)

        size = max(1, min([self.size, *sizes]) // 2) if plain else self.size
        outputs = itertools.chain.from_iterable(in_batches(len(patches), size, run, "readings"))
        return [prompts.with_target(adapter, self.prompt, ids) for ids in outputs]

    def _decode(
        self,
        patches: Sequence[Patch | None],
        contrasts: dict[int, Example],
        first_logits: list[Tensor] | None,
    ) -> list[list[int]]:
        decode: Any = self.decode
        model, steps, rows = self.model, self.max_tokens, [self.prompt] * len(patches)
        patched = Stream(model, rows, steps, self.edits(patches), self.slots[0])
        plain = []
        for group in by_length(contrasts):
            tokens = torch.stack([contrasts[row].tokens for row in group])
            shared = int((tokens == tokens[0]).all(dim=0).cumprod(dim=0).sum())
            plain.append(
                (group, Stream(model, [contrasts[r] for r in group], steps, shared=shared))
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
                    ended[group] |= is_stop(model, ids)[:, None]
                one.append(ids)
            return chosen

        return patched.finish(steps, choose)
