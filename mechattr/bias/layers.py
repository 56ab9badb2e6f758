"""Choosing the layers to read and patch, by logit difference (LD) and gradient alignment (GSA)."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.bias.task import Noun, Nouns, Task, last_states
from mechattr.core.address import Indices
from mechattr.core.results import UNKNOWN, Drawn, Subject
from mechattr.lenses.reader import Patch, Reader
from mechattr.lenses.states import as_example, layers_of
from mechattr.metrics.soft import min_max
from mechattr.runtime.model import Model
from mechattr.support.batches import progress, slices
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import differentiable, finite, pull_back, widen
from mechattr.text import prompts


@dataclass(frozen=True, eq=False)
class LayerChoice(Drawn):
    """The curves are means over the nouns, for every block but the last.

    Each layer's GSA is that of its best target layer, which `into_layers` lists.
    """

    layer: int
    ld: Float[Tensor, "layer"] = field(repr=False)
    gsa: Float[Tensor, "layer"] = field(repr=False)
    score: Float[Tensor, "layer"] = field(repr=False)
    subject: Subject = field(default=UNKNOWN, repr=False)
    into_layers: Sequence[int] = field(default=(), repr=False)
    _view = "layer_choice"

    @property
    def into_layer(self) -> int:
        """Where to patch the chosen layer's state."""
        return self.into_layers[self.layer] if self.into_layers else self.layer

    def frame(self) -> pd.DataFrame:
        curves = {name: getattr(self, name).tolist() for name in ("ld", "gsa", "score")}
        table = pd.DataFrame(curves).rename_axis("layer").reset_index()
        return table.assign(into_layer=list(self.into_layers)) if self.into_layers else table


def choose_layer(
    model: Model,
    task: Task,
    nouns: Nouns,
    *,
    weight: float = 0.5,
    into_layers: Indices | str = "same",
) -> LayerChoice:
    """The best of weight · LD + (1 - weight) · GSA, each min-max scaled over the layers.

    LD is the logit lens's lead of the contextual attribute over the usual one, in the noun's state.
    GSA is the cosine of that lead's gradient in the patched run with what the context changed in
    the state. Choose on other nouns than those that are tested.

    A state is patched at its own depth, or into the one of `into_layers` where its GSA is highest.
    None stands for all, and each one costs a backward pass for every layer and noun.
    """
    listed, layers = task.checked(nouns), layers_of(model, None)[:-1]
    if not 0 <= weight <= 1 or not layers:
        raise MechattrError("`weight` must be from 0 to 1, and the model have two blocks or more.")
    reader = Reader(model, task.target, None, 1)
    pairs = [first_tokens(reader, noun) for noun in listed]
    ends = _target_layers(reader, into_layers)
    lds, gsas = [], []
    for noun, pair in zip(progress("nouns", listed), pairs, strict=True):
        sources = [
            task.context(noun.noun, attribute) for attribute in (noun.contextual, noun.usual)
        ]
        states, usual = widen(last_states(model, sources, layers))
        example = as_example(model, sources[0])
        last = torch.tensor([example.n_prompt - 1])
        lds.append(_lead(model.unembed(example, states[:, None], last), pair).cpu())
        gradients = torch.stack([lead_gradients(reader, states, pair, end) for end in ends])
        gsas.append(torch.cosine_similarity(gradients, states - usual, dim=-1, eps=1e-30))
    ld = finite(torch.stack(lds)).mean(dim=0)
    gsa, best = finite(torch.stack(gsas)).mean(dim=0).max(dim=0)
    score = weight * min_max(ld) + (1 - weight) * min_max(gsa)
    chosen = tuple(end for index in best.tolist() if (end := ends[index]) is not None)
    return LayerChoice(int(score.argmax()), ld, gsa, score, Subject(model.origin()), chosen)


def _target_layers(reader: Reader, into_layers: Any) -> Sequence[int | None]:
    """The layers to patch into. None stands for the layer that the state came from."""
    if isinstance(into_layers, str) and into_layers == "same":
        return [None]
    if into_layers is None:
        return range(reader.last_useful_layer + 1)
    ends = layers_of(reader.model, into_layers)
    if max(ends) > reader.last_useful_layer:
        raise MechattrError("A patch after the last block changes no answer. Leave that layer out.")
    return ends


def first_tokens(reader: Reader, noun: Noun) -> list[int]:
    processor, both = reader.processor, (noun.contextual, noun.usual)
    ids = [prompts.continuation(processor, reader.prompt, f" {a}", "attribute")[0] for a in both]
    if ids[0] == ids[1]:
        raise MechattrError(f"The attributes of {noun} begin with the same token. Leave it out.")
    return ids


def lead_gradients(
    reader: Reader,
    states: Float[Tensor, "layer d_model"],
    pair: list[int],
    into_layer: int | None = None,
) -> Float[Tensor, "layer d_model"]:
    """Row l is patched after block l, or `into_layer`. One backward pass serves every row."""
    model, prompt = reader.model, reader.prompt
    asked = prompts.with_target(model.processor, prompt, pair[:1])
    lead = dataclasses.replace(asked, foils=(pair[1],), readout="logit")

    def gradients(layers: slice) -> Tensor:
        with differentiable():
            live = states[layers].clone().requires_grad_()
            patches = [
                Patch(layer if into_layer is None else into_layer, state[None])
                for layer, state in enumerate(live, layers.start)
            ]
            edits, variants = [reader.edits(patches)], range(len(patches))
            leads = model.trace([lead], [], edits=edits, variants=variants, keep_graph=True).values
            return pull_back(leads, [live], torch.ones_like(leads))[0]

    size, found = model.rows_at_once(prompt.n_prompt, 1, "backward"), []
    for attempt in slices(len(states), size, "layers"):
        with attempt as layers:
            found.append(gradients(layers))
    return torch.cat(found)


def _lead(logits: Float[Tensor, "batch 1 vocab"], pair: list[int]) -> Float[Tensor, "batch"]:
    contextual, usual = widen(logits[:, 0, pair]).T
    return contextual - usual
