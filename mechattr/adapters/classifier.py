"""Classifiers: our `HookedClassifier` for encoders, and a bridge for a decoder with a head."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Adapter, Cache
from mechattr.adapters.bridge import BridgeAdapter


class ClassifierAdapter(Adapter):
    """It has one output position and no cache."""

    is_classifier, is_causal = True, False

    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Cache
    ) -> Float[Tensor, "_batch read vocab"]:
        is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
        mask = None if is_real.all() else is_real.long().to(tokens.device)
        return self.hooked(tokens, mask)[:, None]


class ScoringDecoderAdapter(BridgeAdapter):
    """Its head stands where the unembedding would, and is read at the last token."""

    is_classifier = True
