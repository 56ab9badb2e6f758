"""Whether attention may react to a perturbation: `(model, example) -> Intervention`."""

from collections.abc import Callable

from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.model import Model
from mechattr.core.site import Site
from mechattr.interventions.patching import patch

Routing = Callable[[Model, Example], Intervention]


def dynamic(model: Model, example: Example) -> Intervention:
    """An ordinary forward pass: attention is recomputed."""
    return Intervention()


def fixed(model: Model, example: Example) -> Intervention:
    """Every head keeps the pattern that it has on the clean example (arXiv 2601.03089).

    Values, norms and MLPs are recomputed. One copy serves a whole batch; where the patterns would
    pass the memory budget, the clean queries and keys are kept instead, which give the same.
    """
    engine = model.engine
    cfg, patterns = engine.backend.cfg, Site("pattern")
    for name in patterns.names(engine.backend).values():
        engine.backend.require_editable(name)
    size = cfg.n_layers * cfg.n_heads * len(example.tokens) ** 2 * engine.backend.embedding.itemsize
    sites = [patterns] if size <= engine.budget else [Site("q"), Site("k")]
    return patch(sites, model.record(example, sites))
