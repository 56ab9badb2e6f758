"""Whether attention may react to a perturbation: `(model, example) -> Intervention`."""

import dataclasses
from collections.abc import Callable

from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.site import Site, hook_name
from mechattr.interventions.patching import patch
from mechattr.runtime.model import Model

Routing = Callable[[Model, Example], Intervention]


def dynamic(model: Model, example: Example) -> Intervention:
    """An ordinary forward pass: attention is recomputed."""
    return Intervention()


def fixed(model: Model, example: Example) -> Intervention:
    """Every head keeps the pattern that it has on the clean example (arXiv 2601.03089).

    Values, norms and MLPs are recomputed. One copy serves a whole batch; where the patterns would
    pass the memory budget, the clean queries and keys are kept instead, which give the same.
    """
    layout, patterns = model.layout, Site("pattern")
    patterns.names(layout)
    size = layout.n_layers * layout.n_heads * len(example.tokens) ** 2 * model.dtype.itemsize
    sites = [patterns] if size <= model.memory_budget() else [Site("q"), Site("k")]
    return _held(model, example, sites)


def fixed_experts(model: Model, example: Example) -> Intervention:
    """As `fixed`, and each router keeps its logits: tokens keep their experts and weights."""
    layout = model.layout
    layers = [n for n in range(layout.n_layers) if hook_name("router", n) in layout.points]
    return fixed(model, example) + _held(model, example, [Site("router", layers or None)])


def _held(model: Model, example: Example, sites: list[Site]) -> Intervention:
    edits = patch(sites, model.record(example, sites)).edits
    return Intervention(tuple(dataclasses.replace(edit, of_tokens=True) for edit in edits))
