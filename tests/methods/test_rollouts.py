"""Rollouts against the exact chances of a model whose every continuation can be listed."""

import functools
import itertools

import numpy as np
import pytest
import torch

import mechattr as ma
from mechattr.core.edits import Reach
from mechattr.support.intervals import paired_shares
from tests import tiny

CHAIN = " one. cat. one."
pytestmark = pytest.mark.filterwarnings("ignore:.*(rollouts were cut off|The graph of)")


@functools.cache
def copier():
    """It draws "one" or "two", then "cat" or "dog", and then repeats its first word."""
    weights, tokenizer = tiny.plain("gpt2"), tiny.tokenizer_of("gpt2")
    texts = [f"The sky {a}. {b}. {a}." for a in ("one", "two") for b in ("cat", "dog")]
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts])
    optimiser = torch.optim.Adam(weights.parameters(), lr=0.01)
    for _ in range(120):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(weights(ids).logits[:, :-1].mT, ids[:, 1:]).backward()
        optimiser.step()
    return tiny.wrap(weights, "gpt2")


def by_full_stop(text):
    ends = [at + 1 for at, character in enumerate(text) if character == "."]
    return list(itertools.pairwise([0, *ends]))


def test_a_step_that_is_copied_steers_and_a_dead_one_stops_early():
    model = copier()
    example = model.example("The sky", CHAIN)
    found = ma.rollouts(model, example, units=by_full_stop, most=64)
    live, dead = found.steps
    assert (found.answer, live.text, dead.text) == ("one", "one.", "cat.")
    assert (live.outcome, dead.outcome) == ("steers", "does not")
    assert live.low < 0.5 < live.high
    assert (live.after, dead.change) == (1, 0)
    assert found.count < 3 * 64 / 2
    graph = ma.cage(model, example, units=by_full_stop)
    assert str(live) in ma.viz.graph(graph, rollouts=found).to_html()
    with pytest.raises(ma.MechattrError, match="same example and `units`"):
        ma.viz.graph(ma.cage(model, example, units=None), rollouts=found)


def test_branches_have_the_models_own_chances_and_need_no_shortcut():
    weights, model = tiny.pair("llama")
    example = model.example("The sky is", " blue and")
    begun, seeds = list(example.targets), [(0, number) for number in range(600)]
    found = model.branches(example, begun, 3, 1.0, seeds)
    assert all(ids[:2] == begun for ids in found)
    chances = weights(example.tokens[None]).logits[0, -1].softmax(-1).detach()
    counts = torch.tensor([ids[2] for ids in found]).bincount(minlength=len(chances))
    assert ((counts - 600 * chances).abs() < 4 * (600 * chances).sqrt() + 2).all()
    fast, slow = (
        view.branches(example, begun, 6, 1.0, seeds[:5])
        for view in (model, model.reaching(Reach.BATCH))
    )
    assert fast == slow


@pytest.mark.parametrize(("gained", "lost"), [(0.1, 0.1), (0.4, 0.0), (0.02, 0.3)])
def test_the_paired_interval_covers(gained, lost):
    kinds = np.random.default_rng(0).choice(3, (2000, 16), p=[gained, lost, 1 - gained - lost])
    found = [paired_shares(row == 1, row == 0, 0.95) for row in kinds]
    assert np.mean([one.low <= gained - lost <= one.high for one in found]) > 0.92


def test_refusals(llama, bert):
    chain = llama.example("The sky", " is blue. Yes. It is.")
    for model, example, options, message in [
        (bert, bert.example("a dull film"), {}, "classifier writes no reasoning"),
        (llama, llama.example("The sky", " is blue."), {}, "no step before its answer"),
        (llama, chain, {"most": 0}, "`most` from 1 up"),
        (llama, chain, {"max_tokens": 2}, "Raise max_tokens"),
        (llama, chain, {"answer": lambda _: None}, "No answer was found"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.rollouts(model, example, **options)
