"""Candidate answers and BALOR's patched contrast, against loops on plain `transformers`."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.lenses.reader import paths
from tests import tiny
from tests.lenses.helpers import PROMPT, ids, plain_logits, state

SOURCE, BARE = "The blue grass", "The grass"
ANSWERS = ["blue", "zebra", "zebra crossing", "green"]
DECODERS = [
    None,
    ma.BALOR(1.5),
    ma.BALOR(1.5, "divided"),
    ma.BALOR(1.5, contrast="patched"),
    ma.BALOR(1.5, "divided", contrast="patched"),
]


def slow_steps(family, layer, end, decode, choose, steps):
    """The chosen ids, and the sum of their log-probabilities."""
    weights, model = tiny.pair(family)
    decode = decode or ma.BALOR(0)
    own = ids(model, PROMPT.format(x="x"))
    slot, start, alpha, total = len(own) - 2, len(own), decode.alpha, 0.0
    plain, bare = ids(model, PROMPT.format(x="grass")), ()
    if decode.contrast == "patched":
        plain, bare = list(own), (end, slot, state(model, layer, BARE))
    for step in range(steps):
        patched = plain_logits(weights, own, end, slot, state(model, layer, SOURCE))
        prior = plain_logits(weights, plain, *bare)
        log_probs = ((1 + alpha) * patched - alpha * prior).log_softmax(dim=0)
        own.append(choose(step, log_probs))
        total += float(log_probs[own[-1]])
        plain.append(own[-1] if decode.mode == "shared" else int(prior.argmax()))
        alpha *= plain[-1] != 2
    return tuple(own[start:]), total


def read(model, decode, **settings):
    plain = BARE if decode and decode.contrast == "patched" else None
    return ma.patchscope_sweep(
        model, SOURCE, "grass", PROMPT, decode=decode, plain=plain, **settings
    )


@pytest.mark.parametrize("decode", DECODERS, ids=str)
def test_whole_answers_are_scored_as_by_the_loop(decoder, decode):
    model = tiny.model(decoder)
    text = PROMPT.format(x="x")
    examples = {a: model.example(text, f" {a}", readout="log_prob") for a in ANSWERS}
    assert len({len(example.targets) for example in examples.values()}) > 2
    sweep = read(model, decode, layers=[1, 2], into_layers=[0], max_tokens=1, answers=ANSWERS)
    for pair, reading in sweep.cells.items():
        for answer, example in examples.items():
            forced = example.targets
            _, total = slow_steps(decoder, *pair, decode, lambda i, _, t=forced: t[i], len(forced))
            assert reading.log_probs[answer] == pytest.approx(total, abs=2e-3)
    unpatched = model.score(list(examples.values())).tolist()
    assert list(reading.unpatched_log_probs.values()) == pytest.approx(unpatched, abs=1e-3)


@pytest.mark.parametrize("decode", DECODERS[3:], ids=str)
def test_the_patched_contrast_decodes_as_the_loop_does(decoder, decode):
    for pair, reading in read(tiny.model(decoder), decode, max_tokens=4).cells.items():
        steps = len(reading.tokens)
        expected, _ = slow_steps(decoder, *pair, decode, lambda _, z: int(z.argmax()), steps)
        assert reading.tokens == expected


def test_a_patched_contrast_with_the_same_source_does_not_push(llama):
    def logits(**settings):
        return ma.patchscope(llama, SOURCE, None, PROMPT, layer=1, max_tokens=1, **settings).logits

    same = logits(decode=ma.BALOR(4, contrast="patched"), plain=SOURCE)
    assert_close(same, logits(), atol=1e-3, rtol=0)
    assert not same.allclose(logits(decode=ma.BALOR(4)), atol=0.1)


def test_answers_are_shares_that_reach_the_frame_and_the_page(llama):
    sweep = read(llama, None, max_tokens=1, answers=["blue", " green"])
    one = sweep[1, 0]
    blue, green = map(math.exp, one.log_probs.values())
    total = blue + green
    assert one.answers == pytest.approx({"blue": blue / total, " green": green / total})
    line = sweep.frame().set_index(["layer", "into_layer"]).loc[1, 0]
    assert [line["p(blue)"], line["p(green)"]] == list(one.answers.values())
    assert f">{one.answers['blue']:.2f}</td>" in ma.viz.readings(sweep).to_html()
    assert list(read(llama, None, max_tokens=1).frame())[-1] == "unpatched"


def test_an_answer_that_follows_a_line_break_gets_no_space(llama):
    reading = ma.patchscope(llama, SOURCE, None, "The {x} is\n", layer=0, answers=ANSWERS)
    expected = llama.score([llama.example("The x is\n", "blue", readout="log_prob")])
    assert reading.unpatched_log_probs["blue"] == pytest.approx(float(expected), abs=1e-3)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4).map(tuple), min_size=1))
def test_the_fed_paths_cover_every_answer_and_none_is_spare(answers):
    def covered(fed):
        return all(any(path[: len(a) - 1] == a[:-1] for path in fed) for a in answers)

    fed = paths(answers)
    assert covered(fed)
    assert not any(covered(fed[:i] + fed[i + 1 :]) for i in range(len(fed)))


def test_bad_answers_and_contrasts_say_why(llama, gpt2):
    patched = ma.BALOR(contrast="patched")

    def attempt(source=SOURCE, word="grass", model=llama, **settings):
        return ma.patchscope(model, source, word, PROMPT, layer=0, **settings)

    for settings, message in [
        ({"answers": "blue"}, "two or more"),
        ({"answers": ["blue", ""]}, "two or more"),
        ({"answers": ["blue", " blue"]}, "given twice"),
        ({"answers": ANSWERS, "decode": ma.BALOR(plausible=0.1)}, "rule out every answer"),
        ({"decode": patched}, "without its context"),
        ({"decode": patched, "plain": BARE, "word": None, "position": 2}, "not by position"),
        ({"decode": patched, "plain": "The sky"}, "not in the text"),
        ({"decode": patched, "plain": [9], "word": None, "model": gpt2}, "first position"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt(**settings)
    assert attempt(torch.ones(tiny.WIDTH), decode=patched, plain=BARE).tokens
