"""One direction in an activation, as a site whose value is the coordinate along it.

It is given, found from texts, or is the weights of a probe (Alain and Bengio, arXiv 1610.01644).
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from torch import Tensor

from mechattr.core.edits import digest_of
from mechattr.core.example import Example
from mechattr.core.site import Basis, Chosen, Site, one_site
from mechattr.lenses.patchscope import logistic
from mechattr.runtime.checks import require_model, require_own
from mechattr.runtime.model import Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError, warn
from mechattr.support.intervals import interval, numbered
from mechattr.support.numbers import finite, widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt

_ROUNDING = 1e-5
"""About how much a float32 activation differs between batches, as a share of its length."""


_FOLDS = 5
_SHUFFLES = 5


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


@dataclass(frozen=True, repr=False)
class Probe:
    """A text whose coordinate along `direction` is above `threshold` gets the last of `labels`.

    `accuracy` is on held-out texts, and `low` and `high` are the ends of its 95% interval.
    `control` is the same with shuffled labels, and `chance` the share of the commoner label.
    """

    direction: Direction
    threshold: float
    labels: tuple[Any, Any]
    accuracy: float
    low: float
    high: float
    control: float
    chance: float

    def __repr__(self) -> str:
        return (
            f"Probe(held-out accuracy {self.accuracy:.2f} [{self.low:.2f}, {self.high:.2f}], "
            f"with shuffled labels {self.control:.2f}, chance {self.chance:.2f})"
        )

    def frame(self) -> pd.DataFrame:
        names = ("accuracy", "low", "high", "control", "chance", "threshold")
        return pd.DataFrame([{name: getattr(self, name) for name in names}])


def probe(
    model: Model, texts: Iterable[Prompt], labels: Sequence[Any], site: Site | str, *, seed: int = 0
) -> Probe:
    """Logistic regression of two labels on the site, which is read as in `Direction.from_means`.

    It is scored over five folds, and then fitted on all. Copies of a text count once.
    It warns if it does no better than chance or than the mean of five shuffles of the labels.
    """
    examples, site = as_prompts(model, texts), in_one_layer(site, "A probe")
    classes, y = _two_classes(labels, len(examples))
    groups = numbered(tuple(example.tokens.tolist()) for example in examples)
    if min(len(set(groups[y == label])) for label in (0, 1)) < _FOLDS:
        raise MechattrError(f"{_FOLDS} folds need {_FOLDS} different texts or more for each label.")
    first_copies = np.sort(np.unique(np.stack([groups, y]), axis=1, return_index=True)[1])
    examples, groups, y = [examples[i] for i in first_copies], groups[first_copies], y[first_copies]
    x = vector_of_each(model, examples, site).double().numpy()

    def held_out_hits(truth: np.ndarray) -> np.ndarray:
        folds = StratifiedGroupKFold(_FOLDS, shuffle=True, random_state=seed)
        return cross_val_predict(logistic(), x, truth, groups=groups, cv=folds) == truth

    rng = np.random.default_rng(seed)
    control = float(np.mean([held_out_hits(rng.permutation(y)) for _ in range(_SHUFFLES)]))
    scaler, regression = logistic().fit(x, y)
    weights = regression.coef_[0] / scaler.scale_
    threshold = float(weights @ scaler.mean_ - regression.intercept_[0]) / np.linalg.norm(weights)
    direction = Direction(site, weights.astype(np.float32), name="probe")
    chance = float(max(y.mean(), 1 - y.mean()))
    found = Probe(
        direction, float(threshold), classes, *interval(held_out_hits(y)), control, chance
    )
    if found.low <= max(control, chance):
        warn(f"{found} cannot be told from chance, so its direction may mean nothing.")
    return found


def _two_classes(labels: Sequence[Any], count: int) -> tuple[tuple[Any, Any], np.ndarray]:
    given = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    if len(given) != count or given.isna().any():
        raise MechattrError(f"Give one label for each of the {count} texts, with none missing.")
    y, classes = pd.factorize(given, sort=True)
    if len(classes) != 2:
        raise MechattrError(
            f"A direction separates two labels, and there are {len(classes)}. Probe for one "
            "against the rest, as with [label == 'red' for label in labels]."
        )
    first, last = classes.tolist()
    return (first, last), y


def as_prompts(model: Model, texts: Iterable[Prompt]) -> list[Example]:
    """Texts as examples. One that is an example already keeps its target."""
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
    """The tokens that are neither special nor first, as a decoder's first dwarfs the rest."""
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
