"""The residual stream after each block: finding a state, recording it and unembedding it."""

from collections.abc import Iterable, Sequence

import numpy as np
import regex
import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.indices import Indices
from mechattr.core.site import Site
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite
from mechattr.text import prompts
from mechattr.text.prompts import Prompt


def decoder(model: Model) -> Model:
    require_model(model)
    if model.is_classifier:
        raise MechattrError("A classifier cannot put a state into words. Use a language model.")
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
    """After every edit, and before the final norm even in the last layer."""
    recorded = decoder(model).read_each(examples, Site("resid_post", layers))
    found = {index: finite(states[:, positions[index]]) for index, states in recorded}
    return [found[index] for index in range(len(examples))]


def spell(model: Model, id_: int) -> str:
    """One token as text, with its leading space. A piece of a character is shown by its id."""
    text = prompts.with_target(model.processor, prompts.bare([id_]), [id_]).labels[-1]
    return f"<{id_}>" if "\ufffd" in text else text
