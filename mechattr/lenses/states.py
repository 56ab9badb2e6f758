"""The residual stream after each block: finding a state, recording it and mapping it."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import regex
import safetensors
import safetensors.torch
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.address import Indices
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.core.storage import require_readable
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.batches import progress
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike, write_bytes
from mechattr.support.numbers import finite, stream, widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt

FORMAT, VERSION = "mechattr.affine-map", 1
Pair = tuple[int, int]
StateMap = Callable[..., Tensor]
"""An `AffineMap`, or any function of a state."""


def decoder(model: Model) -> Model:
    require_model(model)
    if model.is_classifier:
        raise MechattrError("A classifier cannot put a state into words. Use a language model.")
    model.require_one_stack("A lens or a Patchscope")
    return model


def layers_of(model: Model, layers: Indices) -> list[int]:
    """All of them for None. Raises, saying what exists, if one is out of range."""
    return list(Site("resid_post", layers).names(decoder(model).layout))


def as_example(model: Model, text: Prompt) -> Example:
    """An example keeps its target, so that the states of an output can be read too."""
    return text if isinstance(text, Example) else prompts.encode(decoder(model).processor, text)


def is_vector(source: object) -> bool:
    """An array of whole numbers is token ids."""
    return isinstance(source, Tensor | np.ndarray) and torch.as_tensor(source).is_floating_point()


def as_examples(model: Model, texts: Iterable[Prompt]) -> list[Example]:
    listed = [] if isinstance(texts, str | Example) else [as_example(model, text) for text in texts]
    if not listed:
        raise MechattrError("Give a list of texts, with at least one in it.")
    return listed


def positions_of(example: Example, word: str | None, position: Indices) -> list[int]:
    """The last token of `word`, or `position`, one or several; by default the prompt's last."""
    if word is not None and position is not None:
        raise MechattrError("Give a word or a position, not both.")
    if word is None:
        listed = Site("resid_post", positions=-1 if position is None else position).positions or ()
        return [int(Site("resid_post", positions=p).position_indices(example)) for p in listed]
    # "cat" is not meant where it is only a part of "category".
    pattern = rf"(?<!\w){regex.escape(word)}(?!\w)" if isinstance(word, str) and word else "(?!)"
    whole = [match.span() for match in regex.finditer(pattern, example.text)]
    return [example.locate(whole[0] if len(whole) == 1 else word)[1] - 1]


def states_at(
    model: Model,
    examples: Sequence[Example],
    positions: Sequence[list[int] | Tensor],
    layers: Sequence[int],
) -> list[Float[Tensor, "layer _pos d_model"]]:
    """The stream after these layers and their edits. The last is before the final norm."""
    recorded = decoder(model).read_each(examples, Site("resid_post", layers))
    found = {index: finite(states[:, positions[index]]) for index, states in recorded}
    return [found[index] for index in range(len(examples))]


def spell(model: Model, id_: int) -> str:
    """One token as text, with its leading space. A piece of a character is shown by its id."""
    text = prompts.with_target(model.processor, prompts.bare([id_]), [id_]).labels[-1]
    return f"<{id_}>" if "\ufffd" in text else text


@dataclass(frozen=True, eq=False, repr=False)
class AffineMap:
    """f(h) = h A + b for each (layer, into_layer), by least squares (Din et al., arXiv 2303.09435).

    Into a model's own last layer it is the affine lens, which is not the KL-trained tuned lens.
    """

    weights: Mapping[Pair, Float[Tensor, "_d_model_and_1 _d_into"]]
    """A, with b as its last row."""
    r2: Mapping[Pair, float]
    """On the tenth of the texts that was held out."""

    def __repr__(self) -> str:
        fits = ", ".join(f"{a} → {b}: {r2:.2f}" for (a, b), r2 in self.r2.items())
        return f"AffineMap(held-out R² {fits})"

    def __call__(
        self, state: Float[Tensor, "*batch d_model"], layer: int, into_layer: int
    ) -> Float[Tensor, "*batch d_into"]:
        if (weights := self.weights.get((layer, into_layer))) is None:
            raise MechattrError(
                f"This map does not take layer {layer} into layer {into_layer}. Fit it with those "
                f"as `layers` and `into_layers`, or use one of {list(self.weights)}."
            )
        if state.shape[-1] != len(weights) - 1:
            raise MechattrError(
                f"This map takes states of width {len(weights) - 1}, not {state.shape[-1]}. Fit "
                "one for this model."
            )
        return state.to(weights) @ weights[:-1] + weights[-1]

    @classmethod
    def fit(
        cls,
        model: Model,
        texts: Iterable[Prompt],
        *,
        into: Model | None = None,
        layers: Indices = None,
        into_layers: Indices = None,
        per_text: int | None = None,
        ridge: float = 1e-3,
        seed: int = 0,
    ) -> "AffineMap":
        """From each of `layers` to each of `into_layers`, on the same texts and positions.

        By default a layer goes to the last one, or in another model, `into`, to that at the same
        depth. Tokens are paired by the character that they end at. All pairs are used, or
        `per_text` random ones. `ridge` is the penalty for a pair, on standardised states.
        """
        texts = texts if isinstance(texts, str | Example) else list(texts)
        own, other = as_examples(model, texts), as_examples(into or model, texts)
        pairs = _pairs(model, into, layers, into_layers)
        if not ridge > 0 or (per_text is not None and per_text < 1):
            raise MechattrError("`ridge` must be above 0, and `per_text` at least 1.")
        aligned = [align(a, b, per_text, seed) for a, b in zip(own, other, strict=True)]
        held = torch.cat([torch.full((len(a),), i % 10 == 1) for i, (a, _) in enumerate(aligned)])
        if held.sum() < 2 or (count := int((~held).sum())) < 2:
            raise MechattrError("These texts are too few or too short to fit and test. Give more.")
        if count <= (width := model.hooked.cfg.d_model):
            raise MechattrError(
                f"These texts give {count} pairs of states for {width} dimensions, which do not "
                "determine a map. Give more text: several times as many tokens as dimensions."
            )

        def recorded(view: Model, examples: list[Example], side: int) -> dict[int, Tensor]:
            wanted = sorted({pair[side] for pair in pairs})
            states = states_at(view, examples, [both[side] for both in aligned], wanted)
            return dict(zip(wanted, torch.cat(states, dim=1), strict=True))

        sources, ends = recorded(model, own, 0), recorded(into or model, other, 1)
        weights, r2 = {}, {}
        for pair in progress("fitting", pairs):
            x, y = sources[pair[0]].double(), ends[pair[1]].double()
            fitted = _least_squares(x[~held], y[~held], ridge)
            errors = x[held] @ fitted[:-1] + fitted[-1] - y[held]
            r2[pair] = 1 - float(errors.square().mean() / y[held].var(0, correction=0).mean())
            weights[pair] = fitted.to(widen(sources[pair[0]]).dtype)
        return cls(weights, r2)

    def save(self, path: PathLike) -> None:
        """Write safetensors, with a version."""
        tensors = {f"{a}.{b}": weights.contiguous() for (a, b), weights in self.weights.items()}
        fits = {f"{a}.{b}": repr(r2) for (a, b), r2 in self.r2.items()}
        header = {"format": FORMAT, "version": str(VERSION)}
        write_bytes(path, safetensors.torch.save(tensors, header | fits))

    @classmethod
    def load(cls, path: PathLike) -> "AffineMap":
        with require_readable(path, FORMAT, VERSION, safetensors.SafetensorError) as check:
            file = safetensors.safe_open(path, "pt")
            check(header := file.metadata())
            names: Any = sorted((tuple(map(int, n.split("."))), n) for n in file.keys())  # noqa: SIM118
            return cls(
                {(a, b): file.get_tensor(name) for (a, b), name in names},
                {(a, b): float(header.get(name, "")) for (a, b), name in names},
            )


def mapped(
    mapping: StateMap | None, state: Tensor, layer: int, into_layer: int, into: Model
) -> Tensor:
    """`mapping` is None, an `AffineMap` or any function of the state."""
    if isinstance(mapping, AffineMap):
        mapping = functools.partial(mapping, layer=layer, into_layer=into_layer)
    elif not (mapping is None or callable(mapping)):
        raise MechattrError("A mapping is an ma.AffineMap, or a function from state to state.")
    result = state if mapping is None else torch.as_tensor(mapping(state.clone())).detach()
    width = into.hooked.cfg.d_model
    if result.shape != (*state.shape[:-1], width):
        raise MechattrError(
            f"The state has shape {list(result.shape)}, but the model that reads it has width "
            f"{width}. Pass a mapping to that width: ma.AffineMap.fit(model, texts, into=other)."
        )
    if not result.isfinite().all():
        raise MechattrError("The state holds NaN or infinite values. Check it and its mapping.")
    return result


def matching_layer(model: Model, into: Model, layer: int) -> int:
    """The layer of `into` at the same share of the depth."""
    own, other = model.hooked.cfg.n_layers, into.hooked.cfg.n_layers
    return max(0, round((layer + 1) * other / own) - 1)


def align(one: Example, other: Example, most: int | None, seed: int) -> tuple[list[int], list[int]]:
    """Positions that end at the same character. The first, an attention sink, is left out."""
    own, theirs = (
        {end: at for at, (_, end) in enumerate(e.offsets) if at and not e.special[at]}
        for e in (one, other)
    )
    ends = sorted(own.keys() & theirs.keys())
    order = torch.randperm(len(ends), generator=stream("positions", seed, one.text))[:most]
    return [own[ends[i]] for i in order], [theirs[ends[i]] for i in order]


def _pairs(model: Model, into: Model | None, layers: Indices, into_layers: Indices) -> list[Pair]:
    sources = layers_of(model, layers)
    if into is not None and into_layers is None:
        return [(layer, matching_layer(model, into, layer)) for layer in sources]
    ends = layers_of(into or model, -1 if into_layers is None else into_layers)
    return [(layer, end) for layer in sources for end in ends]


def _least_squares(
    x: Float[Tensor, "pair d_model"], y: Float[Tensor, "pair d_into"], ridge: float
) -> Float[Tensor, "d_model+1 d_into"]:
    centred = x - x.mean(dim=0)
    gram = centred.T @ centred
    # In proportion to each dimension's variance, since a few are far larger than the rest.
    penalty = ridge * gram.diagonal().clamp(min=1e-12)
    a = torch.linalg.solve(gram + penalty.diag(), centred.T @ y)
    return torch.cat([a, (y.mean(dim=0) - x.mean(dim=0) @ a)[None]])
