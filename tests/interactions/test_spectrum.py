"""What is read from a spectrum, against the definitions and against shapiq."""

import itertools
from math import comb

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mechattr as ma
from mechattr.interactions.spectrum import INDICES
from tests import brute_force
from tests.interactions.games import all_masks, exact, polynomial, random_game

small_games = st.builds(random_game, st.integers(1, 5), st.integers(0, 10**6))


def subsets(players, most=None):
    sizes = range(len(players) + 1 if most is None else most + 1)
    return [t for size in sizes for t in itertools.combinations(players, size)]


def by_definition(game, name, order):
    n = len(game.players)
    f = {tuple(sorted(s)): float(value) for s, value in brute_force.table(game).items()}

    def derivative(t, s):
        return sum((-1) ** (len(t) - len(u)) * f[tuple(sorted(s + u))] for u in subsets(t))

    def mean(t, weight):
        others = subsets([i for i in range(n) if i not in t])
        return sum(weight(len(s), len(t)) * derivative(t, s) for s in others)

    sets = subsets(range(n), order)
    if name.startswith("faith"):
        sizes = np.array(list(map(len, f)))
        kernel = [1 / (comb(n, s) * s * (n - s)) if 0 < s < n else 1e9 for s in sizes]
        root = np.sqrt(kernel if name == "faith_shapley" else np.ones(len(f)))
        design = np.array([[set(t) <= set(s) for t in sets] for s in f]) * root[:, None]
        return dict(zip(sets, np.linalg.lstsq(design, root * list(f.values()))[0], strict=True))
    weight = {
        "mobius": lambda s, t: s == 0,
        "banzhaf": lambda s, t: 2.0 ** (t - n),
        "shapley": lambda s, t: 1 / ((n - t + 1) * comb(n - t, s)),
        "shapley_taylor": lambda s, t: s == 0 if t < order else order / n / comb(n - 1, s),
    }[name]
    return {t: mean(t, weight) for t in sets}


@pytest.mark.parametrize("name", INDICES)
@given(game=small_games, order=st.integers(1, 5))
def test_each_index_equals_its_definition(name, game, order):
    order = min(order, len(game.players))
    ours = getattr(exact(game), name)(order)
    for players, value in by_definition(game, name, order).items():
        assert ours[players] == pytest.approx(value, abs=1e-6 if "faith" in name else 1e-11)


@pytest.mark.peer
@pytest.mark.parametrize("order", [1, 2, 3])
def test_each_index_agrees_with_shapiq(order):
    game = random_game(6, order)
    peer = pytest.importorskip("shapiq").ExactComputer(lambda m: game.scalar(m).numpy(), 6)
    spectrum = exact(game)
    theirs = ["SII", "BII", "Moebius", "FSII", "FBII", "STII"]
    for name, their_name in zip(INDICES, theirs, strict=True):
        ours, values = spectrum.index(name, order), peer(their_name, order)
        assert len(ours) == len(subsets(range(6), order)) - 1
        assert np.asarray(ours) == pytest.approx([values[t] for t in ours.sets], abs=1e-6)


@given(game=small_games)
def test_an_exact_spectrum_is_the_game(game):
    spectrum, masks = exact(game), all_masks(len(game.players))
    assert (spectrum.r2, spectrum.exact, spectrum.calls) == (1, True, len(masks))
    assert spectrum.predict(masks).allclose(game.scalar(masks))
    assert spectrum.gap == pytest.approx(0, abs=1e-12)
    for player, influence in enumerate(spectrum.influence().scores):
        flipped = masks ^ (torch.arange(len(game.players)) == player)
        assert influence.allclose(((game(masks) - game(flipped)) / 2).square().mean())


def test_and_is_a_synergy_and_or_a_redundancy():
    both = exact(polynomial(["not", "bad"], {(0, 1): 1}))
    assert both.terms == {(): 0.25, (0,): -0.25, (1,): -0.25, (0, 1): 0.25}
    assert both.shapley().scores.tolist() == both.banzhaf().scores.tolist() == [0.5, 0.5]
    assert both.strongest() == [(("not", "bad"), 1, (0, 1), "synergy")]
    assert (both.mobius()["bad", "not"], both.mobius().labels[-1]) == (1, "not + bad")
    either = {(0,): 1, (1,): 1, (0, 1): -1}
    for mobius, kind in [
        (either, "redundancy"),
        ({t: -c for t, c in either.items()}, "redundancy"),
        ({(0, 1): -1}, "synergy"),
        ({(0,): 3, (1,): -3, (0, 1): 1}, "mixed"),
    ]:
        assert exact(polynomial(2, mobius)).strongest()[0].kind == kind
    assert both.strongest(helpful=[True, False])[0].kind == "mixed"


def test_hierarchy_rates_and_energy():
    spectrum = ma.Spectrum("abcd", {(): 9.0, (1,): 2.0, (2,): 2.0, (1, 3): 1.0, (0, 1, 2): 0.5})
    assert spectrum.hierarchy(4) == {"direct": 7 / 8, "staircase": 1, "strong": 3 / 4}
    assert spectrum.hierarchy() == {"direct": 0.7, "staircase": 0.8, "strong": 0.6}
    shares = {"linear": 8 / 9.25, "within": 0.25 / 9.25, "across": 1 / 9.25}
    assert spectrum.energy([0, 0, 0, 1]) == pytest.approx(shares)


@given(seed=st.integers(0, 10**6), r=st.integers(0, 7), count=st.integers(1, 12))
def test_the_best_set_equals_enumeration(seed, r, count):
    rng, masks = np.random.default_rng(seed), all_masks(7)
    sets = (sorted(rng.choice(7, rng.integers(1, 5), False).tolist()) for _ in range(count))
    spectrum = ma.Spectrum("abcdefg", {tuple(t): rng.normal() for t in sets})
    whole = float(spectrum.predict(masks[-1:]))
    values = spectrum.predict(masks[masks.sum(1) == 7 - r]).numpy()
    for few in (0, 100):  # The 0/1 program, then the listing of all sets.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("mechattr.interactions.spectrum._FEW_SETS", few)
            removed, kept = spectrum.best_to_remove(r), spectrum.best_to_keep(7 - r)
        assert abs(removed.value - whole) == pytest.approx(abs(values - whole).max(), abs=1e-6)
        assert kept.value == pytest.approx(float(values.max()), abs=1e-6)
        assert removed.names == tuple(itertools.compress("abcdefg", ~removed.mask))
        assert (len(removed.players), int(kept.mask[list(kept.players)].sum())) == (r, 7 - r)


def test_out_of_time_the_set_is_greedy_and_says_so(monkeypatch):
    monkeypatch.setattr("mechattr.interactions.spectrum.program", lambda *_: ([], False))
    monkeypatch.setattr("mechattr.interactions.spectrum._FEW_SETS", 0)
    game, mask = random_game(6, 0), torch.ones(6, dtype=torch.bool)
    for _ in range(3):
        options = (mask & ~torch.eye(6, dtype=torch.bool))[mask]
        mask = options[game.scalar(options).argmax()]
    with pytest.warns(ma.MechattrWarning, match="not proven"):
        assert exact(game).best_to_keep(3).mask.equal(mask)


def test_what_cannot_be_read_says_why():
    spectrum = exact(polynomial(["the", "cat", "the"], {(0, 1): 1}))
    for attempt, message in [
        (lambda: spectrum.shapley()["the"], r"names the players \[0, 2\]"),
        (lambda: spectrum.shapley()["dog"], "Unknown player"),
        (lambda: spectrum.shapley()[3], "no player 3"),
        (lambda: spectrum.shapley(0), "order must be"),
        (lambda: spectrum.strongest(k=0), "k must be"),
        (lambda: spectrum.strongest(index="owen"), "Unknown index"),
        (lambda: spectrum.best_to_remove(4), "from 0 to 3"),
        (lambda: spectrum.best_to_keep(1, "most"), "Unknown goal"),
        (lambda: spectrum.predict([[1, 0]]), r"takes \[batch, 3\]"),
        (lambda: spectrum.energy([0]), "a group for each"),
        (lambda: ma.Spectrum("ab", {(1, 0): 1.0}), "rising player indices"),
        (lambda: ma.Spectrum("a" * 40, {tuple(range(40)): 1.0}).mobius(), "too many"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
