"""The texts that directions are found on and dictionaries measured on."""

from collections.abc import Iterable

import torch
from jaxtyping import Bool
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.site import Site, one_site
from mechattr.runtime.checks import require_model, require_own
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.text import prompts
from mechattr.text.prompts import Prompt


def as_prompts(model: Model, texts: Iterable[Prompt]) -> list[Example]:
    """An example keeps its target."""
    require_model(model)
    is_several = isinstance(texts, Iterable) and not isinstance(texts, str | dict)
    listed = []
    for number, text in enumerate(texts if is_several else ()):
        try:
            example = text if isinstance(text, Example) else prompts.encode(model.processor, text)
            require_own(model, example)
        except MechattrError as error:
            raise MechattrError(f"Text {number}: {error}") from error
        listed.append(example)
    if not listed:
        raise MechattrError("Give a list of texts, with at least one in it.")
    return listed


def is_ordinary(model: Model, example: Example) -> Bool[Tensor, "pos"]:
    """Neither special nor first. A decoder's first position is far larger than any other."""
    positions = torch.arange(model.processor.input_length(example))
    return ~example.special[positions] & (positions > 0)


def one_vector_each(site: Site | str, who: str) -> Site:
    """A site that has one vector at each position, with its heads side by side."""
    site = one_site(site)
    if site.has_keys or site.features is not None or site.basis is not None:
        raise MechattrError(
            f"{who} needs a whole activation of fixed width, such as ma.Site('resid_post', "
            f"layers=3), and not {site}."
        )
    return site


def in_one_layer(site: Site | str, who: str) -> Site:
    site = one_vector_each(site, who)
    if site.kind != "embed" and len(site.layers or ()) != 1:
        raise MechattrError(f"{who} needs one layer, as in ma.Site({site.kind!r}, layers=3).")
    return site
