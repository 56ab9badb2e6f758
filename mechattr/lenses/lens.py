"""The logit lens (nostalgebraist 2020), and through a mapping the affine lens."""

import functools
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.indices import Indices
from mechattr.core.site import Site
from mechattr.lenses.mapping import StateMap, mapped
from mechattr.lenses.states import as_example, layers_of, spell, states_at
from mechattr.runtime.budget import Sizer, in_batches
from mechattr.runtime.model import Model
from mechattr.runtime.reading import unembed
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen
from mechattr.text.prompts import Prompt


def logit_lens(
    model: Model,
    example: Prompt,
    *,
    layers: Indices = None,
    positions: Indices | str = None,
    mapping: StateMap | None = None,
    k: int = 5,
) -> "Lens":
    """What the model would predict next if each block were its last: unembed(final_norm(h)).

    `example` may be any prompt. `mapping=ma.AffineMap.fit(model, texts)` gives the affine lens.
    """
    chosen, example = layers_of(model, layers), as_example(model, example)
    if not 1 <= k <= model.hooked.cfg.d_vocab:
        raise MechattrError(f"k must be from 1 to the size of the vocabulary, not {k}.")
    read = Site("resid_post", positions=positions).position_indices(example)
    (states,) = states_at(model, [example], [read], chosen)
    last = model.hooked.cfg.n_layers - 1
    pairs = zip(states, chosen, strict=True)
    states = torch.stack([mapped(mapping, state, layer, last, model) for state, layer in pairs])
    name = "Logit lens" if mapping is None else "Affine lens"
    return Lens(model, example, chosen, read, states, k, name)


class Lens:
    """The `k` likeliest tokens at each layer and position. `logits` gives them all."""

    def __init__(
        self,
        model: Model,
        example: Example,
        layers: list[int],
        positions: Int[Tensor, "pos"],
        states: Float[Tensor, "layer pos d_model"],
        k: int,
        name: str,
    ) -> None:
        self.example, self.layers, self.name = example, layers, name
        self.positions: list[int] = positions.tolist()
        self._unembed = lambda rows: unembed(model, example, states[rows], positions)
        size = Sizer(model).rows(len(example.tokens), len(positions))

        def top(rows: slice) -> Any:
            return widen(self._unembed(rows)).softmax(dim=-1).topk(k)

        shares, ids = zip(*in_batches(len(layers), size, top, "layers"), strict=True)
        self.probabilities: Float[Tensor, "layer pos k"] = torch.cat(shares).cpu()
        self.ids: Int[Tensor, "layer pos k"] = torch.cat(ids).cpu()
        text = functools.cache(functools.partial(spell, model))
        self.words = [[list(map(text, cell)) for cell in row] for row in self.ids.tolist()]
        """The same as `ids`, as text: [layer][pos][k]."""

    def __repr__(self) -> str:
        last = [row[-1][0] for row in self.words]
        return f"Lens({self.name}, {len(self.positions)} positions; at the last, {last})"

    def logits(self, layer: int) -> Float[Tensor, "pos vocab"]:
        if layer not in self.layers:
            raise MechattrError(f"This lens has no layer {layer}. It has {self.layers}.")
        row = self.layers.index(layer)
        return self._unembed(slice(row, row + 1))[0].cpu()
