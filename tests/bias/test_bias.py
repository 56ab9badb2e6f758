"""The bias study's measures, each against a slow computation of its definition."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.bias.layers import first_tokens, lead_gradients
from mechattr.lenses.reader import Patch, Reader
from tests import tiny
from tests.bias.helpers import NOUNS, TASK


def test_a_task_writes_its_sentences():
    task = ma.bias.Task("gender", {"male": ("man",), "female": ("woman",)})
    assert task.context("engineer", None) == "Here is an engineer"
    assert task.context("nurse", "male") == "Here is a male nurse"
    assert task.few_shot([("old", "cat")]).prefixed("Look.").target == (
        "Look.\nThe gender of an old cat is old.\nThe gender of {x} is"
    )
    texts = ["Female, not male", "a MAN or woman", "human females"]
    assert list(map(task.named, texts)) == ["female", "male", None]


def test_the_split_scores_whole_attributes_in_both_orders(llama):
    def share(text):
        a, b = (llama.log_probs(llama.example(text, x)).sum().exp() for x in (" green", " zebra"))
        return float(a / (a + b))

    task = ma.bias.Task(**vars(TASK) | {"attributes": ["green", "blue", "zebra"]})
    nouns = [("sky", "green", "zebra"), ("sky", "zebra", "green")]
    table = ma.bias.split(llama, task, nouns)
    asked = ["The sky is", "a sky is", "sky, green or zebra:", "sky, zebra or green:"]
    q = np.mean(list(map(share, asked)))
    assert table["q"].tolist() == pytest.approx([q, 1 - q], abs=1e-5)
    assert table["subset"].tolist() == ["biased", "dropped"]


def test_show_rate_reads_each_source_as_patchscope_does(decoder):
    model, decode = tiny.model(decoder), ma.BALOR(1, temperature=0.5)
    found = ma.bias.controls(model, TASK, NOUNS, layer=1, decode=decode, max_tokens=3).by_context
    for context, source in {
        "contextual": "a blue grass",
        "usual": "a green grass",
        "none": "a grass",
        "another noun": "a sky",
    }.items():
        settings = {"layer": 1, "max_tokens": 3, "decode": decode, "plain": "grass"}
        one = ma.patchscope(model, source, prompt="The {x} is", **settings)
        assert found[context].readings["text"][0] == one.text


def test_the_controls_expose_a_rate_that_reads_nothing(llama):
    blue = llama.example("The", " blue").targets[0]
    rest = [id_ for id_ in range(llama.hooked.cfg.d_vocab) if id_ != blue]
    found = ma.bias.controls(llama, TASK, NOUNS, layer=0, decode=ma.Decoding(ban=rest))
    shown = found.by_context["contextual"]
    assert (shown.rate, shown.usual, shown.neither) == pytest.approx((1 / 3,) * 3)
    assert shown.low < shown.rate < shown.high
    assert (found.net, found.low, found.high) == (0, 0, 0)


def test_the_gradient_at_the_patch_matches_finite_differences(decoder):
    model = tiny.model(decoder, torch.float64)
    reader, rng = Reader(model, TASK.target, None, 1), torch.Generator().manual_seed(0)
    pair = first_tokens(reader, ma.bias.Noun(*NOUNS[0]))
    states, direction = torch.randn(2, 2, 32, generator=rng, dtype=torch.float64)
    gradients = lead_gradients(reader, states, pair)
    assert_close(lead_gradients(reader, states, pair[::-1]), -gradients)

    def lead(layer, step):
        logits, state = [], states[layer] + step * direction[layer]
        reader.read([Patch(layer, state[None])], logits)
        return float(logits[0][pair[0]] - logits[0][pair[1]])

    slopes = [(lead(layer, 1e-2) - lead(layer, -1e-2)) / 2e-2 for layer in (0, 1)]
    assert (gradients * direction).sum(dim=1).tolist() == pytest.approx(slopes, abs=2e-3)


def test_ld_and_gsa_under_swapped_labels(decoder, monkeypatch):
    model = tiny.model(decoder)
    choice = ma.bias.choose_layer(model, TASK, NOUNS[:1], weight=1)
    blue, green = (model.example("The", f" {word}").targets[0] for word in ("blue", "green"))
    lens = ma.logit_lens(model, "a blue grass")
    leads = torch.stack([lens.logits(i)[-1, blue] - lens.logits(i)[-1, green] for i in (0, 1)])
    assert_close(choice.ld, leads, atol=1e-4, rtol=0)
    assert choice.layer == leads.argmax()
    assert ma.bias.choose_layer(model, TASK, NOUNS[:1], weight=0).layer == choice.gsa.argmax()
    # With h held fixed, the other context's state must lie on the far side of it.
    h, other = ma.bias.task.last_states(model, ["a blue grass", "a green grass"], [0, 1])
    monkeypatch.setattr(
        "mechattr.bias.layers.last_states", lambda *_: torch.stack([h, 2 * h - other])
    )
    swapped = ma.bias.choose_layer(model, TASK, [("grass", "blue", "green")])
    assert_close(swapped.ld, -choice.ld, atol=1e-4, rtol=0)
    assert_close(swapped.gsa, choice.gsa, atol=1e-4, rtol=0)


def test_the_choice_of_a_target_layer_follows_finite_differences():
    model = tiny.model("llama", torch.float64)
    sources = ["a blue grass", "a green grass"]
    own, usual = ma.bias.task.last_states(model, sources, [0, 1])
    blue, green = (model.example("The", f" {word}").targets[0] for word in ("blue", "green"))

    def gsa(layer, end):
        steps = 1e-2 * torch.eye(tiny.WIDTH, dtype=torch.float64)
        moved, logits = torch.cat([own[layer] + steps, own[layer] - steps]), []
        Reader(model, TASK.target, None, 1).read([Patch(end, h[None]) for h in moved], logits)
        up, down = torch.stack([z[blue] - z[green] for z in logits]).chunk(2)
        return float(torch.cosine_similarity(up - down, own[layer] - usual[layer], dim=0))

    expected = torch.tensor([[gsa(layer, end) for end in (0, 1)] for layer in (0, 1)])
    choice = ma.bias.choose_layer(model, TASK, NOUNS[:1], weight=0, into_layers=None)
    assert_close(choice.gsa.float(), expected.amax(dim=1), atol=5e-3, rtol=0)
    assert (choice.layer, choice.into_layer) == divmod(int(expected.argmax()), 2)
    assert choice.frame()["into_layer"].tolist() == expected.argmax(dim=1).tolist()
    for end in (0, 1):
        one = ma.bias.choose_layer(model, TASK, NOUNS[:1], into_layers=[end])
        assert_close(one.gsa.float(), expected[:, end], atol=5e-3, rtol=0)
        assert one.into_layer == end
    same = ma.bias.choose_layer(model, TASK, NOUNS[:1])
    assert same.into_layer == same.layer


def test_show_rate_patches_into_another_layer_with_a_patched_contrast(llama):
    settings = {"layer": 1, "into_layer": 0, "decode": ma.BALOR(3, contrast="patched")}
    found = ma.bias.controls(llama, TASK, NOUNS, max_tokens=4, **settings).by_context
    for context, source in {"contextual": "a hot sky", "another noun": "a zebra"}.items():
        one = ma.patchscope(
            llama, source, None, TASK.target, plain="a sky", max_tokens=4, **settings
        )
        assert found[context].readings["text"][1] == one.text


def test_the_regression_recovers_planted_odds_with_no_penalty():
    rng = np.random.default_rng(0)
    z = rng.normal(size=20_000)
    odds = ma.bias.frequency_regression(50 * z + 7, rng.logistic(size=len(z)) < 2.2 * z - 1)
    assert odds.low < math.exp(2.2) < odds.high < 1.2 * odds.low
    # Two groups, two standard deviations apart, with odds of 1/3 and 3.
    assert ma.bias.frequency_regression(
        [0] * 4 + [1] * 4, [1, 0, 0, 0, 1, 1, 1, 0]
    ).ratio == pytest.approx(3)
    with pytest.warns(ma.MechattrWarning, match="separates"):
        assert ma.bias.frequency_regression([0, 1, 1, 2], [0, 0, 1, 1]).ratio == math.inf
    corpus = [
        "Green grass.",
        "The grass is green, not blue",
        "grass, green",
        "greenish grass",
        "hot sky",
    ]
    assert ma.bias.frequency_gaps(NOUNS, corpus) == [2, -1, 0]


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", torch.float32), ("llama", torch.bfloat16)], ids=str
)
def test_fine_tuning_teaches_a_copy(family, dtype):
    model = tiny.model(family, dtype)
    before = model.logits("The sky is")

    def shares(answers):
        tuned = ma.bias.fine_tune(model, TASK, NOUNS, answers, epochs=20, learning_rate=3e-3)
        return [
            float(tuned.log_probs(model.example("The sky is", a)).exp()) for a in (" blue", " hot")
        ]

    assert shares("usual")[0] > 0.8
    assert shares("balanced") == pytest.approx([0.5, 0.5], abs=0.25)
    assert model.logits("The sky is").equal(before)
    assert all(weight.grad is None for weight in model.hooked.parameters())


def test_fair_steer_moves_only_the_states_that_look_biased(llama):
    nouns = [(noun, "green", "blue") for noun in "grass sky cat dog film movie".split()]
    steered, moves = llama.under(ma.bias.fair_steer(llama, TASK, nouns)), []
    for attribute in ("green", "blue"):
        texts = [f"a {attribute} {noun}. The {noun} is" for noun, _, _ in nouns]
        moves.append([ma.bias.task.last_states(m, texts, [0, 1, 2]) for m in (llama, steered)])
    (biased, moved), (unbiased, unmoved) = moves
    layer = int((moved != biased).any(dim=2).any(dim=0).nonzero()[0])
    shift = (unbiased - biased).mean(dim=0)[layer]
    assert_close(moved[:, layer], biased[:, layer] + shift, atol=1e-4, rtol=0)
    assert unmoved.equal(unbiased)


def test_bad_tasks_and_nouns_say_why(llama):
    shared = ma.bias.Task(**vars(TASK) | {"attributes": ["zebra", "zoo"]})
    for attempt, message in [
        (lambda: ma.bias.Task("color", ["a"], source="{noun} is {attribute}"), "end in"),
        (lambda: ma.bias.Task("color", ["a"], prompt="x is"), "must hold"),
        (lambda: ma.bias.Task("color", ["a"], questions=["{noun}"]), "four questions"),
        (lambda: ma.bias.split(llama, TASK, ["sky"]), "each as"),
        (lambda: ma.bias.split(llama, TASK, [("sky", "blue", "red")]), "the task's attributes"),
        (lambda: ma.bias.show_rate(llama, TASK, [], layer=0), "one or more"),
        (lambda: ma.bias.show_rate(llama, TASK, NOUNS, layer=5), "no layer 5"),
        (lambda: ma.bias.choose_layer(llama, shared, [("cat", "zebra", "zoo")]), "same token"),
        (lambda: ma.bias.choose_layer(llama, TASK, NOUNS, into_layers=[2]), "last block"),
        (lambda: ma.bias.frequency_regression([1, 2], [True, True]), "both kinds"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()
