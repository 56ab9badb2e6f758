"""Gradient rules of AttnLRP, CP-LRP and GIM. They leave the forward pass unchanged.

Every rule is part of the forward graph, so no backward hook outlives its pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mechattr.adapters.adapter import Adapter
from mechattr.adapters.capabilities import Capability
from mechattr.adapters.hooks import Hook
from mechattr.core.site import hook_name
from mechattr.runtime.gradients import Rules
from mechattr.runtime.view import View
from mechattr.support.numerics import widen

_STABILISER = 1e-10
# Each product gives half to either factor, and q and k are two products away from z.
_EVEN_SHARES = {"q": 0.25, "k": 0.25, "v": 0.5}


class _AsIf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient


def as_if(value: Tensor, surrogate: Tensor) -> Tensor:
    """Exactly `value` on the way forward, with the gradient of `surrogate` on the way back."""
    return _AsIf.apply(value.detach(), surrogate.to(value.dtype))


def is_live(x: Any) -> bool:
    return isinstance(x, Tensor) and x.requires_grad and not isinstance(x, torch.nn.Parameter)


def layer_norm_by(normalise: Callable[[Tensor, float], Tensor], args: Any, kwargs: Any) -> Tensor:
    """`F.layer_norm`, with the gradient of `normalise(centred input, eps)` for its middle step."""
    given = dict(zip(("input", "normalized_shape", "weight", "bias", "eps"), args, strict=False))
    given |= kwargs
    x, weight = widen(given["input"]), given.get("weight")
    surrogate = normalise(x - x.mean(-1, keepdim=True), given.get("eps", 1e-5))
    value = torch.nn.functional.layer_norm(*args, **kwargs)
    return as_if(value, surrogate if weight is None else surrogate * weight.detach())


def _identity_rule(y: Tensor, x: Tensor) -> Tensor:
    return as_if(y, x * (widen(y) / (widen(x) + _STABILISER)).detach())


class ConstantNorms(TorchFunctionMode):
    """While active, every norm's denominator is a constant.

    This acts on torch's operations, because Hugging Face's norms have no hook point inside.
    """

    def __init__(self, head_activation: bool) -> None:
        super().__init__()
        # In a classifier tanh is the pooler's activation. In a decoder it is a soft cap.
        self.head_activation = head_activation

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not (args and is_live(args[0])):
            return func(*args, **kwargs)
        if name == "layer_norm":
            return layer_norm_by(_over_a_constant, args, kwargs)
        result = func(*args, **kwargs)
        if name in ("sqrt", "rsqrt") or (name == "pow" and args[1:] == (-0.5,)):
            return result.detach()
        return (
            _identity_rule(result, args[0]) if name == "tanh" and self.head_activation else result
        )


def _over_a_constant(x: Tensor, eps: float) -> Tensor:
    return x * (x.detach().square().mean(-1, keepdim=True) + eps).rsqrt()


def _scaled_gradients(adapter: Adapter, shares: dict[str, float]) -> list[Hook]:
    def scaled(share: float) -> Callable[[Tensor], Tensor]:
        return lambda x: as_if(x, x * share)

    return [
        Hook(hook_name(kind, layer), scaled(share))
        for kind, share in shares.items()
        for layer in range(adapter.cfg.n_layers)
    ]


def gim_rules(adapter: Adapter, temperature: float) -> Rules:
    """Those of GIM (arXiv 2505.17630), for one pass."""

    def softmax(layer: int) -> list[Hook]:
        scores_seen: list[Tensor] = []

        def softened(pattern: Tensor) -> Tensor:
            # The authors take the Jacobian at the softer pattern, without the chain rule's 1 / T.
            softer = (widen(scores_seen.pop()) / temperature).softmax(dim=-1)
            return as_if(pattern, temperature * softer)

        return [
            Hook(hook_name("attn_scores", layer), scores_seen.append),
            Hook(hook_name("pattern", layer), softened, first=True),
        ]

    softmaxes = [hook for layer in range(adapter.cfg.n_layers) for hook in softmax(layer)]
    hooks = _scaled_gradients(adapter, _EVEN_SHARES) + softmaxes
    return Rules(hooks, ConstantNorms(head_activation=False))


def lacks_neurons(view: View) -> str | None:
    """Why LRP's rule for MLPs does not fit this model, if it has MLPs."""
    if getattr(view.adapter.cfg, "attn_only", False):
        return None
    return view.lacks(Capability.NEURONS)


def lrp_rules(adapter: Adapter, conservative: bool, mlps: bool = True) -> Rules:
    """Those of AttnLRP (arXiv 2402.05602), or of CP-LRP, for one pass."""
    shares = {"q": 0.0, "k": 0.0} if conservative else _EVEN_SHARES

    def mlp(layer: int) -> list[Hook]:
        gated, inputs = hook_name("pre_linear", layer) in adapter.points, []

        def hold(pre: Tensor) -> Tensor:
            inputs.append(pre)
            return pre.detach()

        def release(post: Tensor) -> Tensor:
            # `post` is h(pre), or h(pre) * up, whose gradient now reaches `up` alone.
            if gated and conservative:
                return post
            through_both = post + _identity_rule(post, inputs.pop())
            return as_if(post, through_both / 2 if gated else through_both)

        return [
            Hook(hook_name("pre", layer), hold),
            Hook(hook_name("post", layer), release, first=True),
        ]

    hooks = _scaled_gradients(adapter, shares)
    if mlps and not getattr(adapter.cfg, "attn_only", False):
        hooks += [hook for layer in range(adapter.cfg.n_layers) for hook in mlp(layer)]
    return Rules(hooks, ConstantNorms(head_activation=not adapter.is_causal))
