"""Passes over many different examples, padded where that is safe."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechattr.core.backend import Hook
from mechattr.core.engine import Engine, in_batches
from mechattr.core.example import Example
from mechattr.core.intervention import Reach
from mechattr.core.site import Site


def _over(
    engine: Engine, examples: Sequence[Example], run: Callable[[list[int]], list[Tensor]]
) -> Iterator[tuple[int, Tensor]]:
    """Sorted by length, to keep padding short. Yields each result with its example's index."""
    order = sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
    size = 1
    if examples and engine.reach == Reach.POSITION:
        longest = len(examples[order[-1]].tokens)
        size = engine.rows_per_pass(longest, max(len(e.targets) for e in examples))

    def batch(rows: slice) -> list[tuple[int, Tensor]]:
        with torch.no_grad():
            return list(zip(order[rows], run(order[rows]), strict=True))

    for results in in_batches(len(examples), size, batch, "examples"):
        yield from results


def _padded(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True)


def read_each(
    engine: Engine,
    examples: Sequence[Example],
    reads: Sequence[Tensor],
    reduce: Callable[[Example, Tensor], Tensor],
) -> list[Tensor]:
    """`reduce(example, logits)` for each example, with the logits at its positions in `reads`."""

    def run(indices: list[int]) -> list[Tensor]:
        batch = [examples[index] for index in indices]
        tokens = _padded([engine.backend.fed(example) for example in batch])
        logits = engine.run(batch, tokens, _padded([reads[index] for index in indices]))
        rows = zip(indices, logits, strict=True)
        return [reduce(examples[index], row[: len(reads[index])]) for index, row in rows]

    results = dict(_over(engine, examples, run))
    return [results[index].cpu() for index in range(len(examples))]


def record(
    engine: Engine, examples: Sequence[Example], tokens: Tensor, sites: Sequence[Site]
) -> dict[str, Tensor]:
    """The whole activations at the sites' hook points in one pass, after every edit."""
    found: dict[str, Tensor] = {}

    def keep(name: str) -> Hook:
        return Hook(name, lambda x: found.update({name: x.detach().clone()}), watches=True)

    hooks = [keep(name) for site in sites for name in site.names(engine.backend).values()]
    unread = None if any(site.is_raw for site in sites) else torch.zeros(1, 0, dtype=torch.long)
    with torch.no_grad():
        engine.run(examples, tokens, unread, hooks)
    return found


def record_each(
    engine: Engine, examples: Sequence[Example], site: Site
) -> Iterator[tuple[int, Tensor]]:
    """Each example's index and its activations, as [layer, ...] and still padded at the end."""

    def run(indices: list[int]) -> list[Tensor]:
        batch = [examples[index] for index in indices]
        found = record(
            engine, batch, _padded([engine.backend.fed(example) for example in batch]), [site]
        )
        layers = [found[name].cpu() for name in site.names(engine.backend).values()]
        return list(torch.stack(layers, dim=1))

    return _over(engine, examples, run)
