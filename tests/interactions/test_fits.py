"""ProxySPEX and its comparators, on games with planted interactions."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mechattr as ma
from mechattr.interactions import fits, proxyspex
from mechattr.interactions.spectrum import evaluate, largest
from tests import brute_force
from tests.interactions.games import all_masks, exact, polynomial, random_game

PLANTED = {(0,): 1.0, (5,): -2.0, (2, 7): 3.0, (3, 11): -2.5, (1, 4, 9): 4.0}


@settings(max_examples=8)
@given(seed=st.integers(0, 10**6), depth=st.integers(1, 6))
def test_the_spectrum_and_shapley_values_of_trees_are_exact(seed, depth):
    masks = all_masks(6)
    values = random_game(6, seed).scalar(masks).numpy() + 5
    booster = proxyspex.boost(masks.numpy(), values, [depth], [0.3], [12], 1)
    ensemble = ma.Game(lambda masks: booster.predict(masks.float().numpy()), 6)
    predicted = evaluate(proxyspex.spectrum(booster), masks.numpy())
    assert predicted == pytest.approx(ensemble.scalar(masks).numpy())
    assert np.ptp(predicted) > 0.1
    assert proxyspex.shapley(booster) == pytest.approx(brute_force.shapley(ensemble)[0].numpy())


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_planted_interactions_are_recovered_at_any_scale(scale):
    game = polynomial(20, {t: scale * c for t, c in (PLANTED | {(): 1e6}).items()})
    spectrum = ma.ProxySPEX()(game)
    assert spectrum.calls == game.calls == 692
    assert spectrum.r2 > 0.99
    found = {x.players: x.score / scale for x in spectrum.mobius().top(5)}
    assert found == pytest.approx(PLANTED, abs=0.02)


def test_a_thousand_players():
    game = polynomial(1000, {(3,): 2.0, (17, 999): 4.0, (500, 640): -3.0})
    spectrum = ma.ProxySPEX(budget=600, terms=100)(game)
    assert [x.players for x in spectrum.strongest(k=2)] == [(17, 999), (500, 640)]
    assert spectrum.faith_shapley()[17, 999] == pytest.approx(4, abs=0.1)
    assert spectrum.best_to_keep(3).players == (3, 17, 999)


def test_r2_is_held_out_so_parity_is_seen_to_be_missed():
    parity = ma.Game(lambda masks: masks[:, :8].sum(dim=1) % 2, 24)
    with pytest.warns(ma.MechattrWarning, match="the fit is poor"):
        spectrum = ma.ProxySPEX(budget=300)(parity)
    assert spectrum.r2 < 0.1


def test_repeats_and_complements_share_a_fold():
    masks = ma.Samples.draw(polynomial(20, PLANTED), 100).masks.numpy()
    first, again, opposite = fits.folds(np.concatenate([masks, masks, ~masks])).reshape(3, -1)
    assert first.tolist() == again.tolist() == opposite.tolist()
    assert np.bincount(first).min() >= 19


def test_sparsifying_keeps_the_constant_and_the_term_that_crosses():
    terms = {(): 0.0, (0,): 3.0, (1,): -2.0, (0, 1): 1.0}
    assert list(largest(terms, energy=0.65)) == [(), (0,), (1,)]
    assert list(largest(terms, energy=1.0)) == list(terms)
    samples = ma.Samples.draw(polynomial(20, PLANTED), 300)
    kept, refitted = (ma.ProxySPEX(terms=9, refit=refit)(samples) for refit in (False, True))
    assert len(kept.terms) == 9
    assert kept.terms.keys() == refitted.terms.keys()
    assert refitted.r2_on(samples) > kept.r2_on(samples)


def test_the_msr_correction_is_unbiased():
    game, masks = random_game(5, 0), all_masks(5)
    # Each size equally often, and each mask of a size alike: the distribution itself.
    masks = masks.repeat_interleave(torch.tensor([10, 2, 1, 1, 2, 10])[masks.sum(dim=1)], dim=0)
    values = game.scalar(masks).numpy()
    found = proxyspex.correction(masks.numpy(), values, values[-1] - values[0])
    assert found == pytest.approx(brute_force.shapley(game)[0].numpy())
    sizes = proxyspex.draw_by_size(9, 6000, 0)[2:, :5].sum(dim=1).bincount()
    assert sizes.tolist() == pytest.approx([1000] * 6, rel=0.1)


def test_msr_sees_what_happens_only_near_the_full_mask():
    game = polynomial(14, {(0,): 1.0, (1, 2): 1.0, tuple(range(2, 14)): 6.0})
    truth = np.array([1, 0.5, 1, *[0.5] * 11])
    found = {
        name: np.asarray(ma.ProxySPEX(budget=400, estimator=name, sizes=[40]).shapley(game))
        for name in ("spectrum", "msr")
    }
    assert found["msr"].sum() == pytest.approx(8)
    assert abs(found["msr"] - truth).mean() < abs(found["spectrum"] - truth).mean() / 3


@pytest.mark.parametrize("fit", [ma.ProxySPEX(budget=400, estimator="trees"), ma.KernelSHAP()])
def test_shapley_values_of_a_game_carry_its_names(fit):
    found = fit.shapley(polynomial(list("abcdefghijkl"), PLANTED))
    assert [found[name] for name in "afcb"] == pytest.approx([1, -2, 1.5, 4 / 3], abs=0.1)


def test_the_regressions_reach_the_energy_of_their_order():
    game = polynomial(12, PLANTED)
    whole, samples = exact(game), ma.Samples.draw(game, 600)
    energy = np.bincount(list(map(len, whole.terms)), np.square(list(whole.terms.values())))[1:]
    for fit, order in [(ma.LASSO(), 1), (ma.FBII(), 2), (ma.FBII(order=3), 3)]:
        best = energy[:order].sum() / energy.sum()
        assert fit(whole.samples).r2 == pytest.approx(best)
        assert fit(samples).r2_on(whole.samples) == pytest.approx(best, abs=0.02)
    assert np.asarray(ma.FBII()(whole.samples).mobius()) == pytest.approx(whole.faith_banzhaf())


def test_fbii_with_more_terms_than_masks_still_finds_the_linear_ones():
    game = polynomial(24, {(i,): 1.0 + i % 3 for i in range(24)})
    assert ma.FBII(order=3, budget=200)(game).r2 > 0.9


@pytest.mark.peer
def test_spex_finds_a_parity_and_reports_its_calls():
    pytest.importorskip("sparse_transform")
    game = ma.Game(lambda masks: 3 * (masks[:, [1, 5, 9]].sum(dim=1) % 2) + masks[:, 0], 15)
    state = np.random.get_state()[1].tolist()
    spectrum = ma.SPEX(budget=1000, degree=3)(game)
    assert spectrum.r2 > 0.99
    assert spectrum.terms[1, 5, 9] == pytest.approx(-1.5, abs=0.02)
    assert 500 < spectrum.calls == game.calls <= 1000
    assert np.random.get_state()[1].tolist() == state
    with pytest.raises(ma.MechattrError, match="a budget of at least"):
        ma.SPEX(budget=120, degree=3)(game)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sparse_transform.qsft", None)
    with pytest.raises(ma.MechattrError, match=r"mechattr\[spex\]"):
        ma.SPEX()(polynomial(20, PLANTED))


@given(n=st.integers(1, 12), first=st.integers(1, 40), more=st.integers(0, 40))
def test_extending_equals_drawing_more_and_runs_only_what_is_new(n, first, more):
    game = random_game(n, 0)
    extended = ma.Samples.draw(game, first, seed=3).extend(game, first + more)
    assert game.calls - 1 == len(extended) == len(extended.merged()) == min(first + more, 2**n)
    drawn = ma.Samples.draw(game, first + more, seed=3)
    assert extended.masks.equal(drawn.masks)
    assert extended.values.equal(drawn.values)


@pytest.mark.slow
def test_saved_samples_refit_without_the_game(tmp_path):
    game = polynomial([f"é{i}" for i in range(13)], PLANTED)
    spectrum = ma.ProxySPEX(budget=200)(game)
    spectrum.samples.save(file := tmp_path / "a.json")
    assert ma.ProxySPEX()(ma.Samples.load(file)).terms == spectrum.terms
    assert game.calls == 200
    stored = json.loads(file.read_bytes())
    for change in [{"values": [1]}, {"masks": ["zz"]}, {"players": ["a"]}, {"masks": ["00", ""]}]:
        file.write_text(json.dumps(stored | change))
        with pytest.raises(ma.MechattrError, match="damaged"):
            ma.Samples.load(file)


def test_version_1_opens():
    samples = ma.Samples.load(Path(__file__).parents[1] / "fixtures" / "samples-v1.json")
    assert ma.ProxySPEX()(samples).mobius().top() == [
        (("not", "bad"), 3, (0, 1), ""),
        (("bad",), -2, (1,), ""),
        (("not",), 0, (0,), ""),
        (("!",), 0, (2,), ""),
    ]


def test_a_constant_game_and_a_single_player_get_the_exact_answer():
    with pytest.warns(ma.MechattrWarning, match="constant"):
        assert ma.ProxySPEX()(polynomial(30, {(): 2.0})).terms == {(): 2}
    assert ma.ProxySPEX()(polynomial(2, {(): 2.0})).exact
    alone = ma.ProxySPEX()(polynomial(["yes"], {(): 1.0, (0,): 2.0}))
    assert (alone.shapley()["yes"], alone.calls, alone.strongest()) == (2, 2, [])


def test_what_cannot_be_fitted_is_refused_before_any_call():
    game = polynomial(300, PLANTED)
    samples = ma.Samples.draw(polynomial(300, {(0,): 9.0}), 30)
    for attempt, message in [
        (lambda: ma.ProxySPEX(budget=10)(game), "too small"),
        (lambda: ma.ProxySPEX(budget=10).shapley(game), "too small"),
        (lambda: ma.ProxySPEX(budget=10**9)(game), "more than"),
        (lambda: ma.ProxySPEX(units=ma.words)(game), "its own units"),
        (lambda: ma.ProxySPEX()(game.fn), "Expected a game"),
        (lambda: ma.FBII(order=3)(game), "too many"),
        (lambda: ma.ProxySPEX()(ma.Game(lambda m: m.sum(1).log(), 9)), "NaN or infinite"),
        (lambda: ma.ProxySPEX(target=1)(polynomial(3, {(0,): 1})), "no target 1"),
        (lambda: ma.ProxySPEX()(samples[[2, 3] * 20]), "Too few"),
        (lambda: ma.ProxySPEX()(samples[[0, 1] * 20]), "Too few"),
        (lambda: samples.extend(polynomial(4, {}), 40), "other players"),
        (lambda: samples.extend(polynomial(300, PLANTED), 40), "The game gives"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
    assert game.calls == 0


@pytest.mark.filterwarnings("ignore:.*the fit is poor")
@pytest.mark.parametrize(("budget", "estimator"), [(None, "msr"), (60, "spectrum")])
def test_shapley_values_come_from_msr_where_the_budget_allows(budget, estimator):
    game = ma.Game(lambda masks: (masks * torch.arange(10)).sum(dim=1).sqrt(), 10)
    usual, named = (ma.ProxySPEX(budget=budget, estimator=one) for one in ("auto", estimator))
    assert ma.ProxySPEX(budget=budget) == usual
    assert usual.shapley(game).scores.equal(named.shapley(game).scores)
