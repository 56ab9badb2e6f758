"""One face for `HookedTransformer`, `TransformerBridge` and our classifiers.

Whatever differs between them while a model runs is in this file.
"""

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformer_lens
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint
from transformers import DynamicCache
from transformers.activations import NewGELUActivation

from mechattr.core.encoder import HookedClassifier
from mechattr.core.example import Example
from mechattr.support.errors import MechattrError

# Decoders on which the tests hold every shortcut equal to the plain path. Others take that path.
_TESTED = (
    "GPT2LMHead",
    "GPTNeoXFor",
    "LlamaFor",
    "MistralFor",
    "Qwen2For",
    "Qwen3For",
    "Gemma2For",
)
_LIBRARIES = ("transformers.", "accelerate.", "transformer_lens.model_bridge.")
# Not on the backend: several may wrap one model, and a lock cannot be copied with it.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Hook:
    """A function at one hook point, for one pass. It returns a replacement, or None to watch."""

    name: str
    fn: Callable[[Tensor], Tensor | None]
    first: bool = False
    """Run before the user's own hooks, instead of after them."""
    watches: bool = False
    """Never replaces, so it may sit on a point that fires too late for an edit."""


@dataclass
class Usage:
    """Passes so far, counted in sequences."""

    forward: int = 0
    backward: int = 0


class Backend:
    def __init__(self, hooked: Any) -> None:
        kinds = {cls.__name__ for cls in type(hooked).__mro__}
        if not kinds & {"HookedTransformer", "TransformerBridge", "HookedClassifier"}:
            raise MechattrError(
                f"ma.Model wraps a HookedTransformer or a TransformerBridge, not a "
                f"{type(hooked).__name__}. For a hub name or a folder use ma.load."
            )
        self.hooked, self.cfg = hooked, hooked.cfg
        self._usage_by_thread = collections.defaultdict[int, Usage](Usage)
        self.warned_of_plain_logit = False
        self.is_bridge = "TransformerBridge" in kinds
        self.is_classifier = isinstance(hooked, HookedClassifier)
        self.n_kv_heads: int = getattr(self.cfg, "n_key_value_heads", None) or self.cfg.n_heads
        if getattr(self.cfg, "ungroup_grouped_query_attention", False):
            self.n_kv_heads = self.cfg.n_heads
        self.points: dict[str, nn.Module] = dict(hooked.hook_dict)
        if not self.is_classifier and (
            self.cfg.attention_dir != "causal" or "blocks.0.hook_resid_pre" not in self.points
        ):
            raise MechattrError(
                "This model is not a causal decoder. For a DistilBERT, BERT or RoBERTa "
                "classifier use ma.load."
            )
        if self.is_bridge:
            _refuse_dropped_adapters(hooked)
            # The alias prefers the output of the embedding norm, where there is one.
            self.points["hook_embed"] = self.points["embed.hook_out"]
        elif not self.is_classifier:
            # The bridge's name for the output of W_O, before Gemma's norm.
            for layer, block in enumerate(hooked.blocks):
                self.points[f"blocks.{layer}.attn.hook_out"] = block.attn
        original = getattr(hooked, "original_model", hooked)
        self.modules = list(dict.fromkeys([*hooked.modules(), *original.modules()]))
        self.slow_gelus = [
            m for m in self.modules if type(m) is NewGELUActivation and "forward" not in vars(m)
        ]
        architecture = getattr(self.cfg, "architecture", None) or self.cfg.original_architecture
        self.is_tested = self.is_classifier or not architecture or architecture.startswith(_TESTED)

    @property
    def usage(self) -> Usage:
        return self._usage_by_thread[threading.get_ident()]

    @property
    def lock(self) -> Any:
        """Hooks sit on the shared modules during a pass, so threads take turns."""
        return _LOCKS.setdefault(self.hooked, threading.RLock())

    @property
    def tokenizer(self) -> Any:
        return self.hooked.tokenizer

    @property
    def about(self) -> dict[str, Any]:
        """The model's name, hub revision and precision, as far as they are known."""
        config = getattr(getattr(self.hooked, "original_model", None), "config", None)
        return {
            "name": getattr(self.cfg, "source", None)
            or getattr(config, "name_or_path", None)
            or getattr(self.cfg, "model_name", None),
            "revision": getattr(self.cfg, "revision", None),
            "dtype": str(self.embedding.dtype).removeprefix("torch."),
        }

    @property
    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return next(self.hooked.embed.parameters()).detach()

    @property
    def gpus(self) -> set[torch.device]:
        if not self.embedding.is_cuda:
            return set()
        weights = (w for module in self.modules for w in module.parameters(recurse=False))
        return {weight.device for weight in weights if weight.is_cuda}

    @property
    def stop_ids(self) -> set[int]:
        settings = getattr(getattr(self.hooked, "original_model", None), "generation_config", None)
        listed = getattr(settings, "eos_token_id", None)
        ids = listed if isinstance(listed, list) else [listed]
        ids = [*ids, getattr(self.tokenizer, "eos_token_id", None)]
        return {id_ for id_ in ids if id_ is not None}

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """What reaches `hook_embed`, with any scaling by the model and without any hook."""
        module = self.hooked.embed
        module = module.original_component if self.is_bridge else module
        with torch.no_grad():
            rows = module.forward(tokens.reshape(1, -1).to(self.embedding.device))
        return rows.reshape(*tokens.shape, -1)

    def fed(self, example: Example) -> Int[Tensor, "pos"]:
        """All its tokens, but for a last target that is past the context: nothing reads that."""
        overhangs = len(example.tokens) == self.cfg.n_ctx + 1 > example.n_prompt
        return example.tokens[:-1] if overhangs else example.tokens

    def check_fits(self, length: int, what: str = "The input") -> None:
        if length > self.cfg.n_ctx:
            raise MechattrError(
                f"{what} has {length} tokens, but the model's context holds "
                f"{self.cfg.n_ctx}. Shorten it, or use a model with a longer context."
            )

    def has_user_hooks(self) -> bool:
        with self.lock:
            for module in self.modules:
                kinds = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks
                if any(kinds) and any(_is_users(hook) for kind in kinds for hook in kind.values()):
                    return True
        return False

    def require_editable(self, name: str) -> None:
        """Some bridges report attention only after the Hugging Face module has used it."""
        if self.is_bridge and name.endswith((".attn.hook_pattern", ".attn.hook_attn_scores")):
            attn = self.hooked.blocks[int(name.split(".")[1])].attn
            delegates = type(attn).forward.__qualname__ == "AttentionBridge.forward"
            if delegates and not getattr(attn.original_component, "accepts_pattern_fn", False):
                raise MechattrError(
                    f"An edit at {name} cannot act: this model's bridge reports attention after "
                    "using it. Edit q, k, v or z instead."
                )

    def new_cache(self, batch: int, prefix: Any = None, stop: int | None = None) -> Any:
        """A key-value cache, empty or holding `batch` views of a one-row cache.

        With `stop` it holds the positions before that, and serves one pass only.
        """
        if self.is_bridge:
            cache = DynamicCache() if stop is None else _OnePassCache()
            for index, layer in enumerate(prefix.layers if prefix is not None else ()):
                keys, values = (_repeat(x[:, :, :stop], batch) for x in (layer.keys, layer.values))
                # Updating with the views themselves would copy them for every row.
                DynamicCache.update(cache, keys[:, :, :0], values[:, :, :0], index)
                cache.layers[index].keys, cache.layers[index].values = keys, values
            return cache
        device = self.embedding.device
        cache = transformer_lens.TransformerLensKeyValueCache.init_cache(self.cfg, device, batch)
        if prefix is not None:
            cache.previous_attention_mask = _repeat(prefix.previous_attention_mask[:, :stop], batch)
            for entry, source in zip(cache.entries, prefix.entries, strict=True):
                entry.past_keys = _repeat(source.past_keys[:, :stop], batch)
                entry.past_values = _repeat(source.past_values[:, :stop], batch)
        return cache

    def last_mlp_only_at(self, read: Int[Tensor, "read"], others: Sequence[Hook]) -> list[Hook]:
        """Hooks that spare the last MLP the positions that are not read, if no other needs them."""
        block = f"blocks.{self.cfg.n_layers - 1}."
        inside = (hook.name for hook in others if hook.name.startswith(block))
        if any(".attn." not in name and "resid_pre" not in name for name in inside):
            return []
        if self.is_classifier:
            return [Hook(block + "hook_resid_mid", lambda x: x[:, :1])]
        entry = block + ("mlp.hook_in" if self.is_bridge else "ln2.hook_normalized")
        widths: list[int] = []

        def pick(x: Tensor) -> Tensor:
            widths.append(x.shape[1])
            return x[:, read]

        def spread(x: Tensor) -> Tensor:
            slots = torch.full(widths, len(read)).index_copy(0, read, torch.arange(len(read)))
            return nn.functional.pad(x, (0, 0, 0, 1))[:, slots]

        hooks = [Hook(entry, pick), Hook(block + "hook_mlp_out", spread)]
        return hooks if all(hook.name in self.points for hook in hooks) else []

    def activation_cache(self, activations: dict[str, Tensor]) -> Any:
        return transformer_lens.ActivationCache(activations, self.hooked)

    def forward(
        self, tokens: Int[Tensor, "batch pos"], lengths: Sequence[int], cache: Any
    ) -> Float[Tensor, "_batch read vocab"]:
        """Padding is on the right, where a causal model cannot see it and no position moves."""
        tokens = tokens.to(self.embedding.device)
        if self.is_classifier:
            real = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
            return self.hooked(tokens, None if real.all() else real.long().to(tokens.device))[
                :, None
            ]
        if not self.is_bridge:
            # Without a mask it would take pad ids, which are often EOS and BOS too, for padding.
            return self.hooked(tokens, attention_mask=torch.ones_like(tokens), past_kv_cache=cache)
        options = {"use_cache": False} if cache is None else {"past_key_values": cache}
        # With attentions on, the Hugging Face model keeps every layer's pattern to the end.
        return self.hooked(tokens, output_attentions=False, **options)

    @contextlib.contextmanager
    def running(self, hooks: Sequence[Hook]) -> Iterator[None]:
        """Eval mode and `hooks` for one pass, after which the model is as it was found."""
        silent: set[str] = {hook.name for hook in hooks}

        def call(hook: Hook, point: nn.Module, _: Any, x: Tensor) -> Tensor | None:
            silent.discard(hook.name)
            shape = point.hook_conversion if isinstance(point, HookPoint) else None
            result = hook.fn(x if shape is None else shape.convert(x))
            return result if shape is None or result is None else shape.revert(result)

        edited = {hook.name for hook in hooks if not hook.watches}
        with self.lock, contextlib.ExitStack() as undo:
            for module in self.modules:
                if module.training:
                    module.training = False
                    undo.callback(setattr, module, "training", True)
            for module in self.slow_gelus:
                vars(module)["forward"] = functools.partial(_fused_gelu, module)
                undo.callback(vars(module).pop, "forward", None)
            early = [hook for hook in reversed(hooks) if hook.first]
            for hook in (*early, *(hook for hook in hooks if not hook.first)):
                fn = functools.partial(call, hook)
                undo.enter_context(
                    self.point(hook.name).register_forward_hook(fn, prepend=hook.first)
                )
            for name in edited:
                self.require_editable(name)
                if self.is_bridge and name.endswith("hook_resid_mid"):
                    _reach_the_skip_connection(self.points[name], undo)
            yield
        if silent:
            raise MechattrError(
                f"{', '.join(sorted(silent))} did not run in this pass. Some points need a switch, "
                "such as model.hooked.set_use_attn_result(True) for `result`."
            )

    def point(self, name: str) -> nn.Module:
        if name not in self.points:
            raise MechattrError(
                f"This needs the hook point {name}, which this model does not have."
            )
        return self.points[name]


class _OnePassCache(DynamicCache):
    """Keeps nothing that it is given, so that each layer's copy of the prefix is freed at once."""

    def update(self, keys: Tensor, values: Tensor, index: int, *_: Any, **__: Any) -> Any:
        layer = self.layers[index]
        return torch.cat([layer.keys, keys], dim=2), torch.cat([layer.values, values], dim=2)


def _is_users(hook: Any) -> bool:
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES)


def _refuse_dropped_adapters(bridge: Any) -> None:
    """A bridge splits a fused QKV projection from its base weights, and never calls it again."""
    for block in bridge.blocks:
        fused = getattr(getattr(block, "attn", None), "qkv", None)
        if hasattr(fused, "lora_A") and not getattr(fused, "merged", False):
            raise MechattrError(
                "The bridge would ignore this model's LoRA adapter on its attention. Call "
                "`merge_and_unload()` on the PEFT model first."
            )


def _fused_gelu(module: nn.Module, x: Tensor) -> Tensor:
    """GPT-2's own, in eight steps, is a sixth of its pass. Gradient rules act on those steps."""
    if torch.overrides.has_torch_function((x,)):
        return type(module).forward(module, x)
    return nn.functional.gelu(x, approximate="tanh")


def _repeat(x: Tensor, batch: int) -> Tensor:
    return x.expand(batch, *x.shape[1:])


def _reach_the_skip_connection(point: nn.Module, undo: contextlib.ExitStack) -> None:
    """A bridge's `hook_resid_mid` is only the input of the MLP's norm: write the edit back.

    The block holds the same tensor as its residual stream, so both paths then see the edit.
    """
    copy = point.register_forward_hook(lambda _, __, x: x.clone(), prepend=True)
    write_back = point.register_forward_hook(lambda _, inputs, x: inputs[0].copy_(x))
    undo.enter_context(copy)
    undo.enter_context(write_back)
