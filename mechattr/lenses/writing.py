"""What one neuron, direction or feature adds to the residual stream, and so to the logits."""

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.site import IN_THE_STREAM, NEURONS, Site, one_site
from mechattr.runtime.checks import check_site
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.text import prompts

_THROUGH = {"z": "attn_out", "post": "mlp_out"}
"""The kinds that reach the stream through one linear map, and where that ends."""
_CARRIER = prompts.bare([0])


def one_feature(model: Model, site: Site) -> Site:
    site, layout = one_site(site), model.layout
    check_site(model, [], site)
    heads = len(site.head_indices(layout)) if site.has_heads else 1
    if site.has_keys or len(site.names(layout)) * heads * len(site.feature_indices(layout)) > 1:
        raise MechattrError(
            f"{site} is more than one number at a token. Give one neuron, direction or feature in "
            "one layer, such as ma.Site('post', layers=3, features=17) or sae.features(5)."
        )
    return site


def writes_to_the_stream(site: Site) -> bool:
    is_neuron = site.kind in NEURONS and site.basis is None
    return is_neuron or site.kind in (*_THROUGH, *IN_THE_STREAM)


def layer_after(model: Model, site: Site) -> int:
    """The first block whose output holds what the site writes."""
    (layer,) = site.names(model.layout)
    return max(0, layer - 1) if site.kind == "resid_pre" else layer


def written(model: Model, site: Site) -> Float[Tensor, "d_model"]:
    """Its direction in the stream, of length 1. The model's own code applies the weights."""
    site = one_feature(model, site)
    if not writes_to_the_stream(site):
        raise MechattrError(
            f"{site.kind!r} is not written to the residual stream. Give a feature of the stream, "
            "of 'z' or of the neurons."
        )
    kind = "post" if site.kind in NEURONS else site.kind
    vector = _own_vector(model, site)
    if kind in _THROUGH:
        whole, output = Site(kind, site.layers), Site(_THROUGH[kind], site.layers)

        def with_only(value: Tensor) -> Tensor:
            view = model.with_edits(whole.edit(lambda x: value, pointwise=True))
            (found,) = view.record([_CARRIER], [output]).values()
            return widen(found).cpu()

        large = vector * vector.numel() ** 0.5 / vector.norm()
        vector = with_only(large) - with_only(0 * large)
    return torch.nn.functional.normalize(vector.flatten(), dim=0)


def promotion(model: Model, site: Site) -> Float[Tensor, "vocab"]:
    """The logit lens of what it writes, less that of nothing, about their mean.

    So the final norm's bias, which favours common tokens whatever is written, drops out.
    """
    vector = written(model, site)
    states = torch.stack([vector * len(vector) ** 0.5, 0 * vector])[:, None]
    own, of_nothing = widen(model.unembed(_CARRIER, states, torch.tensor([0]))[:, 0]).cpu()
    return own - of_nothing - (own - of_nothing).mean()


def _own_vector(model: Model, site: Site) -> Float[Tensor, "1 1 ..."]:
    """In the axes of its hook point."""
    layout, whole = model.layout, Site(site.kind)
    heads = [len(whole.head_indices(layout))] if whole.has_heads else []
    vector = torch.zeros(1, 1, *heads, whole.width(layout))
    if site.basis is None:
        vector[(0, 0, *site.head_indices(layout)[: len(heads)], *site.feature_indices(layout))] = 1
        return vector
    # A decoder may depend on the vector that was encoded, so it is given a real one.
    (x,) = model.record([_CARRIER], [site]).values()
    vectors, chosen = site.basis.vectors(x), torch.tensor(site.feature_indices(layout))
    with torch.no_grad():
        shift = site.basis.shift(vectors, chosen.to(x.device), vectors.new_ones(1, 1))
    return site.basis.shifted(vector, shift.cpu())
