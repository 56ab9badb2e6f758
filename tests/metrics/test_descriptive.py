"""Stability, token classes, rationales and cost."""

import dataclasses
import math

import pytest
import torch

import mechattr as ma
from mechattr.metrics import of_methods
from tests import tiny


@dataclasses.dataclass(frozen=True)
class Alternating:
    """Ranks the tokens by position, one way for even seeds and the other way for odd."""

    seed: int = 0

    def __call__(self, model, example):
        return ma.Attribution(
            example, (-1) ** self.seed * example.visible.cumsum(1) * example.visible
        )


def by_token_id(model, example):
    return ma.Attribution(example, example.tokens * example.visible)


def test_reversed_rankings_give_minus_one_and_repeats_give_one(bert):
    example = bert.example("one two three four five")
    score = ma.SeedStability(runs=2)(bert, Alternating(), example)
    assert (score.value, score.details["jaccard"]) == (pytest.approx(-1), 0)
    assert ma.SeedStability(runs=3)(bert, Alternating(), example).value == pytest.approx(-1 / 3)
    same = ma.SeedStability()(bert, ma.Rollout(), example)
    assert (same.value, same.details["jaccard"]) == (pytest.approx(1), 1)
    assert "by construction" in same.flags[0]


def test_too_few_words_are_counted_as_undefined(bert):
    with pytest.warns(ma.MechattrWarning, match="under three words"):
        score = ma.SeedStability(runs=3)(bert, ma.Random(), bert.example("dull film"))
    assert math.isnan(score.value)
    assert score.undefined == 3


def test_baseline_stability_varies_the_baseline(bert):
    example = tiny.example(bert)
    assert ma.BaselineStability(baselines=("pad", 0))(
        bert, ma.Occlusion(), example
    ).value == pytest.approx(1)
    varied = ma.BaselineStability()(bert, ma.Occlusion(), example)
    assert varied.value < 0.999
    assert varied.details["comparisons"] == 3
    with pytest.raises(ma.MechattrError, match="Saliency has no `baseline`"):
        ma.BaselineStability()(bert, ma.Saliency(), example)
    with pytest.raises(ma.MechattrError, match="judges a method"):
        ma.BaselineStability()(bert, ma.Saliency()(bert, example))


@pytest.mark.parametrize(
    "prompt", ["a good dull film", [{"role": "user", "content": "a good dull film"}]]
)
def test_similar_inputs_are_compared_on_their_shared_words(llama, prompt):
    steady = llama.under(ma.ablate(ma.Site("resid_post", layers=-1)))
    example, seen = llama.example(prompt, " is"), []

    def method(model, other):
        seen.append(other)
        return by_token_id(model, other)

    edits = (lambda text: text + " cat", lambda text: text.replace("good", "hot dog"), str.lower)
    score = ma.InputStability(edits=edits)(steady, method, example)
    assert (score.value, score.details["kept"]) == (pytest.approx(1), 2)
    assert seen[2].text == example.text.replace("good", "hot dog")
    assert int(seen[2].special.sum()) == int(example.special.sum())


def test_an_edit_that_changes_the_prediction_is_dropped(bert):
    with pytest.warns(ma.MechattrWarning, match="no edit"):
        score = ma.InputStability(tolerance=1e-9)(
            bert, by_token_id, bert.example("a good dull film")
        )
    assert score.details["kept"] == 0


def test_rewordings():
    assert [edit("a dull film . ") for edit in of_methods.REWORDINGS] == [
        "a dull film ",
        "Note: a dull film . ",
        "a dull movie . ",
    ]
    assert (
        of_methods.toggle_full_stop("filmy") == of_methods.swap_neutral_word("filmy.") == "filmy."
    )


def test_token_classes(bert):
    example = bert.example("the film is not dull !")  # "not" is three pieces.
    assert len(example.tokens) == 10
    for attribution in (ma.Uniform()(bert, example), ma.Uniform()(bert, example).by(ma.words)):
        details = ma.TokenClassMass()(bert, attribution).details
        assert details["share"] == pytest.approx(
            {"special": 0.2, "punctuation": 0.1, "stop": 0.2, "content": 0.5}
        )
        assert list(details["enrichment"].values()) == pytest.approx([1] * 4)
    score = ma.TokenClassMass()(bert, ma.Attribution(example, [[6, 1, -3] + [0] * 7]))
    assert score.value == pytest.approx(0.3)
    assert score.details["without_special"]["enrichment"]["content"] == pytest.approx(
        0.75 / (5 / 8)
    )


def test_agreement_with_a_rationale(bert):
    example = bert.example("one two three four", gold=["one", (8, 10)])
    attribution = ma.Attribution(example, [[9, 4, 3, 2, -5, 0]])
    assert ma.AUPRC()(bert, attribution).value == pytest.approx((1 + 2 / 3) / 2)
    assert ma.AUPRC(signed="abs")(bert, attribution).value == pytest.approx((1 / 2 + 2 / 4) / 2)
    assert ma.TokenF1()(bert, attribution).value == 0.5
    assert ma.TokenF1(k=3)(bert, attribution).value == 0.8
    with pytest.raises(ma.MechattrError, match="no rationale"):
        ma.AUPRC()(bert, ma.Uniform()(bert, bert.example("one two")))


def test_cost_counts_sequences_and_the_peak_of_live_tensors(llama):
    example = tiny.example(llama)
    details = ma.Cost(runs=1)(llama, ma.Saliency(), example).details
    assert (details["forward"], details["backward"], details["tokens"]) == (
        1,
        3,
        len(example.tokens),
    )

    def wasteful(model, example):
        for _ in range(3):
            torch.zeros(10**6).view(10, -1).add(1)

    assert ma.Cost(runs=1)(llama, wasteful, example).details["peak_bytes"] == 8 * 10**6
