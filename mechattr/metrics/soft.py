"""Soft-NC/NS (Zhao and Aletras, arXiv 2305.10496) and π-Soft-NC/NS (arXiv 2601.03089).

Each element of a token's embedding is dropped at random, with a probability set by its score. D is
the mean distance from the clean prediction, and D0 the distance with the whole text zeroed:

    NS = max(0, D0 - D) / D0    keeping an element with probability s
    NC = D / D0                 keeping it with probability 1 - s

Higher is better for both. Only the user's text is perturbed.
"""

import functools
import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.edits import Intervention, as_intervention
from mechattr.core.example import Example
from mechattr.core.readouts import as_rivals
from mechattr.core.results import Attribution, Score, Subject
from mechattr.core.sweeps import (
    ALL,
    Pending,
    Sweep,
    contrast,
    pending,
    readout_of,
    readouts,
    together,
    whole_logits,
)
from mechattr.interventions.edits import Routing, dynamic, fill_tokens, replace_embeddings
from mechattr.metrics.base import (
    FOLLOW,
    Follow,
    SharedPasses,
    SharingMetric,
    follows_readout,
    ignored_question,
    is_plain_number,
    mean,
    require_attribution,
    target_alone,
)
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import require_few_masks, stream, widen
from mechattr.support.settings import Count, Share, describe

_SMALLEST_D0 = 1e-4


Signed = Literal["abs", "positive", "raw"]
_FLOOR = 1e-12  # Exact zeros, common after a ReLU, would make a high π unreachable.
_REFERENCE_ALPHA = 128.0


Distance = Callable[..., Tensor]
"""`(clean [vocab], perturbed [batch, vocab], target id) -> [batch]`, on logits."""


@dataclass(frozen=True, eq=False)
class Reference:
    """The clean logits, and those with the user's text zeroed, at every target."""

    model: Model
    example: Example
    under: Intervention
    """The routing."""
    ends: Intervention
    """Two variants: the clean text, and the zeroed one."""
    logits: Float[Tensor, "2 target vocab"]

    @classmethod
    def of(cls, model: Model, example: Example, routing: Routing) -> "Reference":
        check(model, example)
        under = as_intervention(routing(model, example))
        model.require_fit(under)
        zeroed = torch.stack([torch.zeros_like(example.user_text), example.user_text])
        ends = fill_tokens(torch.zeros(len(example.tokens), 1), zeroed)
        logits = model.run(pending(Sweep(example, ends, whole_logits, under=under)))
        return cls(model, example, under, ends, logits)

    @property
    def clean(self) -> Float[Tensor, "target vocab"]:
        return self.logits[0]

    @property
    def zero(self) -> Float[Tensor, "target vocab"]:
        return self.logits[1]

    def readouts(self, example: Example) -> Float[Tensor, "2 target"]:
        """Clean and zeroed, for any question about the same input."""
        if example.whole_foil or example.readout_site:
            return self.model.run(readouts(example, self.ends, under=self.under))
        return example.read(self.logits, clean=self.clean)


class PredictionShift:
    """The distance of a target's prediction from the clean one."""

    def __init__(self, reference: Reference, example: Example, distance: Distance) -> None:
        self.reference, self.example, self.distance = reference, example, distance

    def when_zeroed(self, step: int) -> float:
        return float(self._measure(step, self.reference.zero[None, step, None]))

    def under(self, edits: Intervention, step: int) -> Pending[Tensor]:
        read, targets = functools.partial(self._measure, step), slice(step, step + 1)
        return pending(Sweep(self.example, edits, read, targets, self.reference.under))

    def _measure(self, step: int, logits: Float[Tensor, "batch 1 vocab"]) -> Float[Tensor, "batch"]:
        clean = self.reference.clean[step]
        if self.distance is probability_drop and self.example.target_set:
            whole_set = target_alone(self.example, "probability")
            return (whole_set.read(clean[None]) - whole_set.read(logits))[:, 0].relu()
        if self.example.head != "softmax" and self.distance in (probability_drop, hellinger):
            label, head = self.example.targets[step], self.example.head
            return self.distance(
                as_rivals(clean[label], head), as_rivals(logits[:, 0, label], head), 0
            )
        return self.distance(clean, logits[:, 0], self.example.targets[step])


class ReadoutShift:
    """How far a target's readout, less its foil's, is from the clean one."""

    def __init__(
        self, reference: Reference, example: Example, ends: Float[Tensor, "2 target"]
    ) -> None:
        self.reference, self.example = reference, example
        self.clean, self.zero = ends.cpu()

    def when_zeroed(self, step: int) -> float:
        return float((self.zero[step] - self.clean[step]).abs())

    def under(self, edits: Intervention, step: int) -> Pending[Tensor]:
        targets, reference = slice(step, step + 1), self.reference

        def of(sequence: Example, own: slice) -> Pending[Tensor]:
            read = readout_of(sequence, own, reference.clean)
            return pending(Sweep(sequence, edits, read, own, reference.under))

        found = contrast(self.example, targets, of)
        return found.then(lambda values: (values[:, 0].cpu() - self.clean[step]).abs())


Shift = PredictionShift | ReadoutShift


@dataclass(frozen=True, kw_only=True)
class SoftMetric(SharingMetric):
    """Every `stride`-th target is scored with `draws` masks, which all methods share for a `seed`.

    `distance` defaults to the Hellinger distance in a decoder. In a classifier it defaults to the
    drop in the class's probability, with NC clipped to 1. A target whose D0 is below 1e-4 is left
    out and counted. If the example has a foil or reads KL or a function, or with
    `follow="readout"`, the distance is how far its readout, less its foil's, has moved.
    """

    routing: Callable[..., Any] = dynamic
    draws: Count = 15
    stride: Count = 1
    signed: Signed = "abs"
    distance: Callable[..., Any] | None = None
    seed: int = 0
    follow: Follow = FOLLOW
    removes: ClassVar[bool]
    shuffles_each_mask = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.follow == "readout" and self.distance is not None:
            raise MechattrError("follow='readout' is a distance of its own. Leave out `distance`.")

    @classmethod
    def published(cls, routing: Callable[..., Any] = dynamic) -> Self:
        """As the reference code: targets 0, 5, 10, ..., and scores taken with their sign."""
        return cls(routing=routing, stride=5, signed="raw")

    def levels(
        self, scaled: Float[Tensor, "pos"], points: slice = ALL
    ) -> Float[Tensor, "point pos"]:
        return scaled[None]

    def summary(self, curve: Float[Tensor, "point"]) -> float:
        return float(curve[0])

    def axis(self) -> Float[Tensor, "point"] | None:
        return None

    def control(self, model: Model, attribution: Attribution) -> Score:
        """The score of the attribution when it is shuffled anew for every mask, at no more cost."""
        require_attribution(attribution)
        shift = self.prepare(SharedPasses(model), attribution)
        return model.run(self.plan_control(model, attribution, shift))

    def prepare(self, shared: SharedPasses, attribution: Attribution) -> Shift:
        example = attribution.example
        example.require_runnable()
        known, key = shared.on(example), ("reference", self.routing)
        if key not in known:
            known[key] = Reference.of(shared.model, example, self.routing)
        if distance := self._distance(example):
            return PredictionShift(known[key], example, distance)
        return ReadoutShift(known[key], example, known[key].readouts(example))

    def plan_control(self, model: Model, attribution: Attribution, shift: Shift) -> Pending[Score]:
        return self.plan(model, attribution, shift, shuffle=True)

    def plan(
        self, model: Model, attribution: Attribution, shift: Shift, shuffle: bool = False
    ) -> Pending[Score]:
        example = attribution.example
        flags = set(ignored_question(self._following, example))
        d0s = {
            step: shift.when_zeroed(step) for step in range(0, len(example.targets), self.stride)
        }
        waiting, retained = {}, []
        for step, d0 in d0s.items():
            if d0 < _SMALLEST_D0:
                flags.add("zeroing the text does not move the prediction (D0 < 1e-4)")
                continue
            scores = attribution.scores[attribution.rows.owners[step]]
            scaled = self._scaled(attribution, scores)
            if not scaled.any():
                flags.add("constant scores")
            levels = self.levels(scaled)
            require_few_masks(self.draws * len(levels), len(scaled), "draws")
            retained.append(levels.mean(dim=1))
            if shuffle:
                levels = self._shuffled_levels(attribution, scores, step, len(levels))
            keep = (1 - levels if self.removes else levels).float().expand(self.draws, -1, -1)
            masks = dropout(shift.reference, keep, ("soft", self.seed, self.removes, step))
            waiting[step] = shift.under(masks, step)
        name = f"{attribution.method}, shuffled" if shuffle else attribution.method

        def finish(distances: list[Tensor]) -> Score:
            ratios = {
                step: found.cpu().view(self.draws, -1).double() / d0s[step]
                for step, found in zip(waiting, distances, strict=True)
            }
            subject = Subject(model.origin(), example)
            return self._score(name, example, subject, ratios, list(d0s.values()), retained, flags)

        return together(waiting.values()).then(finish)

    def _scaled(
        self, attribution: Attribution, scores: Float[Tensor, "column"]
    ) -> Float[Tensor, "pos"]:
        """One row's scores on the tokens of the user's text, from 0 to 1."""
        by_token = scores[attribution.columns.owners][attribution.example.user_text]
        return min_max(unsigned(by_token, self.signed))

    def _shuffled_levels(
        self, attribution: Attribution, scores: Float[Tensor, "column"], step: int, points: int
    ) -> Float[Tensor, "draw point pos"]:
        rng = stream("soft-shuffle", self.seed, self.removes, step)
        levels = []
        for _, point in itertools.product(range(self.draws), range(points)):
            scaled = self._scaled(attribution, attribution.permuted(scores, rng))
            levels.append(self.levels(scaled, slice(point, point + 1)))
        return torch.cat(levels).unflatten(0, (self.draws, points))

    @property
    def _following(self) -> Follow:
        """A metric with a `distance` of its own always follows the prediction."""
        return self.follow if self.distance is None else "prediction"

    def _distance(self, example: Example) -> Callable[..., Tensor] | None:
        """None where the readout is followed."""
        if self.distance is not None and is_plain_number(example):
            raise MechattrError("This explains a plain number. Leave out `distance`.")
        if follows_readout(self._following, example):
            return None
        return self.distance or (probability_drop if example.is_classification else hellinger)

    def _curve(
        self, example: Example, ratios: Float[Tensor, "draw point"]
    ) -> Float[Tensor, "point"]:
        ratio = ratios.mean(dim=0)
        if self._distance(example) is probability_drop:
            ratio = ratio.clamp(max=1)
        return ratio if self.removes else (1 - ratio).relu()

    def _pseudo_values(self, example: Example, ratios: Float[Tensor, "draw point"]) -> list[float]:
        """The jackknife's value for each draw: that draw's own score, unless one is clipped."""
        n, whole = len(ratios), self.summary(self._curve(example, ratios))
        if n == 1:
            return [whole]
        others = (ratios[torch.arange(n) != draw] for draw in range(n))
        return [n * whole - (n - 1) * self.summary(self._curve(example, rest)) for rest in others]

    def _score(
        self,
        method: str,
        example: Example,
        subject: Subject,
        ratios: dict[int, Tensor],
        d0s: list[float],
        retained: list[Tensor],
        flags: set[str],
    ) -> Score:
        curves = {step: self._curve(example, found) for step, found in ratios.items()}
        steps = {step: self.summary(curve) for step, curve in curves.items()}
        grid = self.axis() if curves else None
        details: dict[str, Any] = {"d0": mean(d0s), "median_d0": statistics.median(d0s)}
        if curves:
            shares = torch.stack(retained).mean(dim=0)
            details["retained"] = float(shares) if grid is None else shares.tolist()
            details["median"] = statistics.median(steps.values())
        return Score(
            metric=describe(self),
            method=method,
            value=mean(steps.values()),
            steps=steps,
            draws={step: self._pseudo_values(example, found) for step, found in ratios.items()},
            undefined=len(d0s) - len(steps),
            grid=grid,
            curve=None if grid is None else torch.stack(list(curves.values())).mean(dim=0),
            details=details,
            flags=tuple(sorted(flags)),
            subject=subject,
        )


@dataclass(frozen=True, kw_only=True)
class PiSoftMetric(SoftMetric):
    """The area under the soft metric's curve, with scores raised to a power so their mean is π.

    The area is not divided by the grid's width: compare only scores on the same grid.
    """

    grid: tuple[Share, ...] = tuple(step / 20 for step in range(1, 20))
    unreachable: Literal["share", "saturate"] = "share"

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.grid) < 2 or any(a >= b for a, b in itertools.pairwise(self.grid)):
            raise MechattrError(f"An area needs a grid of two or more rising π, not {self.grid}.")

    @classmethod
    def small(cls, routing: Callable[..., Any] = dynamic) -> Self:
        """20 passes for each target instead of 285."""
        return cls(routing=routing, grid=(0.1, 0.3, 0.5, 0.7, 0.9), draws=4)

    @classmethod
    def published(cls, routing: Callable[..., Any] = dynamic) -> Self:
        """As the reference code, which also keeps too much where π is out of reach."""
        return cls(routing=routing, stride=5, signed="raw", unreachable="saturate")

    def axis(self) -> Float[Tensor, "point"]:
        return torch.tensor(self.grid, dtype=torch.float64)

    def levels(
        self, scaled: Float[Tensor, "pos"], points: slice = ALL
    ) -> Float[Tensor, "point pos"]:
        return at_retention(scaled, self.axis()[points], saturate=self.unreachable == "saturate")

    def summary(self, curve: Float[Tensor, "point"]) -> float:
        return float(torch.trapezoid(curve, self.axis()))


class SoftNC(SoftMetric):
    """Soft comprehensiveness: how much is lost when what scored high is dropped."""

    removes = True


class SoftNS(SoftMetric):
    """Soft sufficiency: how much is kept when what scored low is dropped."""

    removes = False


class PiSoftNC(PiSoftMetric):
    """Soft comprehensiveness with a share π removed, so that dense and sparse methods compare."""

    removes = True


class PiSoftNS(PiSoftMetric):
    """Soft sufficiency with a share π kept, so that dense and sparse methods compare."""

    removes = False


def unsigned(scores: Float[Tensor, "*shape"], signed: Signed) -> Float[Tensor, "*shape"]:
    return {"abs": scores.abs(), "positive": scores.relu(), "raw": scores}[signed]


def min_max(scores: Float[Tensor, "pos"]) -> Float[Tensor, "pos"]:
    """Scaled to [0, 1], in float64. Constant scores become 0."""
    shifted = scores.double() - scores.min()
    return shifted / shifted.max() if shifted.any() else shifted


def at_retention(
    scaled: Float[Tensor, "pos"], grid: Float[Tensor, "point"], saturate: bool = False
) -> Float[Tensor, "point pos"]:
    """s^α for each π of the grid, with α found by bisection so that the mean is π.

    No α lowers the n1 scores that equal 1, so below n1 / n they share π between them; `saturate`
    keeps them whole, as the reference code does. Constant scores give π everywhere.
    """
    pi = grid.double()[:, None]
    if not scaled.any():
        return pi.expand(-1, len(scaled))
    s = scaled.double().clamp(min=_FLOOR)

    def mean(alpha: Tensor) -> Tensor:
        return s.pow(alpha).mean(dim=1, keepdim=True)

    low, high = torch.zeros_like(pi), torch.full_like(pi, _REFERENCE_ALPHA)
    for _ in range(20):
        high = high.where(mean(high) <= pi, 2 * high)
    for _ in range(60):
        middle = (low + high) / 2
        too_much = mean(middle) > pi
        low, high = middle.where(too_much, low), high.where(too_much, middle)
    alpha = high.where(pi < 1, 0)
    if saturate:
        return s.pow(alpha.where(pi >= (s == 1).double().mean(), _REFERENCE_ALPHA))
    return s.pow(alpha) * (pi / mean(alpha)).clamp(max=1)


def dropout(
    reference: Reference, keep: Float[Tensor, "draw point pos"], key: tuple[object, ...]
) -> Intervention:
    """A variant for each row of probabilities, with which the user's text keeps its elements.

    The points of a draw share its random numbers, which depend on `key` alone.
    """
    model, text = reference.model, reference.example.user_text.nonzero()[:, 0]
    draws, points, _ = keep.shape
    device, width = model.device, model.layout.d_embed

    def replacement(variants: Tensor, positions: Tensor) -> list[Tensor]:
        own_draws, own_points = variants // points, variants % points
        distinct, which = own_draws.unique(return_inverse=True)
        rngs = [stream(*key, draw) for draw in distinct.tolist()]
        uniforms = torch.stack([torch.rand(len(text), width, generator=rng) for rng in rngs])
        limits = keep[own_draws, own_points, :, None].to(device)
        dropped = torch.zeros(len(variants), len(positions), width, dtype=torch.bool, device=device)
        dropped[:, text - positions[0]] = uniforms.to(device)[which] >= limits
        return [torch.zeros(1, 1, 1), dropped]

    return replace_embeddings(replacement, draws * points, text[:1])


def hellinger(
    clean: Float[Tensor, "vocab"], logits: Float[Tensor, "batch vocab"], target: int
) -> Float[Tensor, "batch"]:
    """‖√P - √Q‖ / √2 over the whole vocabulary, between 0 and 1."""
    p, q = (widen(x).softmax(dim=-1).sqrt() for x in (clean, logits))
    return ((p - q).square().sum(dim=-1) / 2).sqrt()


def probability_drop(
    clean: Float[Tensor, "vocab"], logits: Float[Tensor, "batch vocab"], target: int
) -> Float[Tensor, "batch"]:
    """max(0, p(target | clean) - p(target | perturbed))."""
    p, q = (widen(x).softmax(dim=-1)[..., target] for x in (clean, logits))
    return (p - q).relu()
