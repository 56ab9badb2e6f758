"""`ma.check`, which `mechattr check` calls too."""

import functools
import os
from typing import Any

import torch

from mechattr.adapters.loading import load_plain
from mechattr.checking.report import Check, DiffersError, require_same, tried
from mechattr.checking.twins import SITES, Twins
from mechattr.circuits.circuit import Circuit
from mechattr.core.intervention import NO_EDITS, Capability, Reach
from mechattr.core.site import Site
from mechattr.interventions.patching import patch
from mechattr.interventions.routing import fixed
from mechattr.methods.attention import Rollout
from mechattr.methods.base import Method
from mechattr.methods.deeplift import DeepLIFT
from mechattr.methods.gim import GIM
from mechattr.methods.grad_ellm import GradELLM
from mechattr.methods.lrp import AttnLRP
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model, load
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError

_METHODS: dict[str, Method] = {
    "Grad-ELLM": GradELLM.recommended(),
    "AttnLRP": AttnLRP(),
    "GIM": GIM(),
    "Rollout": Rollout(),
}


def check(model: Model | str | os.PathLike[str], plain: Any = None, **options: Any) -> Check:
    """Compare a model with plain `transformers`, and say what works, what is refused and why.

    `model` is a name for `ma.load`, which takes the `options`, or a model that has been loaded. Its
    edits are left out. A second copy is loaded to compare with, unless you give it as `plain`, in
    eval mode and with eager attention. The texts are a dozen tokens long.
    """
    if isinstance(model, str | os.PathLike):
        model = load(model, **options)
    require_model(model)
    cfg, tokenizer = model.hooked.cfg, model.processor.tokenizer
    if plain is None:
        if (name := getattr(cfg, "source", None)) is None:
            raise MechattrError(
                "This model did not come from ma.load. Give another copy of its Hugging Face model "
                "as `plain`."
            )
        place, is_trusted = model.device, options.get("trust_remote_code", False)
        device_map = options.get("device_map")
        plain, tokenizer = load_plain(
            name,
            None if device_map else place,
            device_map,
            model.dtype,
            cfg.revision,
            is_trusted,
        )
    elif plain is model.original and model.is_causal:
        raise MechattrError("TransformerLens has taken `plain` over. Load another copy of it.")
    with torch.no_grad():
        attempts = _attempts(Twins(model.with_edits(NO_EDITS), plain, tokenizer))
        lines = tuple(tried(*attempt) for attempt in progress("checks", attempts))
    return Check(model.origin()["name"] or type(plain).__name__, lines)


def _attempts(twins: Twins) -> list[tuple[str, str, Any]]:
    model, partial = twins.model, functools.partial
    whole = {"tokens": twins.tokens, "logits": twins.logits, "gradients": twins.gradients}
    is_classifier = model.is_classifier
    whole |= {"sentence pairs": twins.pair} if is_classifier else {"generation": twins.generation}
    whole["the sum of the stream"] = twins.stream
    shortcuts = [one for one in Capability if one not in (Capability.NEURONS, Capability.EDGES)]
    tools = {name: partial(_as_without_shortcuts, twins, one) for name, one in _METHODS.items()}
    tools |= {"DeepLIFT": partial(_conserves, twins), "fixed routing": partial(_holds, twins)}
    return [
        *(("Model", name, attempt) for name, attempt in whole.items()),
        *(("Sites, read and edited", kind, partial(twins.site, kind)) for kind in SITES),
        *(("Shortcuts", one.value, partial(twins.shortcut, one)) for one in shortcuts),
        *(
            ("Tools that need more than gradients", name, attempt)
            for name, attempt in tools.items()
        ),
        ("Tools that need more than gradients", "circuits", partial(_reroutes, twins)),
    ]


def _as_without_shortcuts(twins: Twins, method: Method) -> None:
    views = twins.model, twins.model.reaching(Reach.BATCH)
    fast, slow = (method(view, twins.example).scores for view in views)
    require_same(fast, slow, twins.dtype, "With shortcuts it")


def _conserves(twins: Twins) -> None:
    gap = DeepLIFT()(twins.model, twins.example).checks["relative_gap"]
    if gap > max(0.05, 64 * torch.finfo(twins.dtype).eps):
        raise DiffersError(f"Its scores miss f(input) - f(baseline) by {gap:.0%}.")


def _reroutes(twins: Twins) -> None:
    """Dropping every edge into a head's queries, or out of an MLP, is patching that activation."""
    model, ids = twins.model, twins.ids.tolist()
    whole, layer = Circuit.of(model), min(1, model.layout.n_layers - 1)
    example = model.example(ids, [5], readout="log_odds", counterfactual=[ids[0], *ids[:0:-1]])
    edges = whole.frame()
    for end, name, site in (
        ("destination", f"a{layer}.h0<q>", Site("q", layer, 0)),
        ("source", "m0", Site("mlp_out", 0)),
    ):
        dropped = whole.with_mask(torch.tensor((edges[end] != name).to_numpy()))
        clean, found, expected = model.sweep(example, [NO_EDITS, dropped, patch(site)])
        effect = (expected - clean).abs() + 0.2  # A head may hardly matter, and logits round.
        require_same(found, expected, twins.dtype, f"Dropping the edges of {name}", effect)


def _holds(twins: Twins) -> None:
    model, example = twins.model, twins.example
    held = model.under(fixed(model, example))
    twins.same_logits(held.logits(example), model.logits(example), "The clean pass")
