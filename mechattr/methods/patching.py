"""Which layers, heads and positions carry the difference between a prompt and its counterfactual.

Both functions score f(prompt) - f(prompt with one cell taken from the counterfactual), where f is
`model.score`, so a high score marks what the answer rests on. Both use the edit of `ma.patch`. By
default the model's edits hold in both runs; `source="plain"` runs the counterfactual without them.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import NamedPoint
from mechattr.core.edits import SOURCE, Edit, Intervention, Place, Source
from mechattr.core.example import Example, require_one_question
from mechattr.core.grid import Grid
from mechattr.core.readouts import negative_kl
from mechattr.core.site import Site, one_site
from mechattr.core.sweeps import Pending, target_logits, together, totals
from mechattr.core.units import prompt_spans
from mechattr.interventions.edits import (
    first_true,
    from_counterfactual,
    on_the_prompt,
    source_positions,
)
from mechattr.runtime.checks import check, check_site, where_it_fits
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import differentiable, finite, pull_back, to_host, widen

Axes = Sequence[str] | None
_ORDER = ("layer", "head", "pos", "span", "feature")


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


@dataclass(frozen=True)
class GridCells:
    examples: list[Example]
    site: Site
    axes: dict[str, list[Any]]
    """The entries of those that are swept."""
    active: list[list[int]] | None = None
    """For each example, the only features of a dictionary that a patch would change."""

    @classmethod
    def of(cls, model: Model, examples: Examples, site: Site, axes: Sequence[str]) -> "GridCells":
        layout, listed = model.layout, checked(model, examples)
        axes = chosen_axes(model, listed, site, axes)
        entries: dict[str, list[Any]] = {"layer": list(site.names(layout))}
        entries["head"] = site.head_indices(layout)
        if "pos" in axes:
            entries["pos"] = _shared_positions(site, listed, axes)
        if "span" in axes:
            entries["span"] = _shared_spans(site, listed)
        if "feature" in axes:
            entries["feature"] = site.feature_indices(layout)
        return cls(listed, site, {axis: entries[axis] for axis in _ORDER if axis in axes})

    def with_active(self, active: Iterable[set[int]]) -> "GridCells":
        own = [sorted(features) or [0] for features in active]
        axes = self.axes | {"feature": sorted(set().union(*own))}
        return dataclasses.replace(self, axes={axis: axes[axis] for axis in self.axes}, active=own)

    def of_example(self, index: int) -> "GridCells":
        if self.active is None:
            return self
        axes = self.axes | {"feature": self.active[index]}
        site = self.site.narrowed(features=self.active[index])
        return GridCells([self.examples[index]], site, {axis: axes[axis] for axis in self.axes})

    @property
    def shape(self) -> list[int]:
        """[layer, head, pos, feature], with 1 for an axis that is not swept."""
        return [len(self.axes.get(axis, [0])) for axis in _ORDER if axis != "span"]

    @property
    def by_span(self) -> list[Site]:
        """The site at each span that is swept, or else the site itself."""
        return [self.site.at_positions(span) for span in self.axes.get("span", ())] or [self.site]

    def grid(self, model: Model, found: Mapping[int, Tensor], method: str) -> Grid:
        """From each example's values, by its index, in the order of span and then `shape`."""
        shape = [len(entries) for entries in self.axes.values()]
        each = torch.stack([self._filled(index, found[index].cpu()) for index in sorted(found)])
        each = each.transpose(1, 2).reshape(len(each), *shape)
        return mean_grid(model, self.examples, each, self.axes, self.site, method)

    def _filled(self, index: int, values: Tensor) -> Float[Tensor, "span cell feature"]:
        """With zeros for the features that are active in other examples alone."""
        values = values.reshape(len(self.by_span), -1, self.of_example(index).shape[-1])
        if self.active is None or "feature" not in self.axes:
            return values
        every, own = torch.tensor(self.axes["feature"]), torch.tensor(self.active[index])
        filled = values.new_zeros(*values.shape[:2], len(every))
        return filled.index_copy(2, torch.searchsorted(every, own), values)


def _cells(
    model: Model, examples: Examples, given: Site | str, axes: Axes, source: Source, restore: bool
) -> GridCells:
    site = on_the_prompt(one_site(given))
    site = where_it_fits(model, site)
    usual = [axis for axis in site.axes if axis in ("head", "feature")]
    cells = GridCells.of(model, examples, site, axes or ["layer", *(usual or ["pos"])])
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


def _one_at_a_time(model: Model, cells: GridCells, example: Example, patch: Edit) -> Intervention:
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
    cells: GridCells, shares: Float[Tensor, "span layer head pos feature"], source: Source
) -> Intervention:
    def blended(patch: Edit, own: Tensor) -> Edit:
        def share(place: Place) -> Tensor:
            layer = cells.axes["layer"].index(place.layer) if "layer" in cells.axes else 0
            return _laid_out(cells, own[layer, None], place)

        return dataclasses.replace(_with_value(patch, share), change=_blend)

    patches = (from_counterfactual(site, source) for site in cells.by_span)
    return Intervention(tuple(map(blended, patches, shares)))


def _laid_out(cells: GridCells, table: Tensor, place: Place) -> Tensor:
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


def chosen_axes(
    model: Model, examples: Sequence[Example], site: Site, axes: Sequence[str], besides: str = ""
) -> list[str]:
    """Raises unless the model has the site, and the site has the axes."""
    listed = [axes] if isinstance(axes, str) else list(axes)
    is_error = site.basis is not None and site.basis.role == "error"
    lacks = {"head": not site.has_heads, "feature": site.has_keys or is_error, besides: True}
    known = [axis for axis in _ORDER if not lacks.get(axis)]
    for axis in listed:
        if axis not in known:
            raise unknown("axis", axis, known)
    check_site(model, examples, site)
    if "feature" in listed:
        model.require_neurons(site.narrowed(features=0))
    return listed


def mean_grid(
    model: Model,
    examples: Sequence[Example],
    each: Tensor,
    axes: dict[str, list[Any]],
    site: Site,
    method: str,
) -> Grid:
    scores, prompts = finite(each.mean(dim=0)), tuple(example.prompt for example in examples)
    return Grid(scores, axes, site, examples[0], method, each, prompts, model.origin())


def checked(model: Model, examples: Examples) -> list[Example]:
    listed = as_examples(examples)
    if not listed:
        raise MechattrError("Give one or more examples, as from model.examples(rows).")
    for example in listed:
        check(model, example)
    require_one_question(listed)
    return listed


def to_patch(model: Model, example: Example, restore: bool) -> Example:
    """What is run and patched. To restore is to patch the counterfactual from the example."""
    if not restore:
        return example
    swapped = example.swapped()
    check(model, swapped)
    if example.readout != "kl":
        return swapped
    clean = model.run(target_logits(example))

    def kl_from_the_example(rows: Tensor) -> Tensor:
        return negative_kl(rows.unflatten(0, (-1, len(clean))), clean, example.head).flatten()

    return dataclasses.replace(swapped, readout=kl_from_the_example)


def first_difference(model: Model, example: Example) -> int:
    """Before this position a causal model's activations are the counterfactual's already."""
    other = example.counterfactual
    if model.intervention.edits:
        return 0
    length = min(example.n_prompt, other.n_prompt)
    return int(first_true(example.tokens[:length] != other.tokens[:length]))


def _shared_positions(site: Site, examples: list[Example], axes: Sequence[str]) -> list[int]:
    positions = {tuple(site.position_indices(example).tolist()) for example in examples}
    if len(positions) > 1 or "span" in axes:
        raise MechattrError(
            "A mean by position needs examples with the same positions, and no 'span' axis. Leave "
            "'pos' out of `axes`, and sweep 'span' or name a span in the site."
        )
    return list(positions.pop())


def _shared_spans(site: Site, examples: list[Example]) -> list[str]:
    names = list(dict.fromkeys(name for example in examples for name in prompt_spans(example)))
    if not names or site.positions not in (None, "prompt"):
        raise MechattrError(
            "An axis of spans needs examples made with spans={...}, and a site with no positions."
        )
    for example in examples:
        if missing := set(names) - set(example.spans):
            raise MechattrError(
                f"{example.prompt!r} has no span {min(missing)!r}. Give every example the same."
            )
    return names
