import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import captum_peer, tiny

gap_is_fine = pytest.mark.filterwarnings("ignore:.*completeness gap")


@pytest.mark.parametrize("name", captum_peer.METHODS)
def test_scores_equal_captum_on_the_plain_model(family, name):
    weights, model = tiny.pair(family)
    assert captum_peer.largest_difference(name, weights, model, tiny.example(model)) < 1e-4


def with_function(model, function):
    """The model with every logit replaced by a function of the embeddings."""
    held = []
    return model.under(
        ("hook_embed", lambda x, hook: held.append(x)),
        ("unembed.hook_out", lambda x, hook: 0 * x + function(held.pop()[0])),
    )


def test_a_linear_function_gives_the_closed_forms(gpt2):
    example = gpt2.example("a dull film", " B", readout="logit")
    a, e = (
        torch.randn(4, tiny.WIDTH, generator=torch.Generator().manual_seed(0)),
        gpt2.embed(example),
    )
    a[3] = 0
    linear = with_function(gpt2, lambda x: (a[:3] * x[:3]).sum())
    assert_close(ma.Saliency()(linear, example).scores[0], a.norm(dim=1))
    assert_close(ma.InputXGradient()(linear, example).scores[0], (a * e).sum(1))
    assert_close(ma.InputXGradient(norm=True)(linear, example).scores[0], (a * e).norm(dim=1))
    scores = ma.IntegratedGradients(steps=1, baseline=int(example.tokens[1]))(
        linear, example
    ).scores[0]
    assert_close(scores, (a * (e - e[1])).sum(1))
    assert scores[1] == 0


def test_integrated_gradients_split_a_product_evenly(gpt2):
    example = gpt2.example("a dull", " B", readout="logit")
    product, e = with_function(gpt2, lambda x: x[0, 0] * x[1, 0]), gpt2.embed(example)
    scores = ma.IntegratedGradients(steps=2, baseline="zero")(product, example).scores[0]
    assert_close(scores, torch.tensor([0.5, 0.5, 0]) * e[0, 0] * e[1, 0])


def test_input_x_gradient_matches_finite_differences(family):
    model = tiny.model(family, torch.float64)
    example = tiny.example(model, readout="log_prob")
    site = ma.Site("embed", positions=2)
    up, down = (
        model.under(site.edit(lambda x, s=s: x * s)).log_probs(example) for s in (1.003, 0.997)
    )
    assert_close(
        ma.InputXGradient()(model, example).scores[:, 2], (up - down) / 0.006, atol=2e-3, rtol=2e-3
    )


def rise(weights, example, baseline):
    e = tiny.plain_embeddings(weights, example)
    b = torch.where(
        example.special[:, None], e, weights.get_input_embeddings()(torch.tensor(baseline))
    )
    values = tiny.plain_values(weights, example, torch.stack([e, b])).detach()
    return values[0] - values[1]


def test_the_completeness_gap_is_stored_warned_of_and_closed_by_more_steps():
    weights, model = tiny.pair("gpt2")
    example = model.example("dull film", " is good", readout="logit")
    with pytest.warns(ma.MechattrWarning, match="completeness gap is"):
        coarse = ma.IntegratedGradients(steps=1, baseline=20)(model, example)
    gap = coarse.scores.sum(dim=1) - rise(weights, example, 20)
    assert_close(torch.tensor(coarse.checks["completeness_gap"]), gap, atol=1e-4, rtol=0)
    refined = ma.IntegratedGradients(steps=1, max_steps=512, baseline=20)(model, example)
    assert 1 < refined.checks["steps"] < 512
    fine = ma.IntegratedGradients(steps=128, baseline=20)(model, example)
    assert_close(fine.scores.sum(dim=1), rise(weights, example, 20), atol=1e-3, rtol=0)


@gap_is_fine
def test_the_inseq_preset_is_the_norm_for_the_probability_from_unk():
    weights, model = tiny.pair("llama")
    example = model.example("a dull film", " is")
    e = tiny.plain_embeddings(weights, example)[None]
    b = torch.where(example.special[:, None], e, weights.get_input_embeddings().weight[3].detach())

    def probability(x):
        return weights(inputs_embeds=x).logits[:, -2].softmax(-1)[:, example.targets[0]]

    theirs = (
        captum_peer.attr.IntegratedGradients(probability).attribute(e, b, n_steps=16).norm(dim=-1)
    )
    for size in (None, 3):
        ours = ma.IntegratedGradients.inseq()(ma.Model(model.hooked, batch_size=size), example)
        assert_close(ours.scores, theirs.float(), atol=1e-7, rtol=1e-3)


@gap_is_fine
def test_deeplift_conserves_where_captums_rules_do_not(family):
    weights, model = tiny.pair(family, torch.float64)
    example = tiny.example(model)
    expected = rise(weights, example, 20)
    # Hugging Face rounds RMSNorm, softmax and rotary to float32, even in a float64 model.
    tolerance = 1e-6 if family == "gpt2" or "bert" in family else 1e-5
    assert_close(
        ma.DeepLIFT(baseline=20)(model, example).scores.sum(dim=1), expected, atol=tolerance, rtol=0
    )
    captum = ma.DeepLIFT(baseline=20, rules="captum")(model, example)
    assert (captum.scores.sum(dim=1) - expected).abs().max() > 1e-3


@pytest.mark.parametrize("readout", ["log_prob", "probability"])
def test_deeplift_conserves_through_the_readout_the_users_edits_and_at_any_cut(family, readout):
    model = tiny.model(family, torch.float64)
    example = tiny.example(model, readout=readout)
    model = model.under(
        ma.Site("z", layers=1).edit(lambda x: x.tanh() / (1 + x * x)),
        ma.ablate(ma.Site("v", layers=0, heads=1)),
    )
    attribution = ma.DeepLIFT()(model, example)
    assert attribution.checks["relative_gap"] < 1e-4
    cuts = ma.DeepLIFT().grid(model, example, ma.Site("resid_pre")).sum("pos").scores
    assert cuts.tolist() == pytest.approx([sum(attribution.checks["rise"])] * 3, rel=1e-4)


def test_deeplift_is_the_gradient_in_the_limit_of_a_near_baseline(family):
    model = tiny.model(family, torch.float64)
    example = tiny.example(model)
    near = ma.DeepLIFT(baseline=lambda m, e: m.embed(e) * (1 - 1e-3), readout="log_prob")
    expected = ma.InputXGradient(readout="log_prob")(model, example).scores * ~example.special
    assert_close(
        near(model, example).scores / 1e-3,
        expected,
        atol=0.02 * float(expected.abs().max()),
        rtol=0,
    )


def test_deeplift_refuses_an_operation_without_a_rule(llama):
    routed = llama.under(ma.Site("post", layers=0).edit(lambda x: x * x.topk(1).values))
    with pytest.raises(ma.MechattrError, match="no conserving rule for `topk`"):
        ma.DeepLIFT()(routed, tiny.example(llama))
    watched = llama.under(("blocks.0.mlp.hook_post", lambda x, hook: print(x.norm(), x.max())))
    assert_close(
        *(ma.DeepLIFT()(m, tiny.example(llama)).scores for m in (watched, llama)),
        atol=1e-4,
        rtol=1e-4,
    )
