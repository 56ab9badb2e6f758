"""Our `HookedClassifier`, which has one output position and no cache."""

from collections.abc import Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechattr.adapters.adapter import Adapter, Cache


class ClassifierAdapter(Adapter):
    is_classifier = True

    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Cache
    ) -> Float[Tensor, "_batch read vocab"]:
        is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
        mask = None if is_real.all() else is_real.long().to(tokens.device)
        return self.hooked(tokens, mask)[:, None]
