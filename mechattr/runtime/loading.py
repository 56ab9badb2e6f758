"""`ma.load`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from mechattr.adapters.loading import load_hooked
from mechattr.runtime.model import Model


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    memory: int | None = None,
) -> Model:
    """Open a causal language model, or a DistilBERT, BERT or RoBERTa sequence classifier.

    Weights are unprocessed and come from safetensors only. BOS is added where the model's own
    tokenizer adds it. `device` defaults to CUDA where there is one. A `device_map` such as "auto"
    splits the model over several GPUs instead, as in `transformers`.
    """
    hooked = load_hooked(name, device, device_map, dtype, revision, trust_remote_code)
    return Model(hooked, batch_size=batch_size, memory=memory)
