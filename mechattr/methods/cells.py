"""The cells that a patching sweep visits, in either direction, and the grid that it gives."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.alignment import prompt_spans
from mechattr.core.example import Example, require_one_question
from mechattr.core.grid import Grid
from mechattr.core.readouts import negative_kl
from mechattr.core.site import Site
from mechattr.core.sweeps import target_logits
from mechattr.interventions.embeddings import first_true
from mechattr.runtime.checks import check, check_site
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import finite

Axes = Sequence[str] | None
_ORDER = ("layer", "head", "pos", "span", "feature")


@dataclass(frozen=True)
class Cells:
    examples: list[Example]
    site: Site
    axes: dict[str, list[Any]]
    """The entries of those that are swept."""
    active: list[list[int]] | None = None
    """For each example, the only features of a dictionary that a patch would change."""

    @classmethod
    def of(cls, model: Model, examples: Examples, site: Site, axes: Sequence[str]) -> "Cells":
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

    def with_active(self, active: Iterable[set[int]]) -> "Cells":
        own = [sorted(features) or [0] for features in active]
        axes = self.axes | {"feature": sorted(set().union(*own))}
        return dataclasses.replace(self, axes={axis: axes[axis] for axis in self.axes}, active=own)

    def of_example(self, index: int) -> "Cells":
        if self.active is None:
            return self
        axes = self.axes | {"feature": self.active[index]}
        site = self.site.narrowed(features=self.active[index])
        return Cells([self.examples[index]], site, {axis: axes[axis] for axis in self.axes})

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
