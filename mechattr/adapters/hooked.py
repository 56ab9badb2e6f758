"""TransformerLens 3's `HookedTransformer`."""

from collections.abc import Sequence

import torch
import transformer_lens
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechattr.adapters.adapter import Adapter, Cache, rows_of
from mechattr.core.site import after_w_o


class HookedAdapter(Adapter):
    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Cache
    ) -> Float[Tensor, "_batch read vocab"]:
        # Without a mask it would take pad ids, which are often EOS and BOS too, for padding.
        return self.hooked(tokens, attention_mask=torch.ones_like(tokens), past_kv_cache=cache)

    def new_cache(self, batch: int) -> Cache:
        device = self.embedding.device
        return transformer_lens.TransformerLensKeyValueCache.init_cache(self.cfg, device, batch)

    def cache_from(self, prefix: Cache, rows: Sequence[int], stop: int, grows: bool) -> Cache:
        cache = self.new_cache(len(rows))
        cache.previous_attention_mask = rows_of(prefix.previous_attention_mask[:, :stop], rows)
        for entry, source in zip(cache.entries, prefix.entries, strict=True):
            entry.past_keys = source.past_keys[list(rows), :stop]
            entry.past_values = source.past_values[list(rows), :stop]
        return cache

    def cached(self, cache: Cache) -> list[Float[Tensor, "row pos kv_head d_head"]]:
        return [x for entry in cache.entries for x in (entry.past_keys, entry.past_values)]

    def _own_points(self) -> dict[str, nn.Module]:
        return {after_w_o(layer): block.attn for layer, block in enumerate(self.hooked.blocks)}
