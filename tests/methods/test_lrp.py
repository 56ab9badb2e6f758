import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.interventions.rules import lrp_rules
from mechattr.runtime.gradients import trace
from tests import tiny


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


def with_rules_as_backward_hooks(weights, mlps=True):
    """The same rules, written the other way: on the plain model's modules, in the backward pass."""

    def scale(factor):
        return lambda module, inputs, output: output.register_hook(lambda g: g * factor) and None

    def activation(module, inputs, y):
        slope = (y / (inputs[0] + 1e-10)).detach()
        return y.detach() + slope * (inputs[0] - inputs[0].detach())

    def norm(module, inputs, y):
        x, eps = inputs[0], getattr(module, "eps", None) or module.variance_epsilon
        x = x - x.mean(-1, keepdim=True) if isinstance(module, torch.nn.LayerNorm) else x
        linear = x / (x.detach().square().mean(-1, keepdim=True) + eps).sqrt() * module.weight
        return y.detach() + linear - linear.detach()

    thirds = torch.tensor([0.25, 0.25, 0.5]).repeat_interleave(tiny.WIDTH)
    rules = {
        ("q_proj", "k_proj", "self.query", "self.key"): scale(0.25),
        ("v_proj", "self.value"): scale(0.5),
        ("c_attn",): scale(thirds),
        ("norm", "LayerNorm", "ln_1", "ln_2", "ln_f"): norm,
    }
    if mlps:
        rules["gate_proj", "up_proj"] = scale(0.5)
        rules["act_fn", "mlp.act", "pooler.activation"] = activation
    for name, module in weights.named_modules():
        for endings, rule in rules.items():
            if name.endswith(endings):
                module.register_forward_hook(rule)
    return weights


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
