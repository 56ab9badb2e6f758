"""ARC-JSD against scipy, AT2 against planted weights, and the parts of an answer that are cited."""

import pytest
import torch
from scipy.spatial.distance import jensenshannon
from torch.testing import assert_close

import mechattr as ma
from mechattr.methods import at2
from tests import tiny

SENTENCES = ["The sky is blue .", " Snow is cold .", " a dull film !"]
PROMPT = "".join(SENTENCES)


def test_arc_jsd_is_the_divergence_without_each_sentence(gpt2):
    def predictions(prompt):
        example = gpt2.example(prompt, " cat dog")
        logits = tiny.pair("gpt2")[0](example.tokens[None]).logits[0, example.read_positions]
        return logits.detach().double().softmax(-1).numpy()

    found = ma.ARCJSD()(gpt2, gpt2.example(PROMPT, " cat dog")).scores
    for column, sentence in enumerate(SENTENCES):
        distance = jensenshannon(
            predictions(PROMPT), predictions(PROMPT.replace(sentence, "")), axis=1
        )
        assert found[:, column].tolist() == pytest.approx(distance**2, abs=1e-5)


def test_at2_is_the_weighted_sum_of_the_heads_attention(llama):
    example, weights = llama.example(PROMPT, " cat dog"), torch.arange(12.0).view(3, 4) - 4
    patterns = llama.read(example, "pattern")[:, example.read_positions]
    method = ma.AT2(weights=weights.tolist())
    assert_close(method(llama, example).scores, torch.einsum("lh,lthk->tk", weights, patterns))
    assert method.digest != ma.AT2(weights=(weights + 1).tolist()).digest
    with pytest.raises(ma.MechattrError, match="Fit them on this model"):
        ma.AT2(weights=[[1.0]])(llama, example)


def test_at2_finds_the_head_whose_attention_is_the_effect(llama, monkeypatch):
    def planted(model, example, units, playing, baseline):
        paid = model.read(example, ma.Site("pattern", 1, 2))[0, example.read_positions, 0]
        by_unit = torch.zeros(len(paid), len(units)).index_add(1, units.owners, paid)[:, playing]
        return lambda masks: masks.double() @ by_unit.double().T - 30

    monkeypatch.setattr(at2, "likelihood", planted)
    words = " one two three four five six cat dog sky blue grass green".split(" ")
    prompts = (" ".join(words[shift:] + words[:shift]).strip() for shift in range(8))
    fitted = ma.AT2(units=None).fit(llama, [llama.example(one, " Yes") for one in prompts])
    weights = torch.tensor(fitted.weights)
    assert weights.abs().sum() == pytest.approx(1)
    assert weights[1, 2] > 0.9


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_rows_are_sought_in_the_answer(llama):
    example, method = llama.example(PROMPT, " The sky is cold"), ma.ContextCite(ablations=8)
    refitted = method.refit(method(llama, example), {"claim": "cold"})
    pooled = ma.Saliency()(llama, example).by(ma.sentences, rows={"claim": "cold"})
    assert refitted.target_labels == pooled.target_labels == ["The sky is", "claim"]
    with pytest.raises(ma.MechattrError, match="0 times in the output"):
        method.refit(refitted, {"claim": "film"})


def test_sentences_roll_up_into_documents_that_blank_lines_part(llama):
    spans = {"one": "The sky is blue . A cat .", "two": "Snow is cold ."}
    example = llama.example("\n\n".join([*spans.values(), "Hi"]), " Yes", spans=spans)
    by_sentence = ma.Occlusion(units=ma.sentences)(llama, example)
    rolled = by_sentence.by(["one", "two"])
    assert rolled.labels[1:4] == ["one", "two", "Hi"]
    scores = by_sentence.scores[0]
    assert_close(rolled.scores[0, 1:4], torch.stack([scores[1] + scores[2], *scores[3:5]]))


def test_a_phrase_has_its_own_drop_and_its_own_ranking(gpt2):
    example = gpt2.example(PROMPT, " The cat is green")
    scores = torch.zeros(4, len(example.tokens))
    scores[0, 1], scores[1, example.locate("Snow")[0]] = 5, 1
    score = ma.TopKDrop(k=1, of="cat")(gpt2, ma.Attribution(example, scores))
    without = gpt2.example(PROMPT.replace(SENTENCES[1], ""), example.output)
    drops = gpt2.log_probs(example) - gpt2.log_probs(without)
    assert score.value == pytest.approx(float(drops[1]), abs=1e-4)


def test_a_methods_units_may_be_positions(gpt2):
    found = ma.Occlusion(units={"two": range(1, 3)})(gpt2, gpt2.example(PROMPT, " cat"))
    assert found.columns.runs[found.labels.index("two")] == (1, 3)
