"""The cells that a patching sweep visits, in either direction, and the grid that it gives."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mechattr.core.alignment import prompt_spans
from mechattr.core.example import Example
from mechattr.core.grid import Grid
from mechattr.core.readouts import negative_kl
from mechattr.core.site import Site
from mechattr.interventions.embeddings import first_true
from mechattr.runtime.checks import check, explained
from mechattr.runtime.model import Examples, Model, as_examples
from mechattr.runtime.sweeps import clean_logits
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import finite

Axes = Sequence[str] | None
_ORDER = ("layer", "head", "pos", "span")


@dataclass(frozen=True)
class Cells:
    examples: list[Example]
    site: Site
    axes: dict[str, list[Any]]
    """The entries of those that are swept."""

    @classmethod
    def of(cls, model: Model, examples: Examples, site: Site, axes: Sequence[str]) -> "Cells":
        layout, listed = model.adapter.layout, checked(model, examples)
        known = [axis for axis in _ORDER if site.has_heads or axis != "head"]
        for axis in axes:
            if axis not in known:
                raise unknown("axis", axis, known)
        entries: dict[str, list[Any]] = {"layer": list(site.names(layout))}
        entries["head"] = site.head_indices(layout)
        if "pos" in axes:
            entries["pos"] = _shared_positions(site, listed, axes)
        if "span" in axes:
            entries["span"] = _shared_spans(site, listed)
        return cls(listed, site, {axis: entries[axis] for axis in _ORDER if axis in axes})

    @property
    def shape(self) -> list[int]:
        """[layer, head, pos], with 1 for an axis that is not swept."""
        return [len(self.axes[axis]) if axis in self.axes else 1 for axis in _ORDER[:3]]

    @property
    def by_span(self) -> list[Site]:
        """The site at each span that is swept, or else the site itself."""
        return [self.site.at_positions(span) for span in self.axes.get("span", ())] or [self.site]

    def grid(self, model: Model, found: Iterable[tuple[int, Tensor]], method: str) -> Grid:
        """From each example's index, and its values in the order of [span, layer, head, pos]."""
        by_index, shape = dict(found), [len(entries) for entries in self.axes.values()]
        each = torch.stack([by_index[index].cpu().flatten() for index in sorted(by_index)])
        each = each.unflatten(1, (len(self.by_span), -1)).mT.reshape(len(each), *shape)
        return mean_grid(model, self.examples, each, self.axes, self.site, method)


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
    return [explained(model, example) for example in listed]


def to_patch(model: Model, example: Example, restore: bool) -> Example:
    """What is run and patched. To restore is to patch the counterfactual from the example."""
    if not restore:
        return example
    swapped = example.swapped()
    check(model, swapped)
    if example.readout != "kl":
        return swapped
    clean = clean_logits(model, example)

    def kl_from_the_example(rows: Tensor) -> Tensor:
        return negative_kl(rows.unflatten(0, (-1, len(clean))), clean).flatten()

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
