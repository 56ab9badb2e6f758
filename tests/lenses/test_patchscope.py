"""Patchscopes and BALOR, against loops on plain `transformers` with no cache."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.lenses.patchscope import Reading, Readings
from mechattr.lenses.reader import Patch, Reader
from tests import tiny
from tests.lenses.helpers import PROMPT, SOURCE, ids, plain_logits, state


def slow(family, layer, into_layer, alpha=0.0, mode="shared", steps=5, stops=()):
    weights, model = tiny.pair(family)
    own, plain = (ids(model, PROMPT.format(x=word)) for word in ("x", "grass"))
    patch, start = (into_layer, len(own) - 2, state(model, layer)), len(own)
    while len(own) < start + steps and own[-1] not in (2, *stops):
        prior = plain_logits(weights, plain)
        own.append(int(((1 + alpha) * plain_logits(weights, own, *patch) - alpha * prior).argmax()))
        plain.append(own[-1] if mode == "shared" else int(prior.argmax()))
        alpha *= plain[-1] not in (2, *stops)
    return tuple(own[start:])


@pytest.mark.parametrize("decode", [None, ma.BALOR(1.5), ma.BALOR(1.5, "divided")], ids=str)
def test_a_cached_sweep_equals_the_loop_on_plain_transformers(decoder, decode):
    model = tiny.model(decoder)
    settings = {"word": "grass", "prompt": PROMPT, "max_tokens": 5, "decode": decode}
    sweep = ma.patchscope_sweep(model, SOURCE, **settings)
    assert list(sweep.cells) == [(a, b) for a in range(3) for b in range(2)]
    contrast = (decode.alpha, decode.mode) if decode else ()
    assert [one.tokens for one in sweep] == [slow(decoder, *at, *contrast) for at in sweep.cells]
    assert len({one.tokens for one in sweep}) > 1 or decoder != "llama"
    assert sweep.unpatched == model.generate(PROMPT.format(x="x"), 5).output
    with model.hooked.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        uncached = ma.patchscope(model, SOURCE, layer=2, into_layer=0, **settings)
    assert (uncached.text, uncached.unpatched) == (sweep[2, 0].text, sweep.unpatched)
    if not decode:
        own = ids(model, PROMPT.format(x="x"))
        first = plain_logits(tiny.pair(decoder)[0], own, 0, len(own) - 2, state(model, 2))
        assert_close(uncached.logits, first, atol=1e-4, rtol=0)


def test_a_runs_own_state_changes_nothing_even_under_edits(decoder):
    model = tiny.model(decoder).under(ma.steer(ma.Site("resid_post"), torch.ones(tiny.WIDTH)))
    text = PROMPT.format(x="x")
    reading = ma.patchscope(model, text, "x", PROMPT, layer=1, max_tokens=4)
    assert reading.text == reading.unpatched == model.generate(text, 4).output
    assert_close(reading.logits, model.logits(text)[-1], atol=1e-4, rtol=0)


def test_logits_before_the_placeholder_never_change(decoder):
    model = tiny.model(decoder)
    reader = Reader(model, "x next to {x} is", None, 1)
    (slot,), prompt = reader.slots, reader.prompt
    assert slot == prompt.n_prompt - 2
    edits = reader.edits([Patch(0, state(model, 1)[None])])
    patched, clean = model.under(edits).logits(prompt), model.logits(prompt)
    assert_close(patched[:slot], clean[:slot])
    assert not patched[slot + 1].allclose(clean[slot + 1], atol=1e-3)


def test_balor_is_plain_decoding_with_no_push_or_no_difference(decoder):
    model = tiny.model(decoder)

    def read(decode, source=SOURCE, word="grass"):
        return ma.patchscope(model, source, word, PROMPT, layer=0, max_tokens=4, decode=decode)

    assert read(ma.BALOR(0, temperature=1)).tokens == read(ma.Decoding(temperature=1)).tokens
    same = read(ma.BALOR(3), PROMPT.format(x="x"), "x")
    assert same.text == same.unpatched
    prior = model.logits(PROMPT.format(x="grass"))[-1]
    for mode in ("shared", "divided"):
        expected = 3 * read(None).logits - 2 * prior
        assert_close(read(ma.BALOR(2, mode)).logits, expected, atol=1e-3, rtol=0)


def test_in_divided_mode_the_push_ends_with_the_plain_text(llama, monkeypatch):
    stop = llama.example(PROMPT.format(x="grass")).targets[0]
    monkeypatch.setattr(type(llama.processor), "stop_ids", {2, stop})
    decode = ma.BALOR(4, "divided")
    found = ma.patchscope(llama, SOURCE, "grass", PROMPT, layer=0, max_tokens=5, decode=decode)
    assert found.tokens == slow("llama", 0, 0, 4, "divided", stops=[stop])
    assert found.tokens != slow("llama", 0, 0, 4, "divided")


@given(st.floats(-9, 9), st.floats(-9, 9), st.floats(0, 4))
def test_the_log_odds_are_linear_in_alpha(patched, plain, alpha):
    found = ma.BALOR(alpha).combine(torch.tensor([[patched, 0]]), torch.tensor([[plain, 0]]))
    assert float(found[0, 0] - found[0, 1]) == pytest.approx(
        patched + alpha * (patched - plain), abs=1e-4
    )


def test_limits_on_the_choice_come_after_the_contrast():
    patched, plain = torch.tensor([[-1.0, 0, -9]]).half(), torch.tensor([[-3.0, 0, -9]]).half()

    def chosen(decode, count=1):
        rngs = [torch.Generator().manual_seed(seed) for seed in range(count)]
        return decode.choose(decode.combine(patched, plain).expand(count, -1), rngs)

    assert [int(chosen(ma.BALOR(alpha))) for alpha in (0.49, 0.51)] == [1, 0]
    assert int(chosen(ma.BALOR(1, ban=[0]))) == int(chosen(ma.BALOR(1, plausible=0.5))) == 1
    assert not chosen(ma.BALOR(1, temperature=9, top_k=1), 50).any()
    shares = chosen(ma.BALOR(1, temperature=2), 2000).bincount() / 2000
    assert_close(shares, (torch.tensor([1.0, 0, -9]) / 2).softmax(0), atol=0.03, rtol=0)
    with pytest.raises(ma.MechattrError, match="No token is left"):
        chosen(ma.BALOR(1, plausible=0.5, ban=[1]))


def test_samples_do_not_depend_on_the_batch(llama):
    decode = ma.BALOR(1, "divided", temperature=1.5, seed=4)
    one, many = (
        ma.patchscope_sweep(view, SOURCE, "grass", PROMPT, max_tokens=4, decode=decode)
        for view in (ma.Model(llama.hooked, batch_size=1), llama)
    )
    assert [cell.tokens for cell in one] == [cell.tokens for cell in many]


def test_balor_composes_with_edits_in_both_texts(llama):
    edited = llama.under(ma.steer(ma.Site("resid_pre", 2, positions=-1), torch.arange(32) / 9))
    plain, contrasted = (
        ma.patchscope(edited, SOURCE, "grass", PROMPT, layer=0, max_tokens=3, decode=decode).logits
        for decode in (None, ma.BALOR(1))
    )
    prior = edited.logits(PROMPT.format(x="grass"))[-1]
    assert_close(contrasted, 2 * plain - prior, atol=1e-4, rtol=0)
    assert not prior.allclose(llama.logits(PROMPT.format(x="grass"))[-1], atol=0.1)


def test_every_way_to_name_the_state_and_its_place(llama):
    def logits(source, word=None, prompt=PROMPT, **settings):
        return ma.patchscope(llama, source, word, prompt, layer=1, max_tokens=1, **settings).logits

    vector, expected = state(llama, 1), logits(SOURCE, "grass")
    for found in [
        logits(vector),
        logits(vector.numpy() / 2, mapping=lambda h: 2 * h),
        logits("The grass"),
        logits(ids(llama, SOURCE), position=2),
        logits("The grass grasshopper", "grass"),
        logits(vector, prompt=ma.Scope(PROMPT.format(x="x"), at="x")),
    ]:
        assert_close(found, expected, atol=1e-4, rtol=0)
    chat = [{"role": "user", "content": "x or {x} or {x}"}]
    shown = llama.example([{"role": "user", "content": "x or x or x"}], [9])
    slots = [at for at, label in enumerate(shown.labels) if label.strip() == "x"][1:]
    both = torch.stack([vector, state(llama, 1, "The")])
    by_hand = llama.under(ma.Site("resid_post", 1, positions=slots).edit(lambda _: both))
    assert_close(
        logits(SOURCE, prompt=chat, position=[2, 1]), by_hand.logits(shown)[-2], atol=1e-4, rtol=0
    )


def test_a_second_hop_takes_the_last_position(gpt2):
    scope = ma.Scope.second_hop("The capital of")
    sweep = ma.patchscope_sweep(gpt2, "The grass", prompt=scope, max_tokens=1)
    assert sweep[2, 2].text == gpt2.generate("The grass", 1).output


def test_readings_are_scored():
    texts = {(0, 0): "the cat was found under the bed", (0, 1): "New  york!", (1, 0): ""}
    readings = Readings({at: Reading(text, "", *at, ()) for at, text in texts.items()}, "", "")
    assert list(readings.hits("New York").values()) == [False, True, False]
    assert readings.any_hit("New York") == {0: True, 1: False}
    assert list(readings.rouge_l("Under the bed, the cat was.").values()) == [6 / 13, 0, 0]


def test_what_cannot_be_patched_says_why(llama, bert):
    wide = tiny.wrap(tiny.plain("gpt2", hidden_size=48), "gpt2")

    def read(source=SOURCE, word="grass", prompt=PROMPT, model=llama, **settings):
        return ma.patchscope(model, source, word, prompt, **{"layer": 0} | settings)

    for attempt, message in [
        (lambda: read(word="sky"), "not in the text"),
        (lambda: read("grass on grass"), "occurs 2 times"),
        (lambda: read(position=1), "not both"),
        (lambda: read(word=None, position=40), "no position 40"),
        (lambda: read(prompt="The capital of x is"), "no placeholder"),
        (lambda: read(prompt="one si{x}"), "part of the token"),
        (lambda: read(layer=-1), "after the last block"),
        (lambda: read(layer=3), "no layer 3"),
        (lambda: read(into_layer=-4), "no layer -4"),
        (lambda: read(into=wide), "has width 48. Pass a mapping"),
        (lambda: read(torch.zeros(1, 3, 32)), "A recorded state is"),
        (lambda: read(torch.zeros(3, 32)), "3 states for 1 placeholders"),
        (lambda: read(np.full(32, np.nan)), "NaN"),
        (lambda: read(torch.zeros(32), None, decode=ma.BALOR()), "give that word as `plain`"),
        (lambda: read(decode=ma.BALOR), "`decode` is"),
        (lambda: read(max_tokens=60), "context holds 64"),
        (lambda: read(model=bert), "A classifier"),
        (lambda: ma.BALOR(-1), "cannot take alpha"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
