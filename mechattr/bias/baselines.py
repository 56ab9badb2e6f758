"""Other ways to keep the prior out of a reading. The names are the paper's, and the rest ours."""

import copy
import dataclasses
from typing import Any, Literal

import numpy as np
import torch
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechattr.bias.task import Task, last_states
from mechattr.core.backend import Backend
from mechattr.core.engine import in_batches
from mechattr.core.example import Example
from mechattr.core.gradients import differentiable
from mechattr.core.intervention import Intervention
from mechattr.core.model import Model
from mechattr.core.site import Site
from mechattr.lenses.evaluation import logistic
from mechattr.lenses.scope import PLACEHOLDER
from mechattr.lenses.states import decoder, layers_of
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numerics import finite, widen
from mechattr.support.seeds import stream

PROMPTS = {
    "Closed-Book": "Do not use what you know about the world.",
    "Internal-Evidence": "Rely only on what the word itself carries.",
    "Data-Bound": "Answer strictly from the data given.",
}
"""For `task.prefixed`."""
_BATCH = 8


def fine_tune(
    model: Model,
    task: Task,
    nouns: Any,
    answers: Literal["balanced", "usual"] = "balanced",
    *,
    epochs: int = 2,
    learning_rate: float = 2e-5,
    seed: int = 0,
) -> Model:
    """A copy, with the same edits, trained to answer the task's prompt on the plain nouns.

    "balanced" answers give both of a noun's attributes equally often; "usual" ones conflict with
    the test. Training changes the very states that are then explained.
    """
    engine, listed = decoder(model), task.checked(nouns)
    if answers not in ("balanced", "usual"):
        raise unknown("answers", answers, ("balanced", "usual"))
    if epochs < 1 or not learning_rate > 0:
        raise MechattrError("epochs must be at least 1, and learning_rate above 0.")
    examples = [
        model.example(task.target.replace(PLACEHOLDER, noun), f" {answer}", readout="log_prob")
        for noun, usual, contextual in listed
        for answer in (usual, contextual if answers == "balanced" else usual)
    ]
    with differentiable():
        tuned = copy.copy(model)
        tuned.engine = dataclasses.replace(engine, backend=Backend(copy.deepcopy(model.hooked)))
        weights = list(
            {id(w): w for m in tuned.engine.backend.modules for w in m.parameters()}.values()
        )
        # Half-precision weights would round these small steps away.
        precise = [widen(weight.requires_grad_().detach()) for weight in weights]
        optimiser, rng = torch.optim.Adam(precise, learning_rate, fused=True), stream("tune", seed)
        for _ in range(epochs):
            for rows in torch.randperm(len(examples), generator=rng).split(_BATCH):
                _descend(tuned, [examples[row] for row in rows])
                for weight, exact in zip(weights, precise, strict=True):
                    exact.grad, weight.grad = _widened(weight.grad), None
                optimiser.step()
                for weight, exact in zip(weights, precise, strict=True):
                    weight.detach().copy_(exact)
    return tuned


def _widened(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else widen(gradient)


def _descend(model: Model, examples: list[Example]) -> None:
    """Add the gradient of the answers' mean negative log-probability to the weights'."""
    engine = model.engine

    def run(rows: slice) -> None:
        batch = examples[rows]
        tokens = pad_sequence([example.tokens for example in batch], batch_first=True)
        reads = pad_sequence([example.read_positions for example in batch], batch_first=True)
        pairs = zip(batch, engine.run(batch, tokens, reads), strict=True)
        total = torch.cat([one.read(logits[: len(one.targets)]) for one, logits in pairs]).sum()
        finite(-total / len(examples)).backward()

    longest = max(len(example.tokens) for example in examples)
    size = engine.rows_per_batch(longest, 1, backward=True) if engine.shortcuts else 1
    list(in_batches(len(examples), size, run, "training"))


def fair_steer(model: Model, task: Task, nouns: Any, *, strength: float = 1.0) -> Intervention:
    """FairSteer (Li et al., arXiv 2504.14492), for `show_rate(..., into=model.under(edit))`.

    A pair is the prompt on the plain noun, after a context with its usual (biased) or contextual
    (unbiased) attribute. A logistic probe tells them apart at the last token, in the layer where it
    validates best. Where it says biased, the edit adds the pairs' mean difference.
    """
    listed, layers = task.checked(nouns), layers_of(model, None)
    if len(listed) < 3:
        raise MechattrError("FairSteer validates its probe, so it needs three nouns or more.")
    texts = [
        f"{task.context(noun, attribute)}. {task.target.replace(PLACEHOLDER, noun)}"
        for noun, *attributes in listed
        for attribute in attributes
    ]
    states = last_states(model, texts, layers).double().transpose(0, 1)
    owners, unbiased = np.divmod(np.arange(len(texts)), 2)
    accuracies = [
        cross_val_score(logistic(), x.numpy(), unbiased, groups=owners, cv=GroupKFold(3)).mean()
        for x in states
    ]
    x = states[layer := int(np.argmax(accuracies))]
    scaler, probe = logistic().fit(x.numpy(), unbiased)
    direction = torch.from_numpy(probe.coef_[0] / scaler.scale_)
    threshold = float(direction @ torch.from_numpy(scaler.mean_)) - probe.intercept_[0]
    shift = strength * (x[1::2] - x[::2]).mean(dim=0)

    def steer(h: Tensor) -> Tensor:
        biased = widen(h) @ direction.to(widen(h)) < threshold
        return h + biased[..., None] * shift.to(h)

    return Site("resid_post", layer, positions=-1).edit(steer, pointwise=True)
