"""FlashTrace's side. It runs on an interpreter of its own, and answers a JSON file with another."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import flashtrace
import transformers


def trace(tracer: Any, case: dict[str, Any]) -> dict[str, Any]:
    """The chat template is already in the prompt. Spans come as characters of the output."""
    tokenizer = tracer.tokenizer
    if tokenizer(case["prompt"], add_special_tokens=False)["input_ids"] != case["ids"]:
        sys.exit(f"FlashTrace would split this prompt into other tokens: {case['prompt']!r}")
    encoded = tokenizer(case["output"], add_special_tokens=False, return_offsets_mapping=True)
    offsets = encoded["offset_mapping"]

    def tokens(start: int, end: int) -> tuple[int, int]:
        inside = [i for i, (first, stop) in enumerate(offsets) if stop > start and first < end]
        return inside[0], inside[-1]

    began = time.perf_counter()
    found = tracer.trace(
        prompt=case["prompt"],
        target=case["output"],
        output_span=tokens(*case["explained"]),
        reasoning_span=tokens(*case["reasoning"]),
    )
    return {"scores": found.scores, "seconds": time.perf_counter() - began}


if __name__ == "__main__":
    name, asked, answered = sys.argv[1:]
    settings = {"dtype": "float32", "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **settings)
    tracer = flashtrace.FlashTrace(model, transformers.AutoTokenizer.from_pretrained(name))
    cases = json.loads(Path(asked).read_bytes())
    trace(tracer, cases[0])  # To warm up.
    Path(answered).write_text(json.dumps([trace(tracer, one) for one in cases]), encoding="utf-8")
