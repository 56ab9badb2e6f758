"""TransformerLens 3's `HookedTransformer`."""

from collections.abc import Sequence

import torch
import transformer_lens
from jaxtyping import Float, Int
from torch import Tensor, nn

from mechattr.adapters.adapter import Adapter, Cache, Hook, Undo, rows_of
from mechattr.core.edges import Block, Norm, Wiring
from mechattr.core.site import EMBED, after_w_o, mlp_input
from mechattr.support.numbers import widen


class HookedAdapter(Adapter):
    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        lengths: Sequence[int],
        n_prompts: Sequence[int],
        cache: Cache,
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
        points: dict[str, nn.Module] = {}
        if self.cfg.post_embedding_ln:  # Its own `hook_embed` comes after that norm.
            points[EMBED] = nn.Identity()
        for layer, block in enumerate(self.hooked.blocks):
            points[after_w_o(layer)] = block.attn
            if hasattr(block, "ln2"):
                points[mlp_input(layer)] = block.ln2
        return points

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        if self.cfg.post_embedding_ln:
            return self.embedding[tokens.to(self.embedding.device)]
        return super().embed(tokens)

    def _get_ready(self, hooks: Sequence[Hook], undo: Undo) -> None:
        if self.cfg.post_embedding_ln:
            point, norm = self.points[EMBED], self.hooked.embed.ln
            undo.pre_hook(norm, lambda _, x: point(x[0]))

    def wiring(self) -> Wiring:
        blocks = []
        for block in self.hooked.blocks:
            attn = block.attn
            is_grouped = self.layout.n_kv_heads != self.layout.n_heads
            keys_and_values = (attn._W_K, attn._W_V) if is_grouped else (attn.W_K, attn.W_V)
            ln1, ln2, post = (self._norm(block, name) for name in ("ln1", "ln2", "ln1_post"))
            w_qkv = [matrix.detach() for matrix in (attn.W_Q, *keys_and_values)]
            blocks.append(Block(w_qkv, attn.W_O.detach(), attn.b_O.detach(), ln1, ln2, post))
        unembedding = self.hooked.W_U.detach(), self.hooked.b_U.detach()
        final_norm = self._norm(self.hooked, "ln_final")
        return Wiring.of(self.edge_graph, blocks, final_norm, *unembedding, self.cfg)

    def _norm(self, owner: nn.Module, name: str) -> Norm:
        """By its weights, since calling it would call the user's hooks."""
        module, plain = getattr(owner, name, None), Norm.measured(None, self.embedding)
        if module is None or not hasattr(module, "hook_scale"):
            return plain
        gain, bias = getattr(module, "w", plain.gain), getattr(module, "b", plain.bias)
        centres = "LayerNorm" in type(module).__name__
        return Norm(widen(gain.detach()), widen(bias.detach()), centres, module.eps)
