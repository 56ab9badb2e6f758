"""Which layers, heads and positions carry the difference between a prompt and its counterfactual.

Both functions score f(prompt) - f(prompt with one cell taken from the counterfactual), where f is
`model.score`, so a high score marks what the answer rests on. The model's edits hold in both runs.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mechattr.core.backend import Hook
from mechattr.core.checks import check, explained
from mechattr.core.example import Example
from mechattr.core.gradients import trace
from mechattr.core.grid import Grid
from mechattr.core.model import Model
from mechattr.core.site import Site
from mechattr.interventions.patching import fit_keys, on_the_prompt, source_positions
from mechattr.methods.gradient import one_site, site_grid, times
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import widen
from mechattr.support.progress import progress


def activation_patching(
    model: Model, examples: Any, site: Any, axes: Sequence[str] | None = None
) -> Grid:
    """The exact effect, with a batched pass for each cell (Meng et al., arXiv 2202.05262).

    `axes` are those of "layer", "head" and "pos" to sweep; the site's other entries are patched
    together. The default is layer by head where there are heads, else layer by position. Over
    several examples the result is their mean.
    """
    return _mean_over(_exact, model, examples, site, axes)


def attribution_patching(
    model: Model, examples: Any, site: Any, axes: Sequence[str] | None = None
) -> Grid:
    """`activation_patching` to first order, from one backward pass (arXiv 2310.10348)."""
    return _mean_over(_linear, model, examples, site, axes)


def _mean_over(one: Callable[..., Grid], model: Model, examples: Any, site: Any, axes: Any) -> Grid:
    site = on_the_prompt(one_site(site))
    known = ("layer", "head", "pos") if site.has_heads else ("layer", "pos")
    axes = [axes] if isinstance(axes, str) else axes
    for axis in set(axes or ()) - set(known):
        raise unknown("axis", axis, known)
    axes = [axis for axis in known if axis in (axes or known[:2])]
    listed = [examples] if isinstance(examples, Example) else list(examples)
    for example in listed:
        check(model, example)
        source_positions(site, explained(model, example))
    if not listed or (
        "pos" in axes and len({tuple(site.position_indices(e).tolist()) for e in listed}) > 1
    ):
        raise MechattrError(
            "A mean by position needs one or more examples with the same positions. Leave 'pos' "
            "out of `axes`, and name a span in the site."
        )
    grids = [one(model, example, site, axes) for example in progress("examples", listed)]
    return dataclasses.replace(
        grids[0], scores=torch.stack([grid.scores for grid in grids]).mean(dim=0)
    )


def _sources(model: Model, example: Example, site: Site) -> dict[str, Tensor]:
    """The counterfactual's values, laid out at the example's own positions, [1, pos, ...]."""
    other, length = example.counterfactual, len(model.engine.window(example))
    own, theirs, found = site.position_indices(example), source_positions(site, example), {}

    def keep(name: str) -> Hook:
        def lay_out(x: Tensor) -> None:
            x = site.by_position(fit_keys(site, x, length))
            found[name] = x.new_zeros(1, length, *x.shape[2:])
            found[name][:, own] = x[:, theirs]

        return Hook(name, lay_out, first=True)

    hooks = [keep(name) for name in site.names(model.engine.backend).values()]
    with torch.no_grad():
        model.engine.run([other], other.tokens[None], torch.zeros(1, 0, dtype=torch.long), hooks)
    return found


def _linear(model: Model, example: Example, site: Site, axes: list[str]) -> Grid:
    names, sources = site.names(model.engine.backend), _sources(model, example, site)
    run = trace(model.engine, example, list(names.values()))
    gradients = run.of_total()
    gaps = {n: widen(x.detach()) - site.by_position(sources[n]) for n, x in run.activations.items()}
    effects = {layer: times(gradients[n], gaps[n]).sum(dim=-1) for layer, n in names.items()}
    grid = site_grid(model, example, site, effects, "attribution patching")
    return grid.sum(*(axis for axis in grid.axes if axis not in axes))


def _exact(model: Model, example: Example, site: Site, axes: list[str]) -> Grid:
    engine, sources = model.engine, _sources(model, example, site)
    names, positions = site.names(engine.backend), site.position_indices(example).tolist()
    entries = {"layer": list(names), "head": site.head_indices(engine.backend), "pos": positions}
    swept = {axis: entries[axis] for axis in axes}
    cells = torch.tensor(list(itertools.product(*swept.values())))

    def chosen(axis: str, index: Tensor, rows: slice) -> Tensor:
        """[row, index]: whether each variant patches these entries of an axis."""
        if axis in swept:
            return cells[rows, axes.index(axis), None] == index
        return torch.isin(index, torch.tensor(entries[axis])).expand(rows.stop - rows.start, -1)

    def swap(layer: int, rows: slice, fed: slice) -> Hook:
        def apply(x: Tensor) -> Tensor:
            x = site.by_position(x)
            mask = chosen("layer", torch.tensor([layer]), rows) & chosen(
                "pos", torch.arange(fed.start, fed.stop), rows
            )
            if site.has_heads:
                mask = mask[..., None] & chosen("head", torch.arange(x.shape[2]), rows)[:, None]
            return site.by_position(
                torch.where(mask[..., None].to(x.device), sources[names[layer]][:, fed], x)
            )

        return Hook(names[layer], apply, first=True)

    read = engine.reader(example)
    patched = engine.sweep(
        example,
        len(cells),
        lambda rows, fed: [swap(layer, rows, fed) for layer in names],
        lambda logits, _: example.total(read(logits)),
        start=positions[0],
    )
    clean = example.total(read(engine.clean(example))).cpu()
    effects = (clean - patched).view([len(index) for index in swept.values()])
    return Grid(effects, swept, site, example, "activation patching")
