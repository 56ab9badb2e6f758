"""DeepLIFT's multipliers (Shrikumar et al., arXiv 1704.02685) for every operation in a transformer.

Each rule turns an operation's gradient into a multiplier m with m · Δinput = Δoutput, where Δ is
the actual value less the baseline's. Multipliers chain as gradients do, so the whole model
conserves. The rules act on torch's operations, not on modules, and so also cover norms, soft caps,
a classifier's head, the readout and the user's edits.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechattr.adapters.undo import Undo
from mechattr.interventions.rules import as_if, is_live, layer_norm_by
from mechattr.support.errors import MechattrError
from mechattr.support.numerics import widen

_ELEMENTWISE = frozenset(
    """gelu silu relu elu leaky_relu sigmoid tanh softplus erf exp log sqrt rsqrt pow square
    reciprocal abs clamp clip""".split()
)
_PRODUCTS = frozenset("""mul rmul imul matmul bmm einsum""".split())
_LINEAR = frozenset(
    """add radd iadd sub rsub isub neg sum mean linear addmm embedding dropout where
    masked_fill cat concat stack pad roll flip repeat repeat_interleave expand expand_as
    broadcast_to view view_as reshape flatten unflatten permute transpose t squeeze
    unsqueeze narrow select gather index_select get getitem clone copy contiguous to type_as
    movedim float double as_tensor requires_grad to_dense index_add index_copy scatter""".split()
)
_CAPTUM_MODULES = (nn.ReLU, nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softplus)


class Rescale(TorchFunctionMode):
    """Active for two forward passes: over the baseline, then, after `replay()`, over the input."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: collections.deque[Tensor] = collections.deque()
        self.recording, self.enabled = True, True

    def replay(self) -> None:
        self.recording = False

    def as_captum(self, modules: Sequence[nn.Module], undo: Undo) -> None:
        """Apply the rules only inside the kinds of module that Captum applies them to."""
        self.enabled = False
        for module in modules:
            if type(module) in _CAPTUM_MODULES:
                undo.pre_hook(module, lambda *_: setattr(self, "enabled", True))
                undo.hook(module, lambda *_: setattr(self, "enabled", False))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name == "einsum" and isinstance(args[-1], list | tuple):
            args = (args[0], *args[-1])
        if name == "baddbmm" and self.enabled:
            return self.baddbmm(*args, **kwargs)
        live = [index for index, argument in enumerate(args) if is_live(argument)]
        if not (live and self.enabled and torch.is_grad_enabled()):
            return func(*args, **kwargs)

        def call(*operands: Tensor) -> Tensor:
            swapped = dict(zip(live, operands, strict=True))
            return func(*(swapped.get(index, old) for index, old in enumerate(args)), **kwargs)

        if name in _ELEMENTWISE and live == [0]:
            return self.elementwise(call, args[0])
        if name in _PRODUCTS and len(live) == 2:
            return self.product(call, *(args[index] for index in live))
        if name in ("div", "truediv") and live[-1] == 1:
            inverse = self.elementwise(torch.reciprocal, args[1])
            quotient = self.product(torch.mul, args[0], inverse) if 0 in live else args[0] * inverse
            return as_if(func(*args, **kwargs), quotient)
        if name in ("softmax", "log_softmax"):
            dim = args[1] if len(args) > 1 else kwargs["dim"]
            return as_if(func(*args, **kwargs), self.softmax(args[0], dim, log=name != "softmax"))
        if name == "logsumexp":
            dim = args[1] if len(args) > 1 else kwargs["dim"]
            value, m = func(*args, **kwargs), self.logarithmic_mean(args[0], dim)
            return as_if(value, _weighted_mean(args[0], m, dim).view_as(value))
        if name == "layer_norm":
            return layer_norm_by(self.normalise, args, kwargs)
        result = func(*args, **kwargs)
        scaling = len(live) == 1 and (name in _PRODUCTS or name in ("div", "truediv", "itruediv"))
        output = (
            result[0]
            if name in ("topk", "sort", "max", "min") and isinstance(result, tuple)
            else result
        )
        if is_live(output) and not scaling and name not in _LINEAR:
            # Only if the prediction rests on it: a hook that merely watches may compute anything.
            output.register_hook(functools.partial(_refuse, name))
        return result

    def baseline_of(self, x: Tensor) -> Tensor:
        if self.recording:
            self.stored.append(x.detach())
            return x.detach()
        if not self.stored or self.stored[0].shape != x.shape:
            raise MechattrError(
                "The model ran other operations on the input than on the baseline, so DeepLIFT "
                "cannot pair them. Use IntegratedGradients."
            )
        return self.stored.popleft()

    def elementwise(self, fn: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Δy / Δx, or the derivative where x has not moved."""
        # Apple's GPUs have no float64.
        dtype, least = (torch.float32, 1e-3) if x.is_mps else (torch.float64, 1e-6)
        now, then = x.detach().to(dtype), self.baseline_of(x).to(dtype)
        middle = ((now + then) / 2).requires_grad_()
        (derivative,) = torch.autograd.grad(fn(middle.clone()).sum(), middle)
        moved = (now - then).abs() > least * middle.abs()
        slope = torch.where(moved, (fn(now.clone()) - fn(then.clone())) / (now - then), derivative)
        return as_if(fn(x.detach().clone()), x * slope.to(x.dtype))

    def product(self, fn: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> Tensor:
        """Δ(ab) = mean(b) Δa + mean(a) Δb."""
        mean_a, mean_b = ((x.detach() + self.baseline_of(x)) / 2 for x in (a, b))
        return as_if(fn(a.detach().clone(), b.detach()), fn(a.clone(), mean_b) + fn(mean_a, b))

    def baddbmm(
        self, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        """Bloom's attention scores."""
        if is_live(batch1) and is_live(batch2) and torch.is_grad_enabled():
            product = self.product(torch.bmm, batch1, batch2)
            return alpha * product + beta * input if beta else alpha * product
        return torch.baddbmm(input, batch1, batch2, beta=beta, alpha=alpha)

    def normalise(self, x: Tensor, eps: float) -> Tensor:
        variance = self.product(torch.mul, x, x).mean(-1, keepdim=True)
        return self.product(torch.mul, x, self.elementwise(torch.rsqrt, variance + eps))

    def softmax(self, scores: Tensor, dim: int, log: bool) -> Tensor:
        """Δlog p_i = Δs_i - Σ m_j Δs_j / Σ m_j and Δp_i = m_i Δlog p_i, for m = Δp / Δlog p."""
        m = self.logarithmic_mean(scores, dim)
        log_p = scores - _weighted_mean(scores, m, dim)
        return log_p if log else m * log_p

    def logarithmic_mean(self, scores: Tensor, dim: int) -> Tensor:
        """Δp / Δlog p for p = softmax(scores), in a form that does not cancel."""
        now, then = (widen(x).log_softmax(dim) for x in (scores.detach(), self.baseline_of(scores)))
        gap = (now - then).abs().clamp(min=1e-30)
        return (torch.maximum(now, then).exp() * -(-gap).expm1() / gap).nan_to_num(0)


def _weighted_mean(scores: Tensor, weights: Tensor, dim: int) -> Tensor:
    """With the logarithmic means as weights, its change is that of the scores' log-sum-exp."""
    return (scores * (weights / weights.sum(dim, keepdim=True))).sum(dim, keepdim=True)


def _refuse(operation: str, _: Tensor) -> None:
    raise MechattrError(
        f"DeepLIFT has no conserving rule for `{operation}`, which this model or one of its edits "
        "uses. Use IntegratedGradients, or DeepLIFT(rules='captum')."
    )
