"""One direction in an activation, as a site whose value is the coordinate along it.

It is given, found from texts, or is the weights of a probe (Alain and Bengio, arXiv 1610.01644).
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.features.subspace import Subspace, as_vectors, in_one_layer, one_vector_each
from mechattr.lenses.probes import logistic
from mechattr.runtime.checks import require_model, require_own
from mechattr.runtime.model import Model
from mechattr.support.batches import in_order
from mechattr.support.errors import MechattrError, warn
from mechattr.support.intervals import interval, numbered
from mechattr.support.numbers import differentiable, finite, widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt

_ROUNDING = 1e-5
"""About how much a float32 activation differs between batches, as a share of its length."""


_FOLDS = 5
_SHUFFLES = 5


class Direction(Subspace):
    """A site whose one value is the activation's coordinate along `vector`, scaled to length 1.

    So `ma.ablate(direction)` projects it out, `ma.clamp` holds it, `ma.steer` adds to it, and
    `model.read` measures it. At a site with heads, the vector has them side by side.
    """

    def __init__(
        self, site: Site | str, vector: Tensor | ArrayLike, name: str = "direction"
    ) -> None:
        site = one_vector_each(site, "A direction")
        with differentiable():
            given = as_vectors(vector, "A direction").squeeze()
        is_by_head = site.has_heads and given.ndim == 2
        if given.ndim > 1 and not (is_by_head and len(given) == len(site.heads or given)):
            raise MechattrError(
                f"A direction is one vector, and this has shape {list(given.shape)}. For the "
                "span of its rows, use ma.Subspace."
            )
        with differentiable():  # A view, so that it follows a vector that is trained.
            self._hold(site, given.reshape(-1), name)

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
        return self.basis.given.clone()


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
    """With two `labels`, a text whose coordinate along `direction` is above `threshold` gets the
    last. With more there is no threshold, and `direction` is the subspace that tells them apart.
    `directions` has each label's own.

    `accuracy` is on held-out texts, and `low` and `high` are the ends of its 95% interval.
    `control` is the same with shuffled labels, and `chance` the share of the commonest label.
    """

    direction: Subspace
    threshold: float | None
    labels: tuple[Any, ...]
    accuracy: float
    low: float
    high: float
    control: float
    chance: float
    directions: Mapping[Any, Direction]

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
    """Logistic regression of the labels on the site, which is read as in `Direction.from_means`.

    It is scored over five folds, and then fitted on all. Copies of a text count once.
    It warns if it does no better than chance or than the mean of five shuffles of the labels.
    """
    examples, site = as_prompts(model, texts), in_one_layer(site, "A probe")
    classes, y = _classes(labels, len(examples))
    groups = numbered(tuple(example.tokens.tolist()) for example in examples)
    if min(len(set(groups[y == label])) for label in range(len(classes))) < _FOLDS:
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
    weights, threshold = regression.coef_ / scaler.scale_, None
    if len(classes) == 2:
        (own,) = weights
        threshold = float((own @ scaler.mean_ - regression.intercept_[0]) / np.linalg.norm(own))
        weights = np.stack([-own, own])
    rows = torch.tensor(weights).float()
    each = {
        one: Direction(site, row, f"probe {one}") for one, row in zip(classes, rows, strict=True)
    }
    # The labels' weights add up to 0, so the last adds no dimension.
    spanning = rows[:-1][: rows.shape[1]]
    whole = (
        Direction(site, rows[1], "probe") if len(rows) == 2 else Subspace(site, spanning, "probe")
    )
    chance = float(np.bincount(y).max() / len(y))
    found = Probe(whole, threshold, classes, *interval(held_out_hits(y)), control, chance, each)
    if found.low <= max(control, chance):
        warn(f"{found} cannot be told from chance, so its direction may mean nothing.")
    return found


def _classes(labels: Sequence[Any], count: int) -> tuple[tuple[Any, ...], np.ndarray]:
    given = pd.Series(labels.tolist() if hasattr(labels, "tolist") else list(labels))
    if len(given) != count or given.isna().any():
        raise MechattrError(f"Give one label for each of the {count} texts, with none missing.")
    y, classes = pd.factorize(given, sort=True)
    if len(classes) < 2:
        raise MechattrError("All the texts have the same label. Give two labels or more.")
    return tuple(classes.tolist()), y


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
