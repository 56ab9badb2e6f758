"""Classifiers: a bridge for a decoder with a head, and our own blocks for each kind of encoder."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from mechattr.adapters.adapter import Adapter, Cache
from mechattr.adapters.blocks import (
    AttentionParts,
    Block,
    Context,
    Heads,
    MLPParts,
    apart,
    fused,
    scaled_dot,
)
from mechattr.adapters.bridge import BridgeAdapter
from mechattr.support.errors import MechattrError

Stream = Float[Tensor, "batch _pos d_model"]
Real = Bool[Tensor, "batch pos"] | None
"""Which tokens are not padding."""


class ClassifierAdapter(Adapter):
    """It has one output position and no cache."""

    is_classifier, is_causal = True, False

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        lengths: Sequence[int],
        n_prompts: Sequence[int],
        cache: Cache,
    ) -> Float[Tensor, "_batch read vocab"]:
        is_real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
        mask = None if is_real.all() else is_real.long().to(tokens.device)
        return self.hooked(tokens, mask)[:, None]


class ScoringDecoderAdapter(BridgeAdapter):
    """Its head stands where the unembedding would, and is read at the last token."""

    is_classifier = True


def classes_of(config: Any) -> tuple[str, ...]:
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return ("score",) if names == ("LABEL_0",) else names


class HookedClassifier(HookedRootModule):
    """An encoder's classifier with `add_hook`, `hooks` and `run_with_cache`. This one is BERT's."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        config = model.config
        self.original_model, self.tokenizer = model, tokenizer
        self.hook_embed = HookPoint()
        self.blocks = nn.ModuleList(self.blocks_of(model.base_model, config.num_attention_heads))
        self.cfg = SimpleNamespace(
            n_layers=len(self.blocks),
            n_heads=config.num_attention_heads,
            d_model=config.hidden_size,
            d_head=config.hidden_size // config.num_attention_heads,
            d_mlp=getattr(config, "intermediate_size", None) or config.hidden_dim,
            d_vocab=config.vocab_size,
            n_ctx=self.context_length(config),
            attention_dir="bidirectional",
            original_architecture=type(model).__name__,
            classes=classes_of(config),
        )
        self.setup()
        self.eval()

    @property
    def embed(self) -> nn.Module:
        return self.original_model.get_input_embeddings()

    @property
    def pools_by_mean(self) -> bool:
        return False

    def segments(self, tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
        """1 after the first separator, as the tokenizer marks a pair's second sentence."""
        separator = getattr(self.tokenizer, "sep_token_id", None)
        is_separator = tokens == (-1 if separator is None else separator)
        return (is_separator.cumsum(dim=1) > is_separator).long()

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        attention_mask: Int[Tensor, "batch pos"] | None = None,
    ) -> Float[Tensor, "batch label"]:
        model, real = self.original_model, None if attention_mask is None else attention_mask.bool()
        embeddings = self.hook_embed(self.embed(tokens))
        types = {"token_type_ids": self.segments(tokens)} if self.is_told_segments else {}
        x = model.base_model.embeddings(input_ids=None, inputs_embeds=embeddings, **types)
        visible = None if real is None else real[:, None, None]
        context = Context(visible, positions=self.positions(model.base_model, x))
        for block in self.blocks:
            x = block(x, context)
        return self.head(model, x, real)

    # What differs between families follows.

    @property
    def is_told_segments(self) -> bool:
        return getattr(self.original_model.config, "type_vocab_size", 1) > 1

    def context_length(self, config: Any) -> int:
        return config.max_position_embeddings

    def blocks_of(self, base: Any, n_heads: int) -> list[Block]:
        return [
            Block(n_heads, self.attention_of(layer.attention), _mlp_of(layer), norms_after=True)
            for layer in base.encoder.layer
        ]

    def attention_of(self, attention: Any) -> AttentionParts:
        own, output = attention.self, attention.output
        return AttentionParts(apart(own.query, own.key, own.value), output.dense, output.LayerNorm)

    def positions(self, base: Any, x: Stream) -> Any:
        return None

    def head(self, model: Any, x: Stream, real: Real) -> Float[Tensor, "batch label"]:
        return model.classifier(model.bert.pooler(x))


def _mlp_of(layer: Any) -> MLPParts:
    up, down = layer.intermediate, layer.output
    return MLPParts(apart(up.dense), up.intermediate_act_fn, down.dense, down.LayerNorm)


class _Roberta(HookedClassifier):
    is_told_segments = False

    def context_length(self, config: Any) -> int:
        """Its positions start after its padding index."""
        return config.max_position_embeddings - config.pad_token_id - 1

    def head(self, model: Any, x: Stream, real: Real) -> Float[Tensor, "batch label"]:
        return model.classifier(x)


class _DistilBert(HookedClassifier):
    def blocks_of(self, base: Any, n_heads: int) -> list[Block]:
        blocks = []
        for layer in base.transformer.layer:
            own, ffn = layer.attention, layer.ffn
            project = apart(own.q_lin, own.k_lin, own.v_lin)
            attention = AttentionParts(project, own.out_lin, layer.sa_layer_norm)
            mlp = MLPParts(apart(ffn.lin1), ffn.activation, ffn.lin2, layer.output_layer_norm)
            blocks.append(Block(n_heads, attention, mlp, norms_after=True))
        return blocks

    def head(self, model: Any, x: Stream, real: Real) -> Float[Tensor, "batch label"]:
        return model.classifier(model.pre_classifier(x[:, 0]).relu())


class _Deberta(HookedClassifier):
    """DeBERTa-v3 (arXiv 2111.09543), whose scores also pair each token with relative positions."""

    def context_length(self, config: Any) -> int:
        return config.max_position_embeddings if config.position_biased_input else 2**14

    def blocks_of(self, base: Any, n_heads: int) -> list[Block]:
        if base.encoder.conv is not None:
            raise MechattrError(
                "This DeBERTa mixes its first layer with a convolution, which has no hook point. "
                "Choose a DeBERTa-v3."
            )
        return super().blocks_of(base, n_heads)

    def attention_of(self, attention: Any) -> AttentionParts:
        own, output = attention.self, attention.output
        project = apart(own.query_proj, own.key_proj, own.value_proj)
        scores = functools.partial(_disentangled, own)
        return AttentionParts(project, output.dense, output.LayerNorm, scores)

    def positions(self, base: Any, x: Stream) -> Any:
        return base.encoder.get_rel_pos(x), base.encoder.get_rel_embedding()

    def head(self, model: Any, x: Stream, real: Real) -> Float[Tensor, "batch label"]:
        return model.classifier(model.pooler(x))


def _disentangled(own: Any, q: Heads, k: Heads, positions: Any) -> Tensor:
    terms = 1 + sum(kind in own.pos_att_type for kind in ("c2p", "p2c"))
    scores = scaled_dot(q, k, None) * terms**-0.5
    if not own.relative_attention or terms == 1:
        return scores
    flat = q.flatten(0, 1), k.flatten(0, 1)
    return scores + own.disentangled_attention_bias(*flat, *positions, terms).view_as(scores)


class _ModernBert(HookedClassifier):
    """ModernBERT (arXiv 2412.13663): norms first, rotary, gated MLPs and sliding windows."""

    @property
    def pools_by_mean(self) -> bool:
        return self.original_model.config.classifier_pooling == "mean"

    def blocks_of(self, base: Any, n_heads: int) -> list[Block]:
        blocks = []
        for layer, kind in zip(base.layers, base.config.layer_types, strict=True):
            own, ffn, scores = layer.attn, layer.mlp, functools.partial(_rotated, kind)
            window = base.config.sliding_window if kind == "sliding_attention" else None
            project = fused(own.Wqkv, 3)
            attention = AttentionParts(project, own.Wo, layer.attn_norm, scores, window=window)
            mlp = MLPParts(fused(ffn.Wi, 2), ffn.act, ffn.Wo, layer.mlp_norm, is_gated=True)
            blocks.append(Block(n_heads, attention, mlp))
        return blocks

    def positions(self, base: Any, x: Stream) -> Any:
        at = torch.arange(x.shape[1], device=x.device)[None]
        return {kind: base.rotary_emb(x.detach(), at, kind) for kind in {*base.config.layer_types}}

    def head(self, model: Any, x: Stream, real: Real) -> Float[Tensor, "batch label"]:
        x = model.base_model.final_norm(x)
        if not self.pools_by_mean:
            pooled = x[:, 0]
        elif real is None:
            pooled = x.mean(dim=1)
        else:
            real = real[..., None].to(x.device)
            pooled = x.where(real, 0).sum(dim=1) / real.sum(dim=1)
        return model.classifier(model.head(pooled))


def _rotated(kind: str, q: Heads, k: Heads, positions: Any) -> Tensor:
    cos, sin = (one[:, None].to(q.device) for one in positions[kind])

    def turned(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat([-second, first], dim=-1) * sin

    return scaled_dot(turned(q), turned(k), None)


FAMILIES: dict[str, type[HookedClassifier]] = {
    "bert": HookedClassifier,
    "distilbert": _DistilBert,
    "roberta": _Roberta,
    "xlm-roberta": _Roberta,
    "deberta-v2": _Deberta,
    "modernbert": _ModernBert,
}
