"""Subspaces against projections by hand, and learning one that was planted."""

import itertools
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.features.planted import STREAM, llama_run, pair

FIXTURES = Path(__file__).parents[1] / "fixtures"
VECTORS = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("rank", [1, 5, 32])
def test_a_patch_swaps_only_the_projection(rank, llama):
    example, rows = pair(llama), VECTORS[:rank]
    theirs, onto = llama_run(example.swapped())[1], torch.linalg.pinv(rows) @ rows
    expected = llama_run(example, lambda x: x + (theirs - x) @ onto)[0].detach()
    found = llama.under(ma.patch(ma.Subspace(STREAM, rows))).score(example)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    if rank == 32:
        assert_close(found, llama.under(ma.patch(STREAM)).score(example), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "shape"), [(ma.Direction, (32,)), (ma.Subspace, (2, 32))])
def test_gradients_reach_the_vectors(kind, shape):
    model = tiny.model("llama", torch.float64)
    example = pair(model)
    vectors, step = (
        one.double().reshape(shape) for one in VECTORS[:4].split(2 if shape[0] == 2 else 1)[:2]
    )

    def score(given, **options):
        return model.under(ma.ablate(kind(STREAM, given))).score(example, **options)

    (slope,) = torch.autograd.grad(score(vectors.requires_grad_(), grad=True), vectors)
    rise = score(vectors.detach() + 1e-3 * step) - score(vectors.detach() - 1e-3 * step)
    assert float((slope * step).sum()) == pytest.approx(float(rise) / 2e-3, rel=1e-2)


@pytest.mark.slow
def test_learning_finds_a_planted_direction():
    """The answer reads one direction of the last token, and the pairs differ in all others too."""
    weights, words = tiny.plain("llama"), "one two three four five six cat dog hot cold up down"
    tokenizer, planted = tiny.tokenizer_of("llama"), VECTORS[0] - VECTORS[0].mean()
    planted = planted / planted.norm()
    ids = tokenizer.encode(" " + words, add_special_tokens=False)
    answers = tokenizer.encode(" blue green", add_special_tokens=False)
    with torch.no_grad():
        for block in weights.model.layers:
            block.self_attn.o_proj.weight.zero_()
            block.mlp.down_proj.weight.zero_()
        weights.model.norm.weight.fill_(1)
        weights.lm_head.weight[answers] = torch.stack([planted, -planted])
        rows = weights.model.embed_tokens.weight
        rows[ids] += (torch.tensor([0.5, -0.5] * 6) - rows[ids] @ planted)[:, None] * planted
    model, names = tiny.wrap(weights, "llama"), words.split()
    pairs = [
        model.example(
            f"The {names[a]}", answers[a % 2], foil=answers[b % 2], counterfactual=f"The {names[b]}"
        )
        for a, b in itertools.permutations(range(12), 2)
        if (a + b) % 2
    ]
    found = ma.Subspace.learn(model, pairs, ma.Site("resid_post", 1, positions=-1))
    assert abs(float(found.vectors[0] @ planted)) > 0.8
    accuracies = {name: one.value for name, one in found.test.accuracies.items()}
    assert found.accuracy == accuracies["whole site"] == 1
    assert accuracies["no patch"] == 0
    assert max(accuracies["random"], accuracies["shuffled answers"]) < 0.7


def test_they_are_stored_whole_and_version_1_opens(llama, tmp_path):
    space = ma.Subspace(ma.Site("resid_post", 1, positions=-1), VECTORS[:2], "number")
    space.save(tmp_path / "s.json")
    for again in map(ma.Subspace.load, (tmp_path / "s.json", FIXTURES / "subspace-v1.json")):
        assert repr(again) == repr(space)
        assert_close(again.vectors, space.vectors)
    direction = ma.Direction(STREAM, VECTORS[0])
    direction.save(tmp_path / "d.json")
    assert ma.Direction.load(tmp_path / "d.json").vector.equal(direction.vector)
    with pytest.raises(ma.MechattrError, match="one vector"):
        ma.Direction.load(tmp_path / "s.json")


def test_a_probe_takes_many_labels(llama):
    firsts, lasts = "one two three four five six hot cold".split(), ["cat", "dog", "blue"]
    texts, labels = zip(*((f"{a} {b}", b) for a in firsts for b in lasts), strict=True)
    found = ma.probe(llama, list(texts), list(labels), ma.Site("resid_pre", 0, positions=-1))
    assert (found.accuracy, found.chance, found.direction.rank) == (1, pytest.approx(1 / 3), 2)
    own = {b: llama.read(f"one {b}", found.directions["cat"]).item() for b in lasts}
    assert max(own, key=own.get) == "cat"


def test_refusals(llama):
    last = ma.Site("resid_post", 1, positions=-1)
    for call, message in [
        (lambda: ma.Subspace(STREAM, VECTORS[[0, 0]]), "depend on each other"),
        (lambda: ma.Subspace(STREAM, torch.zeros(2, 32)), "all zeros"),
        (lambda: llama.read("The sky", ma.Subspace(STREAM, VECTORS[:2, :5])), "has 5 entries"),
        (lambda: ma.Subspace(STREAM, VECTORS[:2]).accuracy, "Subspace.learn"),
        (lambda: ma.Subspace.learn(llama, [pair(llama, foil=" green")] * 20, last), "1 different"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            call()
