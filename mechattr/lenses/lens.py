"""The logit lens (nostalgebraist 2020), and through a mapping the affine lens.

It also reads what one neuron, direction or feature adds to the stream, and so to the logits.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from mechattr.core.address import Indices
from mechattr.core.edits import NO_EDITS, as_intervention
from mechattr.core.example import Example
from mechattr.core.results import Drawn, Subject
from mechattr.core.site import IN_THE_STREAM, NEURONS, Site, one_site
from mechattr.lenses.states import (
    StateMap,
    as_example,
    is_vector,
    layers_of,
    mapped,
    spell,
    states_at,
)
from mechattr.runtime.checks import check_site
from mechattr.runtime.model import Model
from mechattr.support.batches import slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import widen
from mechattr.text import prompts
from mechattr.text.prompts import Prompt

_THROUGH = {"z": "attn_out", "post": "mlp_out"}
"""The kinds that reach the stream through one linear map, and where that ends."""
_NEURONS_AT_ONCE = 256
_CARRIER = prompts.bare([0])


def logit_lens(
    model: Model,
    example: Prompt | Site | ArrayLike,
    *,
    layers: Indices = None,
    positions: Indices | str = None,
    mapping: StateMap | None = None,
    k: int = 5,
) -> "Lens":
    """What the model would predict next if each block were its last: unembed(final_norm(h)).

    `example` may be any prompt. `mapping=ma.AffineMap.fit(model, texts)` gives the affine lens.

    It may also be a [d_model] vector, read as a state, or one neuron, direction or feature.
    That is a change to a state, so its logits are those of what it writes, less those of zeros.
    """
    chosen = layers_of(model, layers)
    if not 1 <= k <= model.hooked.cfg.d_vocab:
        raise MechattrError(f"k must be from 1 to the size of the vocabulary, not {k}.")
    if isinstance(example, Site) or is_vector(example):
        if any(option is not None for option in (layers, positions, mapping)):
            raise MechattrError("A vector or a feature takes no layers, positions or mapping.")
        return _of_one(model, example, k)
    example = as_example(model, cast(Prompt, example))
    read = Site("resid_post", positions=positions).position_indices(example)
    (states,) = states_at(model, [example], [read], chosen)
    last = model.hooked.cfg.n_layers - 1
    pairs = zip(states, chosen, strict=True)
    states = torch.stack([mapped(mapping, state, layer, last, model) for state, layer in pairs])
    name = "Logit lens" if mapping is None else "Affine lens"
    return _lens(
        model,
        example,
        chosen,
        read,
        lambda rows: model.unembed(example, states[rows], read),
        k,
        name,
    )


def _of_one(model: Model, given: Any, k: int) -> "Lens":
    cfg, first, carrier = model.hooked.cfg, torch.tensor([0]), prompts.bare([0])
    if isinstance(given, Site):
        logits = promotion(model, given)[None, None]
        label, layer = given.narrowed(positions=None).label, layer_after(model, given)
    else:
        vector = torch.as_tensor(given).detach()
        if vector.shape != (cfg.d_model,):
            raise MechattrError(f"The vector is {list(vector.shape)}, and must be [{cfg.d_model}].")
        logits = model.unembed(carrier, vector[None, None], first)
        label, layer = "vector", cfg.n_layers - 1
    named = dataclasses.replace(carrier, labels=(label,))
    return _lens(model, named, [layer], first, lambda rows: logits, k, "Logit lens")


def _lens(
    model: Model,
    example: Example,
    layers: list[int],
    positions: Int[Tensor, "pos"],
    logits_of_layers: Callable[[slice], Tensor],
    k: int,
    name: str,
) -> "Lens":
    size, found = model.rows_at_once(len(example.tokens), len(positions)), []
    for attempt in slices(len(layers), size, "layers"):
        with attempt as rows:
            found.append(widen(logits_of_layers(rows)).softmax(dim=-1).topk(k))
    shares, ids = (torch.cat(column).cpu() for column in zip(*found, strict=True))
    text = functools.cache(functools.partial(spell, model))
    words = [[list(map(text, cell)) for cell in row] for row in ids.tolist()]
    subject = Subject(model.origin(), example.without_target() if example.text else None)
    return Lens(
        example, layers, positions.tolist(), name, subject, shares, ids, words, logits_of_layers
    )


@dataclasses.dataclass(eq=False, repr=False)
class Lens(Drawn):
    """The `k` likeliest tokens at each layer and position. `logits` gives them all."""

    example: Example
    layers: list[int]
    positions: list[int]
    name: str
    subject: Subject
    probabilities: Float[Tensor, "layer pos k"]
    ids: Int[Tensor, "layer pos k"]
    words: list[list[list[str]]]
    """The same as `ids`, as text."""
    _unembed: Callable[[slice], Tensor]

    _view = "lens"

    def __repr__(self) -> str:
        last = [row[-1][0] for row in self.words]
        return f"Lens({self.name}, {len(self.positions)} positions; at the last, {last})"

    def frame(self) -> pd.DataFrame:
        """A line for each layer, position and likely next `word`, from `rank` 1 down."""
        lines = [
            (layer, position, self.example.labels[position], rank, word)
            for layer, row in zip(self.layers, self.words, strict=True)
            for position, cell in zip(self.positions, row, strict=True)
            for rank, word in enumerate(cell, 1)
        ]
        frame = pd.DataFrame(lines, columns=["layer", "pos", "token", "rank", "word"])
        return frame.assign(probability=self.probabilities.flatten().numpy())

    def logits(self, layer: int) -> Float[Tensor, "pos vocab"]:
        if layer not in self.layers:
            raise MechattrError(f"This lens has no layer {layer}. It has {self.layers}.")
        row = self.layers.index(layer)
        return self._unembed(slice(row, row + 1))[0].cpu()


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


def promoted_by_neurons(
    model: Model, layers: Int[Tensor, "n"], indices: Int[Tensor, "n"], signs: Float[Tensor, "n"]
) -> list[tuple[str, ...]]:
    """The five top tokens of each one's `promotion`, at an activation of that sign."""
    found: list[tuple[str, ...]] = []
    for some in torch.arange(len(layers)).split(_NEURONS_AT_ONCE):
        vectors = _written_by_neurons(model, layers[some], indices[some]) * signs[some, None]
        vectors = torch.nn.functional.normalize(vectors) * vectors.shape[1] ** 0.5
        states = torch.cat([vectors, 0 * vectors[:1]])[:, None]
        logits = widen(
            model.with_edits(NO_EDITS).unembed(_CARRIER, states, torch.tensor([0]))[:, 0]
        )
        for ids in (logits[:-1] - logits[-1]).topk(5).indices.tolist():
            found.append(
                tuple(prompts.labels_after(model.processor, _CARRIER, [i])[0] for i in ids)
            )
    return found


def _written_by_neurons(
    model: Model, layers: Int[Tensor, "n"], indices: Int[Tensor, "n"]
) -> Float[Tensor, "n d_model"]:
    """In one pass. Each row has one neuron on in every layer, and the last row has none."""
    width, each = model.layout.d_mlp, layers.unique().tolist()
    rows = (layers[:, None] == layers).tril(-1).sum(dim=1)
    values = torch.zeros(model.layout.n_layers, int(rows.max()) + 2, 1, width)
    values[layers, rows, 0, indices] = width**0.5
    edits = [Site("post", n).edit(lambda x, n=n: values[n]) for n in each]
    view = model.with_edits(as_intervention(edits))
    cache = view.record(torch.zeros(values.shape[1:3], dtype=torch.long), Site("mlp_out", each))
    outputs = torch.stack([widen(x[:, 0]).cpu() for x in cache.values()])
    order = torch.searchsorted(torch.tensor(each), layers.contiguous())
    return outputs[order, rows] - outputs[order, -1]


def _own_vector(model: Model, site: Site) -> Float[Tensor, "1 1 ..."]:
    """The site's own direction, in the axes of its hook point."""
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
