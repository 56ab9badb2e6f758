"""Interactions among words, heads and training examples."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torch.testing import assert_close

import mechattr as ma
from tests import brute_force, tiny
from tests.interactions.games import exact


def test_a_generation_is_the_mean_over_its_targets(llama):
    example = llama.example("a dull film", " is good", readout="log_prob")
    game = ma.token_game(llama, example, ma.words)
    spectrum, each = ma.ProxySPEX()(game), brute_force.shapley(game)
    assert spectrum.shapley().labels == ["a", "dull", "film"]
    assert_close(spectrum.shapley().scores, each.mean(dim=0), atol=1e-5, rtol=0)
    assert_close(ma.ProxySPEX(target=1)(game).shapley().scores, each[1], atol=1e-5, rtol=0)
    contrast = llama.example("a dull film", " is good", foil=" cat")
    assert_close(
        ma.token_game(llama, contrast).scalar([[1] * 3])[0].float(), llama.score(contrast) / 2
    )


@pytest.mark.filterwarnings("ignore:.*the fit is poor")
@pytest.mark.parametrize("estimator", ["spectrum", "trees", "msr"])
def test_as_a_method_it_nears_the_shapley_values_of_each_target(gpt2, estimator):
    example = gpt2.example("The sky is blue and the grass", " is green .")
    truth = ma.KernelSHAP()(gpt2, example)
    assert truth.checks["exact"]
    assert_close(ma.ProxySPEX(budget=512)(gpt2, example).scores, truth.scores, atol=1e-4, rtol=0)
    found = ma.ProxySPEX(budget=300, estimator=estimator, sizes=[60], depths=[4])(gpt2, example)
    assert found.checks["forward"] <= 300 + 1  # One finds the rivals.
    assert (found.scores - truth.scores).norm() < 0.3 * truth.scores.norm()


@pytest.mark.filterwarnings("ignore:The graph of")
def test_metrics_and_graphs_accept_it(gpt2):
    example = gpt2.example("The sky is blue. A dull film.", " The grass. Yes.")
    ours, theirs = (m(units=ma.sentences) for m in (ma.ProxySPEX, ma.KernelSHAP))
    graphs = [ma.cage(gpt2, example, method) for method in (ours, theirs)]
    assert_close(graphs[0].total, graphs[1].total, atol=1e-4, rtol=0)
    values = [ma.Deletion()(gpt2, method(gpt2, example)).value for method in (ours, theirs)]
    assert values[0] == pytest.approx(values[1])


@pytest.mark.filterwarnings("ignore:The prompt ends in a space")
def test_a_poor_fit_is_flagged(gpt2):
    with pytest.warns(ma.MechattrWarning, match="the fit is poor on"):
        found = ma.ProxySPEX(budget=24)(gpt2, gpt2.example("one two three four five six " * 4))
    assert found.checks["r2"] < 0.6


def test_a_head_game_equals_hooks_on_the_model(family):
    model = tiny.model(family)
    examples = [tiny.example(model), tiny.example(model, "a dull film")]
    game = ma.head_game(model, examples, layers=[2, 0])
    assert game.players[3:5] == ["0.3", "2.0"]
    masks = torch.tensor([[1] * 8, [1, 0, 1, 1, 0, 0, 0, 0]])
    scales = {0: torch.tensor([4 / 3, 0, 4 / 3, 4 / 3]), 2: torch.zeros(4)}
    hooks = [
        (f"blocks.{layer}.attn.hook_z", lambda z, hook, scale=scale: z * scale[:, None].to(z))
        for layer, scale in scales.items()
    ]
    with model.hooked.hooks(fwd_hooks=hooks):
        pruned = model.score(examples).mean()
    assert_close(game(masks)[:, 0].float(), torch.stack([model.score(examples).mean(), pruned]))
    assert_close(model.under(game.prune(masks[1])).score(examples).mean(), pruned)


@pytest.mark.parametrize("positions", [None, [-1, 9]])
def test_heads_come_back_as_sites(llama, positions):
    example = tiny.example(llama)
    game = ma.head_game(llama, example, layers=[1, 2], positions=positions, rescale=False)
    spectrum = exact(game)
    removed = spectrum.best_to_remove(2)
    ablated = llama.under(ma.ablate(game.sites(removed)))
    assert float(ablated.score(example)) == pytest.approx(removed.value, abs=1e-4)
    assert_close(llama.under(game.prune(removed)).score(example), ablated.score(example))
    assert game.sites("2.1") == [ma.Site("z", layers=2, heads=1, positions=positions)]
    assert sum(spectrum.energy(game.player_layers).values()) == pytest.approx(1)


def test_margin_and_accuracy(bert):
    examples = [bert.example("a dull film", label) for label in range(3)]
    logits = bert.logits("a dull film")[0]
    margins = [logits[i] - logits[torch.arange(3) != i].max() for i in range(3)]
    for value, expected in {"margin": float(sum(margins)) / 3, "accuracy": 1 / 3}.items():
        found = ma.head_game(bert, examples, 0, value=value).scalar([[1] * 4])
        assert float(found) == pytest.approx(expected, abs=1e-5)


def test_duplicates_in_the_training_data_are_redundant():
    inputs, labels = [[0.0], [0.0], [5.0], [9.0]], ["cat", "cat", "dog", "cat"]
    game = ma.data_game(KNeighborsClassifier(1), inputs, labels, [[0.1]], ["cat"], list("abcd"))
    pairs = exact(game).strongest(index="mobius", helpful=game.same_class[0])
    assert {pair.names: pair.kind for pair in pairs}["a", "b"] == "redundancy"


def test_a_data_game_is_the_margin_after_training():
    rng = np.random.default_rng(0)
    inputs, labels, mask = rng.normal(size=(12, 3)), np.arange(12) % 3, np.arange(12) < 9
    logits = LogisticRegression().fit(inputs[mask], labels[mask]).decision_function(inputs[-2:])
    expected = [logits[0, 1] - logits[0, [0, 2]].max(), logits[1, 2] - logits[1, :2].max()]
    game = ma.data_game(LogisticRegression(), inputs, labels, inputs[-2:], labels[-2:])
    assert game(np.stack([mask, mask & False])).numpy() == pytest.approx(
        np.array([expected, [0, 0]])
    )


def test_bad_games_say_why(llama):
    example, data = tiny.example(llama), ([[0], [1]], [0, 1])
    for attempt, message in [
        (lambda: ma.head_game(llama, example, layers=7), "no layer 7"),
        (lambda: ma.head_game(llama, []), "needs an example"),
        (lambda: ma.head_game(llama, example, value="loss"), "Unknown value"),
        (lambda: ma.data_game(LogisticRegression(), *data, [[0]], 0), "even of one"),
        (lambda: ma.data_game(LogisticRegression(), *data, [[0]], [2]), "every test label"),
        (lambda: ma.data_game(LogisticRegression, *data, [[0]], [0]), "The learner must"),
        (lambda: ma.data_game("tree", *data, [[0]], [0]), "The learner must"),
        (lambda: ma.data_game(lambda *_: [1], *data, [[0]], [0])([[1, 1]]), "The learner gave"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
