"""The metrics of long outputs, which take one score for each sentence of the prompt.

RISE (arXiv 1806.07421), MAS and Coverage are in the forms of Walker and Ewetz (arXiv 2512.15663).
The top-k drop and LDS are ContextCite's (arXiv 2409.00729), and follow the explained sentences.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
import scipy  # It loads `stats` on first use.
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechattr.core.results import CUT_OFF, Attribution, Rows, Score, Subject, chosen_targets
from mechattr.core.sweeps import Pending, ready
from mechattr.core.units import Units, group, output_units, sentences
from mechattr.games.tokens import NEUTRAL, Removal, likelihood, source_units
from mechattr.metrics.base import (
    FOLLOW,
    Follow,
    SharedPasses,
    SharingMetric,
    follows_readout,
    ignored_question,
    question_of,
    ranks,
    removal_masks,
    require_attribution,
    target_alone,
)
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.numbers import require_few_masks, stream
from mechattr.support.settings import Count, Settings, describe


@dataclass(frozen=True)
class Sources:
    attribution: Attribution
    playing: Bool[Tensor, "unit"]
    targets: Bool[Tensor, "target"]
    scores: Float[Tensor, "source"]

    @property
    def ranks(self) -> Tensor:
        return ranks(self.scores, stream("ties", self.attribution.example.tokens.tolist()))


@dataclass(frozen=True, kw_only=True)
class SourceMetric(Settings):
    """Scores are summed into sentences, and over `of`: by default the answer's last sentence.

    Units that do not fit inside sentences, such as named spans, stay as they are, and so do all
    with `pool=False`. Only those in `context` count, as in `ContextCite`.
    """

    of: Rows = None
    context: str | None = None
    pool: bool = True

    def sources(self, attribution: Attribution) -> Sources:
        require_attribution(attribution)
        example, columns, rows = attribution.example, attribution.columns, attribution.rows
        if self.pool:
            units = group(example, sentences)
            columns, rows = _coarser(columns, units), _coarser(rows, output_units(example, units))
        pooled, playing = (
            attribution.pooled(columns, rows),
            source_units(example, columns, self.context),
        )
        targets = chosen_targets(pooled, self.of)
        # A phrase has scores of its own, unless the method's rows are coarser.
        fine = attribution.pooled(columns, attribution.rows)
        scores = fine.scores.double()[fine.rows.any(targets)].sum(dim=0)
        return Sources(pooled, playing, targets, scores[playing])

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
        return (
            *super().doubts(sources),
            *ignored_question(self.follow, sources.attribution.example),
        )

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


def response(log_probs: Float[Tensor, "point"]) -> Float[Tensor, "point"]:
    """From 1 with every sentence to 0 with none, never rising."""
    scaled = (log_probs - log_probs[-1]) / (log_probs[0] - log_probs[-1])
    return scaled.clamp(0, 1).cummin(dim=0).values


def penalised(r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]) -> Float[Tensor, "point"]:
    """The response, plus its distance from the share of the positive score that remains."""
    removed = torch.nn.functional.pad(ranked.relu().cumsum(dim=0), (1, 0))
    return r + (r - (1 - removed / removed[-1])).abs()


def area(curve: Float[Tensor, "point"]) -> float:
    return float(torch.trapezoid(curve)) / (len(curve) - 1)


@dataclass(frozen=True, kw_only=True)
class RISE(RemovalMetric):
    """The area under the output's scaled log-probability as sentences are overwritten, top first.

    Lower is better. `scored="explained"` follows only the sentences `of`; the reasoning before them
    stays, and hides most of the prompt's effect.
    """

    scored: Literal["output", "explained"] = "output"

    @classmethod
    def published(cls) -> Self:
        """Sentences are overwritten with EOS, as in arXiv 2512.15663."""
        return cls(baseline="eos")

    def curve(
        self, r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]
    ) -> tuple[Float[Tensor, "point"] | None, dict[str, float]]:
        return r, {}

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        return removal_masks(sources.ranks, torch.arange(len(sources.scores) + 1))

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        attribution, n = sources.attribution, len(sources.scores)
        totals = (found if self.scored == "output" else found[:, sources.targets]).sum(dim=1)
        flags = ["one sentence has only one order"] if n == 1 else []
        if totals[0] > totals[-1]:
            curve, details = self.curve(response(totals), sources.scores[sources.ranks.argsort()])
            if curve is None:
                flags.append("no score is positive")
        else:
            curve, details = None, {}
            flags.append("the output is no less likely without the prompt")
        return Score(
            metric=describe(self),
            method=attribution.method,
            subject=Subject(model.origin(), attribution.example),
            value=math.nan if curve is None else area(curve),
            higher_is_better=False,
            undefined=int(curve is None),
            grid=None if curve is None else torch.linspace(0, 1, n + 1, dtype=torch.float64),
            curve=curve,
            details={"drop": float(totals[0] - totals[-1]), **details},
            flags=(*flags, *self.doubts(sources)),
        )


class MAS(RISE):
    """As `RISE`, with a penalty where the scores' sizes do not match the drops. Lower is better.

    `details["unclipped"]` is the area before the curve is clipped to [0, 1].
    """

    def curve(
        self, r: Float[Tensor, "point"], ranked: Float[Tensor, "source"]
    ) -> tuple[Float[Tensor, "point"] | None, dict[str, float]]:
        if ranked[0] <= 0:
            return None, {}
        # It runs from 1 to 0, so the rescaling in the authors' code would change nothing.
        curve = penalised(r, ranked)
        return curve.clamp(0, 1), {"unclipped": area(curve)}


@dataclass(frozen=True, kw_only=True)
class CitationMetric(RemovalMetric):
    baseline: Removal = "delete"


@dataclass(frozen=True, kw_only=True)
class TopKDrop(CitationMetric):
    """The drop in log-probability without the top k sentences, averaged over `k`. Higher is better.

    `details["drops"]` has one for each k.
    """

    k: Count | Annotated[tuple[Count, ...], pydantic.Field(min_length=1)] = (1, 3, 5)

    @property
    def counts(self) -> list[int]:
        return [self.k] if isinstance(self.k, int) else list(self.k)

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        return removal_masks(sources.ranks, torch.tensor([0, *self.counts]))

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        totals = found[:, sources.targets].sum(dim=1)
        drops, n = totals[0] - totals[1:], len(sources.scores)
        flags = [f"a k of {n} or more removes every sentence"] if max(self.counts) >= n else []
        return Score(
            metric=describe(self),
            method=sources.attribution.method,
            value=float(drops.mean()),
            details={"drops": drops.tolist()},
            flags=(*flags, *self.doubts(sources)),
        )


@dataclass(frozen=True, kw_only=True)
class LDS(CitationMetric):
    """The linear datamodeling score: how well the kept sentences' scores rank random `masks`.

    It is a Spearman correlation with the log-probability, on other masks than any method was fitted
    on. Higher is better.
    """

    masks: Annotated[int, pydantic.Field(ge=3)] = 100
    seed: int = 0

    def kept(self, sources: Sources) -> Bool[Tensor, "mask source"]:
        require_few_masks(self.masks, len(sources.attribution.example.tokens), "masks")
        return torch.rand(self.masks, len(sources.scores), generator=stream("lds", self.seed)) < 0.5

    def summary(self, model: Model, sources: Sources, found: Float[Tensor, "mask target"]) -> Score:
        true, summed = found[:, sources.targets].sum(dim=1), self.kept(sources) * sources.scores
        sides = [true.numpy(), summed.sum(dim=1).numpy()]
        constant = any(side.max() == side.min() for side in sides)
        flags = ["the scores or the log-probabilities are constant"] if constant else []
        return Score(
            metric=describe(self),
            method=sources.attribution.method,
            value=math.nan if constant else float(scipy.stats.spearmanr(*sides).statistic),
            undefined=int(constant),
            flags=(*flags, *self.doubts(sources)),
        )


@dataclass(frozen=True, kw_only=True)
class Coverage(SourceMetric):
    """The fraction of the gold sentences that get about an even share of the absolute score.

    With E = 1 / their number, a share must be strictly between E / 2 and 3E / 2. `form` may ask
    only for more than E / 2 ("half") or than E ("whole"). Shares are of the prompt's scores, or
    with `output=True` of those on earlier output too. Higher is better.
    """

    form: Literal["two-sided", "half", "whole"] = "two-sided"
    output: bool = False

    def __call__(self, model: Model, attribution: Attribution) -> Score:
        sources = self.sources(attribution)
        pooled, example = sources.attribution, attribution.example
        gold, mass = pooled.columns.any(example.is_gold)[sources.playing], sources.scores.abs()
        total = mass.sum()
        if self.output:
            starts = torch.tensor(pooled.columns.cuts[:-1]) - example.n_prompt
            rows = pooled.rows.any(sources.targets).nonzero()[:, 0]
            earlier = (starts >= 0) & (starts < torch.tensor(pooled.rows.cuts)[rows, None])
            total = total + (pooled.scores[rows] * earlier).sum(dim=0).abs().sum()
        faults = {"the example has no gold sentence": not gold.any(), "all scores are 0": not total}
        flags = tuple(fault for fault, found in faults.items() if found)
        low, high = {"two-sided": (0.5, 1.5), "half": (0.5, math.inf), "whole": (1, math.inf)}[
            self.form
        ]
        even = mass[gold] * gold.sum() / total
        return Score(
            metric=describe(self),
            method=attribution.method,
            value=math.nan if flags else float(((low < even) & (even < high)).double().mean()),
            undefined=int(bool(flags)),
            flags=(*flags, *self.doubts(sources)),
        )
