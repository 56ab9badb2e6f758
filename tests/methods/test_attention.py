import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny


def test_attention_and_rollout_equal_their_definitions_on_plain_transformers(family):
    weights, model = tiny.pair(family)
    example = tiny.example(model)
    patterns = torch.cat(weights(example.tokens[None], output_attentions=True).attentions).mean(
        dim=1
    )
    rows = example.read_positions
    assert_close(ma.Attention()(model, example).scores, patterns.mean(dim=0)[rows])
    assert_close(ma.Attention(last_layer=True)(model, example).scores, patterns[-1, rows])
    b1, b2, b3 = (patterns + torch.eye(len(example.tokens))) / 2
    rollout = ma.Rollout()(model, example).scores
    assert_close(rollout, (b3 @ b2 @ b1)[rows])
    assert not rollout.allclose((b1 @ b2 @ b3)[rows], atol=1e-4)
    assert_close(rollout.sum(dim=1), torch.ones(len(rows)))


def test_rollout_of_uniform_attention_has_a_closed_form(bert):
    example = bert.example("a dull film")
    scores, own = ma.Rollout()(bert.under(ma.ablate("q")), example).scores[0], 2.0**-tiny.LAYERS
    assert_close(scores, own * torch.eye(5)[0] + (1 - own) / 5)


def mixing_by_rerunning_each_block(model, example):
    n, clean = len(example.tokens), model.record(example, "resid_post")
    mixing = torch.zeros(tiny.LAYERS, n, n, dtype=torch.float64)
    for layer in range(tiny.LAYERS):
        for j in range(n):
            zeroed = model.under(ma.ablate(ma.Site("v", layers=layer, positions=j)))
            altered = zeroed.record(example, "resid_post")["resid_post", layer][0]
            mixing[layer, :, j] = 1 - torch.cosine_similarity(
                clean["resid_post", layer][0].double(), altered.double()
            )
    mixing[mixing < 1e-5] = 0
    return (mixing / mixing.sum(dim=-1, keepdim=True)).float()


def test_value_zeroing_equals_rerunning_each_block(family):
    model = tiny.model(family)
    example = tiny.example(model, "a dull film")
    c1, c2, c3 = mixing = mixing_by_rerunning_each_block(model, example)
    rows, attribution = example.read_positions, ma.ValueZeroing()(model, example)
    assert_close(attribution.scores, mixing.mean(dim=0)[rows], atol=1e-4, rtol=0)
    assert attribution.checks["forward"] <= len(example.tokens) + 1
    assert_close(
        ma.ValueZeroing(rollout=True)(model, example).scores,
        (c3 @ c2 @ c1)[rows],
        atol=1e-4,
        rtol=0,
    )


def test_value_zeroing_with_no_attention_output_is_zero_and_flagged(llama):
    with pytest.warns(ma.MechattrWarning, match="all scores are zero"):
        attribution = ma.ValueZeroing()(llama.under(ma.ablate("attn_out")), tiny.example(llama))
    assert not attribution.scores.any()


def test_a_later_layer_leaves_an_earlier_ones_mixing_alone(llama):
    example, silent = tiny.example(llama), ma.ablate(ma.Site("attn_out", layers=[1, 2]))
    altered = silent + ma.steer(ma.Site("resid_post", layers=1), torch.ones(tiny.WIDTH))
    assert_close(
        *(ma.ValueZeroing()(llama.under(edit), example).scores for edit in (silent, altered))
    )


def test_random_scores_are_uniform_and_differ_by_seed_and_example(llama):
    example = llama.example(" cat" * 40, " dog" * 20)
    scores = ma.Random()(llama, example).scores[example.visible]
    assert_close(
        scores.quantile(torch.tensor([0.1, 0.5, 0.9])),
        torch.tensor([0.1, 0.5, 0.9]),
        atol=0.05,
        rtol=0,
    )
    assert not scores.equal(ma.Random(seed=1)(llama, example).scores[example.visible])
    other = llama.example(" dog" * 40, " dog" * 20)
    assert not scores.equal(ma.Random()(llama, other).scores[example.visible])
