"""Patchscopes (Ghandeharioun et al., arXiv 2401.06102): let a model say what a state holds.

What it says is a `Reading`. How well states are read is measured as in the paper.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import pandas as pd
import regex
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.address import Indices
from mechattr.core.results import UNKNOWN, Drawn, Subject
from mechattr.core.site import Site
from mechattr.core.sweeps import Sweep, pending
from mechattr.core.units import group, words
from mechattr.lenses.decoding import Decoding, patches_its_contrast
from mechattr.lenses.lens import layer_after, one_feature, written
from mechattr.lenses.reader import Patch, Reader, ScopePrompt, checked, encode, shares, spaced
from mechattr.lenses.states import (
    StateMap,
    align,
    as_example,
    as_examples,
    decoder,
    is_vector,
    layers_of,
    mapped,
    matching_layer,
    positions_of,
    spell,
    states_at,
)
from mechattr.runtime.model import Model
from mechattr.support.batches import slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen
from mechattr.support.settings import describe
from mechattr.text import prompts
from mechattr.text.prompts import Prompt


@dataclass(frozen=True, eq=False)
class Reading:
    text: str
    unpatched: str
    """What the prompt gives with no patch, and no BALOR."""
    layer: int
    into_layer: int
    tokens: tuple[int, ...] = field(repr=False)
    logits: Float[Tensor, "vocab"] | None = field(default=None, repr=False)
    """Those that the first token was chosen from. A sweep does not keep them."""
    log_probs: Mapping[str, float] = field(default_factory=dict, repr=False)
    """Of each of the `answers` that were asked for, as a whole."""
    unpatched_log_probs: Mapping[str, float] = field(default_factory=dict, repr=False)

    @property
    def answers(self) -> dict[str, float]:
        """Each answer's probability, given that one of them is said."""
        return shares(self.log_probs)

    @property
    def unpatched_answers(self) -> dict[str, float]:
        return shares(self.unpatched_log_probs)


def patchscope(
    model: Model,
    source: Prompt | Site | ArrayLike,
    word: str | None = None,
    prompt: ScopePrompt = None,
    *,
    layer: int | None = None,
    into_layer: int | None = None,
    position: int | Sequence[int] | None = None,
    into: Model | None = None,
    mapping: StateMap | None = None,
    max_tokens: int | None = None,
    decode: Decoding | None = None,
    plain: str | None = None,
    answers: Sequence[str] | None = None,
) -> Reading:
    """Take the state after block `layer` from `source`, patch it into `prompt`, and generate.

    `source` is any prompt, read at the last token of `word` or at `position` (by default its last
    token), or it is a vector. `prompt` has `{x}` where the state goes, or is an `ma.Scope`; by
    default it asks for a description. It runs on `into`, by default the same model, and is patched
    after block `into_layer`, by default at the same depth, with `mapping(state)`. `decode` is
    `ma.BALOR(...)` or `ma.Decoding(...)`; BALOR contrasts with the source's word, or with `plain`.
    For `contrast="patched"`, `plain` is the source without its context: "Here is a broccoli".
    With `answers`, such as ["purple", "green"], the reading also has the probability of each.

    `source` may also be one neuron, direction or feature, and then needs no `layer`. The state is
    what it writes, made as long as the placeholder's own, and by default goes in after block 0.
    """
    if layer is None and not isinstance(source, Site):
        raise MechattrError("Give the `layer` after which the state is taken.")
    if layer is None:
        layer = layer_after(model, one_feature(decoder(model), cast(Site, source)))
    if isinstance(source, Site) and into_layer is None:
        into_layer = 0  # Alone it is unlike any state, and the early blocks make the most of it.
    reader, chosen = Reader(into or model, prompt, decode, max_tokens), layers_of(model, [layer])
    pairs = _pairs(model, into or model, chosen, "same" if into_layer is None else [into_layer])
    patches = _prepared(model, reader, pairs, source, word, position, mapping, plain)
    (reading,) = _read(reader, pairs, patches, answers, [])
    return reading


@dataclass(frozen=True, eq=False, repr=False)
class Readings(Drawn):
    """`readings[layer, into_layer]` is a `Reading`. Scores are dicts with the same keys."""

    cells: Mapping[tuple[int, int], Reading]
    unpatched: str
    title: str
    subject: Subject = UNKNOWN
    _view = "readings"

    def __repr__(self) -> str:
        return f"Readings({self.title}, {len(self.cells)} cells)"

    def __getitem__(self, pair: tuple[int, int]) -> Reading:
        if pair not in self.cells:
            raise MechattrError(f"No reading is at {pair}. Index by (layer, into_layer), from 0.")
        return self.cells[pair]

    def __iter__(self) -> Iterator[Reading]:
        return iter(self.cells.values())

    def frame(self) -> pd.DataFrame:
        """A line for each pair of layers, with its reading's `text`, and any `p(answer)`."""
        lines = [(*pair, cell.text, self.unpatched) for pair, cell in self.cells.items()]
        texts = pd.DataFrame(lines, columns=["layer", "into_layer", "text", "unpatched"])
        answers = pd.DataFrame([cell.answers for cell in self])
        return texts.join(answers.rename(columns=lambda answer: f"p({answer.strip()})"))

    def hits(self, answer: str) -> dict[tuple[int, int], bool]:
        """Whether each text holds `answer`, spaces and letter case aside."""
        if not (wanted := _squeezed(answer)):
            raise MechattrError("The answer is empty, so every reading would hold it.")
        return {pair: wanted in _squeezed(cell.text) for pair, cell in self.cells.items()}

    def any_hit(self, answer: str) -> dict[int, bool]:
        """By source layer, whether any target layer hits: the paper's measure, and an oracle."""
        found = {layer for (layer, _), hit in self.hits(answer).items() if hit}
        return {layer: layer in found for layer, _ in self.cells}

    def rouge_l(self, reference: str) -> dict[tuple[int, int], float]:
        """F1 of the longest common subsequence of lower-cased words (Lin 2004)."""
        if not (theirs := _words(reference)):
            raise MechattrError("The reference description has no words.")
        return {pair: _f1(_words(cell.text), theirs) for pair, cell in self.cells.items()}


def patchscope_sweep(
    model: Model,
    source: Prompt | Site | ArrayLike,
    word: str | None = None,
    prompt: ScopePrompt = None,
    *,
    layers: Indices = None,
    into_layers: Indices | str = None,
    position: int | Sequence[int] | None = None,
    into: Model | None = None,
    mapping: StateMap | None = None,
    max_tokens: int | None = None,
    decode: Decoding | None = None,
    plain: str | None = None,
    answers: Sequence[str] | None = None,
) -> Readings:
    """`patchscope` from each of `layers` into each of `into_layers`, in batches.

    Both default to all, less a last block that could change nothing. `into_layers="same"` reads
    each layer at its own depth only.
    """
    if isinstance(source, Site) and layers is None:
        layers = layer_after(model, one_feature(decoder(model), source))
    reader, chosen = Reader(into or model, prompt, decode, max_tokens), layers_of(model, layers)
    pairs = _pairs(model, into or model, chosen, into_layers)
    if into_layers is None or (layers is None and isinstance(into_layers, str)):
        pairs = [pair for pair in pairs if pair[1] <= reader.last_useful_layer] or pairs
    patches = _prepared(model, reader, pairs, source, word, position, mapping, plain)
    is_text = not (isinstance(source, Site) or is_vector(source))
    example = as_example(model, cast(Prompt, source)).without_target() if is_text else None
    subject = Subject(model.origin(), example)
    return dataclasses.replace(_read(reader, pairs, patches, answers, None), subject=subject)


def _pairs(model: Model, into: Model, layers: list[int], ends: Any) -> list[tuple[int, int]]:
    if isinstance(ends, str) and ends == "same":
        return [(layer, matching_layer(model, into, layer)) for layer in layers]
    return [(layer, end) for layer in layers for end in layers_of(into, ends)]


def _prepared(
    model: Model,
    reader: Reader,
    pairs: list[tuple[int, int]],
    source: Any,
    word: str | None,
    position: Indices,
    mapping: StateMap | None,
    plain: str | None,
) -> list[Patch]:
    layers, is_a_feature = list(dict.fromkeys(a for a, _ in pairs)), isinstance(source, Site)
    states, own_word = _source(model, source, word, position, layers)
    if not patches_its_contrast(reader.decode):
        return _patches(reader, states, pairs, mapping, plain or own_word, is_a_feature)
    if is_a_feature or position is not None or not plain:
        raise MechattrError(
            "BALOR's patched contrast reads one word in two sources. Name it by `word`, not by "
            "position or feature, and give the source without its context as `plain`, as in "
            "plain='Here is a broccoli'."
        )
    if positions_of(as_example(model, plain), word, None) == [0]:
        raise MechattrError(
            "`plain` would be read at the first position, whose state is unlike any other. Give "
            "the whole source without its context, as in plain='Here is a broccoli'."
        )
    bare, _ = _source(model, plain, word, None, layers)
    own, contrasts = (_patches(reader, s, pairs, mapping, own_word, False) for s in (states, bare))
    return [
        dataclasses.replace(patch, bare=contrast.states)
        for patch, contrast in zip(own, contrasts, strict=True)
    ]


def _source(
    model: Model, source: Any, word: str | None, position: Indices, layers: list[int]
) -> tuple[dict[int, Tensor], str | None]:
    """Each layer's [slot, d_model] states, and the word that they are of, if that is known."""
    if isinstance(source, Site):
        if position is not None:
            raise MechattrError("A feature has no position to be read at. Leave out `position`.")
        return dict.fromkeys(layers, written(model, source)[None]), word
    if is_vector(source):
        if source.ndim not in (1, 2) or position is not None:
            raise MechattrError(
                "A recorded state is [d_model], or [placeholder, d_model], and has no position. "
                "Pick it first, as in cache['resid_post', layer][0, position]."
            )
        return dict.fromkeys(layers, torch.atleast_2d(torch.as_tensor(source).detach())), word
    example = as_example(model, source)
    positions = positions_of(example, word, position)
    if not isinstance(word, str):
        units = group(example, words)
        word = units.labels[units.owners[positions[0]]] if len(positions) == 1 else None
    (states,) = states_at(model, [example], [positions], layers)
    return dict(zip(layers, states, strict=True)), word


def _patches(
    reader: Reader,
    states: dict[int, Tensor],
    pairs: list[tuple[int, int]],
    mapping: StateMap | None,
    word: str | None,
    is_a_feature: bool,
) -> list[Patch]:
    into = reader.model
    if not is_a_feature:
        return [Patch(b, mapped(mapping, states[a], a, b, into), word) for a, b in pairs]
    if mapping is not None:
        raise MechattrError(
            "A mapping is fitted on whole states, and not on features. Leave it out."
        )
    ends = sorted({end for _, end in pairs})
    (own,) = states_at(into, [reader.prompt], [reader.slots], ends)
    lengths = dict(zip(ends, widen(own).norm(dim=-1, keepdim=True), strict=True))
    return [Patch(b, mapped(None, lengths[b] * states[a], a, b, into), word) for a, b in pairs]


def _read(
    reader: Reader,
    pairs: list[tuple[int, int]],
    patches: list[Patch],
    answers: Sequence[str] | None,
    logits: list[Tensor] | None,
) -> Readings:
    word = patches[0].word
    *scores, unpatched_scores = _log_probs(reader, [*patches, None], answers)
    *outputs, unpatched = reader.read([*patches, None], logits)
    first = logits[0] if logits else None
    cells = {
        pair: Reading(
            one.output, unpatched.output, *pair, one.targets, first, own_scores, unpatched_scores
        )
        for pair, one, own_scores in zip(pairs, outputs, scores, strict=True)
    }
    title = f"{repr(word) if word else 'The state'} read through {reader.prompt.text!r}"
    if reader.decode != Decoding():
        title += f", with {describe(reader.decode)}"
    return Readings(cells, unpatched.output, title)


def _log_probs(
    reader: Reader, patches: list[Patch | None], answers: Sequence[str] | None
) -> list[dict[str, float]]:
    if answers is None:
        return [{} for _ in patches]
    listed = checked(answers)
    texts = [spaced(reader.prompt, answer) for answer in listed]
    found = reader.log_probs(patches, encode(reader.processor, reader.prompt, texts))
    return [dict(zip(listed, row, strict=True)) for row in found.tolist()]


def _squeezed(text: str) -> str:
    return "".join(text.casefold().split())


def _words(text: str) -> list[str]:
    return regex.findall(r"\w+", text.casefold())


def _f1(ours: list[str], theirs: list[str]) -> float:
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        above = longest[:]
        for j, other in enumerate(theirs):
            longest[j + 1] = above[j] + 1 if word == other else max(above[j + 1], longest[j])
    return 2 * longest[-1] / (len(ours) + len(theirs))


def next_token_agreement(
    model: Model,
    texts: Iterable[Prompt],
    prompt: ScopePrompt = None,
    *,
    layers: Indices = None,
    into: Model | None = None,
    mapping: StateMap | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Whether each layer's state, at a random position of each text, reads as the next token.

    It is read through `prompt`, such as `ma.Scope.token_identity()`, or with none by the lens. A
    row has `text`, `layer`, `precision` (1 if the reading is the model's own top token) and
    `surprisal` (-log of the model's probability of the reading). Across models, texts are compared.
    """
    examples, chosen, reading = as_examples(model, texts), layers_of(model, layers), into or model
    positions = [align(example, example, 1, seed)[0] for example in examples]
    if not all(positions):
        raise MechattrError(f"Text {positions.index([])} is too short: it needs two tokens.")
    last = reading.hooked.cfg.n_layers - 1
    ends = [last if prompt is None else matching_layer(model, reading, layer) for layer in chosen]
    recorded = states_at(model, examples, positions, chosen)
    patches = [
        Patch(end, mapped(mapping, state, layer, end, reading))
        for states in recorded
        for state, layer, end in zip(states, chosen, ends, strict=True)
    ]
    if prompt is None:
        ids = _by_lens(reading, torch.stack([patch.states for patch in patches]))
    else:
        ids = [one.targets[0] for one in Reader(reading, prompt, None, 1).read(patches)]
    processor, source_ids = model.processor, ids
    if reading.processor is not processor:
        source_ids = [
            prompts.continuation(processor, prompts.bare([0]), spell(reading, id_), "reading")[0]
            for id_ in ids
        ]
    by_text = torch.tensor(source_ids).view(len(examples), len(chosen))
    sweeps = (
        pending(Sweep(example, read=functools.partial(_top_and_surprisals, own), at=at))
        for example, own, at in zip(examples, by_text, positions, strict=True)
    )
    rows = []
    for text, found in enumerate(model.run_each(sweeps)):
        top, surprisals = int(found[0, 0]), found[0, 1:].tolist()
        readings = ids[text * len(chosen) : (text + 1) * len(chosen)]
        for layer, id_, surprisal in zip(chosen, readings, surprisals, strict=True):
            hit = id_ == top
            if reading.processor is not processor:
                hit = spell(reading, id_) == spell(model, top)
            rows.append((text, layer, int(hit), surprisal))
    return pd.DataFrame(rows, columns=["text", "layer", "precision", "surprisal"])


def _top_and_surprisals(
    ids: Int[Tensor, "layer"], logits: Float[Tensor, "1 1 vocab"]
) -> Float[Tensor, "1 layer+1"]:
    """The top token's id comes first. A text that waits then holds no more of its logits."""
    log_p = widen(logits[:, 0]).log_softmax(dim=1)
    return torch.cat([log_p.argmax(dim=1, keepdim=True).to(log_p), -log_p[:, ids]], dim=1)


def _by_lens(model: Model, states: torch.Tensor) -> list[int]:
    carrier, first = prompts.bare([0]), torch.tensor([0])
    ids: list[int] = []
    for attempt in slices(len(states), model.rows_at_once(1, 1), "states"):
        with attempt as rows:
            ids += model.unembed(carrier, states[rows], first).argmax(dim=-1).flatten().tolist()
    return ids
