"""Sweeps in which some destinations read a source's counterfactual output, and the rest do not."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.core.alignment import aligned
from mechattr.core.example import Example, sequences_of
from mechattr.core.intervention import Intervention
from mechattr.core.readouts import Readout
from mechattr.core.sweeps import ALL, Pending, Sweep, contrast, pending, together, totals
from mechattr.core.wiring import Output, Wiring, require_additive
from mechattr.methods.cells import checked, to_patch
from mechattr.runtime.checks import check, require_model
from mechattr.runtime.model import Examples, Model
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import finite
from mechattr.text import annotations

Unequal = Literal["refuse", "align", "skip"]


def wiring_of(model: Model) -> Wiring:
    require_model(model)
    if model.has_circuit:
        raise MechattrError(
            "This view runs a circuit already, so its edges are not the model's. Use the model "
            "without it; to score a circuit's own edges, use ma.EdgePatching(edges=circuit)."
        )
    return model.wiring()


def aligned_pairs(model: Model, examples: Examples) -> list[Example]:
    """Raises, before any pass, for a pair that cannot be run."""
    listed = checked(model, examples)
    for example in listed:
        aligned(example)
        check(model, swapped := example.swapped())
        if swapped.tokens.equal(example.tokens):
            raise MechattrError(
                f"{example.prompt!r} is its own counterfactual, so no edge can matter. Change the "
                "words that the answer rests on, or leave this pair out."
            )
    return listed


@dataclass(frozen=True)
class Written:
    """Each source's output in a batch of sequences, and their final stream."""

    outputs: list[Output]
    stream: Float[Tensor, "row pos d_model"]

    @classmethod
    def of(cls, model: Model, wiring: Wiring, sequences: Sequence[Example]) -> "Written":
        last, points = wiring.graph.stages[-1].stream, wiring.graph.source_points
        seen = model.record(list(sequences), [*points, last])
        return cls([wiring.output(name, seen[name]) for name in points], finite(seen[last]))

    def at(self, rows: Int[Tensor, "row"], positions: Int[Tensor, "row pos"]) -> "Written":
        cells = rows[:, None], positions
        return Written([one.holding(one.x[cells]) for one in self.outputs], self.stream[cells])

    def gaps(self, model: Model, other: "Written") -> list[Output]:
        """Its outputs less the other's."""
        pairs = zip(self.outputs, other.outputs, strict=True)
        gaps = [own.holding(own.x - theirs.x) for own, theirs in pairs]
        if model.intervention.edits or model.has_user_hooks():
            total = torch.stack([gap.total().to(self.stream.device) for gap in gaps]).sum(dim=0)
            require_additive(total, self.stream, other.stream)
        return gaps


@dataclass(frozen=True)
class Pair:
    """What every source writes in one sequence, and in its counterfactual."""

    model: Model
    sequence: Example
    clean: Written
    corrupted: Written
    row: int

    def gaps(self, own: Int[Tensor, "pos"], theirs: Int[Tensor, "pos"]) -> list[Output]:
        """The counterfactual's outputs at `theirs`, less the sequence's at `own`."""
        row = torch.tensor([self.row])
        return self.corrupted.at(row, theirs[None]).gaps(self.model, self.clean.at(row, own[None]))


def drops(
    model: Model,
    wiring: Wiring,
    examples: Sequence[Example],
    restore: bool,
    edits_for: Callable[[Pair], list[Intervention]],
) -> Iterator[tuple[int, Tensor]]:
    """Each example's index, and the fall of its score under every variant of its edits.

    With `restore`, the rise of its counterfactual's.
    """

    def of_batch(indices: Sequence[int]) -> list[Tensor]:
        batch = [to_patch(model, examples[index], restore) for index in indices]
        sequences, owners = sequences_of(batch)
        clean = Written.of(model, wiring, sequences)
        corrupted = Written.of(model, wiring, [sequence.swapped() for sequence in sequences])

        def effects(index: int) -> Pending[Tensor]:
            rows = [row for row, owner in enumerate(owners) if owner == index]
            edits = [edits_for(Pair(model, sequences[row], clean, corrupted, row)) for row in rows]
            scores = [_scores(batch[index], *both) for both in zip(*edits, strict=True)]
            found = together([totals(batch[index]), *scores])
            return found.then(lambda values: values[0] - torch.cat(values[1:]))

        found = model.run_each(map(effects, range(len(batch))))
        return [(-drop if restore else drop).cpu() for drop in found]

    for attempt in model.batches(examples, "kept", copies=2):
        with attempt as rows:
            yield from zip(rows, of_batch(rows), strict=True)


def _scores(
    example: Example, own: Intervention, foil: Intervention | None = None
) -> Pending[Tensor]:
    """A whole foil is another sequence, with gaps of its own."""

    def of(sequence: Example, targets: slice) -> Pending[Tensor]:
        is_foil = foil is not None and sequence.whole is not sequence
        return pending(Sweep(sequence, foil if foil and is_foil else own, targets=targets))

    return contrast(example, ALL, of).then(example.total)


def pairs_of(
    model: Model, rows: list[dict[str, Any]], readout: Readout | None, unequal: Unequal
) -> list[Example]:
    """With "skip", pairs of unequal length are left out, and the caller says how many."""
    pairs = []
    for number, example in enumerate(model.examples(row | {"readout": readout} for row in rows)):
        if example.n_prompt == example.counterfactual.n_prompt:
            pairs.append(example)
        elif unequal == "align":
            pairs.append(_aligned(example))
        elif unequal == "refuse":
            other = example.counterfactual
            raise MechattrError(
                f"Row {number}: {example.prompt!r} has {example.n_prompt} tokens, but its "
                f"counterfactual {other.text!r} has {other.n_prompt}. Give --unequal skip to leave "
                "such pairs out, or --unequal align to align what differs at its end."
            )
    return pairs


def _aligned(example: Example) -> Example:
    """By a span from the first token that differs to the last."""
    other = example.counterfactual
    own, theirs = example.tokens[: example.n_prompt].tolist(), other.tokens.tolist()
    shortest = min(len(own), len(theirs))
    first = min(len(os.path.commonprefix([own, theirs])), shortest - 1)
    tail = min(len(os.path.commonprefix([own[::-1], theirs[::-1]])), shortest - first - 1)
    other = annotations.with_spans(other, {"difference": range(first, len(theirs) - tail)})
    example = annotations.with_spans(example, {"difference": range(first, len(own) - tail)})
    return dataclasses.replace(example, counterfactual=other)
