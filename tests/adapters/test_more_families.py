"""Each method on the families that do not run every test: its reference, or a refusal."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.edits import Reach
from tests import contract, tiny
from tests.adapters import table

EXPERTS = ("mixtral", "qwen3_moe")
LOOSE = {"atol": 2e-4, "rtol": 1e-3}
pytestmark = contract.EXPECTED_DOUBTS


@pytest.fixture(params=tiny.MORE_DECODERS)
def name(request):
    if not tiny.IS_BRIDGE and request.param in table.REFUSED_ON_3_9:
        pytest.skip("TransformerLens 3.9 refuses it")
    return request.param


def with_embeddings(weights, example, embeddings):
    """The first target's logit, through the model's own scaling of its embeddings."""
    ids = example.tokens[None, :-1].expand(len(embeddings), -1)
    with weights.get_input_embeddings().register_forward_hook(lambda *_: embeddings.clone()):
        return weights(ids).logits[:, -1, example.targets[0]]


def test_methods_equal_their_definitions_on_plain_transformers(name):
    weights, model = tiny.pair(name)
    example = model.example("The sky is blue and the", [9], readout="logit")
    x, n = tiny.plain_embeddings(weights, example)[None, :-1].requires_grad_(), example.n_prompt
    (gradient,) = torch.autograd.grad(clean := with_embeddings(weights, example, x), x)
    occluded = with_embeddings(weights, example, x * (1 - torch.eye(n))[1:, :, None])
    moving = x * example.user_text[:n, None]
    patterns = weights(example.tokens[None, :n], output_attentions=True).attentions

    def scores(method):
        return method(model, example).scores[0, :n]

    assert_close(scores(ma.InputXGradient()), (x * gradient)[0].sum(dim=1), **LOOSE)
    assert_close(scores(ma.Occlusion(baseline="zero"))[1:], clean - occluded, **LOOSE)
    assert_close(scores(ma.Attention()), torch.cat(patterns)[:, :, -1].mean(dim=(0, 1)), **LOOSE)
    ends = ma.IntegratedGradients(steps=2, rule="trapezoid", baseline=lambda m, e: m.embed(e) / 4)
    path = (x - moving * torch.tensor([0.75, 0])[:, None, None]).detach().requires_grad_()
    (slopes,) = torch.autograd.grad(with_embeddings(weights, example, path).sum(), path)
    assert_close(scores(ends), (0.75 * moving[0] * slopes.mean(dim=0)).sum(dim=1), **LOOSE)


@pytest.mark.filterwarnings("ignore:.*rule for MLPs was left out")
def test_every_method_gives_with_shortcuts_what_it_gives_without(name):
    model, refused = tiny.model(name), set()
    example, slow = model.example("The sky is", " is green"), model.reaching(Reach.SEQUENCE)
    for method in contract.METHODS:
        if isinstance(method, ma.ProxySPEX):
            method = ma.ProxySPEX()
        try:
            fast = method(model, example)
        except ma.MechattrError:
            refused.add(type(method))
            continue
        contract.close(fast.scores, method(slow, example).scores)
    assert refused == ({ma.AttnLRP, ma.DeepLIFT} if name in EXPERTS else set())


def like_mistral():
    """A Mixtral whose experts all equal one Mistral's MLP."""
    mistral = tiny.plain("mistral")
    same = ("sliding_window", "rope_parameters", "rms_norm_eps")
    mixtral = tiny.plain("mixtral", **{name: getattr(mistral.config, name) for name in same})
    mixtral.load_state_dict(mistral.state_dict(), strict=False)
    for own, dense in zip(mixtral.model.layers, mistral.model.layers, strict=True):
        experts, mlp = own.mlp.experts, dense.mlp
        experts.gate_up_proj.data[:] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        experts.down_proj.data[:] = mlp.down_proj.weight
    return [tiny.wrap(weights, "mistral") for weights in (mistral, mixtral)]


@tiny.needs_bridge
def test_equal_experts_give_the_dense_models_scores_or_a_refusal(monkeypatch):
    monkeypatch.setattr(tiny, "tokenizer_of", lambda _: tiny.tokenizer("sentencepiece"))
    dense, mixed = like_mistral()
    example = tiny.example(dense)
    for method in (ma.GradELLM(), ma.InputXGradient(), ma.GIM(), ma.ValueZeroing()):
        assert_close(method(mixed, example).scores, method(dense, example).scores, **LOOSE)
    for attempt in (
        lambda: ma.AttnLRP(rules="cp")(mixed, example),
        lambda: mixed.read(example, "post"),
    ):
        with pytest.raises(ma.MechattrError, match="mixtures of experts"):
            attempt()


@tiny.needs_bridge
@pytest.mark.parametrize("family", EXPERTS)
def test_the_router_is_a_site_and_fixed_routing_can_hold_it(family):
    weights, model = tiny.pair(family)
    example = tiny.example(model)
    clean = torch.stack(weights(example.tokens[None], output_router_logits=True).router_logits)
    assert_close(model.read(example, "router"), clean)
    zeroed = model.under(ma.ablate(ma.Site("embed", positions=[2, 3])))
    for routing, is_held in ((ma.fixed, False), (ma.fixed_experts, True)):
        found = zeroed.under(routing(model, example)).read(example, "router")
        assert found.topk(2).indices.equal(clean.topk(2).indices) == is_held
    attribution = ma.Random()(model, example)
    scores = [
        ma.SoftNC(routing=r, draws=2)(model, attribution) for r in (ma.fixed, ma.fixed_experts)
    ]
    assert scores[0].value != scores[1].value
    with pytest.raises(ma.MechattrError, match="no 'router' site"):
        ma.fixed_experts(tiny.model("llama"), example)
