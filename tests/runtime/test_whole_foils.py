"""An answer and its foil are each read after their own tokens."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.support.settings import describe
from tests import tiny

PROMPT, TARGET, FOIL = "The sky is blue and the grass", " is green .", " one two three"


def three(model, target=TARGET, foil=FOIL):
    """The contrast, and each answer on its own."""
    options = {"readout": "log_prob", "counterfactual": PROMPT.replace("sky", "cat")}
    own = [model.example(PROMPT, answer, **options) for answer in (target, foil)]
    return model.example(PROMPT, target, foil=foil, **options), *own


def close(ours, theirs):
    assert_close(ours, theirs, atol=3e-4, rtol=1e-3)


def test_the_score_is_the_difference_of_two_plain_sequences(decoder):
    weights, model = tiny.pair(decoder)
    contrast, *answers = three(model)
    own, rival = (
        weights(e.tokens[None]).logits[0].log_softmax(-1)[e.read_positions, list(e.targets)].sum()
        for e in answers
    )
    close(model.score(contrast), own - rival)


def test_targets_past_the_foils_end_have_no_contrast(llama):
    contrast, own, rival = three(llama, foil=" one two")
    close(llama.score(contrast), llama.score(own) - llama.score(rival))
    close(ma.InputXGradient()(llama, contrast).scores[2], ma.InputXGradient()(llama, own).scores[2])


@pytest.mark.filterwarnings("ignore:.*completeness gap")
@pytest.mark.parametrize(
    "method",
    [ma.InputXGradient(), ma.AttnLRP(), ma.Occlusion(), ma.Occlusion(baseline="delete")],
    ids=describe,
)
def test_a_linear_method_gives_the_prompt_the_difference_of_its_two_explanations(llama, method):
    examples = three(llama)
    contrast, own, rival = (one.scores for one in ma.attribute(llama, method, examples))
    n = examples[0].n_prompt
    close(contrast[:, :n], own[:, :n] - rival[:, :n])
    close(contrast[:, n:], own[:, n:])


@pytest.mark.parametrize("method", [ma.IntegratedGradients(steps=300), ma.DeepLIFT()], ids=describe)
def test_the_scores_still_add_up(llama, method):
    assert method(llama, three(llama)[0]).checks["relative_gap"] < 0.01


def test_grad_ellm_subtracts_the_foils_flow_before_its_relu(llama):
    contrast, own, rival = three(llama)
    method, n = ma.GradELLM(layers=1), contrast.n_prompt

    def flow(example):
        """ReLU(x) - ReLU(-x) is x."""
        opposite = example.reading(lambda logits: -example.read(logits))
        return method(llama, example).scores - method(llama, opposite).scores

    close(method(llama, contrast).scores[:, :n], (flow(own) - flow(rival))[:, :n].relu())


@pytest.mark.parametrize("patching", [ma.activation_patching, ma.attribution_patching])
def test_patching_follows_both_sequences(llama, patching):
    contrast, own, rival = (patching(llama, example, "z").scores for example in three(llama))
    close(contrast, own - rival)


@pytest.mark.parametrize("routing", [ma.dynamic, ma.fixed])
def test_metrics_judge_the_same_contrast(llama, routing):
    contrast, own, rival = three(llama)
    attribution = ma.Random()(llama, contrast)
    lead = llama.log_probs(own) - llama.log_probs(rival)
    close(ma.Deletion(follow="readout")(llama, attribution).curve[0].float(), lead.mean())
    score = ma.SoftNC(follow="readout", draws=2, routing=routing)(llama, attribution)
    if routing is ma.dynamic:
        zeroed = llama.under(ma.ablate(ma.Site("embed", positions=range(1, own.n_prompt))))
        moved = zeroed.log_probs(own) - zeroed.log_probs(rival) - lead
        assert score.details["d0"] == pytest.approx(float(moved.abs().mean()), abs=1e-3)
    assert torch.tensor(score.value).isfinite()


UNEQUAL = [(" is", " one two three"), (" is green", " one two three four"), (" is green .", " one")]


@pytest.mark.parametrize(("target", "foil"), [(" is", " cat"), (TARGET, FOIL), *UNEQUAL])
def test_by_default_a_foil_gives_the_log_odds_of_the_whole_answers(decoder, target, foil):
    weights, model = tiny.pair(decoder)

    def log_p(answer):
        example = model.example(PROMPT, answer)
        every = weights(example.tokens[None]).logits[0].log_softmax(-1)
        return every[example.read_positions, list(example.targets)].sum().detach()

    close(model.score(model.example(PROMPT, target, foil=foil)), log_p(target) - log_p(foil))


@pytest.mark.parametrize(("target", "foil"), UNEQUAL)
@pytest.mark.parametrize(
    "method",
    [ma.InputXGradient(), ma.AttnLRP(), ma.Occlusion(), ma.Occlusion(baseline="delete")],
    ids=describe,
)
def test_the_scores_of_unequal_answers_are_the_difference_of_their_own(llama, method, target, foil):
    view, examples = llama.under(ma.ablate(ma.Site("z", 1, 2))), three(llama, target, foil)
    found = ma.attribute(view, method, [*examples, llama.example("a cat", " is", foil=FOIL)])
    contrast, own, rival = (one.scores[:, : examples[0].n_prompt].sum(dim=0) for one in found[:3])
    close(contrast, own - rival)


@pytest.mark.parametrize(("target", "foil"), UNEQUAL)
def test_sweeps_and_metrics_take_unequal_answers(llama, target, foil):
    examples = three(llama, target, foil)
    for score in (
        lambda one: ma.activation_patching(llama, one, "z").scores,
        lambda one: ma.attribution_patching(llama, one, "z").scores,
        lambda one: ma.path_patching(llama, one, "z", "logits").scores,
        lambda one: ma.direct_effects(llama, one).scores,
        lambda one: ma.EAP()(llama, one).scores,
        lambda one: llama.under(ma.Circuit.of(llama).without(["m1->logits"])).score(one),
    ):
        contrast, own, rival = map(score, examples)
        close(contrast, own - rival)
    close(ma.direct_effects(llama, examples[0]).scores.sum(), llama.score(examples[0]))
    attribution = ma.GradELLM.recommended()(llama, examples[0])
    for metric in (ma.Deletion(), ma.SoftNC(draws=1, routing=ma.fixed)):
        assert len(metric(llama, attribution).steps) == len(examples[0].targets)


@pytest.mark.parametrize(("target", "foil"), UNEQUAL)
def test_logits_of_unequal_answers_are_not_compared(llama, target, foil):
    with pytest.raises(ma.MechattrError, match="do not compare. Use readout='log_prob'"):
        llama.score(llama.example(PROMPT, target, foil=foil, readout="logit"))


def test_the_default_readout_follows_the_question_and_a_named_one_stays(llama, bert):
    contrast = llama.example(PROMPT, " is", foil=" cat")
    assert [llama.example(PROMPT).readout, llama.generate(PROMPT).readout] == ["log_odds"] * 2
    assert (contrast.readout, llama.example(contrast, " is").readout) == ("logit", "log_odds")
    assert llama.generate(llama.example(PROMPT), 1, foil=" cat").readout == "logit"
    assert llama.example(PROMPT, foil=" cat", readout="log_odds").readout == "log_odds"
    assert llama.example(llama.example(PROMPT, readout="logit"), " is").readout == "logit"
    assert (bert.example(PROMPT).readout, bert.example(PROMPT, 0, foil=1).readout) == (
        "log_odds",
        "logit",
    )


def test_direct_effects_add_up_to_the_log_odds(decoder):
    model = tiny.model(decoder)
    example = model.example(PROMPT, TARGET)
    close(ma.direct_effects(model, example).scores.sum(), model.score(example))


def test_scores_of_different_questions_are_not_averaged(llama):
    contrast, own, _ = three(llama)
    for sweep in (ma.EAP(), ma.direct_effects, ma.head_game):
        for other in (contrast, own.reading("logit")):
            with pytest.raises(ma.MechattrError, match="cannot be averaged"):
                sweep(llama, [own, other])
