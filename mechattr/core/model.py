"""The user's view of a model."""

import copy
import dataclasses
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core import annotations, batches, generation, prompts, targets
from mechattr.core.backend import Backend
from mechattr.core.engine import Engine
from mechattr.core.example import Example
from mechattr.core.intervention import as_intervention
from mechattr.core.readouts import Readout
from mechattr.core.site import Site, as_sites
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite

Prompt = str | Sequence[int] | Tensor | Sequence[Mapping[str, str]] | Example


class Model:
    """A thin view of a `HookedTransformer` or a `TransformerBridge`, which it never alters.

    Batches are sized to `memory` bytes of activations (default: 512 MiB on a CPU, half of what is
    free on a GPU), or fixed at `batch_size` sequences. Neither changes any result.
    """

    def __init__(
        self, hooked: Any, *, batch_size: int | None = None, memory: int | None = None
    ) -> None:
        for name, value in {"batch_size": batch_size, "memory": memory}.items():
            if value is not None and value < 1:
                raise MechattrError(f"{name} must be at least 1, not {value}.")
        self.engine = Engine(Backend(hooked), batch_size=batch_size, memory=memory)

    def __repr__(self) -> str:
        cfg, edits = self.hooked.cfg, len(self.engine.intervention.edits)
        return f"Model({cfg.n_layers} layers, {cfg.n_heads} heads, {edits} edits)"

    @property
    def hooked(self) -> Any:
        """The TransformerLens model. Hooks added to it apply to every view, and stay."""
        return self.engine.backend.hooked

    def under(self, *interventions: Any) -> "Model":
        """Another view, sharing the weights, in which these edits follow this view's own."""
        view = copy.copy(self)
        view.engine = self.engine.under(as_intervention(list(interventions)))
        return view

    def example(
        self,
        prompt: Any,
        target: Any = None,
        *,
        foil: Any = None,
        readout: Readout | None = None,
        spans: Mapping[str, Any] | None = None,
        gold: Sequence[Any] = (),
        counterfactual: Any = None,
        id: str | None = None,
    ) -> Example:
        """A prompt (text, ids or chat messages) with a target, by default the model's prediction.

        A decoder's `target` and `foil` are text or ids, and a classifier's are classes; either may
        be an `ma.any_of`. `readout` is "logit" (the default), "log_odds", "log_prob",
        "probability", "kl", or a function from [row, vocab] logits to [row]. Each of `spans` and
        `gold` is a piece of the prompt, its (start, end) characters, or a `range` of positions.
        """
        backend = self.engine.backend
        example = annotations.with_gold(self._encode(prompt, spans, readout), gold)
        annotations.warn_of_characters(prompt, [gold] if isinstance(gold, str | range) else gold)
        if id is not None:
            example = dataclasses.replace(example, id=str(id))
        if counterfactual is not None:
            example = annotations.with_counterfactual(backend, example, counterfactual)
        if backend.is_classifier:
            target = self.logits(example)[0].argmax() if target is None else target
            return targets.with_class(backend, example, target, foil)
        if target is None:
            return self.generate(example, max_tokens=1, foil=foil)
        example = targets.with_answer(backend, example, target, foil)
        targets.warn_of_split_space(backend, example, generated=False)
        return example

    def examples(self, rows: Iterable[Any]) -> list[Example]:
        """An example for each row: a prompt, or a dict of the arguments of `example`."""
        made = []
        for number, row in enumerate([rows] if isinstance(rows, str) else rows):
            arguments = row if isinstance(row, Mapping) else {"prompt": row}
            try:
                inspect.signature(self.example).bind(**arguments)
            except TypeError as error:
                raise MechattrError(f"Row {number} does not fit model.example: {error}.") from None
            try:
                made.append(self.example(**arguments))
            except MechattrError as error:
                raise MechattrError(f"Row {number}: {error}") from error
        return made

    @overload
    def generate(
        self,
        prompt: list[str] | list[Example],
        max_tokens: int = ...,
        *,
        temperature: float = ...,
        seed: int = ...,
        foil: Any = ...,
        readout: Readout | None = ...,
        spans: Mapping[str, Any] | None = ...,
    ) -> list[Example]: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = ...,
        *,
        temperature: float = ...,
        seed: int = ...,
        foil: Any = ...,
        readout: Readout | None = ...,
        spans: Mapping[str, Any] | None = ...,
    ) -> Example: ...
    def generate(
        self,
        prompt: Any,
        max_tokens: int = 16,
        *,
        temperature: float | int = 0.0,
        seed: int = 0,
        foil: Any = None,
        readout: Readout | None = None,
        spans: Mapping[str, Any] | None = None,
    ) -> Example | list[Example]:
        """Continue a prompt, or each of a list, and make the new tokens the targets.

        Decoding is greedy, or sampled from `seed` at a `temperature` above 0. It stops after EOS,
        which is a target but not part of `output`. An `Example` stands for its prompt, and keeps
        its spans and counterfactual. A prompt that is listed twice is sampled twice.
        """
        backend = self.engine.backend
        if backend.is_classifier:
            raise MechattrError("A classifier does not generate. Use model.example(text).")
        if max_tokens < 1 or not 0 <= temperature < float("inf"):
            raise MechattrError("max_tokens must be at least 1, and temperature 0 or more.")
        several = isinstance(prompt, list | tuple) and any(
            isinstance(item, str | list | tuple | Example) or getattr(item, "ndim", 0)
            for item in prompt
        )
        starts = [self._encode(item, spans, readout) for item in (prompt if several else [prompt])]
        outputs = generation.generate(self.engine, starts, max_tokens, float(temperature), seed)
        done = []
        for start, ids in zip(starts, outputs, strict=True):
            example = targets.with_answer(backend, start, ids, foil)
            targets.warn_of_split_space(backend, example, generated=True)
            done.append(dataclasses.replace(example, cut_off=ids[-1] not in backend.stop_ids))
        return done if several else done[0]

    def score(self, examples: Example | Iterable[Example]) -> Float[Tensor, "..."]:
        """Each example's readout, summed over its targets. Batched; lengths may differ.

        "kl" is measured from the model without this view's edits, and is 0 or less.
        """
        listed = [examples] if isinstance(examples, Example | str) else list(examples)
        for example in listed:
            self.engine.check(example)
        reads = [example.read_positions for example in listed]
        unedited = Engine(self.engine.backend)
        totals = batches.read_each(
            self.engine, listed, reads, lambda e, logits: e.total(unedited.reader(e)(logits))
        )
        scores = finite(torch.stack(totals)) if totals else torch.zeros(0)
        return scores[0] if isinstance(examples, Example) else scores

    def log_probs(self, example: Example) -> Float[Tensor, "target"]:
        """The log-probability of each target, whatever the example's readout and foil."""
        self.engine.check(example)
        return example.log_probs(self.engine.clean(example)).cpu()

    def logits(self, tokens: Any) -> Float[Tensor, "..."]:
        """[pos, vocab] for ids, text or an example; [batch, pos, vocab] for a matrix of ids.

        A classifier has one position, and its vocabulary is the classes.
        """
        example, rows = self._rows(tokens)
        with torch.no_grad():
            logits = finite(self.engine.run([example], rows))
        return logits if getattr(tokens, "ndim", 1) == 2 else logits[0]

    def record(self, tokens: Any, *sites: Any) -> Any:
        """An `ActivationCache`, with a batch axis, of the sites' layers after every edit.

        Whole hook points are kept, whatever a site's heads and positions, so that the cache
        indexes like any other and can be patched from.
        """
        example, rows = self._rows(tokens)
        if not sites:
            raise MechattrError("Say what to record, as in model.record(tokens, ma.Site('z')).")
        listed: list[Site] = [site for group in sites for site in as_sites(group)]
        for site in listed:
            site.position_indices(example)
        recorded = batches.record(self.engine, [example], rows, listed)
        cache = self.engine.backend.activation_cache(recorded)
        cache.n_prompt = example.n_prompt  # So that ma.patch can tell whether -1 means the same.
        return cache

    def embed(self, tokens: Any) -> Float[Tensor, "... d_model"]:
        """Token embeddings, before positions are added and before any edit."""
        example, ids = self._rows(tokens)
        rows = self.engine.backend.embed(example.tokens[None] if len(ids) == 1 else ids)
        return rows if getattr(tokens, "ndim", 1) == 2 else rows[0]

    def _encode(self, prompt: Any, spans: Mapping[str, Any] | None, readout: Any) -> Example:
        example = prompts.encode(self.engine.backend, prompt)
        annotations.warn_of_characters(prompt, (spans or {}).values())
        return annotations.with_spans(example.reading(readout), spans)

    def _rows(self, tokens: Any) -> tuple[Example, Tensor]:
        """Any input as the example that sites resolve against, and a matrix of ids."""
        backend = self.engine.backend
        if isinstance(tokens, str) or prompts.is_chat(tokens):
            tokens = prompts.encode(backend, tokens)
        if isinstance(tokens, Example):
            example, rows = tokens, [backend.fed(tokens).tolist()]
        else:
            listed = tokens if getattr(tokens, "ndim", 1) == 2 and len(tokens) else [tokens]
            rows = [prompts.as_ids(backend, row, "input") for row in listed]
            example = prompts.bare(rows[0])
        backend.check_fits(len(rows[0]))
        return example, torch.tensor(rows)
