"""The test by counterfactual, against plain `transformers` and on planted causes."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from tests import planted, tiny

PROMPT = " one two three good film cat dog"


def naming(example, *positions):
    scores = torch.zeros(len(example.targets), len(example.tokens))
    scores[:, list(positions)] = 1
    return ma.Attribution(example, scores)


def reason(model, attribution, **settings):
    (found,) = ma.Necessity(**settings)(model, attribution).details["reasons"]
    return found


@torch.no_grad()
def plain_falls(weights, example, filler):
    """For each token of the text, one pass at a time."""

    def log_probs(ids):
        logits = weights(ids[None, : example.n_prompt]).logits[0]
        return (logits if example.is_classification else logits[-1]).double().log_softmax(-1)

    (target,), clean = example.targets, log_probs(example.tokens)
    rivals = [id_ for id_ in clean.argsort(descending=True).tolist() if id_ != target][:20]
    rivals = list(example.foil_ids) or rivals
    falls = {}
    for position in example.user_text.nonzero()[:, 0].tolist():
        changed = log_probs(example.tokens.index_fill(0, torch.tensor(position), filler))
        own = float(clean[target] - changed[target])
        lead = own - float((clean[rivals] - changed[rivals]).mean())
        odds = float(clean[target].exp().logit() - changed[target].exp().logit())
        weighted = lead * lead / own if 0 < lead < own else lead
        falls[position] = weighted if example.has_foil else min(weighted, odds)
    return falls


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
@given(
    words=st.lists(st.sampled_from(PROMPT.split()), min_size=2, max_size=6),
    named=st.integers(0, 5),
    has_foil=st.booleans(),
)
def test_a_single_words_share_is_that_of_plain_transformers(name, words, named, has_foil):
    (weights, model), tokenizer = tiny.pair(name), tiny.tokenizer_of(name)
    example = model.example(" " + " ".join(words))
    if has_foil:
        example = model.example(example, example.targets[0], foil=(example.targets[0] + 1) % 3)
    filler = tokenizer.mask_token_id if name == "bert" else tokenizer.encode(" ")[-1]
    falls = plain_falls(weights, example, filler)
    position = list(falls)[named % len(words)]
    expected = max(falls[position], 0) / max(*falls.values(), 0.4)
    found = ma.Necessity()(model, naming(example, position))
    assert found.value == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("baseline", ["neutral", "delete", "zero"])
@pytest.mark.parametrize("name", ["gpt2", "bert"])
def test_the_planted_cause_is_confirmed_and_every_other_word_refuted(name, baseline):
    model, example, cause = planted.case(name)
    for position in example.user_text.nonzero()[:, 0].tolist():
        expected = "confirmed" if position == cause else "refuted"
        assert reason(model, naming(example, position), baseline=baseline) == expected


def test_a_wrong_top_word_does_not_pass_by_its_company():
    model, example, cause = planted.case("gpt2")
    attribution = naming(example, cause)
    attribution.scores[0, cause + 1] = 1.1
    assert reason(model, attribution) == "refuted"
    assert reason(model, naming(example, cause, cause + 1)) == "confirmed"


def test_equal_or_negative_scores_name_no_word():
    model, example, cause = planted.case("gpt2")
    against = ma.Attribution(example, -naming(example, cause).scores)
    for attribution in (ma.Uniform()(model, example), against):
        assert reason(model, attribution) == "no claim"
        assert ma.Necessity()(model, attribution).value == 0


@pytest.mark.parametrize("second", ["good", "green"])
def test_a_cause_that_is_stated_twice_is_not_refuted(second):
    """The readout is full with one copy."""
    model, once, _ = planted.case("gpt2", synonym="green")
    answer = once.targets[0]
    enough = float(model.score(once.reading("logit")))

    def full(logits):
        return logits[:, answer].clamp(max=0.9 * enough)

    example = model.example(planted.TEXT.replace("six", second), " B", readout=full)
    assert reason(model, naming(example, example.locate((19, 23))[0])) == "stated twice"
    assert reason(model, naming(example, example.locate("cat")[0])) == "nothing matters"


def test_a_copy_saves_a_word_from_being_refuted_beside_another_that_matters():
    model = tiny.wrap(tiny.plain("gpt2"), "gpt2")
    good, cat = (model.embed(word)[0] for word in (" good", " cat"))

    def needs_both(x, hook):
        has = [(x == word).all(dim=-1).cummax(dim=1).values for word in (good, cat)]
        return (has[0] & has[1])[..., None] * 100 * model.embed(" B")[0]

    example = model.example(" one good two cat good six", " B")
    model.hooked.add_hook("hook_embed", needs_both)
    found = [reason(model, naming(example, position)) for position in range(5)]
    assert found == ["refuted", "stated twice", "refuted", "confirmed", "stated twice"]


@pytest.mark.slow
def test_a_long_prompt_is_searched_in_a_fixed_number_of_passes():
    model, _, _ = planted.case("gpt2", context=1024, strength=200)
    usage, passes = model.usage, []
    for length in (100, 300, 1000):
        words = [f" {word}" for word in "one two three four five six".split()] * (length // 6)
        words[cause := length // 3] = " good"
        example = model.example("".join(words), " B")
        before = usage.forward
        (finding,) = ma.explain(model, example, method=lambda m, e: naming(e, 7)).verdict
        passes.append(usage.forward - before)
        assert (finding.outcome, finding.missed.words) == ("worse", ("good",))
        assert reason(model, naming(example, cause)) == "confirmed"
    assert max(passes) <= 90


def test_explanations_of_one_example_share_their_passes(llama):
    example, usage = llama.example(PROMPT), llama.usage
    attributions = [method(llama, example) for method in (ma.Saliency(), ma.Occlusion())] * 3
    before = usage.forward
    alone = [ma.Necessity()(llama, one).value for one in attributions]
    apart = usage.forward - before
    together = [row[0].value for row in ma.evaluate(llama, attributions, [ma.Necessity()])]
    assert together == pytest.approx(alone, abs=1e-4)
    assert usage.forward - before - apart < apart / 3


def test_other_questions_on_one_prompt_do_not_share_them(llama):
    examples = [llama.example(PROMPT, " B", foil=foil) for foil in (None, " A", " cat")]
    attributions = [naming(example, 2) for example in examples]
    attributions.append(ma.Saliency()(llama, examples[0]).by({"start": "one two three"}))
    alone = [ma.Necessity()(llama, one).value for one in attributions]
    together = [row[0].value for row in ma.evaluate(llama, attributions, [ma.Necessity()])]
    assert together == pytest.approx(alone, abs=1e-4)
    assert not any(map(math.isnan, alone))
