"""FlashTrace (arXiv 2602.01914), which traces the last sentence through the earlier ones."""

from typing import Any

import flashtrace
import torch
import transformers


def load(case: Any) -> Any:
    settings = {"dtype": getattr(torch, case.dtype), "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, **settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    return flashtrace.FlashTrace(model.to(case.device), tokenizer)


def default_graph(tracer: Any, case: Any) -> list[float]:
    prompt, output = case.tokens[: case.n_prompt], case.tokens[case.n_prompt :]
    last = max(case.cuts[-2] - case.n_prompt, 1)
    found = tracer.trace(
        prompt=tracer.tokenizer.decode(prompt),
        target=tracer.tokenizer.decode(output),
        output_span=(last, len(output) - 1),
        reasoning_span=(0, last - 1),
    )
    return found.scores
