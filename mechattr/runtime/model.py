"""`ma.load`, and the `Model` with its verbs. All other code runs a model through them."""

import contextlib
import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, cast, overload

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Hooked, Undo
from mechattr.adapters.converting import adapt
from mechattr.adapters.loading import Options, load_hooked
from mechattr.core.address import Indices
from mechattr.core.edits import NO_EDITS, Edits, Intervention, as_intervention
from mechattr.core.example import Example, Piece, is_chat
from mechattr.core.readouts import Readout
from mechattr.core.site import Site, Sites, as_sites
from mechattr.core.sweeps import Pending, T, target_logits, together, totals
from mechattr.data.task import arguments_of, each_row
from mechattr.runtime import activations, budget, checks, generation, sweeps
from mechattr.runtime.budget import Work
from mechattr.runtime.checks import check_edits, require_one_shape, require_room
from mechattr.runtime.choosing import GREEDY
from mechattr.runtime.choosing import Chooser as Chooser
from mechattr.runtime.choosing import Sampling as Sampling
from mechattr.runtime.generation import Stream
from mechattr.runtime.gradients import Rules as Rules
from mechattr.runtime.gradients import Trace as Trace
from mechattr.runtime.gradients import gradients_at, trace
from mechattr.runtime.head_gradients import Heads as Heads
from mechattr.runtime.head_gradients import Layers as Layers
from mechattr.runtime.head_gradients import head_and_input_gradients, head_gradients
from mechattr.runtime.state import ModelState
from mechattr.runtime.sweeps import results
from mechattr.runtime.trials import TRIALS, Shortcuts, shortcuts_of
from mechattr.support import defaults
from mechattr.support.batches import Attempt, in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import differentiable, finite
from mechattr.text import prompts, targets
from mechattr.text.prompts import Prompt, template_options
from mechattr.text.targets import Answer

Examples = Example | Iterable[Example]


class Model(ModelState):
    """A thin view of a `HookedTransformer` or a `TransformerBridge`, which it never alters.

    Batches are sized to `memory` bytes of activations (default: 512 MiB on a CPU, half of what is
    free on a GPU), or fixed at `batch_size` sequences. Neither changes a result beyond rounding.

    `chat_options` go to the chat template, as `{"enable_thinking": False}` does for Qwen3. One that
    asks for the date gets the option "today", by default 2024-07-26.
    """

    def __init__(
        self,
        hooked: Hooked,
        *,
        batch_size: int | None = None,
        memory: int | None = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> None:
        for name, value in {"batch_size": batch_size, "memory": memory}.items():
            if value is not None and value < 1:
                raise MechattrError(f"{name} must be at least 1, not {value}.")
        super().__init__(adapt(hooked), TRIALS, batch_size, memory)
        self.processor.chat_options = template_options(self.processor.tokenizer, chat_options)

    def __repr__(self) -> str:
        cfg, edits = self.hooked.cfg, len(self.intervention.edits)
        return f"Model({cfg.n_layers} layers, {cfg.n_heads} heads, {edits} edits)"

    @property
    def hooked(self) -> Hooked:
        """The TransformerLens model. Hooks added to it apply to every view, and stay."""
        return self.adapter.hooked

    @property
    def shortcuts(self) -> Shortcuts:
        """Those that this view takes (`.available`), and why it lacks the others (`.missing`).

        Each is tried against the plain pass once for each model, when it is first needed.
        """
        return shortcuts_of(self)

    def under(self, *interventions: Edits) -> Self:
        """Another view, sharing the weights, in which these edits follow this view's own."""
        added = as_intervention(list(interventions))
        self.require_fit(added)
        return self.with_edits(self.intervention + added)

    def example(
        self,
        prompt: Prompt,
        target: Answer | None = None,
        *,
        foil: Answer | None = None,
        readout: Readout | None = None,
        spans: Mapping[str, Piece] | None = None,
        gold: str | range | Sequence[Piece] = (),
        counterfactual: Prompt | None = None,
        id: str | None = None,
        pair: str | None = None,
    ) -> Example:
        """A prompt (text, ids or chat messages) with a target, by default the model's prediction.

        A decoder's `target` and `foil` are text or ids, and a classifier's are classes; either may
        be an `ma.any_of`. `readout` is "log_odds", "log_prob", "probability", "logit", "rivals",
        "kl", a function from [row, vocab] logits to [row], or a site, whose activations are summed.
        By default it is the log of the target's odds: against every other answer, or against the
        whole foil. Each of `spans` and `gold` is a piece of the prompt, its (start, end)
        characters, or a `range` of positions.

        A classifier takes a second sentence as `pair`; the two are the spans "first" and "second".
        Its `counterfactual` is then another first sentence, or an example of another pair.
        """
        adapter = self.adapter
        if pair is not None:
            prompt = prompts.Pair(cast(str, prompt), pair)
            if isinstance(counterfactual, str):
                counterfactual = prompts.Pair(counterfactual, pair)
        example = targets.with_gold(self._encode(prompt, spans, readout), gold)
        targets.require_no_characters(prompt, [gold] if isinstance(gold, str | range) else gold)
        if id is not None:
            example = dataclasses.replace(example, id=str(id))
        if counterfactual is not None:
            example = targets.with_counterfactual(adapter.processor, example, counterfactual)
        if adapter.is_classifier:
            if target is None:
                return self.answer([example], [foil], readout)[0]
            return targets.with_class(adapter.processor, example, target, foil, readout)
        if target is None:
            return self.generate(example, max_tokens=1, foil=foil, readout=readout)
        example = targets.with_answer(adapter.processor, example, target, foil, readout)
        targets.warn_of_split_space(adapter.processor, example, generated=False)
        return example

    def examples(self, rows: Any, *, encoding: str = defaults.ENCODING) -> list[Example]:
        """An example for each row: a prompt, or a dict of the arguments of `example`.

        `rows` may also be any file or table that `ma.run` takes. Its column of text is the prompt,
        and those named after arguments of `example` are given as them.
        """
        made = []
        for number, row in enumerate(each_row(rows, encoding)):
            try:
                arguments = arguments_of(row, self.processor.continues_the_prompt)
                try:
                    inspect.signature(self.example).bind(**arguments)
                except TypeError as error:
                    raise MechattrError(f"It does not fit model.example: {error}.") from None
                made.append(self.example(**arguments))
            except MechattrError as error:
                raise MechattrError(f"Row {number}: {error}") from error
        return made

    @overload
    def generate(
        self,
        prompt: list[str] | list[Example],
        max_tokens: int | None = ...,
        *,
        temperature: float = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        seed: int = ...,
        foil: Answer | None = ...,
        readout: Readout | None = ...,
        spans: Mapping[str, Piece] | None = ...,
    ) -> list[Example]: ...
    @overload
    def generate(
        self,
        prompt: Prompt,
        max_tokens: int | None = ...,
        *,
        temperature: float = ...,
        top_k: int | None = ...,
        top_p: float | None = ...,
        seed: int = ...,
        foil: Answer | None = ...,
        readout: Readout | None = ...,
        spans: Mapping[str, Piece] | None = ...,
    ) -> Example: ...
    def generate(
        self,
        prompt: Any,
        max_tokens: int | None = None,
        *,
        temperature: float | int = 0.0,
        top_k: int | None = None,
        top_p: float | int | None = None,
        seed: int = 0,
        foil: Answer | None = None,
        readout: Readout | None = None,
        spans: Mapping[str, Piece] | None = None,
    ) -> Example | list[Example]:
        """Continue a prompt, or each of a list, and make the new tokens the targets.

        Decoding is greedy, or sampled from `seed` at a `temperature` above 0, from the `top_k` and
        the `top_p`. It follows the penalties and bans in the model's `generation_config`. It stops
        after EOS, which is a target but not part of `output`, or after `max_tokens`: by default 64,
        or as many as the context holds. An `Example` stands for its prompt, and keeps its spans and
        counterfactual. A prompt that is listed twice is sampled twice.
        """
        adapter = self.adapter
        if adapter.is_classifier:
            raise MechattrError("A classifier does not generate. Use model.example(text).")
        if max_tokens is not None and max_tokens < 1:
            raise MechattrError("max_tokens must be at least 1.")
        sampling = Sampling(float(temperature), top_k, top_p and float(top_p))
        several = isinstance(prompt, list | tuple) and any(
            isinstance(item, str | list | tuple | Example) or getattr(item, "ndim", 0)
            for item in prompt
        )
        starts = [self._encode(item, spans, readout) for item in (prompt if several else [prompt])]
        if max_tokens is None:
            longest = max((start.n_prompt for start in starts), default=0)
            max_tokens = min(defaults.WHOLE_ANSWER, self.processor.room_after(longest))
        seeds, foils = generation.seeds_for(starts, seed), [foil] * len(starts)
        done = self.answer(starts, foils, readout, max_tokens, sampling, seeds)
        return done if several else done[0]

    def score(self, examples: Examples, *, grad: bool = False) -> Float[Tensor, "..."]:
        """Each example's readout, summed over its targets. Batched; lengths may differ.

        "kl" is measured from the model without this view's edits, and is 0 or less. With `grad`
        the scores keep their graph, so a tensor in an edit can be trained. The weights get none.
        """
        scores = _scores(self, self._checked(examples), grad)
        return scores[0] if isinstance(examples, Example) else scores

    def sweep(self, examples: Examples, edits: Iterable[Edits]) -> Float[Tensor, "..."]:
        """[example, edit]: the score under each of the edits, after this view's own.

        Each starts at the first layer and position that it changes. "kl" is measured from this
        view. For one example that is not in a list, the result is [edit].
        """
        if isinstance(edits, Intervention) or not isinstance(edits, Iterable):
            raise MechattrError("Give a list of edits, as in [ma.ablate(site) for site in sites].")
        listed, each = self._checked(examples), [as_intervention(edit) for edit in edits]
        scores = _scores_under_each(self, listed, each)
        return scores[0] if isinstance(examples, Example) else scores

    def read(
        self,
        examples: Example | str | Iterable[Prompt],
        site: Site | str,
        *,
        pad: bool = False,
        sparse: bool = False,
        keys: Indices | str = None,
    ) -> Float[Tensor, "..."]:
        """[example, layer, pos, (head,) width]: what the site addresses, after every edit.

        Prompts may stand for examples, and one that is not in a list has no example axis. The site
        must have as many positions in each, unless `pad` fills the shorter with zeros at the end.
        `sparse` gives a sparse COO tensor, whose memory follows a dictionary's active features.
        For a pattern, `keys` names a span or positions, and the attention to them is summed.
        """
        is_one = isinstance(examples, Example | str)
        given: list[Any] = [examples] if isinstance(examples, Example | str) else list(examples)
        listed = [e if isinstance(e, Example) else prompts.encode(self.processor, e) for e in given]
        for example in listed:
            checks.require_own(self, example)
        site = self._one_site(listed, site, pad or keys is not None)
        if keys is not None:
            found = activations.attention_to(self, listed, site, keys, pad)
            return found[0] if is_one else found
        if sparse and (site.is_raw or site.has_keys):
            raise MechattrError(f"{site.kind!r} has no axis of features. Leave out `sparse`.")
        if not sparse:
            require_room(self, listed, site, "Give sparse=True, or name features.")
        found = activations.stacked(
            in_order(dict(activations.read_each(self, listed, site, sparse)))
        )
        if not site.is_scores:  # Those of the keys that a query cannot see are -inf.
            finite(found.values() if sparse else found)
        if not is_one:
            return found
        return found[0].coalesce() if sparse else found[0]

    def gradients(
        self, examples: Examples, site: Site | str, *, pad: bool = False
    ) -> Float[Tensor, "..."]:
        """The gradient of each example's score at the site, in the shape that `read` gives.

        It is taken before any edit at the site itself, so an ablated head has none.
        """
        listed = self._checked(examples)
        site = self._one_site(listed, site, pad)
        require_room(self, listed, site, "Name features, or use a method's grid.")
        for example in listed:
            site.position_indices(example)
        view, each = self.reaching(site.least_reach), dict[int, Tensor]()
        for attempt in view.batches(listed, "backward"):
            with attempt as rows:
                batch = [listed[row] for row in rows]
                each.update(zip(rows, gradients_at(view, batch, site), strict=True))
        found = activations.stacked(in_order(each))
        return finite(found[0] if isinstance(examples, Example) else found)

    def log_probs(self, example: Example) -> Float[Tensor, "target"]:
        """The log-probability of each target, whatever the example's readout and foil."""
        (example,) = self._checked([example])
        return example.log_probs(self.run(target_logits(example))).cpu()

    def logits(self, tokens: Prompt) -> Float[Tensor, "..."]:
        """[pos, vocab] for ids, text or an example; [batch, pos, vocab] for a matrix of ids.

        A classifier has one position, and its vocabulary is the classes. An encoder-decoder has
        zeros at the source's positions, but for the last.
        """
        example, rows = self._rows(tokens)
        logits = activations.logits(self, example, rows)
        return logits if getattr(tokens, "ndim", 1) == 2 else logits[0]

    def record(self, tokens: Prompt | Sequence[Example], *sites: Sites) -> Any:
        """An `ActivationCache`, with a batch axis, of the sites' layers after every edit.

        Whole hook points are kept, whatever a site's heads and positions, so that the cache
        indexes like any other and can be patched from. A list of examples is one batch, padded on
        the right.
        """
        if not sites:
            raise MechattrError("Say what to record, as in model.record(tokens, ma.Site('z')).")
        listed: list[Site] = [site for group in sites for site in as_sites(group)]
        if isinstance(tokens, list) and tokens and isinstance(tokens[0], Example):
            return self.adapter.activation_cache(activations.record(self, tokens, listed))
        example, rows = self._rows(tokens)
        for site in listed:
            site.position_indices(example)
        recorded = activations.record(self, [example], listed, rows)
        cache = self.adapter.activation_cache(recorded)
        cache.n_prompt = example.n_prompt  # So that ma.patch can tell whether -1 means the same.
        return cache

    def embed(self, tokens: Prompt) -> Float[Tensor, "... d_model"]:
        """Token embeddings, before positions are added and before any edit."""
        example, ids = self._rows(tokens)
        rows = self.adapter.embed(example.tokens[None] if len(ids) == 1 else ids)
        return rows if getattr(tokens, "ndim", 1) == 2 else rows[0]

    # The verbs below do the same work on one batch, or on values that wait, and check less.

    def batches(
        self,
        examples: Sequence[Example],
        work: Work = "forward",
        *,
        copies: int = 1,
        each_target: bool = False,
    ) -> Iterator[Attempt]:
        """The examples in batches that fit the budget, with like lengths together.

        In the loop, `with batch as rows:` gives their indices. If memory runs out there, the batch
        comes again in halves. `work` is "forward", "kept" if every layer's activations are held,
        or "backward". Each example takes the room of `copies`. With `each_target`, every target
        costs a pass of its own.
        """
        return budget.example_batches(self, examples, work, copies, each_target)

    def rows_at_once(self, length: int, reads: int, work: Work = "forward") -> int:
        """How many sequences of this length fit the budget, if so many positions are read."""
        return budget.BatchSizer(self, work).rows(length, reads)

    def memory_budget(self) -> int:
        """Bytes of activations that one batch may hold."""
        return budget.memory(self)

    def is_long(self, length: int) -> bool:
        """Whether a whole attention pattern of so many tokens is too large to keep at will."""
        return length >= self.long_from

    def tokens_to_batch(self) -> int:
        """Enough work to sort into full batches."""
        return sweeps.tokens_in_window(self)

    def run(self, waiting: Pending[T], grad: bool = False) -> T:
        """Run the sweeps that a result waits for. With `grad`, it keeps its graph."""
        return waiting.finish(sweeps.run(self, waiting.sweeps, grad))

    def run_each(self, waiting: Iterable[Pending[T]]) -> Iterator[T]:
        """Each result in turn, on the CPU. They share batches, and only a few wait at a time."""
        return sweeps.results(self, waiting)

    def repeated(self, waiting: Pending[T]) -> Callable[[], T]:
        """For training: each call gives the result with its graph, starting where the edits do."""
        return sweeps.repeated(self, waiting)

    def read_each(
        self, examples: Sequence[Example], site: Site, sparse: bool = False
    ) -> Iterator[tuple[int, Tensor]]:
        """Each example's index and what `read` gives for it, holding only a batch at a time."""
        return activations.read_each(self, examples, site, sparse)

    def active_features(self, examples: Sequence[Example], site: Site) -> list[set[int]]:
        """For each example, those of a dictionary that are not 0, before or after their edits."""
        return activations.active_features(self, examples, site)

    def watch(
        self, batch: Sequence[Example], site: Site, see: Callable[[int, Tensor], object]
    ) -> None:
        """Show `see` each layer and its activation, where all of them would be too much to hold."""
        activations.watch(self, batch, site, see)

    # These take the model first, and are told in full in their own files.
    trace = trace
    branches = generation.branches
    head_gradients = head_gradients
    head_and_input_gradients = head_and_input_gradients
    watch_attention = activations.watch_attention

    def embed_ids(self, ids: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """As `embed`, for ids of any shape and number."""
        return self.adapter.embed(ids)

    def unembed(
        self, example: Example, states: Float[Tensor, "batch pos d_model"], at: Int[Tensor, "pos"]
    ) -> Float[Tensor, "batch pos vocab"]:
        """The logits with each row of `states` in the place of the last block's output."""
        return activations.unembed(self, example, states, at)

    def answer(
        self,
        prompts: Sequence[Example],
        foils: Sequence[Answer | None],
        readout: Readout | None,
        max_tokens: int = 1,
        sampling: Sampling = GREEDY,
        seeds: Sequence[generation.Seed] = (),
    ) -> list[Example]:
        """Each prompt with the model's own class or continuation as its target."""
        if self.is_classifier:
            return generation.predicted_classes(self, prompts, foils, readout)
        return generation.continuations(self, prompts, foils, max_tokens, sampling, seeds, readout)

    def stream(
        self,
        batch: Sequence[Example],
        max_tokens: int,
        edits: Intervention = NO_EDITS,
        shared: int = 0,
    ) -> Stream:
        """Prompts of one length, for a caller that chooses each next token itself."""
        return Stream(self, batch, max_tokens, edits, shared)

    def streams_at_once(self, prompt: Example, max_tokens: int, shared: int = 0) -> int:
        return generation.streams_per_batch(self, prompt, max_tokens, shared)

    def _checked(self, examples: Examples) -> list[Example]:
        listed = as_examples(examples)
        for example in listed:
            checks.check(self, example)
        return listed

    def _one_site(self, examples: Sequence[Example], given: Site | str, pad: bool) -> Site:
        site, *others = as_sites(given)
        if others or not examples:
            raise MechattrError("Give one site, and at least one example.")
        site.require_block()
        checks.check_site(self, examples, site)
        if not pad:
            require_one_shape(self, examples, site)
        return site

    def _encode(
        self, prompt: Prompt, spans: Mapping[str, Piece] | None, readout: Readout | None
    ) -> Example:
        example = prompts.encode(self.processor, prompt)
        targets.require_no_characters(prompt, (spans or {}).values())
        return targets.with_spans(example.reading(readout), spans)

    def _rows(self, tokens: Any) -> tuple[Example, Tensor]:
        """Any input as the example that sites resolve against, and a matrix of ids."""
        adapter = self.adapter
        if isinstance(tokens, str) or is_chat(tokens):
            tokens = prompts.encode(adapter.processor, tokens)
        if isinstance(tokens, Example):
            example, rows = (
                tokens,
                [tokens.tokens[: adapter.processor.input_length(tokens)].tolist()],
            )
        else:
            listed = tokens if getattr(tokens, "ndim", 1) == 2 and len(tokens) else [tokens]
            rows = [prompts.as_ids(adapter.processor, row, "input") for row in listed]
            example = prompts.bare(rows[0])
        adapter.processor.check_fits(len(rows[0]), "The input", example.n_prompt)
        return example, torch.tensor(rows)


def load(
    name: str | os.PathLike[str] | torch.nn.Module,
    *,
    tokenizer: Any = None,
    device: str | torch.device | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    ungroup: bool = False,
    batch_size: int | None = None,
    memory: int | None = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Model:
    """Open a causal language model, an encoder-decoder or a sequence classifier.

    `name` is a hub name or a folder, of a model or of a peft adapter. It may also be a model of
    `transformers` or peft in memory, with its `tokenizer`. That one stays as it is and shares its
    weights, so results follow when it is trained further.

    Weights are unprocessed and come from safetensors only. BOS is added where the model's own
    tokenizer adds it. `device` defaults to CUDA where there is one, and `dtype` is there the
    checkpoint's own, and elsewhere float32. A `device_map` such as "auto" splits the model over
    several GPUs instead, as in `transformers`. Of a multimodal model only the text tower is kept.
    With `ungroup`, each query head gets keys and values of its own, as MIB's circuits have them.
    The hooked model is refused unless it gives the plain one's logits.
    """
    options = Options(device, device_map, dtype, revision, trust_remote_code, ungroup)
    hooked = load_hooked(name, tokenizer, options)
    return Model(hooked, batch_size=batch_size, memory=memory, chat_options=chat_options)


def as_examples(examples: Examples) -> list[Example]:
    """As a list. Anything that is not an example stays in it, for `check` to refuse."""
    is_several = isinstance(examples, Iterable) and not isinstance(examples, str)
    listed: list[Any] = list(examples) if is_several else [examples]  # type: ignore[arg-type]
    return [_with_question(example) for example in listed]


def _with_question(example: Example) -> Example:
    if isinstance(example, Example) and example.owner and not example.targets:
        return example.owner.swapped()
    return example


def _scores(view: ModelState, examples: Sequence[Example], grad: bool) -> Float[Tensor, "example"]:
    if not examples:
        return torch.zeros(0)
    order = _shortest_first(examples)
    recording = differentiable() if grad else contextlib.nullcontext()
    with recording, view.adapter.lock if grad else contextlib.nullcontext(), Undo() as undo, undo:
        if grad:
            view.adapter.freeze(undo)
        waiting = (totals(examples[index]) for index in order)
        found = torch.cat(list(results(view, waiting, grad, clean_from=view.with_edits(NO_EDITS))))
        if grad and not found.requires_grad:
            raise MechattrError(
                "No tensor in this view's edits requires a gradient, so the scores have no graph. "
                "Make one with requires_grad=True, or use model.gradients for a site's gradient."
            )
        return found.cpu()[torch.tensor(order).argsort()]


def _scores_under_each(
    view: ModelState, examples: Sequence[Example], edits: Sequence[Intervention]
) -> Float[Tensor, "example edit"]:
    for one in edits:
        view.require_fit(one)
        for example in examples if one.edits else ():
            check_edits(view, example, one)
    if not examples or not edits:
        return torch.zeros(len(examples), len(edits))
    order = _shortest_first(examples)
    waiting = (together(totals(examples[index], one) for one in edits) for index in order)
    found = torch.stack([torch.cat(row) for row in results(view, waiting)])
    return found.cpu()[torch.tensor(order).argsort()]


def _shortest_first(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
