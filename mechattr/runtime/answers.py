"""Prompts with the model's own answers as their targets."""

import dataclasses
from collections.abc import Sequence

from mechattr.core.example import Example
from mechattr.core.readouts import Readout
from mechattr.core.sweeps import Sweep, whole_logits
from mechattr.runtime import generation
from mechattr.runtime.groups import run
from mechattr.runtime.view import View
from mechattr.text import targets
from mechattr.text.targets import Answer


def predicted_classes(
    view: View, prompts: Sequence[Example], foils: Sequence[Answer | None], readout: Readout | None
) -> list[Example]:
    sweeps = [Sweep(prompt, read=whole_logits, at=[prompt.read_at]) for prompt in prompts]
    found = zip(prompts, run(view, sweeps), foils, strict=True)
    return [
        targets.with_class(view.processor, prompt, int(logits.argmax()), foil, readout)
        for prompt, logits, foil in found
    ]


def continuations(
    view: View,
    prompts: Sequence[Example],
    foils: Sequence[Answer | None],
    max_tokens: int,
    temperature: float,
    seeds: Sequence[generation.Seed],
    readout: Readout | None,
) -> list[Example]:
    outputs = generation.generate(view, prompts, max_tokens, temperature, seeds)
    adapter, done = view.adapter, []
    for prompt, ids, foil in zip(prompts, outputs, foils, strict=True):
        example = targets.with_answer(adapter.processor, prompt, ids, foil, readout)
        targets.warn_of_split_space(adapter.processor, example, generated=True)
        done.append(dataclasses.replace(example, cut_off=ids[-1] not in adapter.processor.stop_ids))
    return done
