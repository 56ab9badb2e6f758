"""Why IG's scores do not add up: what the model does along the path, from two baselines."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, Literal

import torch

import mechattr as ma

BASELINES: tuple[Literal["unk", "mean"], ...] = ("unk", "mean")
ROWS = 8
POINTS = 65
STEPS = (16, 128)


def measure(model: Any, examples: list[Any]) -> Iterator[dict[str, Any]]:
    """A record for each example and baseline."""
    for example in examples:
        for baseline in BASELINES:
            record = {"Baseline": baseline, **_along(model, example, baseline)}
            for steps in STEPS:
                ig = ma.IntegratedGradients.inseq()
                with warnings.catch_warnings(action="ignore", category=ma.MechattrWarning):
                    found = dataclasses.replace(ig, baseline=baseline, steps=steps)(model, example)
                record[f"Gap at {steps} steps"] = found.checks["relative_gap"]
            yield record


def _embedding(model: Any, baseline: str) -> torch.Tensor:
    if baseline == "unk":
        return model.embed([model.hooked.tokenizer.unk_token_id])[0]
    pieces = torch.arange(model.hooked.cfg.d_vocab).split(model.hooked.cfg.n_ctx)
    return torch.cat([model.embed(ids) for ids in pieces]).mean(dim=0)


def _along(model: Any, example: Any, baseline: str) -> dict[str, float]:
    moved = (~example.special[: example.n_prompt]).nonzero()[:, 0].tolist()
    start = _embedding(model, baseline)

    def at(share: float) -> Any:
        site = ma.Site("embed", positions=moved)
        return site.edit(lambda own, hook: start.to(own).lerp(own, share), pointwise=True)

    path = [at(share) for share in torch.linspace(0, 1, POINTS).tolist()]
    heights = model.sweep(example.reading("log_prob"), path).flatten()
    middle = ma.Site("resid_pre", model.hooked.cfg.n_layers // 2, positions=moved)
    first, last = (model.under(path[end]).read(example, middle) for end in (0, -1))
    return {
        "Largest state at the baseline": float(first.norm(dim=-1).max()),
        "... and at the input": float(last.norm(dim=-1).max()),
        "Largest jump in log-probability": float(heights.diff().abs().max()),
    }
