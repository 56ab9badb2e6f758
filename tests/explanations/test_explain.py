"""`ma.explain`: its defaults, its controls and its verdict."""

import dataclasses
import math

import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.score import Score
from mechattr.explanations.verdict import judge
from tests import planted, tiny

PROMPT = "The sky is blue and the grass"


def at(position):
    def method(model, example):
        scores = torch.zeros(1, len(example.tokens))
        scores[0, position] = 1
        return ma.Attribution(example, scores)

    return method


def test_it_is_the_recommended_method_on_the_log_odds(llama, tmp_path):
    found = ma.explain(llama, PROMPT, max_tokens=2)
    expected = ma.GradELLM.recommended()(llama, llama.generate(PROMPT, 2))
    assert_close(found.attribution.scores, expected.scores)
    values = [
        metric(llama, expected).value for metric in (ma.PiSoftNC.small(), ma.PiSoftNS.small())
    ]
    assert [score.value for score in found.scores[:-1]] == pytest.approx(values)
    assert [finding.target for finding in found.verdict] == expected.target_labels
    assert found.frame()["target"].tolist() == [0] * len(values) + [1] * len(values)
    found.write_html(tmp_path / "a.html")
    assert "shuffled control" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert str(found.verdict) in repr(found)
    assert "<iframe" in found._repr_html_()


def test_no_metrics_means_one_pass_and_no_verdict(llama):
    usage = llama.adapter.usage
    before = usage.forward
    found = ma.explain(llama, PROMPT, " is green", metrics=[])
    assert (usage.forward - before, found.scores, len(found.verdict)) == (1, (), 0)
    assert "not scored" in str(found.verdict)


@pytest.mark.filterwarnings("ignore:.*all scores are zero")
def test_an_example_keeps_its_target_and_a_readout_that_it_names(llama, bert):
    def readout(*given, **options):
        return ma.explain(*given, metrics=[], **options).attribution.example.readout

    assert readout(llama, llama.example(PROMPT)) == "log_odds"
    assert readout(llama, tiny.example(llama, readout="logit")) == "logit"
    assert readout(llama, tiny.example(llama, readout="logit"), readout="log_prob") == "log_prob"
    assert ma.explain(llama, tiny.example(llama), metrics=[]).attribution.example.output[-1] == "."
    assert ma.explain(bert, PROMPT, metrics=[]).attribution.example.is_classification


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (["a cat", "a dog"], {}, "one prompt"),
        (PROMPT, {"metrics": ma.Deletion()}, "is a list"),
        (PROMPT, {"metrics": [ma.Deletion]}, "is a list"),
        (PROMPT, {"method": ma.GradELLM}, "not a method"),
    ],
)
def test_bad_arguments_are_refused(llama, prompt, options, message):
    with pytest.raises(ma.MechattrError, match=message):
        ma.explain(llama, prompt, **options)


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_the_verdict_tells_the_planted_cause_from_the_rest(family):
    model, example, cause = planted.case(family)

    def outcome(method):
        metrics = [dataclasses.replace(ma.PiSoftNS.small(), draws=16)]
        return ma.explain(model, example, method=method, metrics=metrics).verdict[0].outcome

    def all_but_the_cause(model, example):
        return ma.Attribution(example, (1 - at(cause)(model, example).scores) * example.visible)

    assert outcome(at(cause)) == "better"
    assert outcome(all_but_the_cause) == "worse"
    assert outcome(ma.Uniform()) == "undecided"


def test_a_contrast_is_what_gets_judged(llama):
    found = ma.explain(llama, PROMPT, " green", foil=" cat", metrics=[ma.Deletion()])
    assert float(found.scores[0].curve[0]) == pytest.approx(
        float(llama.score(found.attribution.example)), abs=1e-4
    )


def test_every_kind_of_metric_has_its_place_in_the_verdict(llama):
    metrics = [ma.Deletion(), ma.TopKDrop(k=1, pool=False), ma.Cost(runs=1), lambda m, a: 1.0]
    found = ma.explain(llama, PROMPT, " is green", metrics=metrics)
    assert [list(finding.gains) for finding in found.verdict] == [["Deletion"]] * 2 + [["TopKDrop"]]
    assert str(found.verdict[-1]).startswith("The whole output: ")
    shuffles = [ma.Deletion()(llama, found.attribution.shuffled(seed)) for seed in range(5)]
    gains = [one.steps[1] - found.scores[0].steps[1] for one in shuffles]
    test = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
    assert found.verdict[1].gains["Deletion"][1:] == pytest.approx((test.low, test.high))


@pytest.mark.parametrize(
    ("gains", "outcome", "words"),
    [
        ([[1, 1.1, 0.9], [0, 1, -1]], "better", "beats its shuffled control (gain in a +1.000 ["),
        ([[-1, -1.1, -0.9], [0, 1, -1]], "worse", "is worse than"),
        ([[0, 1, -1], [2, 0, -1]], "undecided", "cannot tell"),
        ([[1, 1.1, 0.9], [-1, -1.1, -0.9]], "undecided", "the metrics disagree"),
        ([[1], [1]], "undecided", "from one draw"),
    ],
)
def test_the_sentence_follows_the_intervals(llama, gains, outcome, words):
    def score(name, draws):
        value = sum(draws) / len(draws)
        return Score(metric=name, method="", value=value, steps={0: value}, draws={0: draws})

    scores = [score(name, draws) for name, draws in zip("ab", gains, strict=True)]
    controls = [score(name, [0.0] * len(gains[0])) for name in "ab"]
    attribution = ma.Uniform()(llama, llama.example(PROMPT, " is"))
    (finding,) = judge(attribution, scores, controls, None)
    assert (finding.outcome, words in str(finding)) == (outcome, True)
    assert math.isnan(finding.likeness)


def test_a_shared_logit_is_caught_and_the_default_is_not():
    """As in GPT-2, all logits share a large part, which softmax ignores."""
    weights = tiny.plain("llama")
    weights.lm_head.weight.data += 30 * weights.lm_head.weight.data[9]
    model = tiny.wrap(weights, "llama")
    with pytest.warns(ma.MechattrWarning, match="does not explain those targets"):
        found = ma.explain(model, PROMPT, " is", method=ma.InputXGradient(), readout="logit")
    assert found.verdict[0].specific is False
    assert "Do not trust it" in str(found.verdict)
    assert ma.explain(model, PROMPT, " is", method=ma.InputXGradient()).verdict[0].specific
    for blind in (ma.Attention(), ma.Saliency(readout="logit")):
        (finding,) = ma.explain(model, PROMPT, " is", method=blind).verdict
        assert (finding.specific, "By construction" in str(finding)) == (None, True)


def test_a_target_stays_text_on_the_page(llama):
    page = ma.explain(llama, PROMPT, "<", metrics=[ma.SoftNS(draws=2)]).view().to_html()
    assert "<li>&#34;&lt;&#34;: " in page
