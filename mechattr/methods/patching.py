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
from mechattr.core.intervention import SOURCE, Edit, Intervention, Place, Source
from mechattr.core.site import Site, one_site
from mechattr.core.sweeps import Pending, together, totals
from mechattr.interventions.patching import from_counterfactual, on_the_prompt, source_positions
from mechattr.methods.cells import Axes, Cells, first_difference, to_patch
from mechattr.runtime.checks import where_it_fits
from mechattr.runtime.model import Examples, Model
from mechattr.support.numerics import differentiable, pull_back, to_host, widen


def activation_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = SOURCE,
    restore: bool = False,
) -> Grid:
    """The exact effect, with a batched pass for each cell (Meng et al., arXiv 2202.05262).

    `axes` are those of "layer", "head", "pos" or "span", and "feature" to sweep; the site's other
    entries are patched together. The default is layer by head where there are heads, else layer by
    position; features take the place of positions where the site names some. A dictionary's are
    those active in a prompt or its counterfactual. Over several examples the result is their mean.
    With `restore` it is the rise in the counterfactual's score when the cell is taken from the
    prompt.
    """
    cells = _cells(model, examples, site, axes, source, restore)

    def effects(index: int) -> Pending[Tensor]:
        example, own = to_patch(model, cells.examples[index], restore), cells.of_example(index)
        sites = own.by_span
        if "layer" in own.axes:  # Each layer is a sweep of its own, which starts there.
            sites = [one.in_layer(layer) for one in sites for layer in own.axes["layer"]]
        patches = (from_counterfactual(one, source) for one in sites)
        variants = (_one_at_a_time(model, own, example, patch) for patch in patches)
        scores = together([totals(example), *(totals(example, edits) for edits in variants)])
        drops = scores.then(lambda found: found[0] - torch.cat(found[1:]))
        return drops.then(torch.neg) if restore else drops

    order = sorted(range(len(cells.examples)), key=lambda i: len(cells.examples[i].tokens))
    found = dict(zip(order, model.run_each(map(effects, order)), strict=True))
    return cells.grid(model, found, named("activation patching", restore))


def attribution_patching(
    model: Model,
    examples: Examples,
    site: Site | str,
    axes: Axes = None,
    *,
    source: Source = SOURCE,
    restore: bool = False,
) -> Grid:
    """`activation_patching` to first order, from one backward pass (arXiv 2310.10348)."""
    cells = _cells(model, examples, site, axes, source, restore)

    def effects(indices: Sequence[int]) -> list[Tensor]:
        """The slope of each score in the share of each cell that is patched, at a share of 0."""
        batch = [to_patch(model, cells.examples[index], restore) for index in indices]
        each = [cells.of_example(index) for index in indices]
        with differentiable():
            zeros = (
                torch.zeros(len(one.by_span), *one.shape, dtype=model.dtype, device=model.device)
                for one in each
            )
            shares = [widen(own).requires_grad_() for own in zeros]
            edits = [_in_shares(*pair, source) for pair in zip(each, shares, strict=True)]
            found = model.trace(batch, [], edits=edits, keep_graph=True)
            slopes = pull_back(found.values, shares, found.totals.to(found.values))
        return [slope if restore else -slope for slope in to_host(slopes)]

    roomy = model.with_room_for(len(set().union(*cells.active or ())))
    found: dict[int, Tensor] = {}
    for attempt in roomy.batches(cells.examples, "backward"):
        with attempt as rows:
            found.update(zip(rows, effects(rows), strict=True))
    return cells.grid(model, found, named("attribution patching", restore))


def named(method: str, restore: bool) -> str:
    return f"restoring by {method}" if restore else method


def _cells(
    model: Model, examples: Examples, given: Site | str, axes: Axes, source: Source, restore: bool
) -> Cells:
    site = on_the_prompt(one_site(given))
    site = where_it_fits(model, site)
    usual = ["head"] * site.has_heads + ["feature"] * site.names_features
    cells = Cells.of(model, examples, site, axes or ["layer", *(usual or ["pos"])])
    for example in cells.examples:
        for one in cells.by_span:
            source_positions(one, example)
    if not site.is_sparse or site.features is not None:
        return cells
    patched = [example.swapped() if restore else example for example in cells.examples]
    under = (edit for edit in model.intervention.edits if source == "edited" and not edit.source)
    others = [example.counterfactual for example in patched]
    theirs = model.with_edits(Intervention(tuple(under))).active_features(others, site)
    return cells.with_active(map(set.union, model.active_features(patched, site), theirs))


def _one_at_a_time(model: Model, cells: Cells, example: Example, patch: Edit) -> Intervention:
    """A variant for each head, position and feature."""
    shape = torch.Size(cells.shape[1:])
    orders = torch.arange(shape.numel()) // shape[2] % shape[1]

    def where(place: Place) -> Tensor:
        is_own = place.variants[:, None] == torch.arange(shape.numel())
        return _laid_out(cells, is_own.unflatten(1, shape), place)

    assert isinstance(patch.site, Site)
    starts = patch.site.position_indices(example)
    if starts.equal(source_positions(patch.site, example)):
        starts = starts.clamp(min=first_difference(model, example))
    edit = _with_value(patch, where)
    return Intervention((dataclasses.replace(edit, variants=len(orders), starts=starts[orders]),))


def _in_shares(
    cells: Cells, shares: Float[Tensor, "span layer head pos feature"], source: Source
) -> Intervention:
    def blended(patch: Edit, own: Tensor) -> Edit:
        def share(place: Place) -> Tensor:
            layer = cells.axes["layer"].index(place.layer) if "layer" in cells.axes else 0
            return _laid_out(cells, own[layer, None], place)

        return dataclasses.replace(_with_value(patch, share), change=_blend)

    patches = (from_counterfactual(site, source) for site in cells.by_span)
    return Intervention(tuple(map(blended, patches, shares)))


def _laid_out(cells: Cells, table: Tensor, place: Place) -> Tensor:
    """From [variant, head, pos, feature] to the axes of the site's slice."""
    if "pos" in cells.axes:
        table = table[:, :, place.order]
    table = table.transpose(1, 2)
    return table if cells.site.has_heads else table[:, :, 0]


def _with_value(patch: Edit, value: Callable[[Place], Tensor]) -> Edit:
    def values(place: Place) -> list[Tensor]:
        assert patch.values is not None
        return [*patch.values(place), value(place)]

    return dataclasses.replace(patch, values=values)


def _blend(x: Tensor, hook: NamedPoint, new: Tensor, share: Tensor) -> Tensor:
    # Masked attention scores are infinite, and count for nothing.
    return x + share * (new - x.detach()).nan_to_num(0, 0, 0)
