"""TransformerLens's `TransformerBridge`, which wraps the Hugging Face model.

Where a bridge has no hook point that can edit, we add one inside the module's own code.
"""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import DynamicCache

from mechattr.adapters import fused
from mechattr.adapters.adapter import Adapter, Cache, Hook, Hooked, Undo, rows_of
from mechattr.adapters.borrowing import affine_of
from mechattr.adapters.wrappers import BlockWrappers
from mechattr.core.edges import Block, Norm, Wiring
from mechattr.core.site import KINDS, NEURONS, hook_name, kind_of, layer_of, mlp_input
from mechattr.support.errors import MechattrError

Around = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]
"""Takes the place of an operation. It gets the operation and its first argument."""
_IMPLEMENTATION = "_attn_implementation_internal"


class BridgeAdapter(Adapter):
    has_wrappers = True
    mlp_input = "mlp.hook_in"

    def __init__(self, hooked: Hooked) -> None:
        self._inside = _inside(hooked) if hasattr(hooked, "blocks") else {}
        super().__init__(hooked)
        self._refuse_dropped_adapters()

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        lengths: Sequence[int],
        n_prompts: Sequence[int],
        cache: Cache,
    ) -> Float[Tensor, "_batch read vocab"]:
        options = {"use_cache": False} if cache is None else {"past_key_values": cache}
        # With attentions on, the Hugging Face model keeps every layer's pattern to the end.
        return self.hooked(tokens, output_attentions=False, **options)

    def new_cache(self, batch: int) -> Cache:
        return _GrowingCache()

    def cache_from(self, prefix: Cache, rows: Sequence[int], stop: int, grows: bool) -> Cache:
        cache = _GrowingCache() if grows else _OnePassCache(rows)
        for index, layer in enumerate(prefix.layers):
            keys, values = layer.keys[:, :, :stop], layer.values[:, :, :stop]
            if grows:
                picks = torch.tensor(rows, device=keys.device)
                keys, values = keys.index_select(0, picks), values.index_select(0, picks)
            # Updating with the views themselves would copy them for every row.
            DynamicCache.update(cache, keys[:, :, :0], values[:, :, :0], index)
            cache.layers[index].keys, cache.layers[index].values = keys, values
        return cache

    def cached(self, cache: Cache) -> list[Float[Tensor, "row pos kv_head d_head"]]:
        return [x.transpose(1, 2) for layer in cache.layers for x in (layer.keys, layer.values)]

    def why_not_fused(self) -> str | None:
        return None

    def fuse(self, layers: Collection[int], undo: Undo) -> None:
        config, setting = self.hooked.original_model.base_model.config, _IMPLEMENTATION
        usual = config._attn_implementation

        def attention(layer: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
            def under(mask: Tensor) -> Any:
                return forward(*args, **kwargs | {"attention_mask": mask})

            mask = kwargs["attention_mask"]
            # Only the mask is ours. A module that looks up its attention must find its usual one.
            with Undo() as inner, inner:
                inner.replace(config, setting, usual)
                if layer in layers:
                    return fused.in_linear_memory(under, mask, self.embedding)
                return under(mask.rows(0, mask.n_queries).to(self.embedding.dtype))

        undo.replace(config, setting, fused.IMPLEMENTATION)
        for layer, block in enumerate(self.hooked.blocks):
            if _part(block, "attn") is not None:
                own = functools.partial(attention, layer, block.attn.forward)
                undo.replace(block.attn, "forward", own)

    def use_sdpa(self, undo: Undo) -> None:
        base = self.hooked.original_model.base_model
        if base._supports_sdpa and not getattr(base.config, "attn_logit_softcapping", None):
            undo.replace(base.config, _IMPLEMENTATION, fused.SDPA)

    def unwrap(self, hooks: Sequence[Hook], keeps_norms: bool, undo: Undo) -> None:
        if self.hooked.compatibility_mode or self.hooked._weights_processed:
            return  # The wrappers then compute something else than the modules inside.
        hooked = collections.defaultdict(set)
        for hook in hooks:
            hooked[layer_of(hook.name)].add(self.layout.point(hook.name))
        for layer, block in enumerate(self._wrappers):
            block.step_aside(hooked[layer], keeps_norms, undo)

    @functools.cached_property
    def _wrappers(self) -> list[BlockWrappers]:
        found = []
        for layer, block in enumerate(self.hooked.blocks):
            names = [mlp_input(layer), *(hook_name(kind, layer) for kind in KINDS)]
            found.append(BlockWrappers(block, [self.points[n] for n in names if n in self.points]))
        return found

    def wiring(self) -> Wiring:
        def norm(owner: nn.Module, *names: str) -> Norm:
            """The first of `names` that it has. The module inside has no hooks."""
            modules = [getattr(owner, name, None) for name in names]
            module = next((one.original_component for one in modules if one is not None), None)
            return Norm.measured(module, self.embedding)

        def block_of(block: Any) -> Block:
            heads = -1, self.cfg.d_head
            *qkv, (w_o, b_o) = (affine_of(_part(block, "attn", name)) for name in "qkvo")
            w_qkv = [matrix.unflatten(1, heads).transpose(0, 1) for matrix, _ in qkv]
            if (scale := getattr(block, "residual_contribution_scale", 1)) != 1:
                w_o, b_o = scale * w_o, scale * b_o
            norms = norm(block, "ln1"), norm(block, "ln2", "ln1"), norm(block, "ln1_post")
            return Block(w_qkv, w_o.unflatten(0, heads), b_o, *norms)

        self.catch_up()
        blocks = list(map(block_of, self.hooked.blocks))
        unembedding = affine_of(_part(self.hooked, "unembed"))
        config, final_norm = self.config, norm(self.hooked, "ln_final")
        scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        return Wiring.of(self.edge_graph, blocks, final_norm, *unembedding, self.cfg, scale)

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        return super().embed(tokens) * getattr(self.hooked.embed, "_output_contribution_scale", 1)

    def _own_points(self) -> dict[str, nn.Module]:
        inside = {name: one.points[kind_of(name)] for name, one in self._inside.items()}
        # The alias prefers the output of the embedding norm, where there is one.
        return {"hook_embed": self.hooked.hook_dict["embed.hook_out"], **inside}

    def _withheld(self) -> dict[str, str]:
        withheld, cfg = dict[str, str](), self.cfg
        for layer, block in enumerate(self.hooked.blocks):
            if _has_experts(block):
                withheld |= dict.fromkeys(
                    (hook_name(kind, layer) for kind in NEURONS), "its MLPs are mixtures of experts"
                )
            weight = getattr(_part(block, "attn", "q"), "weight", None)
            if weight is not None and weight.numel() == 2 * cfg.d_model * cfg.n_heads * cfg.d_head:
                withheld[hook_name("q", layer)] = "its queries are mixed with a gate"
        return withheld

    def _n_neurons(self) -> int:
        """By the weights, as the config may hold a guess."""
        weights = (getattr(_part(b, "mlp", "out"), "weight", None) for b in self.hooked.blocks)
        counts = (weight.numel() // self.cfg.d_model for weight in weights if weight is not None)
        return next(counts, self.cfg.d_mlp or 0)

    def _get_ready(self, hooks: Sequence[Hook], undo: Undo) -> None:
        names = {hook.name for hook in hooks}
        for inside in {self._inside[name] for name in names & self._inside.keys()}:
            inside.open(undo)
        for name in names:
            # A point that carries a multiplier fires only for hooks that TransformerLens added.
            if name.endswith(("hook_embed", "hook_attn_out", "hook_mlp_out")):
                undo.replace(self.points[name], "has_hooks", _yes)
        for name in {hook.name for hook in hooks if not hook.watches}:
            if name.endswith("hook_resid_mid"):
                _reach_the_skip_connection(self.points[name], undo)

    def _refuse_dropped_adapters(self) -> None:
        """A bridge splits a fused projection from its base weights, and never calls it again."""
        layers = [m for m in self.modules if "base_layer" in m._modules and not m.merged]
        idle = {layer.get_submodule("base_layer") for layer in layers}
        if not idle or self.loan:
            return
        with self.lock, torch.no_grad(), Undo() as undo, undo:
            self.attach([], 0, undo)
            for base in idle:
                undo.hook(base, lambda own, *_: idle.discard(own))
            self.forward(
                torch.zeros(1, 1, dtype=torch.long, device=self.embedding.device), [1], [1], None
            )
        if idle:
            raise MechattrError(
                "The bridge would ignore some of this model's LoRA or other adapters. Give the "
                "peft model itself to ma.load."
            )

    @property
    def _embedder(self) -> nn.Module:
        return self.hooked.embed.original_component


class _GrowingCache(DynamicCache):
    """Keeps room to spare while decoding. Copying it at each step took a quarter of the time."""

    def __init__(self) -> None:
        super().__init__()
        self._room: dict[int, list[Tensor]] = {}

    def update(self, keys: Tensor, values: Tensor, index: int, *rest: Any, **more: Any) -> Any:
        length = self.get_seq_length(index)
        if not length or keys.shape[2] != 1 or torch.is_grad_enabled():
            self._room.pop(index, None)
            return super().update(keys, values, index, *rest, **more)
        layer = self.layers[index]
        if index not in self._room or self._room[index][0].shape[2] == length:
            self._room[index] = [_with_room(x, 2 + length // 4) for x in (layer.keys, layer.values)]
        for room, new in zip(self._room[index], (keys, values), strict=True):
            room[:, :, length : length + 1] = new
        layer.keys, layer.values = (room[:, :, : length + 1] for room in self._room[index])
        return layer.keys, layer.values


def _with_room(x: Float[Tensor, "row head pos d"], spare: int) -> Float[Tensor, "row head _pos d"]:
    room = x.new_empty(*x.shape[:2], x.shape[2] + spare, x.shape[3])
    room[:, :, : x.shape[2]] = x
    return room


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


def _part(module: nn.Module, *path: str) -> Any:
    """The Hugging Face module at the end of a path through the bridge, or None."""
    for name in path:
        module = getattr(module, name, None)  # type: ignore[assignment]
    return getattr(module, "original_component", None)


def _has_experts(block: nn.Module) -> bool:
    return hasattr(_part(block, "mlp"), "experts")


class InnerPoints:
    """Its `points` fire only in a pass that has opened it."""

    points: dict[str, nn.Module]

    def open(self, undo: Undo) -> None:
        raise NotImplementedError


def _inside(bridge: Hooked) -> dict[str, InnerPoints]:
    """A bridge reports a router's logits, and some models' attention, only after their use."""
    found: dict[str, InnerPoints] = {}
    for layer, block in enumerate(bridge.blocks):
        parts: list[InnerPoints] = []
        attention, router = _part(block, "attn"), _part(block, "mlp", "gate")
        if (
            attention is not None
            and type(block.attn).forward.__qualname__ == "AttentionBridge.forward"
        ):
            parts += [] if getattr(attention, "accepts_pattern_fn", False) else [Softmax(attention)]
        if _has_experts(block) and router is not None:
            parts.append(Router(_part(block, "mlp"), router))
        found |= {hook_name(kind, layer): part for part in parts for kind in part.points}
    return found


def _yes(*_: object, **__: object) -> bool:
    return True


def _reach_the_skip_connection(point: nn.Module, undo: Undo) -> None:
    """A bridge's `hook_resid_mid` is only the input of the MLP's norm: write the edit back.

    The block holds the same tensor as its residual stream, so both paths then see the edit.
    """
    undo.hook(point, lambda _, __, x: x.clone(), prepend=True)
    undo.hook(point, lambda _, inputs, x: inputs[0].copy_(x))


class _AroundFirst(TorchFunctionMode):
    def __init__(self, operation: str, around: Around) -> None:
        super().__init__()
        self.operation, self.around, self.is_done = operation, around, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_done or getattr(func, "__name__", "") != self.operation:
            return func(*args, **kwargs)
        self.is_done = True
        return self.around(lambda x: func(x, *args[1:], **kwargs), args[0])


def _intercept(module: nn.Module, operation: str, around: Around, undo: Undo) -> None:
    forward = module.forward

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        with _AroundFirst(operation, around):
            return forward(*args, **kwargs)

    undo.replace(module, "forward", intercepted)


class Softmax(InnerPoints):
    """The two sides of an attention module's softmax."""

    def __init__(self, attention: nn.Module) -> None:
        self.attention, self.points = (
            attention,
            {"attn_scores": nn.Identity(), "pattern": nn.Identity()},
        )

    def open(self, undo: Undo) -> None:
        scores, pattern = self.points.values()
        _intercept(self.attention, "softmax", lambda softmax, x: pattern(softmax(scores(x))), undo)


class Router(InnerPoints):
    """A router's logits, before it chooses experts by them. It sees the batch as one sequence."""

    def __init__(self, block: nn.Module, router: nn.Module) -> None:
        self.block, self.router, self.points = block, router, {"router": nn.Identity()}

    def open(self, undo: Undo) -> None:
        batches: list[int] = []

        def around(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            logits = linear(x)
            by_position = logits.reshape(batches[-1], -1, logits.shape[-1])
            return self.points["router"](by_position).reshape(logits.shape)

        undo.pre_hook(self.block, lambda _, x: batches.append(len(x[0])))
        _intercept(self.router, "linear", around, undo)
