"""Integrated Gradients (Sundararajan et al., arXiv 1703.01365), and its product with attention.

A language model can jump along the path. With rotary embeddings, a run of equal embeddings is a run
of first positions, so each is an attention sink, and each stops being one abruptly. Steps at fixed
places land on such a jump or miss it, and more of them hardly help.

So the path is cut into panels, each with Simpson's rule. A panel's scores must add up to the rise
of the readout across it, so its error is known exactly. The panels with large errors are halved.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import scipy.special
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.edits import Intervention
from mechattr.core.example import Example
from mechattr.core.results import Attribution, on_all_positions
from mechattr.core.site import EMBED, Site
from mechattr.core.sweeps import clean_run, together
from mechattr.core.units import Units
from mechattr.games import tokens
from mechattr.games.tokens import NEUTRAL, Baseline
from mechattr.interventions.edits import feed, replace_embeddings
from mechattr.methods.attention import attention_paid, predicting_queries
from mechattr.methods.base import method
from mechattr.methods.gradient import (
    LARGE_GAP,
    GradientMethod,
    Steps,
    Terms,
    check_completeness,
    relative_gap,
)
from mechattr.runtime.model import Model, Trace
from mechattr.support.batches import slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import finite, widen
from mechattr.support.settings import Count, Settings

# Finding Gauss's nodes takes time that grows with the square of their number.
_MOST_STEPS = {"gauss": 20_000, "trapezoid": 10_000_000}
_MOST_PLACED_STEPS = 1000


_FIRST_PANELS = 8
_NARROWEST = 2**-20
"""In float32, the points of a narrower panel are hardly apart."""

Probe = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From points of the path to the [node, row] readouts and [node, row, pos] slopes there."""


@dataclass(frozen=True)
class Panels:
    """Panel i has the nodes 2i, 2i + 1 and 2i + 2, which rise from 0 to 1."""

    nodes: Float[Tensor, "node"]
    values: Float[Tensor, "node row"]
    slopes: Float[Tensor, "node row pos"]

    @property
    def widths(self) -> Float[Tensor, "panel"]:
        return self.nodes[::2].diff()

    @property
    def weights(self) -> Float[Tensor, "node"]:
        weights = torch.zeros_like(self.nodes)
        weights[:-1:2] += self.widths / 6
        weights[1::2] += self.widths * 4 / 6
        weights[2::2] += self.widths / 6
        return weights

    @property
    def scores(self) -> Float[Tensor, "row pos"]:
        return torch.tensordot(self.weights, self.slopes, 1)

    @property
    def rise(self) -> Float[Tensor, "row"]:
        return self.values[-1] - self.values[0]

    @property
    def gaps(self) -> Float[Tensor, "row"]:
        return relative_gap(self.scores.sum(dim=1), self.rise)

    @property
    def errors(self) -> Float[Tensor, "panel row"]:
        slope = self.slopes.sum(dim=2)
        areas = self.widths[:, None] * (slope[:-1:2] + 4 * slope[1::2] + slope[2::2]) / 6
        return (areas - self.values[::2].diff(dim=0)).abs()

    def with_nodes(self, nodes: Float[Tensor, "new"], probe: Probe) -> "Panels":
        values, slopes = probe(nodes)
        joined, order = torch.cat([self.nodes, nodes]).sort()
        return Panels(
            joined, torch.cat([self.values, values])[order], torch.cat([self.slopes, slopes])[order]
        )


@dataclass(frozen=True, kw_only=True)
class IntegratedGradients(GradientMethod):
    """The mean gradient along the line from a baseline to the input, times their gap.

    Scores add up to f(input) - f(baseline), within 5%: steps are placed where the readout changes
    fastest until they do, and if `max_steps` (1,000) is not enough, the example is refused.

    If you name the `steps`, they are Gauss-Legendre nodes, and a gap above 5% is only flagged. With
    `max_steps` too, they double until it is below that. `rule="trapezoid"` spaces them evenly, and
    takes 50 unless they are named. `special=True` moves BOS and the template too. At an inner site
    the path is still the embeddings', and the gap is the site's.
    """

    steps: Count | None = None
    baseline: Baseline = NEUTRAL
    max_steps: Count | None = None
    rule: Literal["gauss", "trapezoid"] = "gauss"
    special: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.rule == "trapezoid" and self.steps is None:
            object.__setattr__(self, "steps", 50)
        if self.rule == "trapezoid" and self.steps == 1:
            raise MechattrError("The trapezoid rule needs at least 2 steps.")
        if self.steps and self.steps > _MOST_STEPS[self.rule]:
            raise MechattrError(
                f"steps={self.steps} is too many. The limit is {_MOST_STEPS['gauss']}, or "
                f"{_MOST_STEPS['trapezoid']} with rule='trapezoid'."
            )

    @classmethod
    def cage(cls) -> Self:
        """The settings of arXiv 2512.15663, whose own weights add up to 0.95 and ours to 1."""
        return cls(steps=20, baseline="eos", readout="log_prob", rule="trapezoid", special=True)

    @classmethod
    def inseq(cls) -> Self:
        return dataclasses.replace(super().inseq(), steps=16, baseline="unk")

    @property
    def graphs(self) -> int:
        return self.steps or 1

    def _attribute(
        self, model: Model, examples: Sequence[Example], rows: Sequence[Units]
    ) -> list[Attribution]:
        if self.steps is None:
            return [self._converged(model, *pair) for pair in zip(examples, rows, strict=True)]
        results = super()._attribute(model, examples, rows)
        for result in results:
            result.checks["steps"] = self.steps
        most = min(self.max_steps or 0, _MOST_STEPS[self.rule])
        coarse = [i for i, one in enumerate(results) if one.checks["relative_gap"] > LARGE_GAP]
        if coarse and self.steps < most:
            finer = dataclasses.replace(self, steps=min(2 * self.steps, most))
            again = finer._attribute(
                model, [examples[i] for i in coarse], [rows[i] for i in coarse]
            )
            for index, result in zip(coarse, again, strict=True):
                results[index] = result
        return results

    def _converged(self, model: Model, example: Example, rows: Units) -> Attribution:
        path = self._path(model, example, rows)
        if self.norm:  # It needs each entry of the embedding, which the path does not keep.
            terms = self._terms(model, [example], [EMBED], path.nodes, path.weights)
            (result,) = self._from_terms([example], [rows], terms)
        else:
            visible = example.visible[[stop - 1 for _, stop in rows.runs]]
            scores = path.scores.to(torch.promote_types(model.dtype, torch.float32))
            result = Attribution(example, on_all_positions(example, scores) * visible, rows=rows)
            check_completeness(result, path.scores.sum(dim=1), path.rise, "")
        result.checks["steps"] = len(path.nodes)
        return result

    def _path(self, model: Model, example: Example, rows: Units | None) -> Panels:
        """With no `rows`, it is placed for the example's whole score."""
        start = widen(tokens.embeddings(model, example, self.baseline, self.special))
        end, clean = model.embed_ids(example.tokens), [model.run(clean_run(example))]
        if rows is None:
            sums = example.total(torch.eye(len(example.targets)))[None]
        else:
            sums = (rows.owners == torch.arange(len(rows))[:, None]).float()
        size = model.rows_at_once(len(example.tokens), len(example.targets), "backward")

        def along(gradients: dict[str, Tensor], _: slice) -> Tensor:
            slope = gradients[EMBED][:, :, : len(end)]
            return (slope * (end - start)[: slope.shape[2]]).sum(dim=-1)

        def at(nodes: Tensor) -> tuple[Tensor, Tensor]:
            line, steps = [_line(start, end, nodes)], range(len(nodes))
            found = model.trace([example], [EMBED], edits=line, variants=steps, clean=clean)
            slopes = finite(found.of_each(along, sums[:, None])).transpose(0, 1)
            return found.values.detach().cpu().double() @ sums.double().T, slopes.cpu().double()

        def probe(nodes: Tensor) -> tuple[Tensor, Tensor]:
            found = []
            for attempt in slices(len(nodes), size, "path"):
                with attempt as some:
                    found.append(at(nodes[some]))
            values, slopes = zip(*found, strict=True)
            return torch.cat(values), torch.cat(slopes)

        return refined(probe, self.max_steps or _MOST_PLACED_STEPS, torch.finfo(end.dtype).eps)

    def terms(self, model: Model, examples: Sequence[Example], names: Sequence[str]) -> Terms:
        if self.steps is not None:
            return self._terms(model, examples, names, *self._quadrature(self.steps))
        (example,) = examples
        path = self._path(model, example, None)
        return self._terms(model, examples, names, path.nodes, path.weights)

    def _terms(
        self,
        model: Model,
        examples: Sequence[Example],
        names: Sequence[str],
        nodes: Float[Tensor, "node"],
        weights: Float[Tensor, "node"],
    ) -> Terms:
        starts = tokens.embeddings_of_each(model, examples, self.baseline, self.special)
        ends = [model.embed_ids(example.tokens) for example in examples]
        paths = [_line(widen(start), end, nodes) for start, end in zip(starts, ends, strict=True)]
        clean = model.run(together(map(clean_run, examples)))
        longest = max(len(example.tokens) for example in examples)
        reads = max(len(example.targets) for example in examples)
        size = max(1, model.rows_at_once(longest, reads, "backward") // len(examples))

        def along(some: slice) -> Trace:
            steps = range(len(nodes))[some]
            return model.trace(examples, names, edits=paths, variants=steps, clean=clean)

        at = functools.partial(model.trace, examples, names, clean=clean, goes_back=False)
        return Terms.between(at(edits=list(map(feed, starts))), at(), Steps(along, weights, size))

    def _gap_advice(self) -> str:
        return "leave out `steps`, to have them placed where the readout changes fastest"

    def _quadrature(self, steps: int) -> tuple[Float[Tensor, "node"], Float[Tensor, "node"]]:
        """Nodes in [0, 1], and weights that add up to 1."""
        if self.rule == "gauss":
            nodes, weights = map(torch.from_numpy, scipy.special.roots_legendre(steps))
            return (nodes + 1) / 2, weights / 2
        nodes = torch.linspace(0, 1, steps, dtype=torch.float64)
        weights = torch.full_like(nodes, 1 / (steps - 1))
        weights[[0, -1]] /= 2
        return nodes, weights


def _line(
    start: Float[Tensor, "pos d_model"],
    end: Float[Tensor, "pos d_model"],
    nodes: Float[Tensor, "node"],
) -> Intervention:
    gap = end - start

    def points(variants: Tensor, positions: Tensor) -> list[Tensor]:
        return [start[positions] + nodes[variants].to(gap)[:, None, None] * gap[positions]]

    return replace_embeddings(points, len(nodes))


def refined(probe: Probe, most_steps: int, rounding: float) -> Panels:
    """A path whose scores add up. `rounding` is the relative precision of the readouts."""
    panels = max(1, min(_FIRST_PANELS, (most_steps - 1) // 2))
    nodes = torch.linspace(0, 1, 2 * panels + 1, dtype=torch.float64)
    path = Panels(nodes, *probe(nodes))
    while len(coarse := _coarse_panels(path, rounding)[: (most_steps - len(path.nodes)) // 2]):
        starts, widths = path.nodes[2 * coarse], path.widths[coarse]
        path = path.with_nodes(torch.cat([starts + widths / 4, starts + widths * 3 / 4]), probe)
    if (gap := float(path.gaps.max())) > LARGE_GAP:
        raise MechattrError(
            f"Integrated Gradients does not add up here: after {len(path.nodes)} steps its scores "
            f"miss f(input) - f(baseline) by {gap:.0%}. Raise `max_steps`, or try another "
            "`baseline`, float32 or Occlusion. To have the scores as they are, name the `steps`."
        )
    return path


def _coarse_panels(path: Panels, rounding: float) -> Tensor:
    """Those to halve, the worst first. There are none once every row is settled."""
    errors = path.errors
    # A sum can be right by luck, so errors that cancel must be small beside the scores too.
    beyond_rounding = (errors - 4 * rounding * path.values.abs().amax(dim=0)).relu()
    is_rough = beyond_rounding.sum(dim=0) > LARGE_GAP * path.scores.abs().sum(dim=1)
    unsettled = errors[:, is_rough | (path.gaps > LARGE_GAP)]
    if not unsettled.any():
        return torch.zeros(0, dtype=torch.long)
    shares = (unsettled / unsettled.amax(dim=0)).nan_to_num().amax(dim=1)
    order = shares.argsort(descending=True, stable=True)
    return order[(shares[order] > 0.1) & (path.widths[order] > _NARROWEST)]


@dataclass(frozen=True, kw_only=True)
class AttentionXIG(Settings):
    """`IntegratedGradients.cage()` times the attention paid to each token, over layers and heads.

    The authors' code averages over all the queries that the target sees, which favours early
    tokens; `queries="predicting"` takes the one that predicts it. The product is taken token by
    token, so this costs `steps` backward passes for every target.
    """

    steps: Count = 20
    baseline: Baseline = NEUTRAL
    queries: Literal["all", "predicting"] = "all"

    @classmethod
    def published(cls) -> Self:
        """The path starts from EOS, as in the paper."""
        return cls(baseline="eos")

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        model.require_one_stack("AttentionXIG")
        model.require_one_reader("AttentionXIG")
        ig = IntegratedGradients.cage()
        ig = dataclasses.replace(ig, steps=self.steps, baseline=self.baseline, readout=None)
        (result,) = ig.explain(model, [example.reading_log_prob()])
        rows = predicting_queries(example) if self.queries == "predicting" else example.visible
        queries = rows / rows.sum(dim=1, keepdim=True)
        (attention,) = attention_paid(model, [example], Site("pattern"), [queries])
        result.scores = result.scores * attention
        return result
