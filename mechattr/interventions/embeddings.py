"""Variants of an example that differ in their token embeddings."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechattr.core.intervention import Edit, Intervention, overwrite
from mechattr.core.site import Site

Replacement = Callable[[Tensor, Tensor], Sequence[Tensor]]
"""From the variants and positions of one batch to their new embeddings, and perhaps a mask of where
those go. Both broadcast to [variant, pos, d_model]."""


def replace_embeddings(
    replacement: Replacement, variants: int, starts: Int[Tensor, "#variant"] | None = None
) -> Intervention:
    """It stands for another input, so the view's edits and the user's hooks act on the result."""
    edit = Edit(
        "embeddings",
        Site("embed"),
        overwrite,
        lambda place: replacement(place.variants, place.positions),
        variants=variants,
        starts=starts,
        comes_first=True,
        of_tokens=True,
    )
    return Intervention((edit,))


def fill_tokens(
    fill: Float[Tensor, "pos d_model"], replaced: Bool[Tensor, "variant pos"]
) -> Intervention:
    def replacement(variants: Tensor, positions: Tensor) -> Sequence[Tensor]:
        return fill[None, positions], replaced[variants[:, None], positions, None]

    (edit,) = replace_embeddings(replacement, len(replaced), first_true(replaced)).edits
    return Intervention((dataclasses.replace(edit, changed=replaced),))


def feed(embeddings: Float[Tensor, "pos d_model"]) -> Intervention:
    return fill_tokens(embeddings, torch.ones(1, len(embeddings), dtype=torch.bool))


def first_true(mask: Bool[Tensor, "*batch pos"]) -> Int[Tensor, "*batch"]:
    """The length, where there is none."""
    return (~mask).cumprod(dim=-1).sum(dim=-1)
