"""TransformerLens's `TransformerBridge`, which wraps the Hugging Face model."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from mechattr.adapters.adapter import Adapter, Cache, Hooked, rows_of
from mechattr.adapters.wiring import Block, Norm, Wiring
from mechattr.support.errors import MechattrError


class BridgeAdapter(Adapter):
    mlp_input = "mlp.hook_in"

    def __init__(self, hooked: Hooked) -> None:
        super().__init__(hooked)
        _refuse_dropped_lora(hooked)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Cache
    ) -> Float[Tensor, "_batch read vocab"]:
        options = {"use_cache": False} if cache is None else {"past_key_values": cache}
        # With attentions on, the Hugging Face model keeps every layer's pattern to the end.
        return self.hooked(tokens, output_attentions=False, **options)

    def new_cache(self, batch: int) -> Cache:
        return DynamicCache()

    def cache_from(self, prefix: Cache, rows: Sequence[int], stop: int, grows: bool) -> Cache:
        cache = DynamicCache() if grows else _OnePassCache(rows)
        for index, layer in enumerate(prefix.layers):
            keys, values = layer.keys[:, :, :stop], layer.values[:, :, :stop]
            if grows:
                keys, values = keys[list(rows)], values[list(rows)]
            # Updating with the views themselves would copy them for every row.
            DynamicCache.update(cache, keys[:, :, :0], values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys, values
        return cache

    def cached(self, cache: Cache) -> list[Float[Tensor, "row pos kv_head d_head"]]:
        return [x.transpose(1, 2) for layer in cache.layers for x in (layer.keys, layer.values)]

    def wiring(self) -> Wiring:
        def norm(owner: nn.Module, *names: str) -> Norm:
            """The first of `names` that it has. The module inside has no hooks."""
            modules = [getattr(owner, name, None) for name in names]
            module = next((one.original_component for one in modules if one is not None), None)
            return Norm.measured(module, self.embedding)

        blocks = [
            Block.of(
                block.attn,
                (block.attn.W_Q, block.attn.W_K, block.attn.W_V),
                attn_norm=norm(block, "ln1"),
                mlp_norm=norm(block, "ln2", "ln1"),
                post_norm=norm(block, "ln1_post"),
            )
            for block in self.hooked.blocks
        ]
        return Wiring.of(self.edge_graph, blocks, norm(self.hooked, "ln_final"), self.hooked)

    def require_editable(self, name: str) -> None:
        """Some bridges report attention only after the Hugging Face module has used it."""
        if not name.endswith((".attn.hook_pattern", ".attn.hook_attn_scores")):
            return
        attn = self.hooked.blocks[int(name.split(".")[1])].attn
        delegates = type(attn).forward.__qualname__ == "AttentionBridge.forward"
        if delegates and not getattr(attn.original_component, "accepts_pattern_fn", False):
            raise MechattrError(
                f"An edit at {name} cannot act: this model's bridge reports attention after "
                "using it. Edit q, k, v or z instead."
            )

    def _own_points(self) -> dict[str, nn.Module]:
        # The alias prefers the output of the embedding norm, where there is one.
        return {"hook_embed": self.hooked.hook_dict["embed.hook_out"]}

    def _ready_for_edit(self, name: str, undo: contextlib.ExitStack) -> None:
        self.require_editable(name)
        if name.endswith("hook_resid_mid"):
            _reach_the_skip_connection(self.points[name], undo)

    @property
    def _embedder(self) -> nn.Module:
        return self.hooked.embed.original_component


class _OnePassCache(DynamicCache):
    """Keeps nothing that it is given, so that each layer's copy of the prefix is freed at once."""

    def __init__(self, rows: Sequence[int]) -> None:
        super().__init__()
        self.rows = rows

    def update(self, keys: Tensor, values: Tensor, index: int, *_: Any, **__: Any) -> Any:
        layer = self.layers[index]
        return (
            torch.cat([rows_of(layer.keys, self.rows), keys], dim=2),
            torch.cat([rows_of(layer.values, self.rows), values], dim=2),
        )


def _refuse_dropped_lora(bridge: Hooked) -> None:
    """A bridge splits a fused QKV projection from its base weights, and never calls it again."""
    for block in bridge.blocks:
        fused = getattr(getattr(block, "attn", None), "qkv", None)
        if hasattr(fused, "lora_A") and not getattr(fused, "merged", False):
            raise MechattrError(
                "The bridge would ignore this model's LoRA adapter on its attention. Call "
                "`merge_and_unload()` on the PEFT model first."
            )


def _reach_the_skip_connection(point: nn.Module, undo: contextlib.ExitStack) -> None:
    """A bridge's `hook_resid_mid` is only the input of the MLP's norm: write the edit back.

    The block holds the same tensor as its residual stream, so both paths then see the edit.
    """
    copy = point.register_forward_hook(lambda _, __, x: x.clone(), prepend=True)
    write_back = point.register_forward_hook(lambda _, inputs, x: inputs[0].copy_(x))
    undo.enter_context(copy)
    undo.enter_context(write_back)
