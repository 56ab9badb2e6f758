"""Which layers, heads and positions carry the difference between a prompt and its counterfactual.

Both functions score f(prompt) - f(prompt with one cell taken from the counterfactual), where f is
`model.score`, so a high score marks what the answer rests on. Both use the edit of `ma.patch`. By
default the model's edits hold in both runs; `source="plain"` runs the counterfactual without them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.intervention import Edit, Intervention, Place, Source
from mechattr.core.site import Site, one_site
from mechattr.interventions.embeddings import first_true
from mechattr.interventions.patching import from_counterfactual, on_the_prompt, source_positions
from mechattr.runtime import budget
from mechattr.runtime.checks import check, explained
from mechattr.runtime.gradients import differentiable, pull_back, trace
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.runtime.scoring import totals
from mechattr.runtime.sweeps import Pending, results, together
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import finite, widen

Axes = Sequence[str] | None
_ORDER = ("layer", "head", "pos")


def activation_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = "edited",
) -> Grid:
    """The exact effect, with a batched pass for each cell (Meng et al., arXiv 2202.05262).

    `axes` are those of "layer", "head" and "pos" to sweep; the site's other entries are patched
    together. The default is layer by head where there are heads, else layer by position. Over
    several examples the result is their mean.
    """
    cells = _cells(model, examples, site, axes)
    sites = [cells.site]
    if "layer" in cells.axes:  # Each layer is a sweep of its own, which starts there.
        sites = [cells.site.in_layer(layer) for layer in cells.axes["layer"]]
    patches = [from_counterfactual(one, source) for one in sites]

    def effects(example: Example) -> Pending[Tensor]:
        start = _first_difference(model, example, cells.site)
        variants = (cells.one_at_a_time(patch, start) for patch in patches)
        scores = together([totals(example), *(totals(example, edits) for edits in variants)])
        return scores.then(lambda found: found[0] - torch.cat(found[1:]))

    by_length = sorted(cells.examples, key=lambda example: len(example.tokens))
    each = results(model, map(effects, by_length))
    return cells.grid(each, "activation patching")


def attribution_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = "edited",
) -> Grid:
    """`activation_patching` to first order, from one backward pass (arXiv 2310.10348)."""
    cells = _cells(model, examples, site, axes)
    patch = from_counterfactual(cells.site, source)

    def run(indices: Sequence[int]) -> list[Tensor]:
        """The slope of each score in the share of each cell that is patched, at a share of 0."""
        batch = [cells.examples[index] for index in indices]
        with differentiable():
            zeros = widen(model.adapter.embedding.new_zeros(len(batch), *cells.shape))
            shares = zeros.requires_grad_()
            edits = [cells.in_shares(patch, own) for own in shares]
            found = trace(model, batch, [], edits=edits, keep_graph=True)
            return list(-pull_back(found.values, [shares], found.totals.to(found.values))[0])

    slopes = budget.by_example(model, cells.examples, run, "backward")
    return cells.grid((slope for _, slope in slopes), "attribution patching")


@dataclass(frozen=True)
class _Cells:
    examples: list[Example]
    site: Site
    axes: dict[str, list[int]]
    """The entries of those that are swept."""

    @property
    def shape(self) -> list[int]:
        """[layer, head, pos], with 1 for an axis that is not swept."""
        return [len(self.axes[axis]) if axis in self.axes else 1 for axis in _ORDER]

    def grid(self, each: Iterable[Tensor], method: str) -> Grid:
        mean = finite(sum(each, torch.zeros(())).cpu() / len(self.examples))
        scores = mean.reshape([len(entries) for entries in self.axes.values()])
        return Grid(scores, self.axes, self.site, self.examples[0], method)

    def one_at_a_time(self, patch: Edit, start: int) -> Intervention:
        """A variant for each head and position."""
        _, n_heads, n_positions = self.shape
        heads, orders = torch.cartesian_prod(torch.arange(n_heads), torch.arange(n_positions)).T

        def where(place: Place) -> Tensor:
            is_head = heads[place.variants, None] == torch.arange(n_heads)
            is_position = orders[place.variants, None] == torch.arange(n_positions)
            return self._laid_out(is_head[:, :, None] & is_position[:, None], place)

        starts = torch.tensor(self.axes.get("pos", [0]))[orders].clamp(min=start)
        edit = dataclasses.replace(_with_value(patch, where), variants=len(heads), starts=starts)
        return Intervention((edit,))

    def in_shares(self, patch: Edit, shares: Float[Tensor, "layer head pos"]) -> Intervention:
        def share(place: Place) -> Tensor:
            layer = self.axes["layer"].index(place.layer) if "layer" in self.axes else 0
            return self._laid_out(shares[layer, None], place)

        return Intervention((dataclasses.replace(_with_value(patch, share), change=_blend),))

    def _laid_out(self, table: Tensor, place: Place) -> Tensor:
        """From [variant, head, pos] to the axes of the site's slice."""
        if "pos" in self.axes:
            table = table[:, :, place.order]
        table = table.transpose(1, 2)
        return table[..., None] if self.site.has_heads else table


def _with_value(patch: Edit, value: Callable[[Place], Tensor]) -> Edit:
    def values(place: Place) -> list[Tensor]:
        assert patch.values is not None
        return [*patch.values(place), value(place)]

    return dataclasses.replace(patch, values=values)


def _blend(x: Tensor, hook: NamedPoint, new: Tensor, share: Tensor) -> Tensor:
    # Masked attention scores are infinite, and count for nothing.
    return x + share * (new - x.detach()).nan_to_num(0, 0, 0)


def _first_difference(model: Model, example: Example, site: Site) -> int:
    """Before this position a causal model's activations are the counterfactual's already."""
    other = example.counterfactual
    is_aligned = site.position_indices(example).equal(source_positions(site, example))
    if model.intervention.edits or not is_aligned:
        return 0
    length = min(example.n_prompt, other.n_prompt)
    return int(first_true(example.tokens[:length] != other.tokens[:length]))


def _cells(model: Model, examples: Examples, given: Site | str, axes: Axes) -> _Cells:
    site, layout = on_the_prompt(one_site(given)), model.adapter.layout
    known = _ORDER if site.has_heads else ("layer", "pos")
    swept = [axes] if isinstance(axes, str) else axes or known[:2]
    for axis in swept:
        if axis not in known:
            raise unknown("axis", axis, known)
    listed = as_examples(examples)
    for example in listed:
        check(model, example)
        source_positions(site, explained(model, example))
    positions = {tuple(site.position_indices(example).tolist()) for example in listed}
    if not listed or ("pos" in swept and len(positions) > 1):
        raise MechattrError(
            "A mean by position needs one or more examples with the same positions. Leave 'pos' "
            "out of `axes`, and name a span in the site."
        )
    entries = [list(site.names(layout)), site.head_indices(layout), list(positions.pop())]
    chosen = {axis: own for axis, own in zip(_ORDER, entries, strict=True) if axis in swept}
    return _Cells(listed, site, chosen)
