"""Metrics of a contrast, shuffles for each mask, and specificity."""

import dataclasses

import pytest
import scipy.stats
import torch

import mechattr as ma
from tests import planted, tiny

PROMPT = "The sky is blue. A good movie! The grass is"
REMOVING = [
    ma.Deletion(),
    ma.Insertion(),
    ma.Comprehensiveness(),
    ma.Sufficiency(),
    ma.SoftNC(draws=2),
    ma.PiSoftNS.small(),
    ma.RISE(),
    ma.MAS(),
    ma.TopKDrop(k=1),
    ma.LDS(masks=12),
]


@pytest.mark.filterwarnings("ignore:.*is undefined here")
@pytest.mark.parametrize("metric", REMOVING, ids=lambda metric: type(metric).__name__)
def test_a_metric_judges_the_contrast_unless_it_is_told_not_to(llama, metric):
    def scored(metric, **options):
        return metric(llama, ma.Random()(llama, llama.example(PROMPT, None, **options)))

    plain = scored(metric)
    asked = scored(dataclasses.replace(metric, follow="prediction"), foil=" cat")
    assert asked.value == plain.value
    assert asked.flags == (*plain.flags, "it ignores the foil")
    following = dataclasses.replace(metric, follow="readout")
    cat, dog = (scored(following, foil=foil) for foil in (" cat", " dog"))
    assert "it ignores the foil" not in cat.flags
    assert (cat.value, cat.details) != (dog.value, dog.details)
    for question in ({"foil": " cat"}, {"readout": "kl"}):
        usual, told = (scored(one, **question) for one in (metric, following))
        assert usual.value == pytest.approx(told.value, nan_ok=True)
        assert usual.details == told.details


def test_following_the_readout_equals_plain_transformers():
    weights, model = tiny.pair("llama")
    example = model.example(PROMPT, " green", foil=" cat")
    n = example.n_prompt
    e = tiny.plain_embeddings(weights, example)[:n]

    def contrast(embeddings):
        logits = weights(inputs_embeds=embeddings[None]).logits[0, -1]
        return (logits[example.targets[0]] - logits[example.foils[0]]).item()

    def without(positions):
        return contrast(e.index_fill(0, torch.tensor(positions, dtype=torch.long), 0))

    rising = ma.Attribution(example, torch.arange(n + 1) * example.visible)
    curve = [without(list(range(n - count, n))) for count in range(n)]
    assert ma.Deletion(baseline="zero")(model, rising).curve.tolist() == pytest.approx(
        curve, abs=1e-4
    )
    # Scores of 0 and 1 leave nothing to chance.
    third = ma.Attribution(example, torch.eye(n + 1)[None, 3])
    ratio = abs(without([3]) - curve[0]) / abs(curve[-1] - curve[0])
    assert ma.SoftNC(follow="readout", draws=1)(model, third).value == pytest.approx(
        ratio, rel=1e-3
    )


def test_two_contrasts_on_one_text_do_not_share_their_passes(llama):
    attributions = [
        ma.Random()(llama, llama.example(PROMPT, " green", foil=foil)) for foil in (" cat", " dog")
    ]
    metric = ma.TopKDrop(k=1, follow="readout")
    together = [row[0].value for row in ma.evaluate(llama, attributions, [metric])]
    assert together == [metric(llama, attribution).value for attribution in attributions]


def test_each_mask_has_its_own_shuffle_at_the_same_cost():
    """With one token kept, a mask scores 1 if that is the cause, and otherwise 0."""
    model, example, cause = planted.case("gpt2")
    truth = ma.Attribution(example, torch.eye(len(example.tokens))[None, cause])
    metric, usage = ma.SoftNS(draws=400), model.usage
    counts = [usage.forward]
    own = metric(model, truth)
    counts.append(usage.forward)
    control = metric.control(model, truth)
    assert usage.forward - counts[1] == counts[1] - counts[0]
    assert own.value == pytest.approx(1, abs=1e-3)
    assert {round(draw, 2) for draw in control.draws[0]} == {0, 1}
    hits = round(400 * control.value)
    assert scipy.stats.binomtest(hits, 400, 1 / int(example.user_text.sum())).pvalue > 0.01
    assert metric.control(ma.Model(model.hooked, batch_size=7), truth).value == pytest.approx(
        control.value, abs=1e-5
    )


@pytest.mark.slow
def test_the_interval_of_a_gain_covers_its_limit(llama):
    attribution = ma.InputXGradient()(llama, llama.example(PROMPT, None, readout="log_odds"))

    def gain(draws, seed):
        metric = dataclasses.replace(ma.PiSoftNC.small(), draws=draws, seed=seed)
        method = lambda model, example: attribution  # noqa: E731
        found = ma.explain(llama, attribution.example, method=method, metrics=[metric])
        return found.verdict[0].gains["PiSoftNC"]

    limit = gain(300, 999).value
    covered = [one.low <= limit <= one.high for one in (gain(4, seed) for seed in range(40))]
    assert sum(covered) >= 34
    assert gain(300, 999).high - limit < (gain(4, 0).high - gain(4, 0).value) / 3


def test_specificity_is_the_correlation_with_the_explanations_of_other_tokens(llama):
    example, asked = tiny.example(llama, readout="log_odds"), []

    def method(model, example):
        asked.append(example.targets[0])
        return ma.InputXGradient()(model, example)

    score = ma.Specificity()(llama, method, example)
    assert len(set(asked)) == 4
    assert not set(asked[1:]) & set(example.tokens.tolist())
    own, text = ma.InputXGradient()(llama, example).scores, slice(1, example.n_prompt)
    for step, t in enumerate(example.read_positions):
        others = [
            llama.example(example.tokens[: t + 1], [id_], readout="log_odds") for id_ in asked
        ]
        theirs = [ma.InputXGradient()(llama, other).scores[0, text] for other in others[1:]]
        expected = sum(scipy.stats.pearsonr(own[step, text], x).statistic for x in theirs) / 3
        assert score.steps[step] == pytest.approx(expected, abs=1e-4)


def test_two_classes_have_opposite_explanations():
    model = tiny.wrap(tiny.plain("bert", id2label={0: "no", 1: "yes"}), "bert")
    for options in ({"readout": "log_odds"}, {"foil": "no"}):
        example = model.example(PROMPT, "yes", **options)
        assert ma.Specificity()(model, ma.InputXGradient(), example).value == pytest.approx(-1)


@pytest.mark.parametrize(
    ("prompt", "readout", "message"),
    [("a cat", "log_odds", "under 3 units"), (PROMPT, "kl", "does not use the target")],
)
def test_specificity_says_where_it_is_undefined(llama, prompt, readout, message):
    with pytest.warns(ma.MechattrWarning, match=f"undefined.*{message}"):
        ma.Specificity()(llama, ma.Occlusion(), llama.example(prompt, " dog", readout=readout))
