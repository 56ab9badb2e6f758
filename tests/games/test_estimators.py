import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.games.shapley import kernel_shap, partition_shap
from mechattr.support.numbers import stream
from tests import brute_force


def random_game(n, seed):
    values = torch.randn(2**n, generator=stream(seed), dtype=torch.float64)
    return ma.Game(lambda masks: values[masks.long() @ 2 ** torch.arange(n)], players=n)


@given(st.integers(1, 7), st.integers(0, 999))
def test_with_budget_enough_the_values_are_exact(n, seed):
    game = random_game(n, seed)
    assert_close(kernel_shap(game, 2**n, stream()), brute_force.shapley(game))
    assert_close(
        partition_shap(game, 2**n), brute_force.owen(game, brute_force.balanced(range(n)))[0]
    )


@given(st.integers(2, 200), st.integers(0, 999))
def test_at_any_budget_the_values_sum_to_the_whole_difference(budget, seed):
    for estimate, allowed in [
        (lambda g, b: kernel_shap(g, b, stream(seed))[0], budget + 100),
        (partition_shap, budget),
    ]:
        game = random_game(10, seed)
        values = estimate(game, allowed)
        assert game.calls <= allowed
        assert_close(values.sum(), game([[0] * 10, [1] * 10]).diff(dim=0)[0, 0])


def test_an_additive_game_gives_back_its_weights():
    weights = torch.linspace(-1, 2, 20, dtype=torch.float64)
    game = ma.Game(lambda masks: masks.double() @ weights + 5, players=20)
    assert_close(kernel_shap(game, 200, stream())[0], weights)
    assert_close(partition_shap(game, 500), weights)


def test_the_unanimity_game_of_three():
    game = ma.Game(lambda masks: masks.all(dim=1), players=["a", "b", "c"])
    assert kernel_shap(game, 8, stream())[0].tolist() == pytest.approx([1 / 3] * 3)
    assert partition_shap(game, 8).tolist() == [0.25, 0.25, 0.5]
    assert partition_shap(game, 8, cuts={1}).tolist() == [0.5, 0.25, 0.25]


def test_sampling_converges_for_a_target_that_sees_only_some_players():
    small = random_game(4, 0)
    game = ma.Game(lambda masks: small(masks[:, :4]), players=30)
    found = kernel_shap(game, 20_000, stream(), seen=[4])
    assert_close(found[:, :4], brute_force.shapley(small), atol=0.03, rtol=0)
    assert not found[:, 4:].any()


def test_too_small_a_budget_is_refused_before_any_call():
    game = random_game(10, 0)
    for budget in (1, 3, 12):
        with pytest.raises(ma.MechattrError, match="cannot tell 10 players apart"):
            kernel_shap(game, budget, stream())
    assert game.calls == 0


def test_a_game_checks_what_goes_in_and_comes_out():
    game = ma.Game(lambda masks: np.asarray(masks).sum(axis=1), players=2)
    assert game(np.eye(2)).tolist() == [[1.0], [1.0]]
    for attempt, message in [
        (lambda: game([[1, 0, 1]]), r"takes \[batch, 2\]"),
        (lambda: game([[0.5, 1]]), "1 or True"),
        (lambda: ma.Game(lambda masks: 1.0, 2)([[0, 1]]), "gave shape"),
        (
            lambda: ma.Game(lambda masks: 1 / masks[:, 0], 2)([[0, 1]]),
            r"infinite at the mask \[0, 1\]",
        ),
        (lambda: ma.Game(len, 0), "at least one player"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
