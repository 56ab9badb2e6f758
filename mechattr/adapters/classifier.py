"""Classifiers: our `HookedClassifier` for encoders, and a bridge for a decoder with a head."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Adapter, Cache, Hooked
from mechattr.adapters.bridge import BridgeAdapter
from mechattr.core.readouts import Head


def _head_of(config: Any) -> Head:
    if config.problem_type == "multi_label_classification":
        return "sigmoid"
    return "value" if config.problem_type == "regression" or config.num_labels == 1 else "softmax"


class ClassifierAdapter(Adapter):
    """It has one output position and no cache."""

    is_classifier, is_causal = True, False

    def __init__(self, hooked: Hooked) -> None:
        super().__init__(hooked)
        self.head = _head_of(self.config)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Cache
    ) -> Float[Tensor, "_batch read vocab"]:
        is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
        mask = None if is_real.all() else is_real.long().to(tokens.device)
        return self.hooked(tokens, mask)[:, None]

    def segments(self, ids: Sequence[int]) -> tuple[int, ...]:
        found = self.hooked.segments(torch.tensor([ids]))[0].tolist()
        return tuple(found) if any(found) else ()


class ScoringDecoderAdapter(BridgeAdapter):
    """Its head stands where the unembedding would, and is read at the last token."""

    is_classifier = True

    def __init__(self, hooked: Hooked) -> None:
        super().__init__(hooked)
        self.head = _head_of(self.config)

    def class_position(self, ids: Sequence[int]) -> int:
        """As in `transformers`, the last that is not padding."""
        real = [at for at, id_ in enumerate(ids) if id_ != self.cfg.padding]
        return max(real, default=0)
