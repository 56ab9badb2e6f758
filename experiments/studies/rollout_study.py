"""Do rollouts tell live steps from dead ones? (Bogdan et al., arXiv 2506.19143)

A small model is trained on chains of assignments, such as "a = 2 a + 1 = 3 .", in which it draws
the last term itself. A step is live if it sets the variable that is asked for. One half of the
chains chooses how many rollouts a cut may get, and the other is reported.
"""

import argparse
import itertools
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import pandas as pd
import study
import tokenizers
import torch
import transformers
from sklearn.metrics import roc_auc_score

import mechattr as ma

PRESETS = {"two-cores": (3000, 30)}
"""Steps of training, and chains in each half."""
NAMES, STEPS, PUBLISHED = "abc", 7, 100
WORDS = ["<s>", "</s>", "plan", "find", "so", "=", "+", ".", *NAMES, *map(str, range(8))]


def problem(rng: random.Random) -> str:
    """No variable is set more than three times, and the one that is asked for at least once."""
    plan = rng.sample(NAMES * 3, STEPS)
    return f"plan {' '.join(plan)} find {rng.choice(plan)} ."


def solution(prompt: str, draws: list[int]) -> str:
    _, *plan, _, asked, _ = prompt.split()
    values, steps = dict.fromkeys(NAMES, 0), []
    for name, draw in zip(plan, draws, strict=True):
        values[name] = 2 * values[name] + draw
        steps.append(f"{name} = 2 {name} + {draw} = {values[name]} .")
    return " ".join([*steps, f"so {asked} = {values[asked]} ."])


def trained(steps: int) -> Any:
    rng, ids = random.Random(0), {word: id_ for id_, word in enumerate(WORDS)}
    torch.manual_seed(0)
    sizes = {"n_embd": 64, "n_layer": 3, "n_head": 4, "n_positions": 128, "initializer_range": 0.08}
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "activation_function": "relu"}
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), bos_token_id=0, eos_token_id=1, **sizes, **quiet
    )
    weights = transformers.GPT2LMHeadModel(config)
    optimiser = torch.optim.AdamW(weights.parameters(), betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps + 10)
    for _ in range(steps):
        prompts = [problem(rng) for _ in range(24)]
        texts = [f"{one} {solution(one, rng.choices([0, 1], k=STEPS))} </s>" for one in prompts]
        batch = torch.tensor([[ids[word] for word in text.split()] for text in texts])
        labels = batch.clone()
        labels[:, : len(prompts[0].split())] = -100
        weights(batch, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<s>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    with tempfile.TemporaryDirectory() as folder:
        weights.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return ma.load(folder, device="cpu")


def is_solved(example: Any) -> bool:
    words = example.output.split()
    draws = [int(after == "1") for word, after in itertools.pairwise(words) if word == "+"]
    return len(draws) == STEPS and words == solution(example.prompt, draws).split()


def by_step(text: str) -> list[tuple[int, int]]:
    ends = [at + 1 for at, character in enumerate(text) if character == "."]
    return list(zip([0, *ends], ends, strict=False))


def records(steps: int, count: int) -> Iterator[dict[str, Any]]:
    model, rng = trained(steps), random.Random("test")
    examples = model.generate([problem(rng) for _ in range(200)], 80, temperature=1)
    solved = [example for example in examples if is_solved(example)]
    if len(solved) < 2 * count:
        raise ma.MechattrError(f"The model solves only {len(solved)} of 200 chains. Train it more.")
    for row, example in enumerate(solved[: 2 * count]):
        _, *plan, _, asked, _ = example.prompt.split()
        half = "report" if row % 2 else "choose"
        about = {"row": row, "half": half, "solved": len(solved) / len(examples)}
        settings: dict[str, Any] = {f"most={n}": {"most": n} for n in (16, 24, 32)}
        if half == "report":
            settings["control"] = {"most": PUBLISHED, "margin": 1e-9}
        for name, own in settings.items():
            found = ma.rollouts(model, example, units=by_step, seed=row, **own)
            for variable, step in zip(plan, found.steps, strict=True):
                figures = {"score": abs(step.change), "outcome": step.outcome}
                cost = {"live": variable == asked, "rollouts": found.count / STEPS}
                yield about | {"setting": name} | figures | cost


def auroc(own: pd.DataFrame) -> str:
    chains = [chain for _, chain in own.groupby("row")]

    def area(chosen: Any) -> float:
        steps = pd.concat([chains[int(index)] for index in chosen])
        return roc_auc_score(steps.live, steps.score)

    return study.figure(pd.Series(range(len(chains))), area)


def findings(options: argparse.Namespace) -> Iterator[str]:
    found = study.kept(options, "rollouts", options.preset, lambda: records(*options.preset))
    yield f"The model solves {found.solved[0]:.0%} of new chains."
    lines = [
        [
            f"{half}: {setting}",
            auroc(own),
            f"{own.rollouts.mean():.1f}",
            *(
                f"{(own.outcome[own.live == live] == 'steers').mean():.0%}"
                for live in (True, False)
            ),
        ]
        for (half, setting), own in found.groupby(["half", "setting"])
    ]
    header = ["AUROC [95%]", "Rollouts a step", "Live, said to steer", "Dead, said to steer"]
    yield study.table(["Setting", *header], lines)


if __name__ == "__main__":
    study.main(findings, __doc__, "", PRESETS, {})
