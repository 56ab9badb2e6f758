"""The test by counterfactual: blank the words that an explanation names, and then others.

It is after ICE (arXiv 2603.18579), which compares the top tokens with random sets. Here they are
compared with the best other words that a search finds.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.readouts import of_tokens, reads_tokens
from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.sweeps import Pending, ready, together
from mechattr.core.units import Units, group, text_of, words
from mechattr.games.tokens import NEUTRAL, Removal, TokenGame, blank_token
from mechattr.metrics.base import SharedPasses, SharingMetric, by_word, mean, question_of
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.numbers import widen
from mechattr.support.settings import describe

# Chosen on one half of the known causes.
AMONG_THE_LARGEST, SLIGHT = 0.45, 0.4
"""Shares of the largest fall, above which a claim is confirmed and below which it is refuted."""
A_PART = 0.25
"""Of the fall of several words, for one of them to count."""
CLOSE_SCORE = 1 / 3
MOST_WORDS, MOST_TIED = 3, 6

PIECES, ROUNDS = 16, 3
"""A prompt of more than PIECES * (ROUNDS + 1) words is searched in that many passes."""
PARTNERS = 8

Reason = Literal[
    "confirmed",
    "refuted",
    "too close",
    "stated twice",
    "nothing matters",
    "needs no prompt",
    "no claim",
]


Words = tuple[int, ...]
"""Indices of the game's players."""

REAL_FALL = 0.4
"""In nats: the odds lose a third."""
REAL_KL = 0.1
REAL_SHARE = 0.1
"""Of a site's activation, or of any other number that has units of its own."""


class Effect(NamedTuple):
    words: Words
    fall: float


NO_EFFECT = Effect((), 0.0)


class Named(NamedTuple):
    """An explanation's top words, the highest first."""

    words: Words
    is_tied: bool = False


class Trial(NamedTuple):
    """The test of one word of the answer."""

    reason: Reason
    claim: Effect
    """The explanation's top words."""
    other: Effect
    """The other words that matter most or, if the claim is stated twice, its second statement."""
    share: float
    """The claim's fall as a share of the largest, from 0 to 1."""


class Blanking:
    """How far each word of an answer falls, against its rivals, when words before it are blanked.

    Each set of words is run once, for all the rows of any attribution with these units.
    """

    def __init__(self, game: TokenGame, rows: Units) -> None:
        self.game, self.rows, self.model = game, rows, game.model
        self.example = example = game.example
        self.runs = [game.units.runs[column] for column in game.columns]
        self.in_prompt = sum(first < example.n_prompt for first, _ in self.runs)
        self.prompt: Words = tuple(range(self.in_prompt))
        self._seen = self.game.seen
        self._measured: dict[Words, Float[Tensor, "row measure"]] = {}

    @classmethod
    def of(cls, shared: SharedPasses, attribution: Attribution, baseline: Removal) -> "Blanking":
        """The one that `shared` has for this question in these units, or else a new one."""
        model, pooled, example = shared.model, in_words(attribution), attribution.example
        check(model, example)
        known = shared.on(example)
        if reads_answer(example):
            example = example.reading("rivals")
        key = "blanking", pooled.rows, pooled.columns, baseline, question_of(example)
        if key not in known:
            # A later word of the answer may rest on an earlier one.
            is_seen = ~example.special & example.visible[-1]
            playing = pooled.columns.any(example.user_text if example.has_foil else is_seen)
            filler = blank_token(model) if baseline == NEUTRAL else baseline
            game = TokenGame.of(model, example, pooled.columns, playing, filler)
            known[key] = cls(game, pooled.rows)
        return known[key]

    def seen(self, row: int) -> int:
        """How many of the words come before the row."""
        return self._seen[self.rows.cuts[row]]

    def text(self, word: int) -> str:
        return text_of(self.example, self.runs[word])

    def falls(self, sets: Sequence[Words], row: int) -> list[float]:
        self.measure(sets)
        clean = self._measured[()][row]
        changes = (clean - self._measured[tuple(sorted(one))][row] for one in sets)
        return [_own_fall(*one.tolist()) if len(one) > 1 else float(one) for one in changes]

    def fall(self, blanked: Words, row: int) -> float:
        return self.falls([blanked], row)[0]

    def least_real(self, row: int) -> float:
        """A smaller fall is no evidence."""
        if reads_answer(self.example):
            return REAL_FALL
        if self.example.readout == "kl":
            return REAL_KL
        return max(REAL_SHARE * abs(self.value((), row)), 1e-6)

    def value(self, blanked: Words, row: int) -> float:
        """The row's log-odds, or whatever else the example reads."""
        self.measure([blanked])
        return float(self._measured[tuple(sorted(blanked))][row, -1])

    def measure(self, sets: Sequence[Words]) -> None:
        keys = dict.fromkeys([(), *(tuple(sorted(one)) for one in sets)])
        if not (new := [key for key in keys if key not in self._measured]):
            return
        kept = torch.ones(len(new), len(self.runs), dtype=torch.bool)
        for mask, key in zip(kept, new, strict=True):
            mask[list(key)] = False
        self._measured |= zip(new, self.model.run(self._plan(kept)), strict=True)

    def _plan(self, kept: Bool[Tensor, "set word"]) -> Pending[Tensor]:
        """An answer has the three measures of `_own_fall`, and any other readout itself alone."""
        if not reads_answer(self.example):
            return self.game.plan(kept).then(self._sums)
        if not self.example.whole_foil:
            return self.game.plan(kept, read=self._lead_and_odds).then(self._measures)
        # The foil is read in a sequence of its own.
        both = together([self.game.plan(kept), self.game.plan(kept, read=self._odds)])
        return both.then(lambda found: self._measures(torch.stack(found, dim=-1)))

    def _sums(self, values: Float[Tensor, "set target"]) -> Float[Tensor, "set row 1"]:
        sums = [values[:, first:stop].cpu().double().sum(dim=1) for first, stop in self.rows.runs]
        return torch.stack(sums, dim=1)[..., None]

    def _measures(self, found: Float[Tensor, "set target 2"]) -> Float[Tensor, "set row 3"]:
        example, runs = self.example, self.rows.runs
        leads, odds = found.cpu().unbind(dim=-1)
        leads, log_probs, rows = leads.double(), torch.nn.functional.logsigmoid(odds.double()), []
        for first, stop in runs:
            whole = log_probs[:, first:stop].sum(dim=1)
            if example.has_foil:
                lead = own_odds = leads[:, first:stop].sum(dim=1)
            else:  # A word's rivals are those of its first token.
                lead = leads[:, first] + whole - log_probs[:, first]
                own_odds = whole - torch.log(-torch.expm1(whole))
            rows.append(torch.stack([lead, whole, own_odds], dim=-1))
        return torch.stack(rows, dim=1)

    def _odds(self, logits: Float[Tensor, "set target vocab"]) -> Float[Tensor, "set target"]:
        return of_tokens(widen(logits), self.example.target_sets, "log_odds", self.example.head)

    def _lead_and_odds(
        self, logits: Float[Tensor, "set target vocab"]
    ) -> Float[Tensor, "set target 2"]:
        lead = self.example.read(logits, clean=self.game.clean)
        return torch.stack([lead, self._odds(logits)], dim=-1)


@dataclass(frozen=True, kw_only=True)
class Necessity(SharingMetric):
    """How much the explanation's top words matter, beside the other words that matter most.

    It is the test behind `ma.explain`'s verdict. Words are replaced by `baseline`, or deleted, and
    the answer is read against its rivals. The score is their fall as a share of the largest: 1 if
    no other words matter more, and 0 if these do nothing. Occlusion passes by construction.
    """

    baseline: Removal = NEUTRAL

    def prepare(
        self, shared: SharedPasses, attribution: Attribution
    ) -> tuple[Blanking, list[Trial]]:
        """Each round of the search depends on the last, so none of its passes can wait."""
        blanking = Blanking.of(shared, attribution, self.baseline)
        rows = range(len(blanking.rows))
        named = [_named(blanking, attribution, row) for row in rows]
        # What is sure to be needed goes into one batch.
        first_round = _pieces(blanking.prompt, _is_short(blanking))
        answer = [(word,) for word in range(blanking.in_prompt, blanking.seen(rows[-1]))]
        blanking.measure([*first_round, *answer, blanking.prompt, *(one.words for one in named)])
        return blanking, list(map(functools.partial(_trial, blanking), rows, named))

    def plan(self, model: Model, attribution: Attribution, prepared: Any) -> Pending[Score]:
        blanking, found = prepared
        steps = {
            target: trial.share
            for trial, run in zip(found, blanking.rows.runs, strict=True)
            for target in range(*run)
        }
        score = Score(
            metric=describe(self),
            method=attribution.method,
            value=mean(steps.values()),
            steps=steps,
            details={
                "reasons": [trial.reason for trial in found],
                "fall": mean(trial.claim.fall for trial in found),
            },
            subject=Subject(attribution.origin, attribution.example),
        )
        return ready(score)


def _trial(blanking: Blanking, row: int, named: Named) -> Trial:
    real, claim = blanking.least_real(row), _claim(blanking, row, named)
    singles = _search(blanking, row)
    others = [one for one in singles if not set(one.words) & set(claim.words)]
    other = _best([*others, *_runs_around(blanking, row, others[:1], len(claim.words), claim)])
    share = max(claim.fall, 0) / max(claim.fall, other.fall, real)
    if claim.fall >= real and share >= AMONG_THE_LARGEST:
        return Trial("confirmed", claim, other, share)
    if not _needs_prompt(blanking, row, singles):
        return Trial("needs no prompt", claim, other, share)
    if not claim.words:
        return Trial("no claim", claim, other, share)

    # A name may spare any one of its words, so the leading words are tried with a neighbour.
    leading = others[: 1 if other.fall >= real else PARTNERS]
    pair = _best(_runs_around(blanking, row, leading, 2, claim))
    if pair.fall > (1 + A_PART) * other.fall:
        other = pair
    if other.fall >= real and claim.fall >= SLIGHT * other.fall:
        return Trial("too close", claim, other, share)
    twin = _second_statement(blanking, row, claim, others, other.fall)
    if twin.words:
        return Trial("stated twice", claim, twin, share)
    return Trial("refuted" if other.fall >= real else "nothing matters", claim, other, share)


def _needs_prompt(blanking: Blanking, row: int, singles: Sequence[Effect]) -> bool:
    """A comma is about as likely after a blank prompt, and none of its words matters much."""
    real = blanking.least_real(row)
    without_any = blanking.value((), row) - blanking.value(blanking.prompt, row)
    of_prompt = (one.fall for one in singles if one.words[0] < blanking.in_prompt)
    return without_any >= 4 * real or max(of_prompt, default=0) >= 2 * real


def _named(blanking: Blanking, attribution: Attribution, row: int) -> Named:
    """The highest scored, and a few whose scores are close to it. Equal scores name no word."""
    example, (first, stop) = attribution.example, blanking.rows.runs[row]
    summed = attribution.scores[attribution.rows.owners[first:stop].unique()].sum(dim=0)
    on_text = summed[attribution.columns.any(~example.special & example.visible[first])]
    if len(on_text) > 1 and on_text.min() == on_text.max():
        return Named(())
    units, seen = blanking.game.units, blanking.game.columns[: blanking.seen(row)]
    owners = units.owners[list(attribution.columns.cuts[:-1])]
    sums = summed.new_zeros(len(units)).index_add(0, owners, summed)
    scores, means = sums[seen].tolist(), (sums / owners.bincount())[seen].tolist()
    order = sorted((w for w, score in enumerate(scores) if score > 0), key=lambda w: -scores[w])
    # One score on every token of a span does not put its longest word first.
    tied = [word for word in order if math.isclose(means[word], means[order[0]], rel_tol=1e-6)]
    if len(tied) > 1:
        return Named(tuple(tied[:MOST_TIED]), is_tied=True)
    close = (word for word in order[:MOST_WORDS] if scores[word] >= CLOSE_SCORE * scores[order[0]])
    return Named(tuple(close))


def _claim(blanking: Blanking, row: int, named: Named) -> Effect:
    """The most of the top words that each have a part in their fall, or else the first alone.

    So a wrong top word does not pass by its company. Tied words may also stand as a whole.
    """
    top = named.words
    if not top:
        return NO_EFFECT
    alone = _ranked(blanking, row, [(word,) for word in (top if named.is_tied else top[:1])])[0]
    for count in [len(top)] if named.is_tied else range(len(top), 1, -1):
        together = Effect(top[:count], blanking.fall(top[:count], row))
        if together.fall >= (1 - A_PART) * alone.fall and (
            named.is_tied or _each_has_a_part(blanking, row, together)
        ):
            return together
    return alone


def _each_has_a_part(blanking: Blanking, row: int, together: Effect) -> bool:
    """Alone, or added to the rest."""
    part = max(blanking.least_real(row), A_PART * together.fall)
    return together.fall >= part and all(
        blanking.fall((word,), row) >= part
        or together.fall - blanking.fall(tuple(set(together.words) - {word}), row) >= part
        for word in together.words
    )


def _search(blanking: Blanking, row: int) -> list[Effect]:
    """Single words, the largest fall first. A long prompt is narrowed down by blanking pieces."""
    left, is_short = list(blanking.prompt), _is_short(blanking)
    for rounds_left in () if is_short else range(ROUNDS, 0, -1):
        shrink = (PIECES / len(left)) ** (1 / rounds_left)
        kept = _ranked(blanking, row, _pieces(left))[: max(1, int(PIECES * shrink))]
        left = sorted(word for piece in kept for word in piece.words)
    answer = [(word,) for word in range(blanking.in_prompt, blanking.seen(row))]
    return _ranked(blanking, row, [*_pieces(left, is_short), *answer])


def _second_statement(
    blanking: Blanking, row: int, claim: Effect, others: Sequence[Effect], largest: float
) -> Effect:
    """Words that can be spared, and without which the claim's words do matter."""
    real = blanking.least_real(row)
    named = {blanking.text(word).strip().casefold() for word in claim.words}
    copies = tuple(
        word
        for word in range(blanking.seen(row))
        if word not in claim.words and blanking.text(word).strip().casefold() in named
    )
    # Among several partners, one will seem to count by chance. So more is asked of them.
    spared = [one.words for one in others if one.fall < max(real, SLIGHT * largest)][:PARTNERS]
    needed = dict.fromkeys(spared, max(2 * real, AMONG_THE_LARGEST * largest))
    if copies:
        needed[copies] = max(real, A_PART * largest)
    blanking.measure([*needed, *((*claim.words, *partner) for partner in needed)])
    added = (
        Effect(one, blanking.fall((*claim.words, *one), row) - max(blanking.fall(one, row), 0))
        for one in needed
    )
    return _best([one for one in added if one.fall >= needed[one.words]])


def _runs_around(
    blanking: Blanking, row: int, centres: Sequence[Effect], size: int, claim: Effect
) -> list[Effect]:
    """Of so many neighbouring words, none of them the claim's."""
    starts = {
        start for one in centres for start in range(one.words[0] - size + 1, one.words[0] + 1)
    }
    runs = [tuple(range(start, start + size)) for start in sorted(starts)]
    allowed = set(range(blanking.seen(row))) - set(claim.words)
    return _ranked(blanking, row, [run for run in runs if allowed.issuperset(run)])


def _is_short(blanking: Blanking) -> bool:
    return blanking.in_prompt <= PIECES * (ROUNDS + 1)


def _pieces(words: Sequence[int], each_alone: bool = False) -> list[Words]:
    count = len(words) if each_alone else min(PIECES, len(words))
    cuts = [len(words) * index // max(count, 1) for index in range(count + 1)]
    return [tuple(words[start:stop]) for start, stop in itertools.pairwise(cuts)]


def _ranked(blanking: Blanking, row: int, sets: Sequence[Words]) -> list[Effect]:
    effects = map(Effect, sets, blanking.falls(sets, row))
    return sorted(effects, key=lambda one: -one.fall)


def _best(effects: Sequence[Effect]) -> Effect:
    return max([NO_EFFECT, *effects], key=lambda one: one.fall)


def in_words(attribution: Attribution) -> Attribution:
    """Both axes in words, unless they are coarser. A contrast is one question, and so one row."""
    example, rows = attribution.example, attribution.rows
    if example.has_foil:
        rows = Units(("".join(example.row_labels),), (0, len(example.targets)))
    elif example.readout_site is None:
        whole_words = attribution.rows_of(group(example, words))
        if set(whole_words.cuts) <= set(rows.cuts):
            rows = whole_words
    return attribution.pooled(by_word(attribution).columns, rows)


def reads_answer(example: Example) -> bool:
    """Whether what is explained is an answer that has a probability."""
    return reads_tokens(example.readout) and example.head != "value"


def _own_fall(lead: float, log_prob: float, log_odds: float) -> float:
    """From the falls in an answer's lead over its rivals, its log-probability and its log-odds.

    A broken sentence takes the rivals down too. So the lead's fall is weighted by its share of the
    answer's whole fall. It is no evidence either if the answer's own odds stay.
    """
    if 0 < lead < log_prob:
        lead *= lead / log_prob
    return min(lead, log_odds)
