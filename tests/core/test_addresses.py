"""Sites, spans and edits mean what was written, wherever the tokens go."""

import concurrent.futures

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.runtime import gradients
from tests import tiny

TEXT = "one two three four five six"
VECTOR = torch.linspace(-2, 2, tiny.WIDTH)


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda x: list(torch.tensor(x))])
def test_a_mask_chooses_where_it_is_true(llama, kind):
    example = llama.example(TEXT, " cat")
    masked = ma.Site(
        "z",
        layers=kind([False, True, False]),
        heads=kind([False, False, True, False]),
        positions=kind([position == 3 for position in range(example.n_prompt)]),
    )
    assert masked == ma.Site("z", 1, 2, 3)
    assert llama.under(ma.ablate(masked)).score(example) != llama.score(example)
    game = ma.head_game(llama, example, 0)
    assert game.sites(kind([False, False, True, False])) == [ma.Site("z", 0, 2)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": [False, True]}, "2 entries for 4 heads"),
        ({"positions": [False, True]}, "2 entries for 8 positions"),
        ({"heads": [False] * 4}, "matches nothing"),
        ({"heads": True}, "a boolean for each"),
        ({"heads": [True, 2]}, "a boolean for each"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(llama, options, message):
    with pytest.raises(ma.MechattrError, match=message):
        llama.under(ma.ablate(ma.Site("z", **options))).score(llama.example(" cat" * 6, " dog"))


def test_a_range_is_positions_and_characters_of_ids_are_refused(llama):
    ids = [11, 12, 13, 14, 11, 12]
    example = llama.example(ids, [9], spans={"a": range(3, 5)}, gold=[range(1)])
    assert (example.spans, example.gold) == ({"a": (3, 5)}, (0,))
    for options in ({"spans": {"a": (3, 5)}}, {"gold": [(3, 5)]}):
        with pytest.raises(ma.MechattrError, match=r"Give range\(start, end\)"):
            llama.example(ids, [9], **options)
    with pytest.raises(ma.MechattrError, match="no run of positions"):
        llama.example(ids, [9], spans={"a": range(3, 9)})


@given(kept=st.lists(st.booleans(), min_size=5, max_size=5), at=st.integers(1, 5), way=st.data())
def test_an_edit_follows_its_token_through_deletions(kept, at, way):
    model = tiny.model("llama")
    example = model.example(
        " one two three four five",
        " six",
        spans={"word": range(at, at + 1)},
        counterfactual=" cat dog good film movie",
        readout="logit",
    )
    positions = way.draw(st.sampled_from([at, at - example.n_prompt, "word"]))
    site = ma.Site("resid_pre", 1, positions=positions)
    cache = model.record(example.counterfactual, ma.Site("resid_pre", 1))
    value = cache["blocks.1.hook_resid_pre"][0, at]
    edit = way.draw(
        st.sampled_from(
            [ma.patch(site), ma.patch(site, cache), ma.ablate(site) + ma.steer(site, value)]
        )
    )
    found = ma.token_game(model.under(edit), example, baseline="delete")([kept])[0, 0]
    moved = ma.Site("resid_pre", 1, positions=sum(kept[:at]))
    by_hand = model.under(moved.edit(lambda _: value)) if kept[at - 1] else model
    expected = by_hand.logits(example.tokens[:-1][[True, *kept]])[-1, example.targets[0]]
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_recorded_attention_does_not_fit_a_shorter_text(llama):
    example = llama.example(TEXT, " cat")
    with pytest.raises(ma.MechattrError, match="baseline other than 'delete'"):
        ma.Occlusion(baseline="delete")(llama.under(ma.fixed(llama, example)), example)


@pytest.mark.parametrize("recorded", ["one two three four five", " cat"])
def test_positions_from_the_end_count_from_the_caches_own_prompt(llama, recorded):
    example, last = llama.example("one two", " three"), ma.Site("resid_pre", 1, positions=[0, -1])
    cache = llama.record(llama.example(recorded, " is green ."), last)
    patched = llama.under(ma.patch(last, cache)).read(example, last)
    assert_close(patched, llama.read(recorded, last), atol=1e-5, rtol=1e-4)
    attention = ma.Site("pattern", 1, positions=-1)
    with pytest.raises(ma.MechattrError, match="does not fit a cache"):
        llama.under(ma.patch(attention, llama.record(recorded, attention))).score(example)


def test_the_last_target_needs_no_room_in_the_context():
    weights = tiny.plain("gpt2", max_position_embeddings=3)
    model = tiny.wrap(weights, "gpt2")
    example, logits = (
        model.example([15, 17, 113], [12], readout="logit"),
        weights(torch.tensor([[15, 17, 113]])).logits,
    )
    slow = model.under(ma.Site("embed").edit(lambda x: x))
    mean = model.under(ma.ablate(ma.Site("z", 0, 0), ma.mean(model, [example])))
    assert model.generate([15, 17, 113], 1).targets == (int(logits[0, -1].argmax()),)
    assert model.embed(example).shape == (4, tiny.WIDTH)
    for view in (model, slow):
        assert_close(view.score(example), logits[0, -1, 12].detach(), atol=1e-4, rtol=1e-4)
    for method in (ma.GradELLM(), ma.DeepLIFT(), ma.ValueZeroing(), ma.Occlusion(), ma.Rollout()):
        attribution = method(model, example)
        assert_close(method(slow, example).scores, attribution.scores, atol=1e-4, rtol=1e-3)
    assert ma.PiSoftNS.small(ma.fixed)(mean, attribution).value >= 0
    with pytest.raises(ma.MechattrError, match="has 4 tokens.*holds 3"):
        model.example([15, 17, 113], [12, 13])


def test_an_example_of_another_tokenizer_is_refused(llama):
    theirs = tiny.model("mistral").example("The sky is", " blue")
    assert theirs.tokens.max() < llama.hooked.cfg.d_vocab
    with pytest.raises(ma.MechattrError, match="made by another model"):
        llama.score(theirs)
    assert llama.score(tiny.model("gemma2").example("The sky is", " blue")).isfinite()


def test_threads_do_not_see_each_others_edits(llama, tmp_path):
    example = tiny.example(llama)
    views = [llama, ma.Model(llama.hooked).under(ma.steer(ma.Site("resid_pre", 1), VECTOR))]
    expected = [ma.InputXGradient()(view, example) for view in views]

    def work(which):
        for _ in range(15):
            found = ma.InputXGradient()(views[which], example)
            assert_close(found.scores, expected[which].scores)
            assert found.checks == expected[which].checks
            found.save(tmp_path / f"{which}.json")
            assert ma.Attribution.load(tmp_path / f"{which}.json").scores.equal(found.scores)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [0, 1]))
    assert not expected[0].scores.allclose(expected[1].scores)


@pytest.mark.parametrize(
    "attempt",
    [
        lambda model, example: ma.IntegratedGradients(steps=100_000),
        ma.KernelSHAP(budget=10**9),
        ma.ContextCite(ablations=10**9),
        ma.ReAGent(probes=10**9),
        lambda model, example: ma.LDS(masks=10**9)(model, ma.Random()(model, example)),
        lambda model, example: ma.SoftNC(draws=10**9)(model, ma.Random()(model, example)),
    ],
)
def test_a_huge_setting_is_refused_at_once(llama, attempt):
    with pytest.raises(ma.MechattrError, match="The limit is|Lower `"):
        attempt(llama, llama.example(" cat" * 40, " dog"))


def test_many_steps_take_linear_memory():
    nodes, weights = ma.IntegratedGradients(rule="trapezoid")._quadrature(10**6)
    assert float(weights @ nodes**2) == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore:.*completeness gap")
def test_a_path_halves_its_batch_when_the_backward_pass_runs_out(llama, monkeypatch):
    example, method = llama.example(TEXT, " cat"), ma.IntegratedGradients(steps=8)
    expected, grid = method(llama, example), method.grid(llama, example, "z")
    pull_back = gradients.pull_back

    def within_memory(outputs, *others, **options):
        if len(outputs) > 2:
            raise torch.OutOfMemoryError
        return pull_back(outputs, *others, **options)

    monkeypatch.setattr(gradients, "pull_back", within_memory)
    assert_close(method(llama, example).scores, expected.scores, atol=1e-5, rtol=1e-4)
    again = method.grid(llama, example, "z")
    assert_close(again.scores, grid.scores, atol=1e-5, rtol=1e-4)
