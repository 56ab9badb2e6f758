"""AT2 (Cohen-Wang et al., arXiv 2504.13752): attention, with a learned weight for each head."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Self

import pydantic
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.edits import digest_of
from mechattr.core.example import Example, require_prediction
from mechattr.core.results import Attribution
from mechattr.core.site import Site
from mechattr.core.units import Units, group, output_units, sentences
from mechattr.games.tokens import likelihood, source_units
from mechattr.methods.attention import attention_paid, predicting_queries
from mechattr.methods.base import method
from mechattr.methods.perturbation import Players
from mechattr.methods.sentences import log_odds
from mechattr.runtime.checks import check
from mechattr.runtime.model import Model, as_examples
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import differentiable, stream
from mechattr.support.settings import Count, Settings

_RATE = 1e-3


@dataclass(frozen=True, kw_only=True)
class AT2(Settings):
    """The attention of the position read, summed over all heads with `weights` [layer, head].

    `AT2().fit(model, examples)` learns them once, and the result then explains in one pass. Without
    weights it fits on each example that it explains, which takes `ablations` more passes.

    The fit maximises the correlation of the kept `units`' summed scores with the log-odds of each
    of the output's. The authors hide a source from attention; we delete it, which halves the pass.
    """

    weights: tuple[tuple[pydantic.FiniteFloat, ...], ...] | None = field(default=None, repr=False)
    units: Players = sentences
    context: str | None = None
    ablations: Annotated[int, pydantic.Field(ge=3)] = 32
    steps: Count = 1000
    seed: int = 0
    digest: str | None = field(default=None, init=False)
    """It stands for the weights in a name."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights is not None:
            if len({len(layer) for layer in self.weights}) != 1:
                raise MechattrError("AT2's weights are a row for each layer, all of one length.")
            digest = digest_of([torch.tensor(self.weights, dtype=torch.float64)]) or ""
            object.__setattr__(self, "digest", digest[:8])

    @method
    def __call__(self, model: Model, example: Example) -> Attribution:
        model.require_one_stack("AT2")
        model.require_one_reader("AT2")
        weights = torch.tensor(self.weights or self.fit(model, [example]).weights)
        shape = [model.layout.n_layers, model.layout.n_heads]
        if list(weights.shape) != shape:
            raise MechattrError(
                f"These weights have the shape {list(weights.shape)}, and this model's layers and "
                f"heads are {shape}. Fit them on this model, with ma.AT2().fit(model, examples)."
            )
        queries = [predicting_queries(example)]
        (scores,) = attention_paid(model, [example], Site("pattern"), queries, weights)
        return Attribution(example, scores)

    def fit(self, model: Model, examples: Iterable[Example]) -> Self:
        """A copy with weights, whose absolute values sum to 1."""
        model.require_one_stack("AT2")
        listed = as_examples(examples)
        found = [pair for one in progress("fitting", listed) for pair in self._ablated(model, one)]
        if not found:
            raise MechattrError("AT2 has nothing to fit on. Give it examples with a context.")
        features, outcomes = (torch.stack(side) for side in zip(*found, strict=True))
        weights = _best_correlated(features, outcomes, self.steps).view(model.layout.n_layers, -1)
        return dataclasses.replace(self, weights=tuple(map(tuple, weights.tolist())))

    def _ablated(self, model: Model, example: Example) -> Iterator[tuple[Tensor, Tensor]]:
        """For each unit of the output: [mask, head] attention to what is kept, and its log-odds."""
        check(model, example)
        require_prediction(example)
        example, units = example.reading("log_prob"), group(example, self.units)
        playing, rows = source_units(example, units, self.context), output_units(example, units)
        rng = stream("at2", self.seed, example.tokens.tolist())
        masks = torch.rand(self.ablations, int(playing.sum()), generator=rng) < 0.5
        log_probs = likelihood(model, example, units, playing, "delete")(masks)
        paid = _attention_by_head(model, example, rows, units)[..., playing]
        for own, (first, stop) in zip(paid, rows.runs, strict=True):
            yield masks.double() @ own.T, log_odds(log_probs[:, first:stop].sum(dim=1))


def _attention_by_head(
    model: Model, example: Example, rows: Units, units: Units
) -> Float[Tensor, "row layer_and_head unit"]:
    layout, owners = model.layout, units.owners
    queries = torch.zeros(len(rows), len(example.tokens), dtype=torch.float64)
    queries[rows.owners, example.read_positions] = 1
    total = queries.new_zeros(len(rows), layout.n_layers, layout.n_heads, len(units))

    def add(some: slice, layer: int, pattern: Tensor) -> None:
        paid = torch.einsum("rq,hqk->rhk", queries[:, some].to(pattern), pattern[0])
        total[:, layer].index_add_(-1, owners[: paid.shape[-1]], paid.to(total))

    model.watch_attention([example], Site("pattern"), int(example.read_positions[0]), add)
    return total.flatten(1, 2)


def _best_correlated(
    features: Float[Tensor, "row mask head"], outcomes: Float[Tensor, "row mask"], steps: int
) -> Float[Tensor, "head"]:
    with differentiable():
        features, outcomes = (x - x.mean(dim=1, keepdim=True) for x in (features, outcomes))
        weights = torch.ones(features.shape[-1]).to(features).div(features.shape[-1])
        optimiser = torch.optim.Adam([weights.requires_grad_()], lr=_RATE)
        for _ in range(steps):
            optimiser.zero_grad()
            (-torch.cosine_similarity(features @ weights, outcomes, dim=1).mean()).backward()
            optimiser.step()
    return weights.detach() / weights.detach().abs().sum()
