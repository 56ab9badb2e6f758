"""`ma.load`."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from mechattr.adapters.loading import load_hooked
from mechattr.runtime.model import Model
from mechattr.support import defaults


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    device_map: str | Mapping[str, Any] | None = None,
    dtype: str | torch.dtype = defaults.DTYPE,
    revision: str | None = None,
    trust_remote_code: bool = False,
    batch_size: int | None = None,
    memory: int | None = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Model:
    """Open a causal language model, or a sequence classifier on one or on a BERT-style encoder.

    Weights are unprocessed and come from safetensors only. BOS is added where the model's own
    tokenizer adds it. `device` defaults to CUDA where there is one. A `device_map` such as "auto"
    splits the model over several GPUs instead, as in `transformers`. Of a multimodal model only
    the text tower is kept. The hooked model is refused unless it gives the plain one's logits.
    """
    hooked = load_hooked(name, device, device_map, dtype, revision, trust_remote_code)
    return Model(hooked, batch_size=batch_size, memory=memory, chat_options=chat_options)
