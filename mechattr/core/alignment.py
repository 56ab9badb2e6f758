"""Which position of one prompt answers to which of another."""

import itertools

import torch
from jaxtyping import Int
from torch import Tensor

from mechattr.core.example import Example, Span
from mechattr.core.units import text_of
from mechattr.support.errors import MechattrError

Stretch = tuple[str, str]
"""("in", name) is a span; ("after", name) what follows it, or with no name the beginning."""


def stretches(example: Example, names: set[str]) -> dict[Stretch, Span]:
    """The prompt, cut at both ends of the spans of these names. Some stretches are empty."""
    spans = sorted((example.spans[name], name) for name in names)
    for (earlier, name), (later, next_name) in itertools.pairwise(spans):
        if earlier[1] > later[0]:
            raise MechattrError(
                f"The spans {name!r} and {next_name!r} overlap in {example.prompt!r}, so they do "
                "not cut it into parts. Leave one of them out."
            )
    found, previous, at = {}, "", 0
    for (first, stop), name in spans:
        found["after", previous], found["in", name] = (at, first), (first, stop)
        previous, at = name, stop
    return found | {("after", previous): (at, example.n_prompt)}


def prompt_spans(example: Example) -> list[str]:
    """Their names, from left to right."""
    names = [name for name, (_, stop) in example.spans.items() if stop <= example.n_prompt]
    return sorted(names, key=example.spans.__getitem__)


def aligned(example: Example) -> Int[Tensor, "pos"]:
    """For each position, the one in `example.swapped()` that stands in for it.

    Prompts of unequal length must differ in length only inside spans that both have. Such a span
    is aligned at its end, and tokens that are left over take its first token in the other.
    """
    other, positions = example.require_counterfactual(), torch.arange(len(example.tokens))
    if other.n_prompt == example.n_prompt:
        return positions
    names = set(prompt_spans(example)) & set(other.spans)
    own, theirs = stretches(example, names), stretches(other, names)
    problem = (
        f"{example.prompt!r} has {example.n_prompt} tokens, but its counterfactual {other.text!r} "
        f"has {other.n_prompt}"
    )
    if list(own) != list(theirs):
        raise MechattrError(f"{problem}, and their spans are in different orders. Reorder them.")
    moved = positions + other.n_prompt - example.n_prompt
    for stretch, (first, stop) in own.items():
        begin, end = theirs[stretch]
        if stretch[0] == "after" and stop - first != end - begin:
            where = (
                text_of(example, (first, stop)) if first < stop else text_of(other, (begin, end))
            )
            outside = f", and no span covers the difference in {where!r}" if names else ""
            raise MechattrError(
                f"{problem}{outside}. Choose words with as many tokens, or align the two by naming "
                "the words that differ in `spans`."
            )
        moved[first:stop] = torch.arange(end - (stop - first), end).clamp(min=begin)
    return moved
