"""What a run records of its model, and whether another model is the same."""

from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch

from mechattr.runs.folder import Header
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError

_LIBRARIES = ("mechattr", "torch", "transformer-lens", "transformers")


@dataclass(frozen=True)
class Identity:
    about: dict[str, Any]
    probe: list[float]
    libraries: dict[str, str]

    @classmethod
    def of(cls, model: Model) -> "Identity":
        about = {**model.adapter.about, "edits": len(model.intervention.edits)}
        if model.adapter.chat_options:
            about["chat_options"] = model.adapter.chat_options
        return cls(about, _probe(model), {name: metadata.version(name) for name in _LIBRARIES})

    def matches(self, header: Header) -> bool:
        then, now = torch.tensor(header.probe), torch.tensor(self.probe)
        rounding = max(1e-4, 4 * torch.finfo(getattr(torch, self.about["dtype"])).eps)
        return (
            all(header.model[key] == self.about[key] for key in ("dtype", "edits"))
            and then.shape == now.shape
            and bool((then - now).abs().max() <= rounding * then.abs().max())
        )


def _probe(model: Model) -> list[float]:
    """A sample of the logits on fixed ids. An edit has no other fingerprint."""
    cfg = model.hooked.cfg
    ids = torch.arange(min(32, cfg.n_ctx)) * 7919 % cfg.d_vocab
    try:
        logits = model.logits(ids)
    except (MechattrError, IndexError, RuntimeError):
        # Edits that need a span or a counterfactual cannot run on bare ids; they are only counted.
        logits = Model(model.hooked).logits(ids)
    return logits[:, :: max(1, logits.shape[1] // 4)].flatten().float().tolist()
