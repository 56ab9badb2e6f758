"""What a run records of its model, and whether another model is the same."""

import json
import re
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import torch
import xxhash

from mechattr.runs.fingerprints import Fingerprint, fingerprint, of_tensors, of_tokenizer
from mechattr.runs.records import Header
from mechattr.runtime.model import Model
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import mismatch
from mechattr.text import prompts

_CHANGES_NO_RESULT = re.compile(
    r"^_|name|path|source|revision|version|device|dtype|checkpoint|seed|cache|^output_.*s$"
)
_LIBRARIES = ("mechattr", "torch", "transformer-lens", "transformers")


@dataclass(frozen=True)
class Identity:
    about: dict[str, Any]
    contents: Fingerprint
    edits: Fingerprint
    probe: list[float]
    libraries: dict[str, str]
    classes: tuple[str, ...]

    @classmethod
    def of(cls, model: Model) -> "Identity":
        processor = model.processor
        about = {**model.origin(), "edits": len(model.intervention.edits)}
        about["is_classifier"] = processor.is_classifier
        if processor.chat_options:
            about["chat_options"] = processor.chat_options
        digests = {
            "weights": [of_tensors(model.weights)],
            "tokenizer": [of_tokenizer(processor.tokenizer)],
            **{name: [text] for name, text in _settings(model).items()},
        }
        return cls(
            about,
            Fingerprint(parts=digests),
            fingerprint(edits_of(model)),  # Before the probe, which a hook may keep count of.
            _probe(model),
            {name: metadata.version(name) for name in _LIBRARIES},
            tuple(processor.cfg.classes) if processor.is_classifier else (),
        )

    def answers_like(self, header: Header) -> bool:
        """This can tell two models apart, as by their configs, and cannot show them to be one."""
        then, now = torch.tensor(header.probe), torch.tensor(self.probe)
        dtype = getattr(torch, self.about["dtype"])
        return (
            all(header.model[key] == self.about[key] for key in ("dtype", "edits"))
            and then.shape == now.shape
            and not mismatch(now, then, dtype, scale=then, share=1e-4, roundings=4)
        )


def _settings(model: Model) -> dict[str, str]:
    """What a short probe cannot show, such as a sliding window, or whether text gets a BOS."""
    processor, own = model.processor, getattr(model.original, "config", None)
    config = {} if own is None else own.get_text_config().to_dict()
    found = {"stop tokens": json.dumps(sorted(processor.stop_ids))}
    if processor.tokenizer is not None:
        found["first tokens"] = json.dumps(prompts.fixed_ids(processor, 4).tokens.tolist())
    for owner, settings in {"config": config, "cfg": vars(processor.cfg)}.items():
        for name, value in settings.items():
            is_plain = isinstance(value, int | float | str | list | tuple | dict | None)
            if is_plain and not _CHANGES_NO_RESULT.search(name):
                found[f"{owner}.{name}"] = json.dumps(value, default=lambda x: type(x).__name__)
    return {name: xxhash.xxh3_64_hexdigest(text.encode()) for name, text in found.items()}


def edits_of(model: Model) -> dict[str, Any]:
    """By part, with the hooks that were added to `model.hooked`."""
    parts: dict[str, Any] = {}
    for number, edit in enumerate(model.intervention.edits):
        parts[f"kind or site of edit {number}"] = edit.kind, edit.site
        parts[f"values of edit {number}"] = edit
    for number, (place, hook) in enumerate(model.user_hooks()):
        parts[f"place of hook {number}"] = place
        parts[f"hook {number}"] = hook
    return parts


def _probe(model: Model) -> list[float]:
    """A sample of the logits on fixed ids."""
    cfg = model.hooked.cfg
    ids = torch.arange(min(32, cfg.n_ctx)) * 7919 % cfg.d_vocab
    try:
        logits = model.logits(ids)
    except (MechattrError, IndexError, RuntimeError):
        # Edits that need a span or a counterfactual cannot run on bare ids.
        logits = Model(model.hooked).logits(ids)
    return logits[:, :: max(1, logits.shape[1] // 4)].flatten().float().tolist()
