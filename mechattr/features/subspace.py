"""A subspace of an activation, as a site whose values are the coordinates in it.

It is given, or learned by interchange (DAS; Geiger et al., arXiv 2303.02536). `docs/formats.md`
describes its file.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import pandas as pd
import pydantic
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core import storage
from mechattr.core.edits import digest_of
from mechattr.core.example import Example
from mechattr.core.site import Basis, Chosen, Site, one_site
from mechattr.core.sweeps import together, totals
from mechattr.interventions.edits import patch, source_positions
from mechattr.methods.patching import checked
from mechattr.runtime.checks import check_site
from mechattr.runtime.model import Examples, Model
from mechattr.support.errors import MechattrError, warn
from mechattr.support.files import PathLike
from mechattr.support.intervals import Estimate, numbered, wilson_interval
from mechattr.support.numbers import differentiable, pull_back, stream, widen

FORMAT, VERSION = "mechattr.subspace", 1
Vectors = Float[Tensor, "rank width"]
_FEWEST_PAIRS = 8
_PAIRS_IN_A_STEP = 32
_RATE = 0.2
"""Adam's at the start, for vectors whose entries begin with a variance of 1."""


class Span(Basis):
    """Its coordinates are along the vectors, made orthonormal in their order."""

    role = "direction"

    def __init__(self, vectors: Tensor, name: str, heads: tuple[int, ...] | None) -> None:
        self.given, self.name, self.heads = vectors, name, heads
        with torch.inference_mode(False):
            self._fixed = None if vectors.requires_grad else self._orthonormal()

    @property
    def units(self) -> Vectors:
        """Vectors that are being trained are read afresh each time."""
        return self._orthonormal() if self._fixed is None else self._fixed

    @property
    def rows(self) -> Vectors:
        return widen(self.given).reshape(self.given.shape[0] if self.given.ndim > 1 else 1, -1)

    def _orthonormal(self) -> Vectors:
        rows = self.rows
        rows = rows / rows.detach().abs().amax(dim=1, keepdim=True)  # Squares could overflow.
        if len(rows) == 1:
            return rows / rows.norm()
        q, r = torch.linalg.qr(rows.T)
        return (q * r.detach().diagonal().sign()).T

    def digest(self) -> str | None:
        return digest_of([self.units.squeeze(0)])

    def size(self, width: int) -> int:
        rank, own = self.rows.shape
        if width != own:
            raise MechattrError(
                f"The {'direction' if rank == 1 else 'subspace'} {self} has {own} entries, but its "
                f"site has {width}. Use it at the kind of site, and in the model, that it was "
                "found in."
            )
        return rank

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell rank"]:
        return x @ self._along(x, chosen).T

    def shift(
        self, x: Float[Tensor, "_cell width"], chosen: Chosen, change: Float[Tensor, "cell rank"]
    ) -> Float[Tensor, "cell width"]:
        return change @ self._along(x, chosen)

    def slopes(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, gradient: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell rank"]:
        return self.read(gradient, chosen)

    def _along(self, x: Tensor, chosen: Chosen) -> Tensor:
        return self.units.to(x) if chosen is None else self.units.to(x)[chosen]


class Complement(Basis):
    """What a span leaves of each vector."""

    role = "error"

    def __init__(self, span: Span) -> None:
        self.span, self.name, self.heads = span, f"all but {span.name}", span.heads

    def digest(self) -> str | None:
        return self.span.digest()

    def size(self, width: int) -> int:
        self.span.size(width)
        return width

    def read(self, x: Float[Tensor, "cell width"], chosen: Chosen) -> Float[Tensor, "cell width"]:
        return x - self.span.shift(x, None, self.span.read(x, None))

    def shift(
        self, x: Float[Tensor, "cell width"], chosen: Chosen, change: Float[Tensor, "cell width"]
    ) -> Float[Tensor, "cell width"]:
        return self.read(change, None)


@dataclasses.dataclass(frozen=True, repr=False)
class Interchange:
    """The share of held-out pairs on which a patch gives the counterfactual's answer.

    `accuracies` has it, with its 95% interval, for the learned subspace and for each control.
    """

    accuracies: Mapping[str, Estimate]
    pairs: int

    def __repr__(self) -> str:
        listed = ", ".join(f"{name} {one}" for name, one in self.accuracies.items())
        return f"Interchange(on {self.pairs} held-out pairs: {listed})"

    def frame(self) -> pd.DataFrame:
        rows = [(name, *one) for name, one in self.accuracies.items()]
        return pd.DataFrame(rows, columns=["patched", "accuracy", "low", "high"])


class Subspace(Site):
    """A site whose values are the activation's coordinates in the span of [rank, width] `vectors`.

    They are made orthonormal. So `ma.patch(subspace)` swaps only that part of the activation, and
    `ma.ablate` projects it out. At a site with heads, a vector has them side by side. Vectors that
    require a gradient are not copied, and `model.score(..., grad=True)` can train them.
    """

    basis: Span
    test: Interchange | None = None
    """Of one that was learned."""

    def __init__(
        self, site: Site | str, vectors: Tensor | ArrayLike, name: str = "subspace"
    ) -> None:
        site, given = one_vector_each(site, "A subspace"), as_vectors(vectors, "A subspace")
        self._hold(site, given, name)
        rows = self.basis.rows.detach()
        if torch.linalg.matrix_rank(rows / rows.abs().amax(dim=1, keepdim=True)) < len(rows):
            raise MechattrError(
                f"These vectors, of shape {list(given.shape)}, depend on each other. Give "
                "[rank, width], with a row for each dimension of the subspace."
            )

    def _hold(self, site: Site, given: Tensor, name: str) -> None:
        rows = given.detach().reshape(len(given) if given.ndim > 1 else 1, -1)
        if not (rows.isfinite().all() and rows.any(dim=1).all()):
            raise MechattrError("A vector is all zeros or not finite, so it has no direction.")
        vars(self).update(vars(site.in_basis(Span(given, name, site.heads))))

    @property
    def vectors(self) -> Vectors:
        """Orthonormal."""
        return self.basis.units.clone()

    @property
    def rank(self) -> int:
        return len(self.basis.rows)

    @property
    def accuracy(self) -> float:
        """The share of held-out pairs on which patching it gives the counterfactual's answer."""
        if self.test is None:
            raise MechattrError("Only a subspace from ma.Subspace.learn has an accuracy.")
        return self.test.accuracies["learned"].value

    def at(self, site: Site | str) -> Self:
        """The same vectors at other layers or positions, such as all of "resid_post"."""
        return type(self)(site, self.basis.given, self.basis.name)

    def save(self, path: PathLike) -> None:
        """As versioned JSON, with its site and its test."""
        rows = self.basis.rows.detach().cpu()
        content = {
            "name": self.basis.name,
            "site": storage.site_content(self.plain()),
            "dtype": str(rows.dtype).removeprefix("torch."),
            "vectors": storage.short(rows),
            "test": self.test and dataclasses.asdict(self.test),
        }
        stored = storage.checked("subspace", _Subspace, format=FORMAT, version=VERSION, **content)
        storage.save(path, stored)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """It needs no model."""

        def build(data: Any) -> Any:
            stored = _Subspace.model_validate(data)
            vectors = torch.tensor(stored.vectors, dtype=getattr(torch, stored.dtype))
            loaded = cls(stored.site.site(), vectors, stored.name)
            vars(loaded)["test"] = stored.test
            return loaded

        return storage.load(path, FORMAT, VERSION, build)

    @classmethod
    def learn(
        cls,
        model: Model,
        pairs: Examples,
        site: Site | str,
        rank: int = 1,
        *,
        held_out: float = 0.25,
        steps: int = 60,
        seed: int = 0,
        name: str = "subspace",
    ) -> Self:
        """Train it so that taking it from the counterfactual gives the counterfactual's answer.

        That answer is the pair's foil, or with none the model's own. A share of the pairs is
        `held_out` for `.test`. Beside it stand no patch, a random subspace, the main axes of the
        differences, the whole site, and the same training with half the answers reversed.
        """
        site, listed = in_one_layer(site, "A subspace"), _with_foils(model, checked(model, pairs))
        check_site(model, listed, site)
        for example in listed:
            source_positions(site if site.positions else site.at_positions("prompt"), example)
        training, testing = _split(listed, held_out, seed)
        gaps = _gaps(model, training, site)
        if not (isinstance(rank, int) and 1 <= rank <= gaps.shape[1] and steps >= 1):
            raise MechattrError(f"`rank` is from 1 to {gaps.shape[1]}, and `steps` at least 1.")
        start = torch.randn(rank, gaps.shape[1], generator=stream("subspace", seed))
        trainer = _Trainer(model, training, site, start)
        right = torch.ones(len(training))
        order = torch.randperm(len(training), generator=stream("shuffled answers", seed))
        learned = cls(site, trainer.trained(right, steps), name)
        patched = {
            "learned": learned,
            "no patch": None,
            "random": Subspace(site, start),
            "differences": Subspace(site, _main_axes(gaps, start)),
            "shuffled answers": Subspace(site, trainer.trained(1 - 2 * (order % 2), steps)),
            "whole site": site,
        }
        scores = model.sweep(testing, [patch(one) if one else [] for one in patched.values()])
        found = dict(zip(patched, map(wilson_interval, (scores < 0).T.numpy()), strict=True))
        vars(learned)["test"] = Interchange(found, len(testing))
        controls = (found[one].value for one in ("no patch", "random", "shuffled answers"))
        if found["learned"].low <= max(controls):
            warn(f"{learned.test} cannot be told from its controls, so it may mean nothing.")
        return learned


class _Subspace(pydantic.BaseModel):
    format: str
    version: int
    name: str
    site: storage.StoredSite
    dtype: Literal["float32", "float64"]
    vectors: list[list[pydantic.FiniteFloat]]
    test: Interchange | None


def as_vectors(given: Any, who: str) -> Tensor:
    """A copy on the CPU, unless they require a gradient."""
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
            given = torch.stack(list(given))
        tensor = torch.as_tensor(given)
        if tensor.ndim and tensor.numel():
            return tensor if tensor.requires_grad else widen(tensor.cpu() * 1.0)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise MechattrError(f"{who} is a site and a vector, or several, not {given!r}.")


def _with_foils(model: Model, pairs: Sequence[Example]) -> list[Example]:
    """Each read as the log of its target's odds against the counterfactual's answer."""
    others = [pair.require_counterfactual() for pair in pairs]
    if pairs[0].has_foil:
        return [pair.reading(pair.usual_readout) for pair in pairs]
    answers = model.answer([one.without_target() for one in others], [None] * len(pairs), None)
    found = []
    for pair, answer in zip(pairs, answers, strict=True):
        if answer.targets[0] in pair.target_sets[0]:
            raise MechattrError(
                f"The model answers {answer.prompt!r} with {answer.output!r}, which is that pair's "
                "target too. Give the counterfactual's answer as the foil, or leave the pair out."
            )
        asked = model.example(pair, pair.targets[0], foil=answer.targets[0])
        found.append(asked.reading(asked.usual_readout))
    return found


def _split(pairs: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """A pair stays with its copies and its reverse, or it would not be held out."""
    both = ((one.tokens[: one.n_prompt], one.counterfactual.tokens) for one in pairs)
    groups = numbered(frozenset(tuple(ids.tolist()) for ids in own) for own in both)
    count = int(groups.max()) + 1
    if count < _FEWEST_PAIRS or not 1 <= round(share * count) < count:
        raise MechattrError(
            f"There are {count} different pairs, and `held_out` is {share}. Give {_FEWEST_PAIRS} "
            "or more, and better 100, with a share between 0 and 1 that leaves some on each side."
        )
    is_held = torch.randperm(count, generator=stream("held out", seed)) < round(share * count)
    training = [pair for pair, group in zip(pairs, groups, strict=True) if not is_held[group]]
    testing = {(one.text, one.counterfactual.text): one for one in pairs if one not in training}
    order = torch.randperm(len(training), generator=stream("training order", seed))
    return [training[index] for index in order], list(testing.values())


def _gaps(model: Model, pairs: Sequence[Example], site: Site) -> Float[Tensor, "cell width"]:
    site = site if site.positions else site.at_positions("prompt")
    others = [pair.counterfactual for pair in pairs]
    own, theirs = (dict(model.read_each(side, site)) for side in (pairs, others))
    gaps = torch.cat([widen(own[index] - theirs[index])[0].flatten(1) for index in own])
    if not gaps.any():
        raise MechattrError(
            f"No pair differs at {site}. Choose a place at or after the words that differ."
        )
    return gaps


def _main_axes(gaps: Float[Tensor, "cell width"], filler: Vectors) -> Vectors:
    """The first is the difference of means, where some pairs are turned the other way."""
    faint = 1e-3 * gaps.norm() / filler.norm() * filler  # For a rank above that of the gaps.
    return torch.linalg.svd(torch.cat([gaps, faint.to(gaps)]), full_matrices=False).Vh[
        : len(filler)
    ]


class _Trainer:
    """Whatever comes before the site is run once, and kept for every step."""

    def __init__(self, model: Model, pairs: Sequence[Example], site: Site, start: Vectors) -> None:
        with differentiable():
            self.start, self.vectors = start, start.to(model.device, copy=True).requires_grad_()
        edit = patch(Subspace(site, self.vectors))
        self.batches = torch.arange(len(pairs)).tensor_split(-(-len(pairs) // _PAIRS_IN_A_STEP))
        waiting = (together(totals(pairs[row], edit) for row in rows) for rows in self.batches)
        self.scorers = [model.repeated(one) for one in waiting]

    def trained(self, signs: Tensor, steps: int) -> Vectors:
        """Where a sign is -1, the pair is trained to keep its own answer."""
        with torch.no_grad():
            self.vectors.copy_(self.start)
        optimiser = torch.optim.Adam([self.vectors])
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = _RATE * (1 - step / steps)
            turn = step % len(self.batches)
            with differentiable():
                scores = torch.cat(self.scorers[turn]())
                loss = torch.nn.functional.softplus(signs[self.batches[turn]].to(scores) * scores)
                (self.vectors.grad,) = pull_back(loss, [self.vectors], torch.ones_like(loss))
            optimiser.step()
        return self.vectors.detach().cpu().clone()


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
