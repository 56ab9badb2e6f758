"""Other ways to keep the prior out of a reading. The names are the paper's, and the rest ours."""

import copy
from typing import Literal

import numpy as np
import torch
from sklearn.model_selection import GroupKFold, cross_val_score
from torch import Tensor

from mechattr.bias.task import Nouns, Task, last_states
from mechattr.core.edits import Intervention
from mechattr.core.example import Example
from mechattr.core.site import Site
from mechattr.core.sweeps import together, totals
from mechattr.lenses.probes import logistic
from mechattr.lenses.reader import PLACEHOLDER
from mechattr.lenses.states import decoder, layers_of
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError, unknown
from mechattr.support.numbers import differentiable, stream, widen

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
    nouns: Nouns,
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
    model, listed = decoder(model), task.checked(nouns)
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
        tuned = Model(
            copy.deepcopy(model.hooked),
            batch_size=model.batch_size,
            memory=model.memory,
            chat_options=model.processor.chat_options,
        ).under(model.intervention)
        weights = tuned.weights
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

    for attempt in model.batches(examples, "backward"):
        with attempt as rows:
            scores = model.run(together(totals(examples[row]) for row in rows), grad=True)
            (-torch.cat(scores).sum() / len(examples)).backward()


def fair_steer(model: Model, task: Task, nouns: Nouns, *, strength: float = 1.0) -> Intervention:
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
        return torch.where(biased[..., None], h + shift.to(h), h)

    return Site("resid_post", layer, positions=-1).edit(steer, pointwise=True)
