"""Plain `transformers` on short prompts. It unembeds only the positions that are read."""

from typing import Any

import cases
import published
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

load = published.load


def many_gradients(model: Any, case: Any) -> Tensor:
    """One padded forward and backward pass."""
    rows = cases.short_rows(case, case.prompts)
    prompts = [torch.tensor(row[:-1], device=model.device) for row in rows]
    x = model.get_input_embeddings()(pad_sequence(prompts, batch_first=True)).requires_grad_()
    states = model.base_model(inputs_embeds=x, use_cache=False).last_hidden_state
    each = torch.arange(len(rows))
    logits = model.get_output_embeddings()(states[each, [len(ids) - 1 for ids in prompts]])
    (gradient,) = torch.autograd.grad(logits[each, [row[-1] for row in rows]].sum(), x)
    scores = (gradient * x.detach()).sum(dim=-1)
    return torch.cat([own[: len(ids)] for own, ids in zip(scores, prompts, strict=True)])


def short_passes(model: Any, case: Any) -> Tensor:
    found = []
    for *prompt, target in cases.short_rows(case, 20):
        with torch.no_grad():
            ids = torch.tensor([prompt], device=model.device)
            found.append(model(ids, use_cache=False, logits_to_keep=1).logits[0, -1, target])
    return torch.stack(found)


def generating(model: Any, case: Any) -> Tensor:
    ids = torch.tensor([case.tokens[:15]], device=model.device)
    settings = {"max_new_tokens": 2 * case.new_tokens, "do_sample": False, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0, 15:]


def eap_ig(model: Any, case: Any) -> Tensor:
    """Five forward and backward passes on the same prompts, with no gradients for the weights."""
    case.pairs *= 4
    tokenizer = transformers.AutoTokenizer.from_pretrained(case.model)
    prompts, _, targets, _ = zip(*cases.pairs(case, tokenizer, True), strict=True)
    ids = torch.tensor(prompts, device=model.device)
    for _ in range(5):
        x = model.get_input_embeddings()(ids).requires_grad_()
        logits = model(inputs_embeds=x, use_cache=False, logits_to_keep=1).logits[:, -1]
        (gradient,) = torch.autograd.grad(logits[range(len(ids)), targets].sum(), x)
    return gradient[0, 0]
