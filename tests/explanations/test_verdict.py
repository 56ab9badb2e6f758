"""What the verdict says, and that its evidence can be run again."""

import math

import pytest
import torch

import mechattr as ma
from mechattr.explanations.verdict import percent
from mechattr.support.settings import describe
from tests import contract, planted, tiny

PROMPT = "The skyline is blue, and the grass"
pytestmark = pytest.mark.filterwarnings("ignore:.*much the same scores", "ignore:.*ends in a space")


def naming(word):
    def method(model, example):
        scores = torch.zeros(len(example.targets), len(example.tokens))
        scores[:, slice(*example.locate(word))] = 1
        return ma.Attribution(example, scores * example.visible)

    return method


def finding_on(model, example, word):
    return ma.explain(model, example, method=naming(word)).verdict[0]


@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_cause_is_confirmed_and_a_refuted_explanation_is_told_what_it_missed(name):
    model, example, _ = planted.case(name)
    right, wrong = (finding_on(model, example, word) for word in ("good", "cat"))
    assert (right.outcome, right.evidence.words, right.missed) == ("better", ("good",), None)
    assert right.evidence.after < right.evidence.before / 2
    assert right.evidence.answer != example.output
    assert 'rests on "good".\nConfirmed: without that word it falls to' in str(right)
    assert (wrong.outcome, wrong.evidence.words, wrong.missed) == (
        "worse",
        ("cat",),
        right.evidence,
    )
    assert "Refuted: without that word it stays at" in str(wrong)
    assert 'It missed "good"' in str(wrong)


def test_it_follows_the_users_edits():
    """With the copying heads gone, nothing is left of the cause."""
    model, example, _ = planted.case("gpt2")
    finding = finding_on(model.under(ma.ablate(ma.Site("z", 0))), example, "good")
    assert (finding.outcome, "hardly depends on the prompt" in str(finding)) == ("undecided", True)


@pytest.mark.parametrize("word", ["The", "skyline", "blue", "grass"])
def test_the_evidence_is_what_the_changed_prompt_gives(family, word):
    model = tiny.model(family)
    example = model.example(PROMPT)
    evidence = finding_on(model, example, word).evidence
    assert evidence.words == (word,)
    assert evidence.prompt.replace("[MASK]", "").replace("<mask>", "").replace(" ", "") == (
        PROMPT.replace(word, "").replace(" ", "")
    )
    again = model.example(evidence.prompt, example.targets[0])
    assert float(model.log_probs(example).exp()) == pytest.approx(evidence.before, rel=1e-3)
    assert float(model.log_probs(again).exp()) == pytest.approx(evidence.after, rel=1e-3)
    top = model.example(evidence.prompt)
    assert (top.output or top.labels[-1]) == evidence.answer


@pytest.mark.parametrize(
    ("target", "foil"),
    [
        (" green", " blue"),
        (" green film", " a good movie"),
        (ma.any_of([" green", " blue"]), None),
        (ma.any_of([" green", " blue"]), ma.any_of([" cat", " dog"])),
    ],
)
@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
def test_a_foil_or_a_set_is_one_question_with_evidence_for_each_side(name, target, foil):
    model = tiny.model(name)
    chat = [{"role": "user", "content": PROMPT}]
    (finding,) = ma.explain(model, chat, target, foil=foil, method=naming("blue,")).verdict
    evidence = finding.evidence

    def probability(prompt, answer):
        return float(model.log_probs(model.example(prompt, answer)).sum().exp())

    for prompt, found in (
        (chat, (evidence.before, evidence.foil_before)),
        (evidence.prompt, (evidence.after, evidence.foil_after)),
    ):
        assert found[0] == pytest.approx(probability(prompt, target), rel=1e-2)
        assert found[1] == (foil and pytest.approx(probability(prompt, foil), rel=1e-2))
    if isinstance(foil, str):
        assert finding.rivals == (foil,)
        assert f'over "{foil.strip()}"' in str(finding)


@pytest.mark.filterwarnings("ignore:The text holds")
def test_a_pairs_evidence_is_a_pair_again(bert):
    example = bert.example("a dull film", pair="good food")
    evidence = finding_on(bert, example, "good").evidence
    again = bert.example(evidence.prompt, example.targets[0])
    assert again.segments == example.segments
    assert float(bert.log_probs(again).exp()) == pytest.approx(evidence.after, rel=1e-3)


def test_positions_stay_where_edits_and_hooks_expect_them():
    model = tiny.wrap(tiny.plain("gpt2"), "gpt2")
    example = model.example(PROMPT, " green")
    view = model.under(ma.steer(ma.Site("resid_pre", 1, positions=[8]), torch.ones(tiny.WIDTH)))

    def scale(x, hook):
        x[:, 7] *= 3

    model.hooked.add_hook("blocks.1.hook_resid_pre", scale)
    for word in ("skyline", "blue"):
        evidence = finding_on(view, example, word).evidence
        again = view.example(evidence.prompt, " green")
        assert len(again.tokens) == len(example.tokens)
        assert float(view.log_probs(again).exp()) == pytest.approx(evidence.after, rel=1e-3)


def test_an_answer_is_told_by_words_and_may_rest_on_its_own(llama):
    verdict = ma.explain(
        llama, "The sky is", " greenish skyline.", method=naming("greenish")
    ).verdict
    assert [finding.target for finding in verdict] == [" greenish", " skyline", "."]
    assert verdict[0].reason in ("no claim", "needs no prompt")
    evidence = verdict[1].evidence
    assert evidence.words == ("greenish",)
    for prompt, found in (
        ("The sky is greenish", evidence.before),
        (evidence.prompt, evidence.after),
    ):
        expected = llama.log_probs(llama.example(prompt, " skyline")).double().sum().exp()
        assert found == pytest.approx(float(expected), rel=1e-2)


def test_the_rivals_are_the_next_likeliest_answers(llama, bert):
    example = llama.example(PROMPT)
    order = llama.logits(PROMPT)[-1].argsort(descending=True).tolist()
    expected = [llama.example(PROMPT, id_).labels[-1] for id_ in order[1:4]]
    assert list(finding_on(llama, example, "blue").rivals[:3]) == expected
    example = bert.example(PROMPT)
    classes = {example.output, *finding_on(bert, example, "blue").rivals}
    assert classes == {"negative", "neutral", "positive"}


def test_a_method_that_is_the_test_is_said_to_be():
    model, example, _ = planted.case("gpt2")
    assert "by construction" in str(ma.explain(model, example, method=ma.Occlusion()).verdict)
    assert "by construction" not in str(ma.explain(model, example, method=naming("good")).verdict)


def test_a_readout_with_units_of_its_own_is_its_own_evidence():
    model, example, _ = planted.case("gpt2")
    logit = example.reading(lambda logits: logits[:, example.targets[0]])
    for asked in (logit, example.reading("kl")):
        finding = finding_on(model, asked, "good")
        assert (finding.outcome, finding.evidence.answer, finding.rivals) == ("better", None, ())
        assert finding.evidence.before == pytest.approx(float(model.score(asked)), abs=1e-4)
        assert finding_on(model, asked, "cat").outcome == "worse"


def test_a_probability_never_rounds_to_certainty():
    shown = [percent(p) for p in (0.064, 0.004, 0.00056, 0.0098, 0.9996, 0.5, 1.0, 0.0)]
    assert shown == ["6%", "0.4%", "0.06%", "1%", "99.96%", "50%", "over 99.999%", "under 0.001%"]


@pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
@pytest.mark.parametrize("method", contract.METHODS, ids=describe)
def test_every_method_reads_against_rivals_and_gets_a_verdict(llama, method):
    example = tiny.example(llama, readout="rivals")
    metrics = [ma.Specificity(answers=1)]
    verdict = ma.explain(llama, example, method=method, metrics=metrics).verdict
    assert "".join(finding.target for finding in verdict) == " is green ."
    whole = math.prod(finding.evidence.before for finding in verdict)
    assert math.log(whole) == pytest.approx(float(llama.log_probs(example).sum()), abs=1e-3)
