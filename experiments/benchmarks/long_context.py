"""Time and memory on a long context, beside `transformers` with fused attention.

The documents are Python's own reference, with a made-up fact in the middle. Each figure comes from
a process of its own.
"""

import argparse
import concurrent.futures
import multiprocessing
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
import worker

import mechattr as ma

FACT = "The code of the Marlowe vault is 4417."
QUESTION = "What is the code of the Marlowe vault?"
FORWARD, BACKWARD = "`transformers`, forward", "`transformers`, and back with checkpoints"
PEERS = {"Grad-ELLM": FORWARD, "AttnLRP": BACKWARD, "`ma.cite`": FORWARD}


def documents(tokenizer: Any, length: int) -> list[str]:
    """With the question and the template, they have about so many tokens."""
    paragraphs = (" ".join(one.split()) for text in topics.values() for one in text.split("\n\n"))
    prose = dict.fromkeys(one for one in paragraphs if one.endswith(".") and len(one) > 200)
    found, room = [], length - 70
    for paragraph in prose:
        if (size := len(tokenizer.encode(f"{paragraph}\n\n")) + 1) <= room:
            found.append(paragraph)
            room -= size
    found.insert(len(found) // 2, FACT)
    return found


def work(job: str, name: str, length: int) -> Callable[[], str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = documents(tokenizer, length)
    chat = [{"role": "user", "content": "\n\n".join([*texts, QUESTION])}]
    if job in (FORWARD, BACKWARD):
        return plain(job, name, tokenizer.apply_chat_template(chat, add_generation_prompt=True))
    model = ma.load(name, device="cpu")
    assert not model.shortcuts.missing  # Their trials are then done.
    if job == "`ma.cite`":

        def cite() -> str:
            cited = ma.cite(model, chat, texts, FACT).frame()["text"].tolist()
            return "The fact is first" if cited[:1] == [FACT] else f"It cites {cited}"

        return cite
    method = ma.GradELLM.recommended() if job == "Grad-ELLM" else ma.AttnLRP()
    begun = [*chat, {"role": "assistant", "content": FACT.removesuffix("417.")}]
    example = model.example(begun, "4")

    def explain() -> str:
        found = method(model, example).by(ma.sentences)
        is_text = found.columns.any(example.user_text)
        above = found.scores[0, is_text] > found.scores[0, found.labels.index(FACT)]
        return f"The fact is sentence {1 + int(above.sum())} of {int(is_text.sum())}"

    return explain


def plain(job: str, name: str, inputs: Any) -> Callable[[], str]:
    weights = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype="float32", attn_implementation="sdpa"
    ).requires_grad_(False)
    embeddings = weights.get_input_embeddings()(torch.tensor([inputs["input_ids"]]))
    if job == BACKWARD:
        weights.train().gradient_checkpointing_enable()

    def run() -> str:
        given = embeddings.requires_grad_(job == BACKWARD)
        logits = weights(inputs_embeds=given, use_cache=False, logits_to_keep=1).logits
        if job == BACKWARD:
            logits.max().backward()
        return f"{embeddings.shape[1]:,} tokens"

    return run


def measured(job: str, name: str, length: int) -> tuple[float, float, str]:
    """Seconds, and the peak of resident megabytes above the loaded model."""
    run, found = work(job, name, length), list[str]()
    if length < 2000:  # The first call also reads the weights from the disk.
        run()

    def noted() -> int:
        found.append(run())
        return 0

    figures = worker.measured(noted, "cpu")
    return figures["seconds"], figures["memory"], found[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs=2, default=[800, 8000])
    parser.add_argument("--jobs", nargs="+", default=[FORWARD, BACKWARD, *PEERS])
    options = parser.parse_args()
    short, long = (f"{length:,} tokens" for length in options.lengths)
    print(f"| Work | {short} | {long} | Growth of time | Of memory | Time, to the peer's | Found |")
    print("|---|---|---|---|---|---|---|")
    context, times = multiprocessing.get_context("spawn"), {}
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for job in options.jobs:
            small, large = (
                pool.submit(measured, job, options.model, n).result() for n in options.lengths
            )
            times[job], peer = large[0], times.get(PEERS.get(job))
            cells = [f"{seconds:.3g} s, {size:,.0f} MB" for seconds, size, _ in (small, large)]
            cells += [f"{large[0] / small[0]:.1f}x", f"{large[1] / small[1]:.1f}x"]
            cells += [f"{large[0] / peer:.2f}x" if peer else "–", large[2]]
            print(f"| {job} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
