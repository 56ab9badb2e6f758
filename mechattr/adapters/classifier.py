"""Classifiers: a bridge for a decoder with a head, and our own hook points for encoders.

TransformerLens has none for those. The Hugging Face model is left untouched: its own layers are
called, with hook points between.
"""

import operator
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import einops
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.HookedRootModule import HookedRootModule

from mechattr.adapters.adapter import Adapter, Cache
from mechattr.adapters.bridge import BridgeAdapter

_BERT = {
    "q": "attention.self.query",
    "k": "attention.self.key",
    "v": "attention.self.value",
    "o": "attention.output.dense",
    "ln1": "attention.output.LayerNorm",
    "up": "intermediate.dense",
    "act": "intermediate.intermediate_act_fn",
    "down": "output.dense",
    "ln2": "output.LayerNorm",
}
_DISTILBERT = {
    "q": "attention.q_lin",
    "k": "attention.k_lin",
    "v": "attention.v_lin",
    "o": "attention.out_lin",
    "ln1": "sa_layer_norm",
    "up": "ffn.lin1",
    "act": "ffn.activation",
    "down": "ffn.lin2",
    "ln2": "output_layer_norm",
}
FAMILIES = {"distilbert": _DISTILBERT, "bert": _BERT, "roberta": _BERT, "xlm-roberta": _BERT}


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


def classes_of(config: Any) -> tuple[str, ...]:
    names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    return ("score",) if names == ("LABEL_0",) else names


def _with_points(module: nn.Module, names: str) -> Any:
    for name in names.split():
        module.add_module(f"hook_{name}", HookPoint())
    return module


class EncoderBlock(nn.Module):
    """A post-norm block. `hook_resid_mid` and `hook_resid_post` follow the norms."""

    def __init__(self, layer: nn.Module, paths: dict[str, str], n_heads: int) -> None:
        super().__init__()
        # Not registered as submodules: the weights belong to the Hugging Face model alone.
        self.parts = SimpleNamespace(
            **{name: operator.attrgetter(path)(layer) for name, path in paths.items()}
        )
        self.n_heads = n_heads
        self.attn = _with_points(nn.Module(), "q k v attn_scores pattern z out")
        self.mlp = _with_points(nn.Module(), "pre post")
        self.hook_resid_pre, self.hook_attn_out = HookPoint(), HookPoint()
        self.hook_resid_mid, self.hook_mlp_out = HookPoint(), HookPoint()
        self.hook_resid_post = HookPoint()

    def forward(
        self, x: Float[Tensor, "batch pos d_model"], real: Bool[Tensor, "batch pos"] | None
    ) -> Float[Tensor, "batch _pos d_model"]:
        parts, attn, heads = self.parts, self.attn, (self.n_heads, -1)
        x = self.hook_resid_pre(x)
        q = attn.hook_q(parts.q(x).unflatten(-1, heads))
        k = attn.hook_k(parts.k(x).unflatten(-1, heads))
        v = attn.hook_v(parts.v(x).unflatten(-1, heads))
        scores = q.transpose(1, 2) @ einops.rearrange(k, "b key h d -> b h d key")
        scores = scores * q.shape[-1] ** -0.5
        if real is not None:
            scores = scores.masked_fill(~real[:, None, None], torch.finfo(scores.dtype).min)
        pattern = attn.hook_pattern(attn.hook_attn_scores(scores).softmax(-1))
        z = attn.hook_z((pattern @ v.transpose(1, 2)).transpose(1, 2))
        mixed = self.hook_attn_out(attn.hook_out(parts.o(z.flatten(-2))))
        x = self.hook_resid_mid(parts.ln1(x + mixed))
        hidden = self.mlp.hook_post(parts.act(self.mlp.hook_pre(parts.up(x))))
        return self.hook_resid_post(parts.ln2(x + self.hook_mlp_out(parts.down(hidden))))


class HookedClassifier(HookedRootModule):
    """A DistilBERT, BERT or RoBERTa classifier with `add_hook`, `hooks` and `run_with_cache`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        config, base = model.config, model.base_model
        self.original_model, self.tokenizer = model, tokenizer
        self.family = config.model_type
        layers = base.transformer.layer if self.family == "distilbert" else base.encoder.layer
        heads = config.num_attention_heads
        self.hook_embed = HookPoint()
        self.blocks = nn.ModuleList(
            EncoderBlock(layer, FAMILIES[self.family], heads) for layer in layers
        )
        # RoBERTa's positions start after its padding index.
        reserved = config.pad_token_id + 1 if "roberta" in self.family else 0
        self.cfg = SimpleNamespace(
            n_layers=len(layers),
            n_heads=heads,
            d_model=config.hidden_size,
            d_head=config.hidden_size // heads,
            d_mlp=config.hidden_dim if self.family == "distilbert" else config.intermediate_size,
            d_vocab=config.vocab_size,
            n_ctx=config.max_position_embeddings - reserved,
            attention_dir="bidirectional",
            original_architecture=type(model).__name__,
            classes=classes_of(config),
        )
        self.setup()
        self.eval()

    @property
    def embed(self) -> nn.Module:
        return self.original_model.get_input_embeddings()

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
        model = self.original_model
        embeddings = self.hook_embed(self.embed(tokens))
        has_types = getattr(model.config, "type_vocab_size", 1) > 1 and self.family == "bert"
        types = {"token_type_ids": self.segments(tokens)} if has_types else {}
        x = model.base_model.embeddings(input_ids=None, inputs_embeds=embeddings, **types)
        real = None if attention_mask is None else attention_mask.bool()
        for block in self.blocks:
            x = block(x, real)
        if self.family == "distilbert":
            return model.classifier(model.pre_classifier(x[:, 0]).relu())
        return model.classifier(model.bert.pooler(x) if self.family == "bert" else x)
