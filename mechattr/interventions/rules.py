"""Gradient rules: of AttnLRP, CP-LRP and GIM, and DeepLIFT's multipliers.

They leave the forward pass unchanged. Every rule is part of the forward graph, so no backward hook
outlives its pass.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mechattr.adapters.adapter import Hook, Undo
from mechattr.adapters.fused import Attention, attend
from mechattr.core.edits import Capability, Intervention
from mechattr.core.example import Example
from mechattr.core.site import Site, hook_name
from mechattr.runtime.gradients import Rules, Trace, trace
from mechattr.runtime.state import ModelState
from mechattr.support.errors import MechattrError
from mechattr.support.numbers import differentiable, pull_back, widen

_STABILISER = 1e-10
# Each product gives half to either factor, and q and k are two products away from z.
_EVEN_SHARES = {"q": 0.25, "k": 0.25, "v": 0.5}
_HELD_PATTERNS = {"q": 0.0, "k": 0.0}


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
    movedim float double as_tensor requires_grad to_dense index_add index_copy scatter
    chunk""".split()
)
_CAPTUM_MODULES = (nn.ReLU, nn.ELU, nn.LeakyReLU, nn.Sigmoid, nn.Tanh, nn.Softplus)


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


def _scaled_gradients(model: ModelState, shares: dict[str, float]) -> list[Hook]:
    def scaled(share: float) -> Callable[[Tensor], Tensor]:
        return lambda x: as_if(x, x * share) if share else x.detach()

    return [
        Hook(hook_name(which + kind, layer), scaled(share))
        for kind, share in shares.items()
        for which, layer in _attentions(model)
    ]


def _attentions(model: ModelState) -> list[tuple[str, int]]:
    """Each as what its kinds of site begin with, and its layer."""
    layout = model.layout
    decoder = range(layout.n_encoder_layers, layout.n_layers) if model.has_encoder else ()
    return [("", n) for n in range(layout.n_layers)] + [("cross_", n) for n in decoder]


class SofterAttention(ConstantNorms):
    """GIM's rule for the softmax, where attention is fused and so has no pattern to hook."""

    def __init__(self, temperature: float) -> None:
        super().__init__(head_activation=False)
        self.temperature = temperature

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not attend:
            return super().__torch_function__(func, types, args, kwargs)
        attention, q, k, v = args
        z = attend(attention, q.detach(), k.detach(), v)
        softer = attend(attention.times(1 / self.temperature), q, k, v.detach())
        return as_if(z, z + self.temperature * softer)


def gim_rules(model: ModelState, temperature: float) -> Rules:
    """Those of GIM (arXiv 2505.17630), for one pass."""

    def softmax(which: str, layer: int) -> list[Hook]:
        scores_seen: list[Tensor] = []

        def softened(pattern: Tensor) -> Tensor:
            # The authors take the Jacobian at the softer pattern, without the chain rule's 1 / T.
            softer = (widen(scores_seen.pop()) / temperature).softmax(dim=-1)
            return as_if(pattern, temperature * softer)

        return [
            Hook(hook_name(which + "attn_scores", layer), scores_seen.append, if_eager=True),
            Hook(hook_name(which + "pattern", layer), softened, first=True, if_eager=True),
        ]

    softmaxes = [hook for one in _attentions(model) for hook in softmax(*one)]
    hooks = _scaled_gradients(model, _EVEN_SHARES) + softmaxes
    return Rules(hooks, SofterAttention(temperature))


def lacks_neurons(model: ModelState) -> str | None:
    """Why LRP's rule for MLPs does not fit this model, if it has MLPs."""
    if getattr(model.adapter.cfg, "attn_only", False):
        return None
    return model.lacks(Capability.NEURONS)


def lrp_rules(model: ModelState, conservative: bool, mlps: bool = True) -> Rules:
    """Those of AttnLRP (arXiv 2402.05602), or of CP-LRP, for one pass."""
    hooks = _scaled_gradients(model, _HELD_PATTERNS if conservative else _EVEN_SHARES)
    if mlps and not getattr(model.adapter.cfg, "attn_only", False):
        hooks += _mlp_rules(model, conservative)
    return Rules(hooks, ConstantNorms(head_activation=model.is_classifier and not model.is_causal))


def _mlp_rules(model: ModelState, conservative: bool) -> list[Hook]:
    def mlp(layer: int) -> list[Hook]:
        gated, inputs = hook_name("pre_linear", layer) in model.layout.points, []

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

    return [hook for layer in range(model.layout.n_layers) for hook in mlp(layer)]


@dataclass(frozen=True)
class LinearPass:
    """Some rows of one example, in which the way back is linear, for a neuron graph."""

    embedded: Tensor
    """All that enters the first block."""
    outputs: list[Tensor]
    """Each layer's neurons, as they follow from what is below."""
    inputs: list[Tensor]
    """The same, as what is above reads them. If the pass `stops`, no gradient joins the two."""
    scores: Tensor

    @classmethod
    def of(cls, model: ModelState, example: Example, rows: int = 1, stops: bool = False) -> Self:
        outputs, inputs = list[Tensor](), list[Tensor]()

        def tap(is_cut: bool, x: Tensor) -> Tensor:
            outputs.append(x)
            inputs.append(x.detach().requires_grad_() if is_cut or not x.requires_grad else x)
            return inputs[-1].clone()

        first = Hook(hook_name("resid_pre", 0), functools.partial(tap, True), last=True)
        names = Site("post").names(model.layout).values()
        taps = [first, *(Hook(name, functools.partial(tap, stops), last=True) for name in names)]
        hooks = _scaled_gradients(model, _HELD_PATTERNS) + _mlp_rules(model, False) + taps
        # Here a tanh is a soft cap of the logits, which must conserve too.
        rules = Rules(hooks, ConstantNorms(head_activation=True))
        model = model.without(Capability.CHECKPOINTS)  # A block that ran again would tap again.
        run = trace(model, [example], [], variants=range(rows), rules=rules)
        with differentiable():
            return cls(inputs[0], outputs[1:], inputs[1:], example.total(run.values))

    def back(self, values: Tensor) -> list[Tensor]:
        """The gradient of their sum at `embedded`, and then at each of `inputs`."""
        return pull_back(values, [self.embedded, *self.inputs], torch.ones_like(values))


class Rescale(TorchFunctionMode):
    """DeepLIFT's multipliers (Shrikumar et al., arXiv 1704.02685), for every operation.

    Each rule turns an operation's gradient into a multiplier m with m · Δinput = Δoutput, where Δ
    is the actual value less the baseline's. Multipliers chain as gradients do, so the whole model
    conserves. The rules act on torch's operations, not on modules, and so also cover norms, soft
    caps, a classifier's head, the readout and the user's edits.

    It is active for two forward passes: over the baseline, then, after `replay()`, over the input.
    """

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
        if func is attend and self.enabled:
            return self.attention(*args)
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

    def attention(self, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Fused: the same rules on a few queries at a time, beside those of the baseline."""
        q_then, k_then, v_then = map(self.baseline_of, (q, k, v))

        def rows(*given: Tensor) -> Tensor:
            # Its rules act on what needs a gradient, and must act alike in both passes.
            q, q_then, k, k_then, v, v_then = (
                x if x.requires_grad else x.clone().requires_grad_() for x in given[:-1]
            )
            with Rescale() as own:
                attention.eager(q_then, k_then, v_then, mask=given[-1])
                own.replay()
                return attention.eager(q, k, v, mask=given[-1])

        return attention.by_rows(rows, [q, q_then], [k, k_then, v, v_then])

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


def rescaled_traces(
    model: ModelState,
    examples: Sequence[Example],
    names: Sequence[str],
    starts: Sequence[Intervention],
    clean: Sequence[Tensor | None],
    as_captum: bool,
) -> tuple[Trace, Trace]:
    """The pass under the edits that feed the baseline, and the real one with the multipliers."""
    model = model.without(Capability.CHECKPOINTS)  # The two passes' operations must pair up.
    model = model.without(Capability.UNWRAPPED)  # And there is a rule for each that a bridge uses.
    rescale = Rescale()
    rules = Rules(context=rescale, covers_readout=True)
    with model.adapter.lock, Undo() as undo, undo:
        if as_captum:
            rescale.as_captum(model.adapter.modules, undo)
        at_start = trace(model, examples, names, edits=starts, rules=rules, clean=clean)
        rescale.replay()
        return at_start, trace(model, examples, names, rules=rules, clean=clean)
