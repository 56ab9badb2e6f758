import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.metrics.soft import at_retention
from mechattr.support.numbers import stream
from tests import tiny

CHAT = [{"role": "user", "content": "The sky is blue and the grass"}]


def one_pass_at_a_time(weights, attribution, metric):
    """The specification's loop on plain `transformers`, with the same uniform numbers."""
    example = attribution.example
    span, curves = example.user_text, []
    for step, t in enumerate(example.read_positions):

        def p(mask, t=t):
            e = tiny.plain_embeddings(weights, example)
            e[span] *= mask
            if example.is_classification:
                return weights(inputs_embeds=e[None]).logits[0].double().softmax(-1)
            return weights(inputs_embeds=e[None, : t + 1]).logits[0, -1].double().softmax(-1)

        def distance(mask, p=p):
            if example.is_classification:
                return max(0, (p(1) - p(mask))[example.targets[0]].item())
            return ((p(1).sqrt() - p(mask).sqrt()).norm() / math.sqrt(2)).item()

        s = attribution.scores[step, span].abs().double()
        s = (s - s.min()) / (s.max() - s.min())
        levels = (
            at_retention(s, torch.tensor(metric.grid).double())
            if hasattr(metric, "grid")
            else s[None]
        )
        d0, row = distance(0), []
        for level in 1 - levels if metric.removes else levels:
            draws = [stream("soft", 0, metric.removes, step, draw) for draw in range(metric.draws)]
            masks = [
                torch.rand(len(s), tiny.WIDTH, generator=rng) < level[:, None] for rng in draws
            ]
            d = sum(map(distance, masks)) / len(masks)
            nc = min(1, d / d0) if example.is_classification else d / d0
            row.append(nc if metric.removes else max(0, d0 - d) / d0)
        curves.append(row)
    return torch.tensor(curves, dtype=torch.float64).mean(dim=0)


@pytest.mark.parametrize(
    "metric",
    [ma.SoftNC(draws=3), ma.SoftNS(draws=3), ma.PiSoftNC.small(), ma.PiSoftNS.small()],
    ids=lambda m: type(m).__name__,
)
def test_batched_metrics_equal_one_pass_at_a_time(family, metric):
    weights, model = tiny.pair(family)
    example = (
        tiny.example(model, CHAT) if family in tiny.DECODERS else tiny.sensitive_example(model)
    )
    attribution = ma.InputXGradient()(model, example)
    score, expected = metric(model, attribution), one_pass_at_a_time(weights, attribution, metric)
    if hasattr(metric, "grid"):
        assert_close(score.curve, expected, atol=1e-3, rtol=0)
        assert score.details["retained"] == pytest.approx(metric.grid, abs=1e-4)
        expected = (expected[1:] + expected[:-1]).sum() * 0.1
    assert score.value == pytest.approx(float(expected), abs=1e-3)


def test_fixed_routing_equals_plain_transformers_with_stored_patterns(monkeypatch):
    weights, model = tiny.pair("llama")
    attribution = ma.Random()(model, tiny.example(model, CHAT))
    score = ma.PiSoftNC.small(ma.fixed)(model, attribution)
    assert abs(score.value - ma.PiSoftNC.small()(model, attribution).value) > 1e-2
    stored = weights(attribution.example.tokens[None], output_attentions=True).attentions

    def stored_attention(module, query, key, value, *_, **__):
        pattern = stored[module.layer_idx][..., : key.shape[2], : key.shape[2]]
        return (pattern @ value.repeat_interleave(2, dim=1)).transpose(1, 2), pattern

    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.eager_attention_forward", stored_attention
    )
    assert_close(
        score.curve,
        one_pass_at_a_time(weights, attribution, ma.PiSoftNC.small()),
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("routing", [ma.dynamic, ma.fixed])
@pytest.mark.parametrize("metric", [ma.PiSoftNC, ma.PiSoftNS])
def test_curves_run_from_zero_to_one(llama, metric, routing):
    attribution = ma.Random()(llama, tiny.example(llama))
    score = metric(grid=(1e-12, 1), draws=1, routing=routing)(llama, attribution)
    assert score.curve.tolist() == pytest.approx([0, 1], abs=1e-4)


def test_the_area_is_not_divided_by_the_width():
    metric = ma.PiSoftNC()
    assert (len(metric.grid), metric.draws) == (19, 15)
    assert metric.summary(torch.ones(19).double()) == pytest.approx(0.9)
    assert metric.summary(metric.axis()) == pytest.approx(0.45)


def test_masks_drop_elements_of_the_users_text_and_nothing_else(llama):
    example, fed = llama.example(CHAT, " is green"), []
    scores = torch.full(example.visible.shape, 0.5)
    scores[:, example.user_text.nonzero()[:2, 0]] = torch.tensor([0.0, 1.0])
    watched = llama.under(("hook_embed", lambda x, hook: fed.append(x[0])))
    ma.SoftNS(draws=1)(watched, ma.Attribution(example, scores * example.visible))
    clean, text = llama.embed(example), example.user_text
    assert fed[-1][~text].equal(clean[~text])
    assert ((fed[-1] == clean) | (fed[-1] == 0)).all()
    kept = (fed[-1][text] != 0).float().mean(dim=1)
    assert kept[:2].tolist() == [0, 1]
    assert ((kept[2:] - 0.5).abs() < 0.3).all()


def test_evaluate_shares_the_clean_and_zero_passes(llama):
    attribution = ma.Random()(llama, tiny.example(llama))
    attributions, metrics = (
        [attribution, attribution.shuffled()],
        [ma.PiSoftNC.small(), ma.PiSoftNS.small()],
    )
    before = llama.usage.forward
    table = ma.evaluate(llama, attributions, metrics)
    assert llama.usage.forward - before == 2 + 2 * 2 * 3 * 20
    assert [[s.value for s in row] for row in table] == [
        pytest.approx([m(llama, a).value for m in metrics], abs=1e-6) for a in attributions
    ]


def test_the_uniform_control_keeps_pi_everywhere_and_is_flagged(llama):
    score = ma.PiSoftNS.small()(llama, ma.Uniform()(llama, tiny.example(llama)))
    assert score.flags == ("constant scores",)
    assert score.details["retained"] == pytest.approx([0.1, 0.3, 0.5, 0.7, 0.9])


def test_signs_and_strides(llama):
    attribution = ma.InputXGradient()(llama, llama.example("The sky is blue", " cat dog" * 4))
    metric = ma.SoftNC(draws=1)
    for signed, scores in {
        "abs": attribution.scores.abs(),
        "positive": attribution.scores.relu(),
    }.items():
        raw = dataclasses.replace(metric, signed="raw")(
            llama, ma.Attribution(attribution.example, scores)
        )
        assert dataclasses.replace(metric, signed=signed)(llama, attribution).value == raw.value
    every, fifth = (dataclasses.replace(metric, stride=s)(llama, attribution).steps for s in (1, 5))
    assert fifth == pytest.approx({0: every[0], 5: every[5]}, abs=1e-6)


def test_a_step_that_the_text_does_not_move_is_counted_not_averaged(llama):
    example = tiny.example(llama)
    attribution = ma.Random()(llama, example)
    deaf = llama.under(ma.ablate(ma.Site("resid_post", layers=-1, positions=-1)))
    score = ma.SoftNC(draws=1)(deaf, attribution)
    assert (score.undefined, list(score.steps)) == (1, [1, 2])
    with pytest.warns(ma.MechattrWarning, match="undefined.*D0"):
        score = ma.PiSoftNC.small()(llama.under(ma.ablate("embed")), attribution)
    assert math.isnan(score.value)
    assert score.undefined == 3
