import copy

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.methods.helpers import with_rules_as_backward_hooks


class SofterBackward(torch.autograd.Function):
    """The paper's rule by hand: the softmax's Jacobian, taken at the pattern of scores / T."""

    @staticmethod
    def forward(ctx, scores, temperature):
        ctx.softer = (scores / temperature).softmax(-1)
        return scores.softmax(-1)

    @staticmethod
    def backward(ctx, gradient):
        mean = (gradient * ctx.softer).sum(-1, keepdim=True)
        return ctx.softer * (gradient - mean), None


@pytest.mark.parametrize("temperature", [2.0, 0.7])
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral", "qwen3", "bert"])
def test_gim_equals_its_rules_applied_to_the_plain_model(name, temperature, monkeypatch):
    model = tiny.model(name)
    example = tiny.example(model)
    ours = ma.GIM(temperature=temperature)(model, example).scores
    weights = with_rules_as_backward_hooks(tiny.plain(name), mlps=False)
    monkeypatch.setattr(
        torch.nn.functional, "softmax", lambda x, **_: SofterBackward.apply(x, temperature)
    )
    e = tiny.plain_embeddings(weights, example).requires_grad_()
    values = tiny.plain_values(weights, example, e[None])[0]
    expected = [(torch.autograd.grad(f, e, retain_graph=True)[0] * e).sum(-1) for f in values]
    assert_close(ours, torch.stack(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.peer
def test_the_published_preset_equals_the_authors_package(monkeypatch):
    """That package scales q, k and v only in fused attention, and softens only an eager softmax.

    So its own softmax is put inside a fused attention that is written out.
    """
    gim = pytest.importorskip("gim")
    weights, model = tiny.pair("gpt2")
    example = model.example("The sky is blue and the grass is", " green", readout="logit")
    ours = ma.GIM.published()(model, example).scores[0, :-1]

    def attention(q, k, v, scale=None, **_):
        scores = q @ k.transpose(-1, -2) * (scale or q.shape[-1] ** -0.5)
        later = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        return torch.softmax(scores.masked_fill(later, -torch.inf), -1) @ v

    fused = copy.deepcopy(weights)
    fused.set_attn_implementation("sdpa")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    theirs = gim.explain(
        fused,
        example.tokens[:-1],
        target_token_id=example.targets[0],
        tokenizer=tiny.tokenizer_of("gpt2"),
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-3)
