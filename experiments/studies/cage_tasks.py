"""Facts, Math and MoreHopQA, assembled from public rows as in arXiv 2512.15663."""

import argparse
import random
from typing import Any

import public_data
import study

import mechattr as ma

TEMPLATE = "Context: {text:explain}\n\n\nQuery:"
FILLER = "Unrelated Sentence."
EXPLAINED_FACTS = (1, 2)  # Of the three that are listed.


def examples(name: str, model: Any, options: argparse.Namespace) -> list[Any]:
    """Outputs are stored in a run of their own, so that a study resumes on the same ones."""
    preset = options.preset
    rows = TASKS[name](options, *preset.sizes[name])
    supplied = name == "Facts"
    task = ma.Task(
        template=TEMPLATE,
        chat=True,
        target="{answer}" + model.hooked.tokenizer.eos_token if supplied else None,
        reply=None if supplied else preset.reply,
        gold_column="gold" if "gold" in rows[0] else None,
        max_tokens=preset.max_tokens,
        readout="logit",  # For AttnLRP. The paper's own methods read the log-probability.
    )
    out = options.out / f"{name.lower()}-outputs"
    run = ma.run(model, rows, methods=[ma.Uniform()], metrics=[], task=task, out=out)
    for failure in run.failures().itertuples():
        raise ma.MechattrError(f"{name}, row {failure.row}: {failure.reason}")
    found = (run.attributions(row)["Uniform"].example for row in range(len(rows)))
    return [_whole_sentences(model, example) for example in found]


def _whole_sentences(model: Any, example: Any) -> Any:
    """Where the token limit cut a sentence short, the one before it is the answer."""
    spans = ma.sentences(example.output)
    if example.special[-1] or len(spans) < 2:
        return example
    cut = len(example.prompt) + spans[-1][0]
    kept = sum(end <= cut for _, end in example.offsets[example.n_prompt :])
    return model.example(example, example.targets[:kept])


def _facts(options: argparse.Namespace, count: int, words: int | None) -> list[public_data.Row]:
    claims = [row["text"].strip() for row in public_data.rows("feverous_claims", options.data)]
    claims = [
        claim
        for claim in dict.fromkeys(claims)
        if len(claim.split()) <= (words or len(claim))
        # It must be one sentence, and stay so beside another.
        and [end for _, end in ma.sentences(f"{claim} {claim}")][:-1] == [len(claim) + 1]
    ]
    if len(claims) < options.preset.facts:
        raise ma.MechattrError(f"Only {len(claims)} claims are one short sentence. Give more.")
    rng, rows = random.Random(0), []
    for _ in range(min(count, options.rows or count)):
        shown = rng.sample(claims, options.preset.facts)
        listed = sorted(rng.sample(shown, 3), key=shown.index)
        text = " ".join([*shown, "List 3 of these facts."])
        gold = [_span(text, listed[index]) for index in EXPLAINED_FACTS]
        rows.append({"text": text, "answer": " ".join(listed), "gold": gold})
    return rows


def _math(options: argparse.Namespace, count: int, words: int | None) -> list[public_data.Row]:
    rows = []
    for row in study.sample(options, "cage_math", lambda row: row["question"], count, words):
        text, gold = "", []
        for start, end in ma.sentences(row["question"]):
            sentence = row["question"][start:end].strip()
            gold.append([len(text), len(text + sentence)])
            text += f"{sentence} {FILLER} "
        rows.append({"id": row["id"], "text": text.strip(), "gold": gold})
    return rows


def _morehopqa(options: argparse.Namespace, count: int, words: int | None) -> list[public_data.Row]:
    def text(row: public_data.Row) -> str:
        return f"{' '.join(row['sentences'])}\n{row['question']}"

    found = study.sample(options, "morehopqa", text, count, words)
    return [{"id": row["id"], "text": text(row)} for row in found]


def _span(text: str, piece: str) -> list[int]:
    return [start := text.index(piece), start + len(piece)]


TASKS = {"Facts": _facts, "Math": _math, "MoreHopQA": _morehopqa}
