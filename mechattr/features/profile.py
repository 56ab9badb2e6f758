"""What switches a neuron, a direction or a feature on, and what it then promotes."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import overload

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.results import UNKNOWN, Drawn, Subject
from mechattr.core.site import Site, as_sites
from mechattr.features.direction import is_ordinary
from mechattr.lenses.lens import one_feature, promotion, writes_to_the_stream
from mechattr.lenses.states import spell
from mechattr.runtime.checks import check_site, require_model, require_own
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite, widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt

_TOKENS_AT_ONCE = 2**14
"""Enough to sort into full batches."""


@dataclass(frozen=True)
class Hit:
    """The text with this `number`, the site's value at each of its tokens, and where it peaks."""

    number: int
    example: Example
    values: Float[Tensor, "pos"]
    counted: Bool[Tensor, "pos"]
    position: int

    @property
    def value(self) -> float:
        return float(self.values[self.position])

    @property
    def token(self) -> str:
        return self.example.labels[self.position]


@dataclass(frozen=True, repr=False)
class Profile(Drawn):
    """`ma.viz.feature` draws it.

    `strongest` and `weakest` are the texts with the highest and the lowest values. A dictionary's
    feature has only those in which it is active. `promoted` and `suppressed` are (token, logit)
    pairs, by the logit lens of what it writes. `mean` and `share_active` (above 0) are over
    `tokens` positions: all but each text's first, and its special tokens.
    """

    site: Site
    strongest: tuple[Hit, ...]
    weakest: tuple[Hit, ...]
    promoted: tuple[tuple[str, float], ...]
    suppressed: tuple[tuple[str, float], ...]
    mean: float
    share_active: float
    tokens: int
    model: str | None
    subject: Subject = UNKNOWN
    _view = "feature"

    def __repr__(self) -> str:
        peaks = [hit.token for hit in self.strongest]
        promoted = [token for token, _ in self.promoted]
        return f"Profile({self.site.label}, strongest at {peaks}, promotes {promoted})"

    def frame(self) -> pd.DataFrame:
        """A row for each of the strongest and the weakest texts."""
        rows = [
            (end, hit.number, hit.example.text, hit.position, hit.token, hit.value)
            for end in ("strongest", "weakest")
            for hit in getattr(self, end)
        ]
        return pd.DataFrame(rows, columns=["end", "number", "text", "pos", "token", "value"])


@overload
def profile(model: Model, texts: Iterable[Prompt], site: Site, *, k: int = ...) -> Profile: ...
@overload
def profile(
    model: Model, texts: Iterable[Prompt], site: Sequence[Site], *, k: int = ...
) -> list[Profile]: ...
def profile(
    model: Model, texts: Iterable[Prompt], site: Site | Sequence[Site], *, k: int = 10
) -> Profile | list[Profile]:
    """Scan texts for the `k` in which a neuron, a direction or a feature is strongest.

    `texts` may be a generator of any length: only the best are kept. One that is longer than the
    context is read in pieces. A list of sites, such as `grid.top(5)`, shares one scan and gives a
    list. Every position is read, whatever positions a site names.
    """
    require_model(model)
    if k < 1 or isinstance(texts, str | dict) or not isinstance(texts, Iterable):
        raise MechattrError("Give a list of texts, and a `k` of at least 1.")
    sites = [one_feature(model, one).narrowed(positions=None) for one in as_sites(site)]
    tallies = [_Tally(one, k) for one in sites]
    for window in _windows(model, progress("texts", texts)):
        examples = [example for _, example in window]
        for one in sites:
            check_site(model, examples, one)
        for index, values in _values(model, examples, sites):
            counted = is_ordinary(model, examples[index])
            for tally, own in zip(tallies, values.T, strict=True):
                tally.add(*window[index], own, counted)
    if not tallies[0].tokens:
        raise MechattrError("There is nothing to scan. Give texts of two tokens or more.")
    found = [tally.profile(model) for tally in tallies]
    return found[0] if isinstance(site, Site) else found


def _windows(model: Model, texts: Iterable[Prompt]) -> Iterator[list[tuple[int, Example]]]:
    window, tokens = [], 0
    for number, text in enumerate(texts):
        try:
            for example in _pieces(model, text):
                window.append((number, example))
                tokens += len(example.tokens)
        except MechattrError as error:
            raise MechattrError(f"Text {number}: {error}") from error
        if tokens >= _TOKENS_AT_ONCE:
            yield window
            window, tokens = [], 0
    if window:
        yield window


def _pieces(model: Model, text: Prompt) -> list[Example]:
    if isinstance(text, Example):
        require_own(model, text)
        return [text]
    return prompts.in_pieces(model.processor, text)


def _values(
    model: Model, examples: Sequence[Example], sites: Sequence[Site]
) -> Iterator[tuple[int, Float[Tensor, "pos site"]]]:
    """Sites that differ only in their feature are read together."""
    layout, alike = model.layout, collections.defaultdict(list)
    for column, site in enumerate(sites):
        alike[site.narrowed(features=None)].append(column)

    def of_batch(batch: list[Example]) -> list[Tensor]:
        recorded = model.record(batch, sites)
        values = torch.zeros(*next(iter(recorded.values())).shape[:2], len(sites))
        for whole, columns in alike.items():
            wanted = [sites[column].feature_indices(layout)[0] for column in columns]
            features, order = torch.tensor(wanted).unique(return_inverse=True)
            (name,) = whole.names(layout).values()
            with torch.no_grad():
                found = whole.narrowed(features=features).values(recorded[name]).flatten(2)
            values[..., columns] = finite(widen(found)).cpu().float()[..., order]
        lengths = map(model.processor.input_length, batch)
        return [own[:length] for own, length in zip(values, lengths, strict=True)]

    for attempt in model.batches(examples, "kept"):
        with attempt as rows:
            yield from zip(rows, of_batch([examples[row] for row in rows]), strict=True)


class _Best:
    """The `k` texts with the highest values, or with a `sign` of -1 the lowest."""

    def __init__(self, k: int, sign: int, floor: float) -> None:
        self.k, self.sign, self.floor = k, sign, floor
        self.hits: list[Hit] = []

    def add(self, number: int, example: Example, values: Tensor, counted: Tensor) -> None:
        peak, position = (self.sign * values).masked_fill(~counted, -math.inf).max(dim=0)
        is_full = len(self.hits) == self.k
        if peak <= self.floor or (is_full and peak < self.sign * self.hits[-1].value):
            return
        self.hits.append(Hit(number, example, values.clone(), counted, int(position)))
        self.hits.sort(key=lambda hit: (-self.sign * hit.value, hit.number))
        del self.hits[self.k :]


class _Tally:
    def __init__(self, site: Site, k: int) -> None:
        self.site, self.k, self.tokens, self.active, self.total = site, k, 0, 0, 0.0
        floor = 0.0 if site.is_sparse else -math.inf
        self.strongest, self.weakest = _Best(k, 1, floor), _Best(k, -1, floor)

    def add(self, number: int, example: Example, values: Tensor, counted: Tensor) -> None:
        own = values[counted]
        self.tokens += len(own)
        self.active += int((own > 0).sum())
        self.total += float(own.sum())
        self.strongest.add(number, example, values, counted)
        self.weakest.add(number, example, values, counted)

    def profile(self, model: Model) -> Profile:
        has_tokens = writes_to_the_stream(self.site) and model.processor.continues_the_prompt
        logits = promotion(model, self.site) if has_tokens else torch.zeros(0)

        def end(highest: bool) -> tuple[tuple[str, float], ...]:
            ids = logits.topk(min(self.k, len(logits)), largest=highest).indices.tolist()
            return tuple((spell(model, id_), float(logits[id_])) for id_ in ids)

        return Profile(
            site=self.site,
            strongest=tuple(self.strongest.hits),
            weakest=tuple(self.weakest.hits),
            promoted=end(highest=True),
            suppressed=end(highest=False),
            mean=self.total / self.tokens,
            share_active=self.active / self.tokens,
            tokens=self.tokens,
            model=model.origin()["name"],
            subject=Subject(model.origin()),
        )
