"""Captum, for one step, and shapiq. Like its LLM wrapper, Captum unembeds all positions."""

import functools
from typing import Any

import captum.attr
import cases
import numpy as np
import transformers
from published import embedded, load, next_logits
from torch import Tensor

__all__ = ["load"]
_tokenizer = functools.cache(transformers.AutoTokenizer.from_pretrained)


def _attribute(kind: Any, model: Any, case: Any, **settings: Any) -> Tensor:
    x = embedded(model, case.tokens[:-1]).requires_grad_(kind is not captum.attr.Occlusion)
    method = kind(functools.partial(next_logits, model))
    return method.attribute(x, target=case.tokens[-1], **settings)[0].detach().float()


def _unknown(model: Any, case: Any) -> Tensor:
    return embedded(model, [_tokenizer(case.model).unk_token_id] * case.n_prompt)


def saliency(model: Any, case: Any) -> Tensor:
    return _attribute(captum.attr.Saliency, model, case).norm(dim=-1)


def input_x_gradient(model: Any, case: Any) -> Tensor:
    return _attribute(captum.attr.InputXGradient, model, case).sum(dim=-1)


def integrated_gradients(model: Any, case: Any) -> Tensor:
    settings = {"n_steps": case.steps, "internal_batch_size": case.batch}
    kind = captum.attr.IntegratedGradients
    return _attribute(kind, model, case, baselines=_unknown(model, case), **settings).sum(dim=-1)


def occlusion(model: Any, case: Any) -> Tensor:
    fill = _unknown(model, case)
    settings = {"sliding_window_shapes": (1, fill.shape[-1]), "perturbations_per_eval": case.batch}
    return _attribute(captum.attr.Occlusion, model, case, baselines=fill, **settings)[:, 0].abs()


def proxyspex(_: Any, case: Any) -> list[float]:
    import shapiq

    class Peer(shapiq.ProxySPEX):
        def _refine(self, *arguments: Any) -> Any:
            self.terms = super()._refine(*arguments)  # It has no public way to its spectrum.
            return self.terms

    peer = Peer(n=32, index="SV", max_order=1, random_state=0)
    peer.approximate(case.budget, cases.planted)
    terms = peer.terms.items()
    return cases.r2(lambda x: sum(c * np.prod(1 - 2 * x[:, list(t)], axis=1) for t, c in terms))
