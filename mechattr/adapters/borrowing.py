"""A user's model in memory, which we hook without changing it or copying its weights.

A bridge takes over the modules that it wraps. So it gets twins of them, which hold the same
tensors. Before each pass the twins catch up with whatever else has changed.
"""

import copy
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import accelerate.hooks
import accelerate.utils
import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mechattr.support.errors import MechattrError
from mechattr.support.files import public_name

_TENSORS = ("_parameters", "_buffers")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_BOUND_TO_THE_ORIGINAL = ("forward", "_old_forward", "_original_forward", "_compiled_call_impl")
_NOT_SETTINGS = {*vars(nn.Module()), *_BOUND_TO_THE_ORIGINAL, "_hf_hook"}


def unwrapped(model: Any) -> Any:
    """The `transformers` model inside peft's wrapper, or one that compiles or distributes it."""
    model = accelerate.utils.extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if any(config.is_prompt_learning for config in model.peft_config.values()):
            raise MechattrError(
                "This adapter adds virtual tokens, which have no place in the text. Choose one "
                "that changes weights, such as LoRA."
            )
        model = model.get_base_model()
    if not isinstance(model, transformers.PreTrainedModel):
        raise MechattrError(
            f"ma.load takes a name, a folder, or a model of transformers or peft, not a "
            f"{type(model).__name__}. Wrap a TransformerLens model with ma.Model(hooked)."
        )
    return model


class Loan:
    """`twin` computes what `model` does, in eval mode and with eager attention."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._twins: dict[nn.Module, nn.Module] = {}
        self._configs: dict[int, Any] = {}
        self.twin: Any = self._twin_of(model)
        self.twin.set_attn_implementation("eager")
        self._tables = [vars(one)[name] for one in self._twins for name in ("_modules", *_TENSORS)]
        self._tables += [vars(one)[name] for one in self._twins for name in _HOOKS]
        self._adapted = [pair for pair in self._twins.items() if is_adapted(pair[0])]
        self._seen, self._structure = self._entries(), self._layers_and_hooks()

    def follow(self) -> None:
        """Before a pass. A change in place needs nothing, as the tensors are the same."""
        vars(self.twin)["generation_config"] = getattr(self.model, "generation_config", None)
        for module, twin in self._adapted:  # Which adapters are active, merged or scaled.
            own = vars(module)
            vars(twin).update({name: own[name] for name in own.keys() - _NOT_SETTINGS})
        now = self._entries()
        if len(now) == len(self._seen) and all(map(operator.is_, now, self._seen)):
            return
        if self._layers_and_hooks() != self._structure:
            raise MechattrError(
                "This model's layers or hooks have changed since ma.load, as they do when peft "
                "adds or unloads an adapter. Call ma.load on it again."
            )
        for module, twin in self._twins.items():
            self._take_state(module, twin)
        self._seen = now

    @property
    def name(self) -> str:
        """It may have been trained since it was loaded."""
        given = self.model.name_or_path
        name = public_name(given) if given else type(self.model).__name__
        layers = (module for module, _ in self._adapted if hasattr(module, "base_layer"))
        layer: Any = next(layers, None)
        if layer is None or layer.disable_adapters or not layer.active_adapters:
            return f"{name} in memory"
        return f"{name} with the adapter {' and '.join(map(repr, layer.active_adapters))}"

    def _entries(self) -> list[Any]:
        return list(itertools.chain.from_iterable(table.values() for table in self._tables))

    def _layers_and_hooks(self) -> list[Any]:
        """`transformers` adds hooks of its own when it is first asked for hidden states."""
        tables = (vars(module)[name] for module in self._twins for name in ("_modules", *_HOOKS))
        entries = (entry for table in tables for entry in table.values())
        return [one for one in entries if isinstance(one, nn.Module) or is_users_hook(one)]

    def _twin_of(self, module: Any) -> Any:
        if module is None:
            return None
        if module not in self._twins:
            twin = self._twins[module] = object.__new__(type(module))
            own = vars(twin)
            own.update({name: self._copied(value) for name, value in vars(module).items()})
            own["_modules"] = {name: self._twin_of(one) for name, one in module._modules.items()}
            own["training"] = False
            for name in _BOUND_TO_THE_ORIGINAL:
                own.pop(name, None)
            if (moving := own.pop("_hf_hook", None)) is not None:
                accelerate.hooks.add_hook_to_module(twin, copy.copy(moving))
        return self._twins[module]

    def _copied(self, value: Any) -> Any:
        if isinstance(value, transformers.PreTrainedConfig):
            return copy.deepcopy(value, self._configs)
        return copy.copy(value) if isinstance(value, dict | set | list) else value

    @staticmethod
    def _take_state(module: nn.Module, twin: nn.Module) -> None:
        """Plain numbers go with the buffers: a dynamic rotary embedding keeps its length in one."""
        for table in _TENSORS:
            vars(twin)[table].update(vars(module)[table])
        numbers = {name: x for name, x in vars(module).items() if type(x) in (int, float, Tensor)}
        vars(twin).update(numbers)


def is_adapted(module: object) -> bool:
    return type(module).__module__.startswith("peft.")


def is_users_hook(hook: object) -> bool:
    hook = hook.func if isinstance(hook, functools.partial) else hook
    # Where a block has no MLP module (OPT), the bridge joins its points by hooks of its own.
    is_wiring = "_wire_symbolic_hooks" in getattr(hook, "__name__", "")
    libraries = ("transformers.", "accelerate.", "transformer_lens.model_bridge.")
    return not (is_wiring or (getattr(hook, "__module__", None) or "").startswith(libraries))


class Columns(nn.Module):
    """Some outputs of a fused layer, such as the queries of a joint projection."""

    def __init__(self, fused: "_Fused", chosen: Int[Tensor, "n_out"]) -> None:
        super().__init__()
        first, is_run = int(chosen[0]), bool((chosen.diff() == 1).all())
        self.fused = fused
        self.chosen = slice(first, first + len(chosen)) if is_run else chosen

    def forward(self, x: Tensor) -> Tensor:
        return self.fused(x)[..., self.chosen]

    @property
    def weight(self) -> Float[Tensor, "n_out n_in"]:
        return _stored_weight(self.fused.layer)[self.chosen]

    @property
    def bias(self) -> Float[Tensor, "n_out"] | None:
        bias = self.fused.layer.bias
        return None if bias is None else bias[self.chosen]


class _Fused:
    """Runs the layer once for all its `parts`, which are called in turn on one input."""

    def __init__(self, layer: Any, parts: int) -> None:
        self.layer, self.parts = layer, parts
        self.input: Tensor | None = None
        self.waiting: list[Tensor] = []

    def __call__(self, x: Tensor) -> Tensor:
        if x is not self.input:
            self.input, self.waiting = x, [self.layer(x)] * self.parts
        if len(self.waiting) == 1:
            self.input = None
        return self.waiting.pop()


def _stored_weight(layer: Any) -> Float[Tensor, "n_out n_in"]:
    base = layer.get_base_layer() if is_adapted(layer) else layer
    return base.weight.T if isinstance(base, Conv1D) else base.weight


def keep_live(bridge: Any) -> None:
    """A bridge splits a fused layer into copies, which miss adapters and training. Call the layer.

    It also gives the unembedding a bias of zeros, which would not move with the model.
    """
    unembedding = bridge.unembed.original_component
    if "bias" in unembedding._buffers:
        del unembedding.bias
        unembedding.register_parameter("bias", None)
    columns: dict[Any, list[Tensor]] = {}
    for part in list(bridge.blocks.modules()):
        if "split_qkv_matrix" in vars(part):
            split, name, outputs = part.split_qkv_matrix, part.submodules["qkv"].name, "q k v"
        elif "split_gate_up_matrix" in vars(part):
            split, name, outputs = part.split_gate_up_matrix, part.fused_attr, "gate in"
        else:
            continue
        layer = getattr(part.original_component, name)
        layer = getattr(layer, "original_component", layer)
        key = type(part), layer.weight.shape
        if key not in columns:
            columns[key] = _columns_of(split, part.original_component, name, layer)
        fused = _Fused(layer, len(columns[key]))
        for output, chosen in zip(outputs.split(), columns[key], strict=True):
            getattr(part, output).set_original_component(Columns(fused, chosen))


def _columns_of(
    split: Callable[[Any], Any], owner: nn.Module, name: str, layer: Any
) -> list[Int[Tensor, "_n_out"]]:
    """Families lay their heads out in different ways. Split a layer whose weights are its rows."""
    base = layer.get_base_layer() if is_adapted(layer) else layer
    n_out, n_in = _stored_weight(layer).shape
    rows = torch.arange(n_out, dtype=torch.float32)[:, None].expand(n_out, n_in)
    numbered, probe = copy.copy(base), copy.copy(owner)
    weight = nn.Parameter(rows.T if isinstance(base, Conv1D) else rows)
    vars(numbered)["_parameters"] = base._parameters | {"weight": weight}
    vars(probe)["_modules"] = owner._modules | {name: numbered}
    with torch.no_grad():
        return [part.weight[:, 0].long().cpu() for part in split(probe)]


def affine_of(layer: Any) -> tuple[Float[Tensor, "n_in n_out"], Float[Tensor, "n_out"]]:
    """A linear layer's matrix and bias: views of its weights, or with an adapter what it does."""
    if isinstance(layer, Columns):
        matrix, bias = affine_of(layer.fused.layer)
        return matrix[:, layer.chosen], bias[layer.chosen]
    if not is_adapted(layer):
        matrix = _stored_weight(layer).detach().T
        return matrix, matrix.new_zeros(matrix.shape[1]) if layer.bias is None else layer.bias.data
    base = next(one for one in layer.modules() if isinstance(one, nn.Linear | Conv1D))
    stored = _stored_weight(base)
    inputs = torch.eye(stored.shape[1] + 1, stored.shape[1]).to(stored)
    with torch.no_grad():
        outputs = layer(inputs)
    return outputs[:-1] - outputs[-1], outputs[-1]
