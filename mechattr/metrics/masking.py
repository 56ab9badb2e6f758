"""The random masks of the soft metrics, and how far they move one target's prediction."""

import functools
from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.core.example import Example
from mechattr.core.intervention import Intervention
from mechattr.core.readouts import as_rivals
from mechattr.core.sweeps import Pending, Sweep, contrast, pending, readout_of
from mechattr.interventions.embeddings import replace_embeddings
from mechattr.metrics.distances import hellinger, probability_drop
from mechattr.metrics.following import target_alone
from mechattr.metrics.reference import Reference
from mechattr.support.seeds import stream

Distance = Callable[..., Tensor]
"""`(clean [vocab], perturbed [batch, vocab], target id) -> [batch]`, on logits."""


def dropout(
    reference: Reference, keep: Float[Tensor, "draw point pos"], key: tuple[object, ...]
) -> Intervention:
    """A variant for each row of probabilities, with which the user's text keeps its elements.

    The points of a draw share its random numbers, which depend on `key` alone.
    """
    model, text = reference.model, reference.example.user_text.nonzero()[:, 0]
    draws, points, _ = keep.shape
    device, width = model.device, model.layout.d_model

    def replacement(variants: Tensor, positions: Tensor) -> list[Tensor]:
        own_draws, own_points = variants // points, variants % points
        distinct, which = own_draws.unique(return_inverse=True)
        rngs = [stream(*key, draw) for draw in distinct.tolist()]
        uniforms = torch.stack([torch.rand(len(text), width, generator=rng) for rng in rngs])
        limits = keep[own_draws, own_points, :, None].to(device)
        dropped = torch.zeros(len(variants), len(positions), width, dtype=torch.bool, device=device)
        dropped[:, text - positions[0]] = uniforms.to(device)[which] >= limits
        return [torch.zeros(1, 1, 1), dropped]

    return replace_embeddings(replacement, draws * points, text[:1])


class PredictionShift:
    """The distance of a target's prediction from the clean one."""

    def __init__(self, reference: Reference, example: Example, distance: Distance) -> None:
        self.reference, self.example, self.distance = reference, example, distance

    def when_zeroed(self, step: int) -> float:
        return float(self._measure(step, self.reference.zero[None, step, None]))

    def under(self, edits: Intervention, step: int) -> Pending[Tensor]:
        read, targets = functools.partial(self._measure, step), slice(step, step + 1)
        return pending(Sweep(self.example, edits, read, targets, self.reference.under))

    def _measure(self, step: int, logits: Float[Tensor, "batch 1 vocab"]) -> Float[Tensor, "batch"]:
        clean = self.reference.clean[step]
        if self.distance is probability_drop and self.example.target_set:
            whole_set = target_alone(self.example, "probability")
            return (whole_set.read(clean[None]) - whole_set.read(logits))[:, 0].relu()
        if self.example.head != "softmax" and self.distance in (probability_drop, hellinger):
            label, head = self.example.targets[step], self.example.head
            return self.distance(
                as_rivals(clean[label], head), as_rivals(logits[:, 0, label], head), 0
            )
        return self.distance(clean, logits[:, 0], self.example.targets[step])


class ReadoutShift:
    """How far a target's readout, less its foil's, is from the clean one."""

    def __init__(
        self, reference: Reference, example: Example, ends: Float[Tensor, "2 target"]
    ) -> None:
        self.reference, self.example = reference, example
        self.clean, self.zero = ends.cpu()

    def when_zeroed(self, step: int) -> float:
        return float((self.zero[step] - self.clean[step]).abs())

    def under(self, edits: Intervention, step: int) -> Pending[Tensor]:
        targets, reference = slice(step, step + 1), self.reference

        def of(sequence: Example, own: slice) -> Pending[Tensor]:
            read = readout_of(sequence, own, reference.clean)
            return pending(Sweep(sequence, edits, read, own, reference.under))

        found = contrast(self.example, targets, of)
        return found.then(lambda values: (values[:, 0].cpu() - self.clean[step]).abs())


Shift = PredictionShift | ReadoutShift
