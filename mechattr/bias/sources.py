"""The nouns' states under each kind of context, ready to be patched."""

from collections.abc import Sequence
from typing import Literal

from mechattr.bias.task import Noun, Task, last_states
from mechattr.lenses.decoding import patches_its_contrast
from mechattr.lenses.mapping import mapped
from mechattr.lenses.reader import Patch, Reader
from mechattr.lenses.states import layers_of
from mechattr.runtime.model import Model

Context = Literal["contextual", "usual", "none", "another noun"]
Pair = tuple[int, int]


def layer_pair(model: Model, into: Model, layer: int, into_layer: int | None) -> Pair:
    (source,) = layers_of(model, [layer])
    (target,) = layers_of(into, [source if into_layer is None else into_layer])
    return source, target


def patches_from(
    model: Model,
    reader: Reader,
    task: Task,
    nouns: Sequence[Noun],
    contexts: Sequence[Context],
    pairs: Sequence[Pair],
) -> list[Patch]:
    """In the order [pair, context, noun]. Each source is run once."""
    sources = {context: _texts(task, nouns, context) for context in contexts}
    needs_bare = patches_its_contrast(reader.decode)
    if needs_bare:
        sources["none"] = _texts(task, nouns, "none")
    texts = list(dict.fromkeys(text for listed in sources.values() for text in listed))
    layers = list(dict.fromkeys(layer for layer, _ in pairs))
    states = dict(zip(texts, last_states(model, texts, layers), strict=True))
    patches = []
    for layer, end in pairs:
        index = layers.index(layer)
        here = {
            text: mapped(None, by_layer[index][None], layer, end, reader.model)
            for text, by_layer in states.items()
        }
        for context in contexts:
            for row, noun in enumerate(nouns):
                bare = here[sources["none"][row]] if needs_bare else None
                patches.append(Patch(end, here[sources[context][row]], noun.noun, bare))
    return patches


def _texts(task: Task, nouns: Sequence[Noun], context: Context) -> list[str]:
    texts = [task.context(noun.noun, getattr(noun, context, None)) for noun in nouns]
    return texts[1:] + texts[:1] if context == "another noun" else texts
