"""`ma.explain`, which `mechattr explain` calls too."""

from collections.abc import Sequence
from typing import Any

from mechattr.core.example import Example
from mechattr.core.readouts import AnyOf, Readout
from mechattr.core.site import Site
from mechattr.explanations.explanation import Explanation, scored
from mechattr.methods.base import Method, attribute_one
from mechattr.methods.recommended import recommended
from mechattr.runtime.checks import require_model
from mechattr.runtime.model import Model
from mechattr.support import defaults
from mechattr.support.errors import MechattrError
from mechattr.text import prompts
from mechattr.text.prompts import Prompt
from mechattr.text.targets import Answer


def explain(
    model: Model,
    prompt: Prompt,
    target: Answer | None = None,
    *,
    foil: Answer | None = None,
    max_tokens: int | None = None,
    readout: Readout | None = None,
    method: Method | None = None,
    metrics: Sequence[Any] | None = None,
    seed: int = 0,
    pair: str | None = None,
) -> Explanation:
    """Explain the model's answer, or `target`, and say how far to trust the explanation.

    `prompt` is text, ids, chat messages or an example, which keeps its target and readout. The
    default method is `GradELLM.recommended()`, or for a classifier `AttnLRP()`. The verdict
    blanks the explanation's top words, and compares that with blanking others. `metrics` adds
    scores to it, and `metrics=[]` skips it. `seed` is for the shuffles and the unrelated answers.
    The model's own answer has `max_tokens`: by default 4, or as many as the foil. `pair` is a
    classifier's second sentence.

    With a site as the `readout`, such as a neuron or a feature, it explains that activation at the
    prompt's last token, or where the site says. The default method is then `Occlusion()`.
    """
    require_model(model)
    if metrics is not None:
        _check_metrics(metrics)
    if pair is not None:
        prompt = model.example(prompt, target, foil=foil, pair=pair)
        target = foil = None
    example = _example(model, prompt, target, foil, max_tokens, readout)
    if method is None:
        method = recommended(model.is_classifier, example.readout)
    attribution = attribute_one(method, model, example)
    return scored(model, [(method, attribution)], metrics, seed)[0]


def _example(
    model: Model,
    prompt: Any,
    target: Answer | None,
    foil: Answer | None,
    max_tokens: int | None,
    readout: Readout | None,
) -> Example:
    if isinstance(prompt, list | tuple) and any(isinstance(x, str | Example) for x in prompt):
        raise MechattrError("ma.explain takes one prompt. For many, loop over them or use ma.run.")
    is_example = isinstance(prompt, Example)
    if is_example and prompt.targets and target is None:
        if foil is not None:
            raise MechattrError("This example has its target. Give the foil to model.example too.")
        return prompt.reading(readout)
    if isinstance(readout or getattr(prompt, "readout", None), Site):
        max_tokens = 1  # The question is about the prompt.
    if target is None and not model.is_classifier:
        if max_tokens is None:
            max_tokens = answer_length(model, foil)
        return model.generate(prompt, max_tokens, foil=foil, readout=readout)
    return model.example(prompt, target, foil=foil, readout=readout)


def answer_length(model: Model, foil: Answer | None) -> int:
    """A few tokens, or as many as the foil has, so that like is compared with like."""
    if foil is None:
        return defaults.SHORT_ANSWER
    if isinstance(foil, AnyOf):
        return 1
    return len(prompts.continuation(model.processor, prompts.bare([0]), foil, "foil"))


def _check_metrics(metrics: object) -> None:
    if not isinstance(metrics, list | tuple) or not all(
        callable(metric) and not isinstance(metric, type) for metric in metrics
    ):
        raise MechattrError("`metrics` is a list, as in metrics=[ma.Deletion()].")
