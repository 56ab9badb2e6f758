"""From what rows ask for to their examples."""

import dataclasses
from collections.abc import Sequence

import torch

from mechattr.core.example import Example, Span
from mechattr.rows.task import Request, Task, require_space
from mechattr.runtime.model import Model
from mechattr.support.seeds import stream
from mechattr.text import annotations, prompts


def examples_of(model: Model, task: Task, requests: Sequence[Request | Example]) -> list[Example]:
    """The model answers the rows that have no target in batches."""
    made, unanswered = {}, {}
    for row, request in enumerate(requests):
        if isinstance(request, Example):
            made[row] = request
        elif request.target is None:
            unanswered[row] = request
        else:
            prompt = _prompt(model, task, request)
            made[row] = model.example(
                prompt, request.target, foil=request.foil, readout=task.readout
            )
    made.update(zip(unanswered, _answered(model, task, [*unanswered.values()]), strict=True))
    return [made[row] for row in range(len(requests))]


def _answered(model: Model, task: Task, requests: list[Request]) -> list[Example]:
    asked = [_prompt(model, task, request) for request in requests]
    foils = [request.foil for request in requests]
    seeds = []
    for request, prompt in zip(requests, asked, strict=True):
        repeat = [request.repeat] if request.repeat else []
        seeds.append((stream(task.seed, prompt.tokens.tolist(), *repeat).initial_seed(),))
    return model.answer(asked, foils, task.readout, task.max_tokens, task.temperature, seeds)


def _prompt(model: Model, task: Task, request: Request) -> Example:
    text, shift = request.prompt, 0
    is_chat = task.chat and isinstance(text, str)
    if is_chat:
        messages = [{"role": "user", "content": text}]
        if task.reply:
            messages.append({"role": "assistant", "content": task.reply})
        prompt = prompts.encode(model.processor, messages)
        # A template may trim the message.
        typed_at = prompt.offsets[int(prompt.user_text.nonzero()[0])][0]
        shift = prompt.text.find(text.strip(), typed_at) - (len(text) - len(text.lstrip()))
    else:
        whole = text if request.pair is None else prompts.Pair(text, request.pair)
        prompt = prompts.encode(model.processor, whole)
    length = len(prompt.text)

    def moved(piece: str | Span) -> str | Span:
        if isinstance(piece, str):
            return piece
        return max(0, piece[0] + shift), min(piece[1] + shift, length)

    if request.explained:
        explained = annotations.with_gold(prompt, [*map(moved, request.explained)]).gold
        explained += tuple(range(*prompt.spans.get("second", (0, 0))))
        template = ~torch.isin(torch.arange(prompt.n_prompt), torch.tensor(explained))
        prompt = dataclasses.replace(prompt, special=prompt.special | template)
    gold = [*map(moved, request.gold)] if is_chat else request.gold
    prompt = annotations.with_gold(prompt, gold)
    if not model.is_classifier:
        require_space(task.target, prompt.text, request.target, "target")
        require_space(task.foil, prompt.text, request.foil, "foil")
    return dataclasses.replace(prompt, id=request.id).reading(task.readout)
