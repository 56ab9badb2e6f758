"""The two variants of Grad-ELLM that are defaults: joined with relevance, and on sentences."""

import dataclasses

import pytest
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*(all scores are zero|no credit goes through)")


def test_grad_lrp_mixes_its_parts_as_shares_of_the_text(family):
    model = tiny.model(family)
    example = tiny.example(model, readout="log_odds")
    late, early = (
        m(model, example).scores for m in (ma.GradELLM.recommended(), ma.AttnLRP(norm=True))
    )
    late, early = (
        (x / x[:, ~example.special].sum(1, keepdim=True)).nan_to_num(0, 0, 0) for x in (late, early)
    )
    found = ma.GradLRP()(model, example)
    assert_close(found.scores, 0.67 * late + 0.33 * early)
    assert found.method == "GradLRP"


@pytest.mark.parametrize("memory", [None, 1], ids=["whole", "checkpointed"])
def test_a_short_text_takes_one_forward_pass_and_a_long_one_gives_the_same(decoder, memory):
    short, long = (ma.Model(tiny.model(decoder).hooked, memory=memory) for _ in range(2))
    long.long_from = 1
    one, other = (ma.GradLRP()(model, tiny.example(short)) for model in (short, long))
    assert_close(one.scores, other.scores, atol=1e-4, rtol=1e-4)
    assert (one.checks["forward"], other.checks["forward"]) == (1, 2)


def test_on_sentences_the_relu_is_of_each_sentences_sum(llama):
    example = llama.example("The sky is blue. A cat. A dull film.", " Yes. It is good.")
    method = ma.GradELLM(layers=1, clip_by=ma.sentences)
    found, by_token = method(llama, example), dataclasses.replace(method, clip_by=None)
    # The flow is linear in the gradient, so the opposite readout has the part that was clipped.
    (target,), signed = example.targets[:1], 0
    for sign in (1, -1):
        asked = example.reading(lambda logits, sign=sign: sign * logits[:, target])
        signed = signed + sign * by_token(llama, asked).by(ma.sentences, rows=False).scores
    asked = example.reading(lambda logits: logits[:, target])
    assert (signed < 0).any()
    assert_close(method(llama, asked).scores, signed.relu(), atol=1e-4, rtol=1e-4)
    assert_close(method.by_layer(llama, example).scores.sum(), found.scores.sum())


def test_a_graph_takes_one_pass_unless_grad_ellm_cannot_serve(llama):
    example = llama.example("The sky is blue. A cat. A dull film.", " Yes. It is good.")
    graph = ma.cage(llama, example)
    assert graph.method.startswith("GradELLM")
    assert graph.base.checks["backward"] == 1
    assert ma.cage(llama, example.reading("kl")).method == "Perturbation"
