"""Whether a dictionary fits a model's activations. A wrong convention raises nothing by itself."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS
from mechattr.core.site import Site
from mechattr.features.texts import is_ordinary
from mechattr.runtime.model import Model
from mechattr.runtime.reading import positions_with_values, read_each
from mechattr.support.errors import MechattrError, QuestionWarning, warn
from mechattr.support.numerics import finite, widen

if TYPE_CHECKING:
    from mechattr.features.coder import Coder

LEAST_EXPLAINED = 0.5
_FEWEST_TOKENS = 4
_EXAMPLES_VETTED = 16
_DWARFS = 3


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
    _report(plain, coder, examples, found)
    return found


def vet(model: Model, coder: "Coder", examples: Sequence[Example]) -> None:
    """Once for each model, on the first examples that are long enough."""
    if coder in model.adapter.vetted or not examples:
        return
    plain, some = model.with_edits(NO_EDITS), examples[:_EXAMPLES_VETTED]
    if found := _measured(plain, coder, some):
        _report(plain, coder, some, found)


def vet_first_position(model: Model, coder: "Coder", site: Site) -> None:
    """Once for each model."""
    misfiring = model.adapter.vetted.get(coder, set())
    if misfiring and not misfiring.isdisjoint(site.feature_indices(model.adapter.layout)):
        misfiring.clear()
        warn(
            f"The dictionary {coder} does not fit the first position, whose activation is far "
            "larger than the others. Features fire there by accident, and can swamp the result. "
            "Leave it out, as in sae.features(positions='after_first').",
            QuestionWarning,
        )


def _misfiring(model: Model, coder: "Coder", example: Example) -> set[int]:
    """Those active at the first position, if it and its error dwarf a later activation."""
    ((_, values),) = read_each(model, [example], coder.site.narrowed(positions=None))
    x = widen(values[0]).flatten(1).to(model.adapter.embedding.device)
    with torch.no_grad():
        first = torch.minimum(x[0].norm(), coder.residue(x[:1]).norm())
        if len(x) < 2 or first < _DWARFS * x[1:].norm(dim=1).median():
            return set()
        return set(coder.read(x[:1], None)[0].nonzero()[:, 0].tolist())


def _report(model: Model, coder: "Coder", examples: Sequence[Example], found: Fit) -> None:
    if coder not in model.adapter.vetted:
        model.adapter.vetted[coder] = _misfiring(model, coder, examples[0])
    if not found.is_poor:
        return
    other = copy.copy(coder)
    other.centre = not coder.centre
    tried = _measured(model, other, examples)
    remedy = "Check its layer, its kind of site and its model, and that it was trained on like text"
    if tried and not tried.is_poor:
        remedy = f"With centre={other.centre} it has {tried}, so set that"
    warn(f"The dictionary {coder} fits {coder.site} poorly: {found}. {remedy}.", QuestionWarning)


def _measured(model: Model, coder: "Coder", examples: Sequence[Example]) -> Fit | None:
    """None if there is no variance to speak of."""
    site, device = coder.site, model.adapter.embedding.device
    kept = [is_ordinary(model, e)[positions_with_values(model, e, site)] for e in examples]
    tokens = sum(int(own.sum()) for own in kept)
    if tokens < _FEWEST_TOKENS:
        return None
    total: Tensor = torch.zeros((), dtype=torch.float64)
    squares = errors = active = 0.0
    for index, values in read_each(model, examples, site):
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
