"""Encoder-decoders, as one sequence of positions and one of layers.

The positions are the source's and then the answer's. The decoder's start tokens have none of their
own: they stand at the source's last, so position -1 predicts the first target, as in a decoder.
The layers are the encoder's and then the decoder's. Where a stack has no position, hooks see zeros.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from jaxtyping import Float, Int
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
    Shifted,
    Source,
    apart,
)
from mechattr.support.errors import MechattrError

Stream = Float[Tensor, "batch pos d_model"]


class Seq2SeqAdapter(Adapter):
    is_causal, has_encoder = False, True

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        lengths: Sequence[int],
        n_prompts: Sequence[int],
        cache: Cache,
    ) -> Float[Tensor, "_batch read vocab"]:
        return self.hooked(tokens, n_prompts, lengths, cache)

    def new_cache(self, batch: int) -> Cache:
        """It will hold the encoded source."""
        return []


class HookedSeq2Seq(HookedRootModule):
    """With `add_hook`, `hooks` and `run_with_cache`. Call it with the ids and `n_source`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.original_model, self.tokenizer = model, tokenizer
        config, (encoder, decoder) = model.config, self.stacks
        if not encoder.embed_tokens.weight.equal(decoder.embed_tokens.weight):
            raise MechattrError(
                "This model embeds its source and its answer differently, so their tokens cannot "
                "be one sequence. Choose one with a shared vocabulary."
            )
        self.hook_embed = HookPoint()
        self.unembed: Any = nn.Module()
        self.unembed.hook_in = HookPoint()
        below = self.blocks_of(encoder)
        self.blocks = nn.ModuleList([*below, *self.blocks_of(decoder)])
        self.cfg = SimpleNamespace(
            n_layers=len(self.blocks),
            n_encoder_layers=len(below),
            n_heads=config.num_attention_heads,
            d_model=config.d_model,
            d_vocab=len(encoder.embed_tokens.weight),
            attention_dir="bidirectional",
            original_architecture=type(model).__name__,
            **self.sizes(config),
        )
        self.setup()
        self.eval()

    @property
    def stacks(self) -> tuple[Any, Any]:
        return self.original_model.get_encoder(), self.original_model.get_decoder()

    @property
    def embed(self) -> nn.Module:
        return self.stacks[0].embed_tokens

    @property
    def start(self) -> list[int]:
        return start_of(self.original_model)

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        n_source: int | Sequence[int] | None = None,
        lengths: Sequence[int] | None = None,
        cache: list[Source] | None = None,
    ) -> Float[Tensor, "batch _pos vocab"]:
        """By default all the tokens are the source. Logits before its last position are zeros."""
        (rows, length), start = tokens.shape, self.start
        n_sources = torch.tensor(n_source or length).expand(rows)
        n_answers = torch.tensor(lengths or length).expand(rows) - n_sources
        if n_sources.min() < len(start):
            raise MechattrError(f"The source needs {len(start)} tokens or more. Give it as text.")
        embedded = self.hook_embed(self.embed(tokens))
        source = cache[0] if cache else self._encoded(embedded, n_sources)
        if cache == []:
            cache.append(source)

        frame = Shifted(n_sources - len(start), n_answers + len(start), length)
        answers = frame.gathered(embedded, 1, embedded.new_zeros(()))[:, len(start) :]
        begun = self.embed(tokens.new_tensor(start)).expand(rows, -1, -1)
        x = self.entered(self.stacks[1], torch.cat([begun, answers], dim=1))
        visible = torch.ones(1, 1, frame.width, frame.width, dtype=torch.bool).tril()
        context = Context(visible.to(x.device), frame, self.positions(self.stacks[1], x), source)
        for block in self.blocks[self.cfg.n_encoder_layers :]:
            x = block(x, context)
        x = self.left(self.stacks[1], x)
        if self.unembed.hook_in._forward_hooks:  # It may pick out the positions that are read.
            return self.logits(self.unembed.hook_in(frame.spread(x, 1)))
        return frame.spread(self.logits(x), 1)

    def _encoded(self, embedded: Stream, counts: Int[Tensor, "batch"]) -> Source:
        encoder = self.stacks[0]
        frame = Shifted(torch.zeros_like(counts), counts, embedded.shape[1])
        x = self.entered(encoder, embedded[:, : frame.width])
        visible = None if frame.is_real.all() else frame.is_real[:, None, None].to(x.device)
        context = Context(visible, frame, self.positions(encoder, x))
        for block in self.blocks[: self.cfg.n_encoder_layers]:
            x = block(x, context)
        return Source(self.left(encoder, x), context)

    # What differs between families follows.

    def sizes(self, config: Any) -> dict[str, int]:
        raise NotImplementedError

    def blocks_of(self, stack: Any) -> list[Block]:
        raise NotImplementedError

    def entered(self, stack: Any, x: Stream) -> Stream:
        return x

    def positions(self, stack: Any, x: Stream) -> Any:
        return None

    def left(self, stack: Any, x: Stream) -> Stream:
        return x

    def logits(self, x: Stream) -> Float[Tensor, "batch pos vocab"]:
        raise NotImplementedError


def start_of(model: Any) -> list[int]:
    """What the decoder is fed before the answer: its start token, and one that it is forced to."""
    settings = model.generation_config
    named = (getattr(one, "decoder_start_token_id", None) for one in (settings, model.config))
    first = next((id_ for id_ in (*named, settings.bos_token_id) if id_ is not None), None)
    if first is None:
        raise MechattrError("Set decoder_start_token_id in this model's generation_config.")
    forced = settings.forced_bos_token_id
    return [first] if forced is None else [first, forced]


class _T5(HookedSeq2Seq):
    def sizes(self, config: Any) -> dict[str, int]:
        # Its positions are relative, and so have no end of their own.
        return {"d_head": config.d_kv, "d_mlp": config.d_ff, "n_ctx": 2**14}

    def blocks_of(self, stack: Any) -> list[Block]:
        blocks = []
        for block in stack.block:
            first, *middle, last = block.layer
            own, ffn, cross = first.SelfAttention, last.DenseReluDense, None
            attention = AttentionParts(apart(own.q, own.k, own.v), own.o, first.layer_norm, _biased)
            for layer in middle:
                own = layer.EncDecAttention
                project = apart(own.k, own.v)
                cross = AttentionParts(project, own.o, layer.layer_norm, _biased, own.q)
            is_gated, down = hasattr(ffn, "wi_0"), functools.partial(_in_its_precision, ffn.wo)
            project = apart(ffn.wi_0, ffn.wi_1) if is_gated else apart(ffn.wi)
            mlp = MLPParts(project, ffn.act, down, last.layer_norm, is_gated)
            blocks.append(Block(stack.config.num_heads, attention, mlp, cross))
        return blocks

    def positions(self, stack: Any, x: Stream) -> Any:
        return stack.block[0].layer[0].SelfAttention.compute_bias(x.shape[1], x.shape[1])

    def left(self, stack: Any, x: Stream) -> Stream:
        return stack.final_layer_norm(x)

    def logits(self, x: Stream) -> Float[Tensor, "batch pos vocab"]:
        config = self.original_model.config
        is_scaled = getattr(config, "scale_decoder_outputs", config.tie_word_embeddings)
        return self.original_model.lm_head(x * config.d_model**-0.5 if is_scaled else x)


def _biased(q: Heads, k: Heads, bias: Any) -> Tensor:
    return q @ k.mT if bias is None else q @ k.mT + bias.to(q.device)


def _in_its_precision(layer: Any, x: Tensor) -> Tensor:
    """In float16, T5 keeps this layer in float32."""
    return layer(x.to(layer.weight.dtype))


class _Bart(HookedSeq2Seq):
    def sizes(self, config: Any) -> dict[str, int]:
        heads, width = config.encoder_attention_heads, config.encoder_ffn_dim
        if (heads, width) != (config.decoder_attention_heads, config.decoder_ffn_dim):
            raise MechattrError(
                "This model's two stacks differ in their heads or their MLPs' width, so a site "
                "would have two shapes. Choose another."
            )
        context = config.max_position_embeddings
        return {"d_head": config.d_model // heads, "d_mlp": width, "n_ctx": context}

    def blocks_of(self, stack: Any) -> list[Block]:
        blocks = []
        for layer in stack.layers:
            own, cross = layer.self_attn, None
            project = apart(own.q_proj, own.k_proj, own.v_proj)
            attention = AttentionParts(project, own.out_proj, layer.self_attn_layer_norm)
            if other := getattr(layer, "encoder_attn", None):
                project, norm = apart(other.k_proj, other.v_proj), layer.encoder_attn_layer_norm
                cross = AttentionParts(project, other.out_proj, norm, query=other.q_proj)
            mlp = MLPParts(apart(layer.fc1), layer.activation_fn, layer.fc2, layer.final_layer_norm)
            blocks.append(Block(own.num_heads, attention, mlp, cross, norms_after=True))
        return blocks

    def entered(self, stack: Any, x: Stream) -> Stream:
        return stack.layernorm_embedding(x + stack.embed_positions(x[..., 0].detach()))

    def logits(self, x: Stream) -> Float[Tensor, "batch pos vocab"]:
        logits = self.original_model.lm_head(x)
        return logits + self.original_model.final_logits_bias.to(logits.device)


class _Marian(_Bart):
    def entered(self, stack: Any, x: Stream) -> Stream:
        return x * stack.embed_scale + stack.embed_positions(x.shape[:2])


FAMILIES: dict[str, type[HookedSeq2Seq]] = {"t5": _T5, "bart": _Bart, "marian": _Marian}
