"""Which layers, heads and positions carry the difference between a prompt and its counterfactual.

Both functions score f(prompt) - f(prompt with one cell taken from the counterfactual), where f is
`model.score`, so a high score marks what the answer rests on. Both use the edit of `ma.patch`. By
default the model's edits hold in both runs; `source="plain"` runs the counterfactual without them.
"""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.intervention import Edit, Intervention, Place, Source
from mechattr.core.site import Site, one_site
from mechattr.interventions.patching import from_counterfactual, on_the_prompt, source_positions
from mechattr.methods.cells import Axes, Cells, first_difference, to_patch
from mechattr.runtime import budget
from mechattr.runtime.gradients import differentiable, pull_back, trace
from mechattr.runtime.model import Examples, Model
from mechattr.runtime.scoring import totals
from mechattr.runtime.sweeps import Pending, results, together
from mechattr.support.numerics import widen


def activation_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = "edited",
    restore: bool = False,
) -> Grid:
    """The exact effect, with a batched pass for each cell (Meng et al., arXiv 2202.05262).

    `axes` are those of "layer", "head", and "pos" or "span" to sweep; the site's other entries are
    patched together. The default is layer by head where there are heads, else layer by position.
    Over several examples the result is their mean. With `restore` it is the rise in the
    counterfactual's score when the cell is taken from the prompt.
    """
    cells = _cells(model, examples, site, axes)
    sites = cells.by_span
    if "layer" in cells.axes:  # Each layer is a sweep of its own, which starts there.
        sites = [one.in_layer(layer) for one in sites for layer in cells.axes["layer"]]
    patches = [from_counterfactual(one, source) for one in sites]

    def effects(index: int) -> Pending[Tensor]:
        example = to_patch(model, cells.examples[index], restore)
        variants = (_one_at_a_time(model, cells, example, patch) for patch in patches)
        scores = together([totals(example), *(totals(example, edits) for edits in variants)])
        drops = scores.then(lambda found: found[0] - torch.cat(found[1:]))
        return drops.then(torch.neg) if restore else drops

    order = sorted(range(len(cells.examples)), key=lambda i: len(cells.examples[i].tokens))
    found = zip(order, results(model, map(effects, order)), strict=True)
    return cells.grid(model, found, named("activation patching", restore))


def attribution_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = "edited",
    restore: bool = False,
) -> Grid:
    """`activation_patching` to first order, from one backward pass (arXiv 2310.10348)."""
    cells = _cells(model, examples, site, axes)
    patches = [from_counterfactual(one, source) for one in cells.by_span]

    def run(indices: Sequence[int]) -> list[Tensor]:
        """The slope of each score in the share of each cell that is patched, at a share of 0."""
        batch = [to_patch(model, cells.examples[index], restore) for index in indices]
        with differentiable():
            zeros = model.adapter.embedding.new_zeros(len(batch), len(patches), *cells.shape)
            shares = widen(zeros).requires_grad_()
            edits = [_in_shares(cells, patches, own) for own in shares]
            found = trace(model, batch, [], edits=edits, keep_graph=True)
            (slopes,) = pull_back(found.values, [shares], found.totals.to(found.values))
        return list(slopes if restore else -slopes)

    found = budget.by_example(model, cells.examples, run, "backward")
    return cells.grid(model, found, named("attribution patching", restore))


def named(method: str, restore: bool) -> str:
    return f"restoring by {method}" if restore else method


def _cells(model: Model, examples: Examples, given: Site | str, axes: Axes) -> Cells:
    site = on_the_prompt(one_site(given))
    usual = ("layer", "head") if site.has_heads else ("layer", "pos")
    cells = Cells.of(model, examples, site, [axes] if isinstance(axes, str) else axes or usual)
    for example in cells.examples:
        for one in cells.by_span:
            source_positions(one, example)
    return cells


def _one_at_a_time(model: Model, cells: Cells, example: Example, patch: Edit) -> Intervention:
    """A variant for each head and position."""
    _, n_heads, n_positions = cells.shape
    heads, orders = torch.cartesian_prod(torch.arange(n_heads), torch.arange(n_positions)).T

    def where(place: Place) -> Tensor:
        is_head = heads[place.variants, None] == torch.arange(n_heads)
        is_position = orders[place.variants, None] == torch.arange(n_positions)
        return _laid_out(cells, is_head[:, :, None] & is_position[:, None], place)

    assert isinstance(patch.site, Site)
    starts = patch.site.position_indices(example)
    if starts.equal(source_positions(patch.site, example)):
        starts = starts.clamp(min=first_difference(model, example))
    edit = _with_value(patch, where)
    return Intervention((dataclasses.replace(edit, variants=len(heads), starts=starts[orders]),))


def _in_shares(
    cells: Cells, patches: list[Edit], shares: Float[Tensor, "span layer head pos"]
) -> Intervention:
    def blended(patch: Edit, own: Tensor) -> Edit:
        def share(place: Place) -> Tensor:
            layer = cells.axes["layer"].index(place.layer) if "layer" in cells.axes else 0
            return _laid_out(cells, own[layer, None], place)

        return dataclasses.replace(_with_value(patch, share), change=_blend)

    return Intervention(tuple(map(blended, patches, shares)))


def _laid_out(cells: Cells, table: Tensor, place: Place) -> Tensor:
    """From [variant, head, pos] to the axes of the site's slice."""
    if "pos" in cells.axes:
        table = table[:, :, place.order]
    table = table.transpose(1, 2)
    return table[..., None] if cells.site.has_heads else table


def _with_value(patch: Edit, value: Callable[[Place], Tensor]) -> Edit:
    def values(place: Place) -> list[Tensor]:
        assert patch.values is not None
        return [*patch.values(place), value(place)]

    return dataclasses.replace(patch, values=values)


def _blend(x: Tensor, hook: NamedPoint, new: Tensor, share: Tensor) -> Tensor:
    # Masked attention scores are infinite, and count for nothing.
    return x + share * (new - x.detach()).nan_to_num(0, 0, 0)
