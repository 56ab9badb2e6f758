"""One direction in an activation, as a site whose value is the coordinate along it."""

from collections.abc import Iterable, Sequence
from typing import Self

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.basis import Basis, Chosen
from mechattr.core.example import Example
from mechattr.core.intervention import digest_of
from mechattr.core.site import Site
from mechattr.features.texts import as_prompts, in_one_layer, is_ordinary, one_vector_each
from mechattr.runtime.model import Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite, widen
from mechattr.text.prompts import Prompt

_ROUNDING = 1e-5
"""About how much a float32 activation differs between batches, as a share of its length."""


class _Line(Basis):
    role = "direction"

    def __init__(self, vector: Tensor, name: str, heads: tuple[int, ...] | None) -> None:
        self.vector, self.name, self.heads = vector, name, heads
        with torch.inference_mode(False):
            scaled = vector / vector.abs().max()  # Its squares could overflow, or vanish.
            self.unit = scaled / scaled.norm()

    def digest(self) -> str | None:
        return digest_of([self.unit])

    def size(self, width: int) -> int:
        if width != len(self.unit):
            raise MechattrError(
                f"The direction {self} has {len(self.unit)} entries, but its site has {width}. "
                "Use it at the kind of site, and in the model, that it was found in."
            )
        return 1

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell 1"]:
        return x @ self.unit.to(x)[:, None]

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell 1"]
    ) -> Float[Tensor, "cell width"]:
        return change * self.unit.to(x)

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell 1"]:
        return self.read(gradient, chosen)


class Direction(Site):
    """A site whose one value is the activation's coordinate along `vector`, scaled to length 1.

    So `ma.ablate(direction)` projects it out, `ma.clamp` holds it, `ma.steer` adds to it, and
    `model.read` measures it. At a site with heads, the vector has them side by side.
    """

    basis: _Line

    def __init__(
        self, site: Site | str, vector: Tensor | ArrayLike, name: str = "direction"
    ) -> None:
        site = one_vector_each(site, "A direction")
        try:
            given = widen(torch.as_tensor(vector).detach().cpu() * 1.0).squeeze()
        except (TypeError, ValueError, RuntimeError):
            raise MechattrError(f"A direction is a site and a vector, not {vector!r}.") from None
        is_by_head = site.has_heads and given.ndim == 2
        if given.ndim > 1 and not (is_by_head and len(given) == len(site.heads or given)):
            raise MechattrError(
                f"A direction is one vector, and this has shape {list(given.shape)}. Make one "
                "from each row, and give them as a list, as in ma.ablate([first, second])."
            )
        flat = given.flatten()
        if not (flat.isfinite().all() and flat.any()):
            raise MechattrError("The vector is all zeros or not finite, so it has no direction.")
        vars(self).update(vars(site.in_basis(_Line(flat, name, site.heads))))

    @classmethod
    def from_means(
        cls,
        model: Model,
        texts: Iterable[Prompt],
        others: Iterable[Prompt],
        site: Site | str,
        name: str = "direction",
    ) -> Self:
        """The site's mean over `texts`, less its mean over `others` (arXiv 2310.06824).

        Each text counts once, by its mean over the site's positions. If the site names none, those
        are all but the first and the special tokens.
        """
        site = in_one_layer(site, "A direction")
        own, theirs = (
            vector_of_each(model, as_prompts(model, one), site) for one in (texts, others)
        )
        difference = own.mean(dim=0) - theirs.mean(dim=0)
        rounding = max(_ROUNDING, torch.finfo(model.dtype).eps / 2)
        if difference.norm() <= rounding * own.norm(dim=1).mean():
            raise MechattrError(
                f"The two sets of texts have the same mean at {site}, but for rounding. Use texts "
                "that differ, and read them at or after the place where they do."
            )
        return cls(site, difference, name)

    @property
    def vector(self) -> Float[Tensor, "width"]:
        """As it was given or found, with its own length."""
        return self.basis.vector.clone()

    def at(self, site: Site | str) -> Self:
        """The same direction at other layers or positions, such as all of "resid_post"."""
        return type(self)(site, self.basis.vector, self.basis.name)


def vector_of_each(
    model: Model, examples: Sequence[Example], site: Site
) -> Float[Tensor, "example width"]:
    """Each one's mean over the site's positions, or over its ordinary ones."""

    def mean(index: int, values: Tensor) -> tuple[int, Tensor]:
        vectors, example = widen(values[0]).flatten(1), examples[index]
        if site.positions is None:
            vectors = vectors[is_ordinary(model, example)]
        if not len(vectors):
            raise MechattrError(
                f"{example.text!r} has only its first token, whose activation is unlike any "
                "other. Put a word before it, or name the site's positions."
            )
        return index, vectors.mean(dim=0)

    means = dict(mean(*pair) for pair in model.read_each(examples, site))
    return finite(torch.stack(in_order(means)))
