"""TransformerLens's own `patching`, on a batch of pairs."""

import functools
from typing import Any

import cases
import torch
from torch import Tensor
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge


def load(case: Any) -> Any:
    dtype = getattr(torch, case.dtype)
    return TransformerBridge.boot_transformers(case.model, device=case.device, dtype=dtype).eval()


@torch.no_grad()
def _heads(early: bool, model: Any, case: Any) -> Tensor:
    columns = zip(*cases.pairs(case, model.tokenizer, early), strict=True)
    prompts, others, targets, foils = (torch.tensor(one, device=case.device) for one in columns)
    each = torch.arange(len(prompts))

    def lead(logits: Tensor) -> Tensor:
        return (logits[each, -1, targets] - logits[each, -1, foils]).mean()

    _, cache = model.run_with_cache(others, names_filter=lambda name: name.endswith("hook_z"))
    patched = patching.get_act_patch_attn_head_out_all_pos(model, prompts, cache, lead)
    return lead(model(prompts)) - patched


heads = functools.partial(_heads, False)
heads_early = functools.partial(_heads, True)
