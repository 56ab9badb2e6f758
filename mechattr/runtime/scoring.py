"""One number for each example, under the view's edits and under each of many more."""

import contextlib
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from mechattr.adapters.undo import Undo
from mechattr.core.example import Example
from mechattr.core.intervention import NO_EDITS, Intervention
from mechattr.core.sweeps import together, totals
from mechattr.runtime.checks import check_edits
from mechattr.runtime.sweeps import results
from mechattr.runtime.view import View
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import differentiable


def scores(view: View, examples: Sequence[Example], grad: bool) -> Float[Tensor, "example"]:
    if not examples:
        return torch.zeros(0)
    order = _shortest_first(examples)
    recording = differentiable() if grad else contextlib.nullcontext()
    with recording, view.adapter.lock if grad else contextlib.nullcontext(), Undo() as undo, undo:
        if grad:
            view.adapter.freeze(undo)
        waiting = (totals(examples[index]) for index in order)
        found = torch.cat(list(results(view, waiting, grad, clean_from=view.with_edits(NO_EDITS))))
        if grad and not found.requires_grad:
            raise MechattrError(
                "No tensor in this view's edits requires a gradient, so the scores have no graph. "
                "Make one with requires_grad=True, or use model.gradients for a site's gradient."
            )
        return found.cpu()[torch.tensor(order).argsort()]


def scores_under_each(
    view: View, examples: Sequence[Example], edits: Sequence[Intervention]
) -> Float[Tensor, "example edit"]:
    for one in edits:
        view.require_fit(one)
        for example in examples if one.edits else ():
            check_edits(view, example, one)
    if not examples or not edits:
        return torch.zeros(len(examples), len(edits))
    order = _shortest_first(examples)
    waiting = (together(totals(examples[index], one) for one in edits) for index in order)
    found = torch.stack([torch.cat(row) for row in results(view, waiting)])
    return found.cpu()[torch.tensor(order).argsort()]


def _shortest_first(examples: Sequence[Example]) -> list[int]:
    return sorted(range(len(examples)), key=lambda index: len(examples[index].tokens))
