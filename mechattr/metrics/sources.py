"""What the metrics of long outputs share: one score for each sentence of the prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.attribution import Attribution
from mechattr.core.checks import check
from mechattr.core.model import Model
from mechattr.core.rows import CUT_OFF, Rows, chosen_rows
from mechattr.core.units import Units, group, output_units, sentences
from mechattr.games.likelihood import Likelihood, source_units
from mechattr.metrics.common import require_attribution
from mechattr.metrics.following import Follow, target_alone, unfollowed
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
        """0 for the highest score. Ties go to the earlier sentence."""
        return self.scores.argsort(descending=True, stable=True).argsort()


@dataclass(frozen=True, kw_only=True)
class SourceMetric(Settings):
    """Scores are summed into sentences, and over the sentences `of`: by default the answer.

    Units that do not fit inside sentences, such as named spans, stay as they are, and so do all
    with `pool=False`. Only those in `context` count, as in `ContextCite`.
    """

    of: Rows = None
    context: str | None = None
    pool: bool = True

    def sources(self, attribution: Any) -> Sources:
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
class RemovalMetric(SourceMetric):
    """It removes sentences. `held` lets the metrics and methods on one example share passes.

    `follow="readout"` puts the example's readout, less its foil's, in the log-probability's place.
    """

    follow: Follow = None

    def removal(self, model: Model) -> Any:
        raise NotImplementedError

    def doubts(self, sources: Sources) -> tuple[str, ...]:
        return (*super().doubts(sources), *unfollowed(self.follow, sources.attribution.example))

    def likelihood(self, model: Model, sources: Sources, held: dict | None) -> Likelihood:
        example, units = sources.attribution.example, sources.attribution.columns
        held, baseline = {} if held is None else held, self.removal(model)
        example.require_runnable()
        if self.follow != "readout":
            example = target_alone(example, "log_prob")
        question = example.readout, tuple(example.target_sets), tuple(example.foil_sets)
        key = units.cuts, tuple(sources.playing.tolist()), baseline, question
        if key not in held:
            check(model, example)
            held[key] = Likelihood(model, example, units, sources.playing, baseline)
        return held[key]


def _coarser(own: Units, usual: Units) -> Units:
    return usual if set(usual.cuts) <= set(own.cuts) else own
