"""How far each word of an answer falls, against its rivals, when words before it are blanked."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.example import Example
from mechattr.core.readouts import of_tokens, reads_tokens
from mechattr.core.units import Units, group, text_of, words
from mechattr.games.baselines import NEUTRAL, Removal, blank_token
from mechattr.games.tokens import TokenGame
from mechattr.metrics.common import SharedPasses, by_word, question_of
from mechattr.runtime.checks import check
from mechattr.support.numerics import widen

Words = tuple[int, ...]
"""Indices of the game's players."""

REAL_FALL = 0.4
"""In nats: the odds lose a third."""
REAL_KL = 0.1
REAL_SHARE = 0.1
"""Of a site's activation, or of any other number that has units of its own."""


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


class Blanking:
    """Each set of words is run once, for all the rows of any attribution with these units."""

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
        self._measured |= zip(new, self._by_row(kept), strict=True)

    def _by_row(self, kept: Bool[Tensor, "set word"]) -> Float[Tensor, "set row measure"]:
        """An answer has the three measures of `_own_fall`, and any other readout itself alone."""
        example, runs = self.example, self.rows.runs
        if not reads_answer(example):
            values = self.game.values(kept).double()
            return torch.stack([values[:, a:b].sum(dim=1, keepdim=True) for a, b in runs], dim=1)
        if example.whole_foil:  # It is read in a sequence of its own.
            leads, odds = self.game.values(kept), self.game.values(kept, read=self._odds)
        else:
            both = self.model.run(self.game.plan(kept, read=self._lead_and_odds))
            leads, odds = both.cpu().unbind(dim=-1)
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


def _own_fall(lead: float, log_prob: float, log_odds: float) -> float:
    """From the falls in an answer's lead over its rivals, its log-probability and its log-odds.

    A broken sentence takes the rivals down too. So the lead's fall is weighted by its share of the
    answer's whole fall. It is no evidence either if the answer's own odds stay.
    """
    if 0 < lead < log_prob:
        lead *= lead / log_prob
    return min(lead, log_odds)
