"""What the metrics of long outputs share: one score for each sentence of the prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.rows import CUT_OFF, Rows, chosen_rows
from mechattr.core.score import Score
from mechattr.core.sweeps import Pending, ready
from mechattr.core.units import Units, group, output_units, sentences
from mechattr.games.baselines import NEUTRAL, Removal
from mechattr.games.likelihood import likelihood, source_units
from mechattr.metrics.common import (
    SharedPasses,
    SharingMetric,
    question_of,
    ranks,
    require_attribution,
)
from mechattr.metrics.following import FOLLOW, Follow, follows_readout, target_alone, unfollowed
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.seeds import stream
from mechattr.support.settings import Settings


@dataclass(frozen=True)
class Sources:
    attribution: Attribution
    rows: list[int]
    playing: Bool[Tensor, "unit"]

    @property
    def scores(self) -> Float[Tensor, "source"]:
        return self.attribution.scores.double()[self.rows].sum(dim=0)[self.playing]

    @property
    def targets(self) -> Bool[Tensor, "target"]:
        return torch.isin(self.attribution.rows.owners, torch.tensor(self.rows))

    @property
    def ranks(self) -> Tensor:
        return ranks(self.scores, stream("ties", self.attribution.example.tokens.tolist()))


@dataclass(frozen=True, kw_only=True)
class SourceMetric(Settings):
    """Scores are summed into sentences, and over the sentences `of`: by default the answer.

    Units that do not fit inside sentences, such as named spans, stay as they are, and so do all
    with `pool=False`. Only those in `context` count, as in `ContextCite`.
    """

    of: Rows = None
    context: str | None = None
    pool: bool = True

    def sources(self, attribution: Attribution) -> Sources:
        require_attribution(attribution)
        example = attribution.example
        if self.pool:
            units = group(example, sentences)
            attribution = attribution.pooled(
                _coarser(attribution.columns, units),
                _coarser(attribution.rows, output_units(example, units)),
            )
        playing = source_units(example, attribution.columns, self.context)
        return Sources(attribution, chosen_rows(attribution, self.of), playing)

    def doubts(self, sources: Sources) -> tuple[str, ...]:
        attribution = sources.attribution
        # With one sentence there is no chain, and that sentence is all there is to judge.
        if self.of is None and attribution.example.cut_off and len(attribution.rows) > 1:
            return (CUT_OFF,)
        return ()


@dataclass(frozen=True, kw_only=True)
class RemovalMetric(SourceMetric, SharingMetric):
    """It removes sentences. In `ma.evaluate` and in a run, no mask of an example is run twice.

    With a foil, KL or a function, or with `follow="readout"`, the example's readout, less its
    foil's, takes the log-probability's place.
    """

    follow: Follow = FOLLOW
    baseline: Removal = NEUTRAL

    def doubts(self, sources: Sources) -> tuple[str, ...]:
        return (*super().doubts(sources), *unfollowed(self.follow, sources.attribution.example))

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        raise NotImplementedError

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        """From the log-probabilities under the masks of `kept`."""
        raise NotImplementedError

    def prepare(self, shared: SharedPasses, attribution: Attribution) -> tuple[Sources, Tensor]:
        sources, example = self.sources(attribution), attribution.example
        units, playing, masks = sources.attribution.columns, sources.playing, self.kept(sources)
        example.require_runnable()
        known = shared.on(example)
        if not follows_readout(self.follow, example):
            example = target_alone(example, "log_prob")
        key = "masks", units.cuts, tuple(playing.tolist()), self.baseline, question_of(example)
        if key not in known:
            check(shared.model, example)
            known[key] = likelihood(shared.model, example, units, playing, self.baseline)
        return sources, known[key](masks)

    def plan(self, model: Model, attribution: Attribution, prepared: Any) -> Pending[Score]:
        return ready(self.summary(model, *prepared))


def _coarser(own: Units, usual: Units) -> Units:
    return usual if set(usual.cuts) <= set(own.cuts) else own
