"""Inseq's side. It needs transformers 4.53, so it runs on an interpreter of its own."""

import functools
from typing import Any

import inseq
import published
import transformers
from torch import Tensor


def load(case: Any) -> Any:
    settings = {"torch_dtype": case.dtype, "device_map": case.device}
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, **settings)
    model.requires_grad_(False).get_input_embeddings().requires_grad_()
    # Its own name for GPT-2's values is out of date.
    names = {"self_attention_module": "attn", "value_vector": "value_states"}
    inseq.register_model_config("GPT2LMHeadModel", names, overwrite=True, allow_partial=True)
    return inseq.load_model(model, "saliency", tokenizer=case.model, device=case.device)


def _middle(method: str, wrapped: Any, case: Any, **settings: Any) -> Tensor:
    texts = [wrapped.tokenizer.decode(ids) for ids in (case.tokens[: case.n_prompt], case.tokens)]
    reads_attention = method in ("attention", "value_zeroing")
    settings |= {} if reads_attention else {"attributed_fn": "logit"}
    with published.attending(wrapped.model, "eager" if reads_attention else "sdpa"):
        found = wrapped.attribute(*texts, method=method, show_progress=False, **settings)
    scores = found[0].target_attributions.float()
    return scores[: case.n_prompt + scores.shape[1] // 2, scores.shape[1] // 2]


def attention(wrapped: Any, case: Any) -> Tensor:
    return _middle("attention", wrapped, case).mean(dim=(1, 2))


def value_zeroing(wrapped: Any, case: Any) -> Tensor:
    return _middle("value_zeroing", wrapped, case).mean(dim=1)


def saliency(wrapped: Any, case: Any) -> Tensor:
    return _middle("saliency", wrapped, case).norm(dim=-1)


def input_x_gradient(wrapped: Any, case: Any) -> Tensor:
    return _middle("input_x_gradient", wrapped, case).sum(dim=-1)


def integrated_gradients(wrapped: Any, case: Any) -> Tensor:
    run = functools.partial(_middle, n_steps=case.steps, internal_batch_size=case.batch)
    return run("integrated_gradients", wrapped, case).sum(dim=-1)


def occlusion(wrapped: Any, case: Any) -> Tensor:
    return _middle("occlusion", wrapped, case, perturbations_per_eval=case.batch)
