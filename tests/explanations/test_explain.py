"""`ma.explain`: its defaults, its controls and its verdict."""

import html

import pytest
import scipy.stats
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

PROMPT = "The sky is blue and the grass"


def test_it_is_the_recommended_method_on_the_log_odds(llama, tmp_path):
    found = ma.explain(llama, PROMPT, max_tokens=2)
    expected = ma.GradLRP()(llama, llama.generate(PROMPT, 2))
    assert_close(found.attribution.scores, expected.scores)
    values = [ma.Necessity()(llama, expected).value]
    assert [score.value for score in found.scores[:-1]] == pytest.approx(values)
    assert "".join(finding.target for finding in found.verdict) == expected.example.output
    assert found.frame()["outcome"].tolist() == [finding.outcome for finding in found.verdict]
    found.write_html(tmp_path / "a.html")
    page = html.unescape((tmp_path / "a.html").read_text(encoding="utf-8"))
    assert all(line in page for line in repr(found).splitlines())
    deeper = ma.explain(llama, PROMPT, max_tokens=1, method=ma.GradLRP(depth=0.5))
    assert deeper.view().to_html().count("depth 0.5") == repr(deeper).count("depth 0.5") == 1
    assert "depth=" not in deeper.view().to_html() + repr(deeper)
    assert "<iframe" in found._repr_html_()


def test_no_metrics_means_one_pass_and_no_verdict(llama):
    usage = llama.usage
    before = usage.forward
    found = ma.explain(llama, PROMPT, " is green", method=ma.GradELLM(), metrics=[])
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


def test_a_contrast_is_what_gets_judged(llama):
    found = ma.explain(llama, PROMPT, " green", foil=" cat", metrics=[ma.Deletion()])
    assert float(found.scores[0].curve[0]) == pytest.approx(
        float(llama.score(found.attribution.example)), abs=1e-4
    )


def test_every_kind_of_metric_has_its_place_in_the_verdict(llama):
    metrics = [ma.Deletion(), ma.TopKDrop(k=1, pool=False), ma.Cost(runs=1), lambda m, a: 1.0]
    found = ma.explain(llama, PROMPT, " is green", metrics=metrics)
    assert [list(finding.gains) for finding in found.verdict] == [["Deletion", "TopKDrop"]] * 2
    assert "Gain over shuffled scores, with 95% intervals: Deletion " in str(found.verdict[0])
    plain = ma.explain(llama, PROMPT, " is green").verdict
    assert [one.evidence for one in found.verdict] == [one.evidence for one in plain]
    shuffles = [ma.Deletion()(llama, found.attribution.shuffled(seed)) for seed in range(5)]
    gains = [one.steps[1] - found.scores[0].steps[1] for one in shuffles]
    test = scipy.stats.ttest_1samp(gains, 0).confidence_interval()
    assert found.verdict[1].gains["Deletion"][1:] == pytest.approx((test.low, test.high), abs=1e-8)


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
        verdict = ma.explain(model, PROMPT, " is", method=blind).verdict
        assert (verdict[0].specific, "By construction" in str(verdict)) == (None, True)


def test_a_target_stays_text_on_the_page(llama):
    page = ma.explain(llama, PROMPT, "<", metrics=[ma.SoftNS(draws=2)]).view().to_html()
    assert "&#34;&lt;&#34; (" in page
