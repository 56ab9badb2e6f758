"""One face for every kind of model. Each kind fills in how it is called and how it caches.

For one pass, `Adapter.attach` puts `Hook`s on the user's modules, and `Undo` takes them off. What
shortcuts a model can take is tried against its plain pass once, and its config says the rest.
"""

import collections
import ctypes
import functools
import itertools
import operator
import platform
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import transformer_lens
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint
from transformers.activations import NewGELUActivation

from mechattr.adapters import linear
from mechattr.adapters.borrowing import Loan, is_users_hook
from mechattr.core.address import Layout
from mechattr.core.edges import EdgeGraph, Wiring
from mechattr.core.edits import Capability
from mechattr.core.example import Example
from mechattr.core.site import hook_name
from mechattr.support.errors import MechattrError
from mechattr.support.files import public_name
from mechattr.text.prompts import Processor

Hooked = Any
"""A `TransformerBridge`, a `HookedTransformer`, or our `HookedClassifier` or `HookedSeq2Seq`."""
Cache = Any
"""The model's own kind of key-value cache."""

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_HOOK_TABLES = operator.itemgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks")
_IS_TRAINING = operator.itemgetter("training")
# Not on the adapter: several may wrap one model, and a lock cannot be copied with it.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_CAUSAL_ONLY = (Capability.UNEMBEDDING, Capability.PREFIX, Capability.ONE_BACKWARD)
_OF_ONE_STACK = (
    *(Capability.PREFIX, Capability.LAYERS, Capability.LAST_MLP),
    *(Capability.CHECKPOINTS, Capability.EDGES),
)
_CHANGE_THE_LENGTH = (Capability.PADDING, Capability.PREFIX, Capability.ONE_BACKWARD)
# By model, since several adapters may wrap one.
_FOUND: weakref.WeakKeyDictionary[nn.Module, dict[Capability, str | None]] = (
    weakref.WeakKeyDictionary()
)


@dataclass
class Usage:
    """Passes so far, counted in sequences."""

    forward: int = 0
    backward: int = 0
    tokens: int = 0
    """Positions fed in those passes, which is a measure of the work."""
    by_input: collections.Counter[tuple[str, int]] | None = field(default=None, repr=False)
    """While it is set, the same counts for each tensor of ids."""

    def add(self, direction: str, example: Example, sequences: int, width: int) -> None:
        setattr(self, direction, getattr(self, direction) + sequences)
        self.tokens += sequences * width
        if self.by_input is not None:
            self.by_input[direction, id(example.whole.tokens)] += sequences


@dataclass(frozen=True)
class Hook:
    """A function at one hook point, for one pass. It returns a replacement, or None to watch."""

    name: str
    fn: Callable[[Tensor], Tensor | None]
    first: bool = False
    """Run before the user's own hooks, instead of after them."""
    last: bool = False
    """Run after all the others, to see what the model goes on with."""
    watches: bool = False
    """Never replaces, so nothing need be written back."""
    if_eager: bool = False
    """On scores or a pattern: it may be left out, where attention is fused."""


class Undo:
    """Use it as `with Undo() as undo, undo:`, so that it is left twice.

    An interrupt can fall inside the first `__exit__`, and the second then finishes its work. For
    the same reason each way back is noted before its change is made, and may be taken twice.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._steps:
            self._steps[-1]()
            self._steps.pop()

    def later(self, step: Callable[..., object], *arguments: Any) -> None:
        self._steps.append(functools.partial(step, *arguments))

    def replace(self, module: object, name: str, value: Any) -> None:
        own = vars(module)
        if name in own:  # accelerate puts a `forward` there, to move the inputs to their device.
            self.later(own.update, {name: own[name]})
        else:
            self.later(own.pop, name, None)
        own[name] = value

    def stand_in(self, forwards: Mapping[nn.Module, Callable[..., Any]]) -> None:
        """Each becomes its module's `forward`, unless that has been replaced already."""
        modules = [module for module in forwards if "forward" not in vars(module)]
        self.later(_forget_forwards, modules)
        for module in modules:
            vars(module)["forward"] = forwards[module]

    def evaluate(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module.training:
                self.replace(module, "training", False)

    def hook(self, module: nn.Module, fn: Callable[..., Any], prepend: bool = False) -> None:
        self.later(_remove, module._forward_hooks, fn)
        module.register_forward_hook(fn, prepend=prepend)

    def pre_hook(self, module: nn.Module, fn: Callable[..., Any]) -> None:
        self.later(_remove, module._forward_pre_hooks, fn)
        module.register_forward_pre_hook(fn)


class Adapter:
    is_classifier = False
    is_causal = True
    has_encoder = False
    """Whether it is an encoder-decoder."""
    has_wrappers = False
    mlp_input = "ln2.hook_normalized"
    """The point in a block after which only the MLP runs."""

    def __init__(self, hooked: Hooked) -> None:
        self.hooked, self.cfg = hooked, hooked.cfg
        self.loan: Loan | None = vars(hooked).get("loan")
        """Set if the weights are those of a model that the user holds, and may go on to change."""
        self._usage_by_thread = collections.defaultdict[int, Usage](Usage)
        if self.is_causal and (
            self.cfg.attention_dir != "causal" or "blocks.0.hook_resid_pre" not in hooked.hook_dict
        ):
            raise MechattrError(
                "This model is not a causal decoder. For an encoder-decoder, or an encoder's "
                "classifier, use ma.load."
            )
        n_kv_heads = getattr(self.cfg, "n_key_value_heads", None) or self.cfg.n_heads
        if getattr(self.cfg, "ungroup_grouped_query_attention", False):
            n_kv_heads = self.cfg.n_heads
        self.original: nn.Module = getattr(hooked, "original_model", None) or hooked
        self.processor = Processor(
            hooked, self.original, self.is_classifier, self.is_causal, self.has_encoder
        )
        counts = (getattr(c, name, None) for c in (self.cfg, self.config) for name in _EXPERTS)
        n_experts = next(filter(None, counts), 0)
        points, withheld = dict(hooked.hook_dict) | self._own_points(), self._withheld()
        self.points = {name: point for name, point in points.items() if name not in withheld}
        self.layout = Layout(
            n_layers=self.cfg.n_layers,
            n_heads=self.cfg.n_heads,
            n_kv_heads=n_kv_heads,
            points=self.points,
            d_model=self.cfg.d_model,
            d_embed=self.embedding.shape[1],
            d_head=self.cfg.d_head,
            d_mlp=self._n_neurons(),
            n_experts=n_experts,
            withheld=withheld,
            n_encoder_layers=getattr(self.cfg, "n_encoder_layers", 0) if self.has_encoder else 0,
        )
        self.modules = list(dict.fromkeys([*hooked.modules(), *self.original.modules()]))
        self._attributes = [vars(module) for module in self.modules]
        self._bare_until: int | None = None
        gelus = (m for m in self.modules if type(m).__name__ in ("NewGELUActivation", "BloomGelu"))
        self._gelus = {module: functools.partial(_fused_gelu, module) for module in gelus}
        self._layers = linear.large_layers(self.modules)

    def forward(
        self,
        tokens: Int[Tensor, "batch pos"],
        lengths: Sequence[int],
        n_prompts: Sequence[int],
        cache: Cache,
    ) -> Float[Tensor, "_batch read vocab"]:
        """Padding is on the right, where a causal model cannot see it and no position moves."""
        raise NotImplementedError

    def new_cache(self, batch: int) -> Cache:
        raise NotImplementedError

    def cache_from(self, prefix: Cache, rows: Sequence[int], stop: int, grows: bool) -> Cache:
        """Those `rows` of a cache, before `stop`. Unless it `grows`, it is for one pass only."""
        raise NotImplementedError

    def cached(self, cache: Cache) -> list[Float[Tensor, "row pos kv_head d_head"]]:
        """Views of each layer's keys and values, in a cache that grows."""
        raise NotImplementedError

    def why_not_fused(self) -> str | None:
        """What is known without a trial."""
        return "it needs a bridge" if self.is_causal else "an encoder's attention is held whole"

    def fuse(self, layers: Collection[int], undo: Undo) -> None:
        """For one pass. The scores and patterns of these layers then reach no hook."""
        raise NotImplementedError

    def use_sdpa(self, undo: Undo) -> None:
        """For one pass, in the modules of `transformers` that can. It holds no pattern."""

    def unwrap(self, hooks: Sequence[Hook], keeps_norms: bool, undo: Undo) -> None:
        """For one pass, the modules that none of the `hooks` needs run without their wrappers."""

    def checkpoint(self, again: Callable[[], AbstractContextManager[Any]], undo: Undo) -> None:
        """For one pass, each block keeps only its input. Going back, it runs inside `again()`."""

        def kept_short(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            _hand_back_freed_memory()
            # A block that stopped early would leave our hooks' pairs half done.
            with set_checkpoint_early_stop(False):
                return checkpoint(
                    functools.partial(forward, **kwargs),
                    *args,
                    use_reentrant=False,
                    context_fn=lambda: (nullcontext(), _EachTime(again)),
                )

        for block in self.hooked.blocks:
            undo.replace(block, "forward", functools.partial(kept_short, block.forward))

    def joins_the_stream_as_it_is(self, kind: str, layer: int) -> bool:
        """Whether "attn_out" or "mlp_out" is its module's own output, with no norm or factor."""
        if "Bloom" in (self.cfg.original_architecture or ""):  # Its modules add the stream.
            return False
        module = getattr(self.hooked.blocks[layer], kind.removesuffix("_out"))
        seen: list[Tensor] = []
        with self.lock, torch.no_grad(), Undo() as undo, undo:
            self.attach([Hook(hook_name(kind, layer), seen.append, watches=True)], 0, undo)
            undo.hook(module, lambda _, __, x: seen.append(x[0] if isinstance(x, tuple) else x))
            self.forward(torch.arange(4, device=self.embedding.device)[None], [4], [4], None)
        return seen[0].equal(seen[-1])

    def wiring(self) -> Wiring:
        """It holds views of the weights as they are now. Ask for `Capability.EDGES` first."""
        raise NotImplementedError

    @functools.cached_property
    def edge_graph(self) -> EdgeGraph:
        layout, cfg = self.layout, self.cfg
        return EdgeGraph(
            n_layers=layout.n_layers,
            n_heads=layout.n_heads,
            n_kv_heads=layout.n_kv_heads,
            d_model=cfg.d_model,
            parallel=bool(getattr(cfg, "parallel_attn_mlp", False)),
            has_mlps=not getattr(cfg, "attn_only", False),
        )

    def _own_points(self) -> dict[str, nn.Module]:
        """Hook points that we supply, where the model has none or means something else."""
        return {}

    def _withheld(self) -> dict[str, str]:
        return {}

    def _n_neurons(self) -> int:
        return self.cfg.d_mlp or 0

    def _get_ready(self, hooks: Sequence[Hook], undo: Undo) -> None:
        """Whatever else these hooks need, in order to fire and to act."""

    @property
    def _embedder(self) -> nn.Module:
        return self.hooked.embed

    @property
    def usage(self) -> Usage:
        return self._usage_by_thread[threading.get_ident()]

    @property
    def lock(self) -> Any:
        """Hooks sit on the shared modules during a pass, so threads take turns."""
        return _LOCKS.setdefault(self.hooked, threading.RLock())

    @property
    def config(self) -> Any:
        """Hugging Face's, if the model has one."""
        return getattr(self.original, "config", None)

    @property
    def about(self) -> dict[str, Any]:
        """The model's name, hub revision and precision, as far as they are known."""
        name = (
            getattr(self.cfg, "source", None)
            or getattr(self.config, "name_or_path", None)
            or getattr(self.cfg, "model_name", None)
        )
        name = name and public_name(str(name))
        if self.loan is not None and not hasattr(self.cfg, "source"):
            name = self.loan.name
        return {
            "name": name,
            "revision": getattr(self.cfg, "revision", None),
            "dtype": str(self.embedding.dtype).removeprefix("torch."),
        }

    @property
    def embedding(self) -> Float[Tensor, "vocab d_model"]:
        return next(self.hooked.embed.parameters()).detach()

    @property
    def weights(self) -> list[nn.Parameter]:
        self.catch_up()
        own = (weight for module in self.modules for weight in module._parameters.values())
        return list({id(weight): weight for weight in own if weight is not None}.values())

    @property
    def gpus(self) -> set[torch.device]:
        if not self.embedding.is_cuda:
            return set()
        return {weight.device for weight in self.weights if weight.is_cuda}

    def catch_up(self) -> None:
        if self.loan is not None:
            self.loan.follow()

    def embed(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        """What reaches `hook_embed`, with any scaling by the model and without any hook."""
        self.catch_up()
        with torch.no_grad():
            rows = self._embedder.forward(tokens.reshape(1, -1).to(self.embedding.device))
        return rows.reshape(*tokens.shape, -1)

    def has_user_hooks(self) -> bool:
        """It is asked several times a pass, of a thousand modules. torch numbers every new hook."""
        with self.lock:
            if self._bare_until == (newest := RemovableHandle.next_id):
                return False
            tables = itertools.chain.from_iterable(map(_HOOK_TABLES, self._attributes))
            hooks = (hook for table in filter(None, tables) for hook in table.values())
            found = any(map(is_users_hook, hooks))
            self._bare_until = None if found else newest
            return found

    def user_hooks(self) -> list[tuple[str, Any]]:
        """Each, with the name of the module that it is on."""
        names = {module: name for name, module in self.hooked.named_modules()}
        with self.lock:
            return [
                (names.get(module, type(module).__name__), hook)
                for module in self.modules
                for table in _HOOK_TABLES(vars(module))
                for hook in table.values()
                if is_users_hook(hook)
            ]

    def activation_cache(self, activations: dict[str, Tensor]) -> Any:
        return transformer_lens.ActivationCache(activations, self.hooked)

    def freeze(self, undo: Undo) -> None:
        """A graph that is built meanwhile leaves out the weights. Hold the `lock`."""
        trained = [weight for weight in self.weights if weight.requires_grad]
        undo.later(_set_trained, trained, True)
        _set_trained(trained, False)

    def attach(self, hooks: Sequence[Hook], first_layer: int, undo: Undo) -> set[str]:
        """Eval mode and `hooks` for one pass. Hold the `lock`.

        The blocks below `first_layer` hand their input on untouched. Each hook's name leaves the
        set that is returned when that hook runs.
        """
        silent: set[str] = {hook.name for hook in hooks}

        def call(hook: Hook, point: nn.Module, _: object, x: Tensor) -> Tensor | None:
            silent.discard(hook.name)
            shape = point.hook_conversion if isinstance(point, HookPoint) else None
            result = hook.fn(x if shape is None else shape.convert(x))
            return result if shape is None or result is None else shape.revert(result)

        self.catch_up()
        undo.evaluate(itertools.compress(self.modules, map(_IS_TRAINING, self._attributes)))
        undo.stand_in(self._gelus)
        if linear.gains(self.embedding):
            undo.stand_in(self._layers)
        was_bare = self._bare_until == RemovableHandle.next_id
        for layer in range(first_layer):
            undo.replace(self.hooked.blocks[layer], "forward", _hand_on)
        early = sorted((hook for hook in hooks if hook.first), key=lambda hook: hook.last)[::-1]
        later = sorted((hook for hook in hooks if not hook.first), key=lambda hook: hook.last)
        for hook in (*early, *later):
            undo.hook(self.layout.point(hook.name), functools.partial(call, hook), hook.first)
        self._get_ready(hooks, undo)
        if was_bare:  # And will be again, unless another hook is added meanwhile.
            undo.later(setattr, self, "_bare_until", RemovableHandle.next_id)
        return silent


class _EachTime:
    """A context that can be entered again, as it is for each target."""

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self.make = make

    def __enter__(self) -> None:
        _hand_back_freed_memory()
        self.context = self.make()
        self.context.__enter__()

    def __exit__(self, *error: Any) -> None:
        self.context.__exit__(*error)


def _hand_back_freed_memory() -> None:
    """glibc cannot reuse the gaps between the inputs that blocks keep. They double the peak."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def _set_trained(weights: Sequence[nn.Parameter], is_trained: bool) -> None:
    for weight in weights:
        weight.requires_grad = is_trained


def rows_of(x: Tensor, rows: Sequence[int]) -> Tensor:
    """A view, where they are all the same row."""
    if len(set(rows)) == 1:
        return x[rows[0]].expand(len(rows), *x.shape[1:])
    return x.index_select(0, torch.tensor(rows, device=x.device))


def _hand_on(x: Tensor, *_: object, **__: object) -> Tensor:
    return x


def _fused_gelu(module: nn.Module, x: Tensor) -> Tensor:
    """GPT-2 computes GELU in eight tensor operations, which take a sixth of its time.

    Gradient rules act on those operations, so under them they stay. Bloom's are hidden from them.
    """
    if torch.overrides.has_torch_function((x,)) and type(module) is NewGELUActivation:
        return type(module).forward(module, x)
    return nn.functional.gelu(x, approximate="tanh")


def _forget_forwards(modules: Sequence[nn.Module]) -> None:
    for module in modules:
        vars(module).pop("forward", None)


def _remove(hooks: dict[int, Any], fn: Callable[..., Any]) -> None:
    for key in [key for key, own in hooks.items() if own is fn]:
        del hooks[key]


Probe = Callable[[Adapter], str | None]
"""Gives the reason why a model lacks a capability, or None."""


def why_not(
    adapter: Adapter, capability: Capability, probes: Mapping[Capability, Probe]
) -> str | None:
    """None if the model has the capability. It is not tried while the user has hooks on it."""
    with adapter.lock:
        found = _FOUND.setdefault(adapter.hooked, {})
        if capability not in found:
            reason = _by_config(adapter, capability)
            if adapter.has_user_hooks():
                return reason
            found[capability] = reason or _probed(adapter, probes[capability])
        return found[capability]


def _by_config(adapter: Adapter, capability: Capability) -> str | None:
    """Why the model lacks a capability, where a trial on a few tokens would not show it."""
    if adapter.is_classifier and capability in _CAUSAL_ONLY:
        return "a classifier reads the whole text at once"
    if adapter.is_classifier and capability is Capability.EDGES:
        if adapter.is_causal:
            return "circuits are found for a language model's logits"
        return "circuits are found in a causal decoder"
    if adapter.has_encoder and capability in _OF_ONE_STACK:
        return "every layer of its decoder reads the whole of its encoder's output"
    if capability in _CHANGE_THE_LENGTH and _rotary_depends_on_length(adapter):
        return "its rotary embedding depends on the length of the pass"
    if capability is Capability.FUSED:
        return adapter.why_not_fused()
    if capability is Capability.NEURONS and adapter.layout.n_experts:
        return "its MLPs are mixtures of experts"
    return None


def _rotary_depends_on_length(adapter: Adapter) -> bool:
    # The settings are nested where they differ by layer.
    settings = repr(getattr(adapter.config, "rope_parameters", None))
    return "'dynamic'" in settings or "'longrope'" in settings


def _probed(adapter: Adapter, probe: Probe) -> str | None:
    usage = adapter.usage
    before = vars(usage).copy()
    usage.by_input = None
    try:
        return probe(adapter)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # An unknown architecture may fail in any way.
        return f"a trial raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
    finally:
        vars(usage).update(before)
