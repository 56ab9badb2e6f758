import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.interventions.rules import lrp_rules
from mechattr.runtime.gradients import trace
from tests import tiny
from tests.methods.helpers import with_rules_as_backward_hooks


@pytest.mark.parametrize("conservative", [False, True])
def test_the_rules_leave_the_logits_alone(family, conservative):
    model = tiny.model(family)
    examples, rules = [tiny.example(model)], lrp_rules(model, conservative)
    ruled = trace(model, examples, ["hook_embed"], rules=rules)
    assert_close(ruled.values, trace(model, examples, ["hook_embed"]).values)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
def test_cp_lrp_sums_to_the_logit_without_biases(name):
    weights, model = tiny.pair(name)
    example = tiny.example(model)
    logits = tiny.plain_values(weights, example, tiny.plain_embeddings(weights, example)[None])[0]
    assert_close(
        ma.AttnLRP(rules="cp")(model, example).scores.sum(dim=1), logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen2", "qwen3", "bert"])
def test_attnlrp_equals_its_rules_applied_to_the_plain_model(name):
    weights, model = with_rules_as_backward_hooks(tiny.plain(name)), tiny.model(name)
    example = tiny.example(model)
    e = tiny.plain_embeddings(weights, example).requires_grad_()
    values = tiny.plain_values(weights, example, e[None])[0]
    expected = torch.stack(
        [(torch.autograd.grad(f, e, retain_graph=True)[0] * e).sum(-1) for f in values]
    )
    assert_close(ma.AttnLRP()(model, example).scores, expected, atol=1e-4, rtol=1e-3)
