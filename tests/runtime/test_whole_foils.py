"""An answer and its foil are each read after their own tokens."""

import dataclasses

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
    close(llama.score(contrast), llama.log_probs(own)[:2].sum() - llama.score(rival))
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


def test_a_stored_example_keeps_its_pairing(llama, tmp_path):
    whole, own, _ = three(llama)
    paired = dataclasses.replace(whole, whole_foil=())
    log_p = llama.logits(own).log_softmax(-1)[own.read_positions]
    expected = llama.score(own) - log_p[range(3), list(whole.foils)].sum()
    for example, score in [(paired, expected), (whole, llama.score(whole))]:
        ma.Uniform()(llama, example).save(tmp_path / "a.json")
        close(llama.score(ma.Attribution.load(tmp_path / "a.json").example), score)
