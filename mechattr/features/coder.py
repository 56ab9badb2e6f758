"""A dictionary's features and its error as bases, and whether it fits a model's activations.

A `Coder` encodes a few positions at a time. A wrong convention of centring or of site raises
nothing by itself, so its fit is measured when a model first uses it.
"""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import Layout
from mechattr.core.basis import Basis, Chosen
from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS
from mechattr.core.site import Site
from mechattr.features.texts import is_ordinary
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.limits import FEATURES_AT_ONCE
from mechattr.support.numerics import finite, widen
from mechattr.text import prompts

LEAST_EXPLAINED = 0.5
_FEWEST_TOKENS = 4
_EXAMPLES_VETTED = 16
# What was found of each dictionary on each model. All the views of a model share its layout.
_VETTED = WeakKeyDictionary[Layout, WeakSet[Any]]()
_MISFIRES = WeakKeyDictionary[Layout, WeakKeyDictionary[Any, bool]]()
_DWARFS = 3
_PROBED_POSITIONS = 8


class Coder(Basis):
    role = "features"
    may_fit_poorly = False

    def __init__(self, name: str, site: Site, centre: bool) -> None:
        self.name, self.site, self.heads, self.centre = name, site, site.heads, centre

    def encode(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell feature"]:
        raise NotImplementedError

    def rebuilt(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        raise NotImplementedError

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell feature"]:
        codes = (self.encode(some) for some in self.pieces(x))
        return torch.cat([code if chosen is None else code[:, chosen] for code in codes])

    def residue(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return torch.cat([some - self.rebuilt(some) for some in self.pieces(x)])

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        vet(model, self, examples)

    def misfires_first(self, model: Any) -> bool:
        return misfires_first(model, self)

    def pieces(self, x: Tensor, of: Tensor | None = None) -> Sequence[Tensor]:
        """The rows of `x`, or `of` another with as many, as few as can be encoded densely."""
        return (x if of is None else of).split(max(1, FEATURES_AT_ONCE // self.size(x.shape[1])))

    def centred(self, x: Float[Tensor, "cell width"]) -> Float[Tensor, "cell width"]:
        return x - x.mean(dim=1, keepdim=True) if self.centre else x


class ErrorTerm(Basis):
    """What the features leave out: x - decode(encode(x))."""

    role = "error"

    def __init__(self, coder: Coder) -> None:
        self.coder, self.name, self.heads = coder, f"{coder.name}.error", coder.heads

    @property
    def owner(self) -> Basis:
        return self.coder

    def digest(self) -> str | None:
        return self.coder.digest()

    def size(self, width: int) -> int:
        self.coder.size(width)
        return width

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell width"]:
        return self.coder.residue(x)

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return change

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return gradient

    def vet(self, model: Any, examples: Sequence[Example]) -> None:
        self.coder.vet(model, examples)

    def misfires_first(self, model: Any) -> bool:
        return self.coder.misfires_first(model)


@dataclass(frozen=True)
class Fit:
    """Over `tokens` positions: all but each text's first, and its special tokens.

    `variance_explained` is 1 less the squared error over the variance about their mean. `active` is
    the mean number of features that are not 0, and `width` the number of the site's entries.
    """

    variance_explained: float
    active: float
    width: int
    tokens: int

    def __str__(self) -> str:
        return (
            f"{self.variance_explained:z.0%} of the variance explained, with {self.active:.1f} "
            f"features active at a token, over {self.tokens} tokens"
        )

    @property
    def is_poor(self) -> bool:
        """It explains under half, or has more features active than the site has entries."""
        return not (self.variance_explained >= LEAST_EXPLAINED and self.active <= self.width)

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame([dataclasses.asdict(self)])


def checked(model: Model, coder: "Coder", examples: Sequence[Example]) -> Fit:
    plain = model.with_edits(NO_EDITS)
    found = _measured(plain, coder, examples)
    if found is None:
        raise MechattrError(
            f"A variance needs {_FEWEST_TOKENS} or more different tokens, besides each text's "
            "first. Give more text."
        )
    if found.is_poor:
        warn(_complaint(plain, coder, examples, found))
    else:
        _VETTED.setdefault(model.layout, WeakSet()).add(coder)
    return found


def vet(model: Model, coder: "Coder", examples: Sequence[Example]) -> None:
    """Once for each model, on the first examples that are long enough."""
    if coder.may_fit_poorly or coder in _VETTED.get(model.layout, ()) or not examples:
        return
    plain, some = model.with_edits(NO_EDITS), examples[:_EXAMPLES_VETTED]
    if not (found := _measured(plain, coder, some)):
        return
    if found.is_poor:
        raise MechattrError(
            f"{_complaint(plain, coder, some, found)} If this text is just unusual, first call "
            "sae.check(model, texts) on usual ones. To use it anyway, give it may_fit_poorly=True."
        )
    _VETTED.setdefault(model.layout, WeakSet()).add(coder)


def misfires_first(model: Model, coder: "Coder") -> bool:
    """Whether the first activation and its error both dwarf a later activation.

    A decoder makes an attention sink of its first position, whatever the token. So any ids will do,
    and the answer does not depend on which text was run first.
    """
    known = _MISFIRES.setdefault(model.layout, WeakKeyDictionary())
    if coder not in known:
        example = prompts.fixed_ids(model.processor, _PROBED_POSITIONS)
        site = coder.site.narrowed(positions=None)
        with torch.no_grad():
            ((_, values),) = model.with_edits(NO_EDITS).read_each([example], site)
            x = widen(values[0]).flatten(1).to(model.device)
            first = torch.minimum(x[0].norm(), coder.residue(x[:1]).norm())
        is_far = bool(first >= _DWARFS * x[1:].norm(dim=1).median())
        known[coder] = model.is_causal and is_far
    return known[coder]


def _complaint(model: Model, coder: "Coder", examples: Sequence[Example], found: Fit) -> str:
    other = copy.copy(coder)
    other.centre = not coder.centre
    tried = _measured(model, other, examples)
    remedy = "Check its layer, its kind of site and its model, and that it was trained on like text"
    if tried and not tried.is_poor:
        remedy = f"With centre={other.centre} it has {tried}, so set that"
    return f"The dictionary {coder} fits {coder.site} poorly: {found}. {remedy}."


def _measured(model: Model, coder: "Coder", examples: Sequence[Example]) -> Fit | None:
    """None if there is no variance to speak of."""
    site, device = coder.site, model.device
    kept = [is_ordinary(model, e)[model.fed_positions(e, site)] for e in examples]
    tokens = sum(int(own.sum()) for own in kept)
    if tokens < _FEWEST_TOKENS:
        return None
    total: Tensor = torch.zeros((), dtype=torch.float64)
    squares = errors = active = 0.0
    for index, values in model.read_each(examples, site):
        x = widen(values[0, kept[index]]).flatten(1).to(device)
        for some in coder.pieces(x) if len(x) else ():
            with torch.no_grad():
                active += int(coder.read(some, None).count_nonzero())
                # An offset that centring takes away is no error, as the model's norms ignore it.
                residue = coder.residue(some) - (some - coder.centred(some))
            errors += float(finite(residue).square().sum())
            centred = coder.centred(some).cpu().double()
            total, squares = total + centred.sum(dim=0), squares + float(centred.square().sum())
    variance = squares - float(total.square().sum()) / tokens
    if variance <= 1e-9 * squares:
        return None
    return Fit(1 - errors / variance, active / tokens, len(total), tokens)
