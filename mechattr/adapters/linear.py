"""Linear layers on a CPU, which take most of a pass: the faster kernel, on the rows that matter."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LEAST_WEIGHTS = 2**16
"""In a smaller layer, choosing takes longer than multiplying."""


def large_layers(modules: Iterable[nn.Module]) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Each with the function that stands in for its `forward`."""
    return {
        module: functools.partial(_forward, module)
        for module in modules
        if isinstance(module, nn.Linear | Conv1D)
        and type(module) in (nn.Linear, Conv1D)
        and module.weight.numel() >= LEAST_WEIGHTS
    }


@functools.cache
def prefers_onednn() -> bool:
    """torch multiplies float32 with MKL, which leaves AVX-512 unused on AMD's processors.

    The choice is by the processor and not by a timing, so that results repeat exactly.
    """
    # Older releases of torch do not say.
    features: Any = getattr(torch.cpu, "get_capabilities", dict)()
    is_suited = "AMD" in features.get("cpu_name", "") and features.get("avx512_f", False)
    return is_suited and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def gains(like: Tensor) -> bool:
    """Whether the layers gain anything in the coming pass, on a model with weights like these."""
    return _takes_onednn(like) or (like.is_cpu and torch.is_grad_enabled())


def _takes_onednn(x: Tensor) -> bool:
    is_suited = x.is_cpu and x.dtype == torch.float32
    return is_suited and prefers_onednn() and bool(torch.backends.mkldnn.enabled)


def product(
    x: Float[Tensor, "*rows n_in"],
    weight: Float[Tensor, "n_out n_in"],
    bias: Float[Tensor, "n_out"] | None = None,
) -> Float[Tensor, "*rows n_out"]:
    """`linear`, for tensors that need no gradient."""
    # oneDNN is very slow on a slice of a fused weight.
    is_dense = weight.is_contiguous() or weight.stride() == (1, len(weight))
    if not (is_dense and x.numel() and x.dtype == weight.dtype and _takes_onednn(x)):
        return nn.functional.linear(x, weight, bias)
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def lay_out_by_rows(model: nn.Module) -> None:
    """GPT-2 stores its fused weight by columns, so a bridge's views of it would not be dense."""
    for name, layer in model.named_modules():
        if name.endswith(".c_attn") and type(layer) is Conv1D and _takes_onednn(layer.weight):
            layer.weight.data = layer.weight.data.T.contiguous().T


def _forward(module: Any, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    is_plain = type(weight) is nn.Parameter and not torch.is_autocast_enabled("cpu")
    if not (x.is_cpu and is_plain) or (is_trained and torch.is_grad_enabled()) or _is_wrapped(x):
        return type(module).forward(module, x)
    weight = weight.T if type(module) is Conv1D else weight
    if x.requires_grad and torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias)
    return product(x, weight, bias)


class _Linear(torch.autograd.Function):
    """Going back, it leaves out the rows whose gradient is zero.

    For one target, those are the later positions, and in the last block all but its own.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch._C._functorch.is_batchedtensor(gradient) and not torch.is_grad_enabled():
            return _ForManyTargets.apply(gradient, ctx.weight), None, None
        if torch.is_grad_enabled() or _is_wrapped(gradient):
            return gradient @ ctx.weight, None, None
        return _back(gradient, ctx.weight), None, None


class _ForManyTargets(torch.autograd.Function):
    """Under `vmap`, the targets are more rows."""

    @staticmethod
    def forward(gradient: Tensor, weight: Tensor) -> Tensor:
        return _back(gradient, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """It keeps nothing."""

    @staticmethod
    def vmap(info: Any, axes: Any, gradient: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        return _ForManyTargets.apply(gradient.movedim(axes[0], 0), weight), 0


def _back(
    gradient: Float[Tensor, "*rows n_out"], weight: Float[Tensor, "n_out n_in"]
) -> Float[Tensor, "*rows n_in"]:
    rows = gradient.reshape(-1, gradient.shape[-1])
    is_live = rows[:, 0] != 0
    if len(doubtful := (~is_live).nonzero()[:, 0]):
        is_live[doubtful] = rows.index_select(0, doubtful).abs_().amax(dim=1) != 0
    live = is_live.nonzero()[:, 0]
    if len(live) == len(rows):
        return product(gradient, weight.T)
    if len(live) and live[-1] == len(live) - 1:  # They come first, so nothing is gathered.
        found = product(rows[: len(live)], weight.T)
        found = nn.functional.pad(found, (0, 0, 0, len(rows) - len(live)))
    else:
        found = rows.new_zeros(len(rows), weight.shape[1])
        found.index_copy_(0, live, product(rows.index_select(0, live), weight.T))
    return found.view(*gradient.shape[:-1], -1)


def _is_wrapped(x: Tensor) -> bool:
    """By `vmap` or another of torch's transforms, which know only its own operations."""
    wrappers = torch._C._functorch
    is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    return wrappers.is_legacy_batchedtensor(x) or wrappers.is_functorch_wrapped_tensor(x) or is_dual
