"""Each readout against its definition, through every method, game and sweep that takes it."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.example import Unread, read_together
from mechattr.core.readouts import of_tokens
from tests import tiny

PROMPT = "The sky is blue and the grass is"
COLOURS, OTHERS = [" green", " blue"], [" cat", " dog", " good"]
pytestmark = pytest.mark.filterwarnings("ignore:.*completeness gap")


def ids(model, texts):
    return [model.example(PROMPT, text).targets[0] for text in texts]


def entropy(logits):
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def questions(model):
    """Each example, with its readout as a function of the last position's probabilities."""
    own, rivals = ids(model, COLOURS), ids(model, OTHERS)
    colours, others = ma.any_of(COLOURS), ma.any_of(OTHERS)

    def odds(p):
        return (p / (1 - p)).log()

    return {
        "log_odds": (
            model.example(PROMPT, " green", readout="log_odds"),
            lambda p: odds(p[..., own[0]]),
        ),
        "set": (
            model.example(PROMPT, colours, readout="log_odds"),
            lambda p: odds(p[..., own].sum(-1)),
        ),
        "sets": (
            model.example(PROMPT, colours, foil=others, readout="probability"),
            lambda p: p[..., own].sum(-1) - p[..., rivals].sum(-1),
        ),
        "foil set": (
            model.example(PROMPT, " green", foil=others),
            lambda p: (p[..., own[0]] / p[..., rivals].sum(-1)).log(),
        ),
        "function": (
            model.example(PROMPT, " green", readout=entropy),
            lambda p: -(p * p.log()).sum(-1),
        ),
    }


QUESTIONS = ["log_odds", "set", "sets", "foil set", "function"]


def probabilities(weights, embeddings):
    return weights(inputs_embeds=embeddings).logits[:, -1].softmax(-1)


def occluded(weights, example):
    """The prompt's embeddings, whole and then with each position after BOS zeroed."""
    e = tiny.plain_embeddings(weights, example)[: example.n_prompt]
    return e * (1 - torch.eye(len(e))[:, :, None]).index_fill(0, torch.tensor(0), 1)


@pytest.mark.parametrize("question", QUESTIONS)
def test_scores_gradients_and_games_follow_the_definition(question):
    weights, model = tiny.pair("llama")
    example, f = questions(model)[question]
    n = example.n_prompt
    e = tiny.plain_embeddings(weights, example)[None, :n].requires_grad_()
    value = f(probabilities(weights, e))[0]
    assert_close(model.score(example), value.detach(), atol=1e-4, rtol=1e-4)
    expected = (torch.autograd.grad(value, e)[0] * e.detach()).sum(-1)
    assert_close(ma.InputXGradient()(model, example).scores[:, :n], expected, atol=1e-4, rtol=1e-3)
    values = f(probabilities(weights, occluded(weights, example))).detach()
    found = ma.Occlusion(baseline="zero")(model, example).scores[0, 1:n]
    assert_close(found, values[0] - values[1:], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("question", [*QUESTIONS, "kl"])
def test_deeplift_conserves_through_the_readout(question):
    model = tiny.model("gpt2", torch.float64)
    example = questions(model).get(question, [model.example(PROMPT, " green", readout="kl")])[0]
    checks = ma.DeepLIFT()(model, example).checks
    assert abs(checks["rise"][0]) > 1e-4
    assert checks["relative_gap"] < 1e-6


@pytest.mark.parametrize("question", QUESTIONS)
def test_sweeps_head_games_and_grad_ellm_take_any_question(llama, question):
    example = questions(llama)[question][0]
    example = llama.example(
        example,
        ma.any_of(example.target_set) if example.target_set else example.targets,
        foil=ma.any_of(example.foil_set) if example.foil_set else None,
        counterfactual="The cat is cold and the movie is",
    )
    head = ma.Site("z", layers=1, heads=2)
    patched = llama.score(example) - llama.under(ma.patch(head)).score(example)
    grid = ma.activation_patching(llama, example, ma.Site("z"))
    assert_close(grid.scores[1, 2], patched, atol=1e-4, rtol=1e-3)
    game = ma.head_game(llama, example, 1, rescale=False)
    ablated = llama.under(ma.ablate(head)).score(example)
    assert_close(game([[1, 1, 0, 1]])[0, 0].float(), ablated, atol=1e-4, rtol=1e-3)
    slow = llama.under(ma.Site("embed").edit(lambda x: x))
    assert_close(ma.GradELLM()(llama, example).scores, ma.GradELLM()(slow, example).scores)


def test_kl_is_measured_from_the_run_before_the_change():
    weights, model = tiny.pair("llama")
    example = model.example(
        PROMPT, " green", readout="kl", counterfactual="The cat is cold and the movie is"
    )

    def kl(p, q):
        return (p * (p / q).log()).sum(-1).detach()

    def last(view):
        return view.logits(example)[example.n_prompt - 1].softmax(-1)

    p = probabilities(weights, occluded(weights, example))
    for method in (ma.Occlusion(baseline="zero"), ma.Perturbation(units=None, baseline="zero")):
        found = method(model, example).scores[0, 1 : example.n_prompt]
        assert_close(found, kl(p[0], p[1:]), atol=1e-5, rtol=1e-3)
    head = ma.Site("z", layers=1, heads=2)
    patched = kl(last(model), last(model.under(ma.patch(head))))
    assert float(model.score(example)) == pytest.approx(0, abs=1e-6)
    assert_close(model.under(ma.patch(head)).score(example), -patched, atol=1e-5, rtol=1e-3)
    grid = ma.activation_patching(model, example, ma.Site("z"))
    assert_close(grid.scores[1, 2], patched, atol=1e-5, rtol=1e-3)
    edited = model.under(ma.ablate(ma.Site("z", layers=0)))
    whole = ma.token_game(edited, example)(torch.ones(1, example.n_prompt - 1))
    assert float(whole) == pytest.approx(0, abs=1e-6)
    assert ma.IntegratedGradients(steps=64)(model, example).checks["relative_gap"] < 0.01
    cited = ma.ContextCite(units=None, baseline="zero")(model, example)
    assert max(value for (value,) in cited.checks["log_probs"]) < 1e-6 < cited.scores.max()


@pytest.mark.parametrize(
    "explain",
    [
        ma.GradELLM(),
        ma.Saliency(),
        ma.AttnLRP(),
        ma.GIM(),
        lambda model, example: ma.attribution_patching(model, example, "z"),
    ],
)
def test_kl_has_no_gradient_to_explain(llama, explain):
    example = llama.example("a cat", " dog", readout="kl", counterfactual="a film")
    with pytest.raises(ma.MechattrError, match="no gradient at the clean run.*Occlusion"):
        explain(llama, example)


def test_log_odds_and_its_gradient_survive_a_confident_answer():
    logits = torch.tensor([[60.0, 1.0, 0.0]], requires_grad=True)
    value = of_tokens(logits, [(0,)], "log_odds")
    assert value.item() == pytest.approx(60 - math.log(math.e + 1))
    assert torch.autograd.grad(value, logits)[0][0, 0] == 1


@given(seed=st.integers(0, 999), members=st.sets(st.integers(0, 5), min_size=1, max_size=5))
def test_a_set_and_its_complement_are_opposite_and_ignore_a_shift(seed, members):
    logits = 3 * torch.randn(1, 6, generator=torch.Generator().manual_seed(seed)).double()
    own, rest = [tuple(members)], [tuple(set(range(6)) - members)]
    assert_close(of_tokens(logits - 100, own, "log_odds"), -of_tokens(logits, rest, "log_odds"))
    total = of_tokens(logits, own, "probability") + of_tokens(logits, rest, "probability")
    assert total.item() == pytest.approx(1)


@pytest.mark.parametrize("method", [ma.GradELLM.recommended(), ma.AttnLRP(), ma.GIM()])
def test_one_backward_pass_of_log_prob_is_that_of_log_odds_rescaled(llama, method):
    example = tiny.example(llama)
    scale = 1 - llama.log_probs(example).exp()[:, None]
    odds, prob = (method(llama, example.reading(name)).scores for name in ("log_odds", "log_prob"))
    assert_close(odds * scale, prob, atol=1e-4, rtol=1e-3)


def test_gradient_rules_leave_a_users_function_alone(llama):
    def root(logits):
        return (logits[:, 7] + 50).sqrt()

    example = llama.example(PROMPT, [7], readout="logit")
    slope = 0.5 / (llama.score(example) + 50).sqrt()
    found = ma.AttnLRP()(llama, example.reading(root)).scores
    assert_close(found, slope * ma.AttnLRP()(llama, example).scores)


def test_a_set_counts_whole_wherever_a_probability_is_taken(llama, bert):
    example = llama.example(PROMPT, ma.any_of([*COLOURS, " green"]))
    p = llama.logits(PROMPT)[-1].softmax(-1)[ids(llama, COLOURS)].sum().item()
    assert example.target_labels == ("any of green, blue",)
    assert llama.log_probs(example).exp().item() == pytest.approx(p, rel=1e-4)
    assert ma.Deletion()(llama, ma.Random()(llama, example)).curve[0] == pytest.approx(p, rel=1e-4)
    logits = bert.logits("a dull film")[0]
    either = bert.example("a dull film", ma.any_of(["negative", 2]), readout="log_odds")
    assert_close(bert.score(either), logits[[0, 2]].logsumexp(0) - logits[1])
    margin = ma.head_game(bert, either, value="margin")(torch.ones(1, tiny.LAYERS * tiny.HEADS))
    assert margin.item() == pytest.approx((logits[[0, 2]].max() - logits[1]).item(), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": ma.any_of([" green", " zebra"])}, "one token, but ' zebra'"),
        ({"target": ma.any_of([7, 8]), "foil": ma.any_of([8, 7])}, "contrast is zero"),
        ({"target": ma.any_of([10**6])}, "ids are 0 to"),
        ({"readout": "odds"}, "Did you mean 'log_odds'"),
        ({"target": [7], "foil": [8], "readout": "kl"}, "cannot take a foil"),
        ({"target": [7], "foil": [8], "readout": entropy}, "entropy.*cannot take a foil"),
        ({"readout": lambda logits: logits.mean()}, "one number for each row"),
        ({"readout": lambda logits: 1.0}, "gave a float"),
        ({"readout": lambda logits: logits[:, 0] / 0}, "NaN or infinite"),
    ],
)
def test_a_bad_question_is_refused(llama, arguments, message):
    with pytest.raises(ma.MechattrError, match=message):
        llama.score(llama.example(PROMPT, **arguments))


def test_a_bad_set_is_refused(bert):
    for members, message in [([], "no members"), (" he", "takes a list")]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.any_of(members)
    with pytest.raises(ma.MechattrError, match="every answer"):
        bert.example("a dull film", ma.any_of(range(3)))


@pytest.mark.parametrize("readout", ["log_prob", "probability", "log_odds"])
def test_large_logits_are_read_in_pieces_to_the_same_values(readout, monkeypatch):
    logits = torch.randn(2, 3, 2, 9, generator=torch.Generator().manual_seed(0))
    whole = of_tokens(logits, [[1], [2, 5]], readout)
    monkeypatch.setattr("mechattr.core.readouts._LOGITS_AT_ONCE", 1)
    torch.testing.assert_close(of_tokens(logits, [[1], [2, 5]], readout), whole)


@pytest.mark.parametrize("method", [ma.CLP(), ma.ReAGent(steps=1, keep=9)])
@pytest.mark.parametrize("question", [{"foil": " cat"}, {"readout": lambda logits: logits[:, 7]}])
def test_a_method_with_a_measure_of_its_own_refuses_another_question(llama, method, question):
    with pytest.raises(ma.MechattrError, match="measures the prediction, so it cannot explain"):
        method(llama, llama.example("The sky is blue. It is", " green", **question))


def test_context_cite_fits_the_contrast(llama):
    def cited(target, foil):
        example = llama.example("The sky is blue. A cat is up. It is", target, foil=foil)
        return ma.ContextCite(context="The sky is blue.", alpha=1e-6)(llama, example)

    found = cited(" green", " cat")
    without = llama.example(
        found.example.tokens[[0, *range(6, found.example.n_prompt)]], " green", foil=" cat"
    )
    assert found.labels[1] == "The sky is blue."
    drop = llama.score(found.example) - llama.score(without)
    assert_close(found.scores[0, 1], drop, atol=1e-3, rtol=0)
    assert_close(cited(" cat", " green").scores, -found.scores)


@pytest.mark.parametrize("readout", ["logit", "log_prob", "probability", "log_odds"])
@given(seed=st.integers(0, 999), shapes=st.lists(st.tuples(*[st.integers(1, 3)] * 2), min_size=2))
def test_examples_that_are_read_together_get_what_they_get_alone(readout, seed, shapes):
    model, rng, unread = tiny.model("gpt2"), torch.Generator().manual_seed(seed), []
    for number, (variants, count) in enumerate(shapes):
        ids = (10 + torch.randperm(20, generator=rng)).tolist()
        foil = [ids[-1]] if count == 1 and number % 2 else None
        example = model.example([40, 41], ids[:count], foil=foil, readout=readout)
        targets = slice(number % count, count)
        logits = torch.randn(variants, count, 30, generator=rng)[:, targets]
        unread.append(Unread(example, logits, targets))
    assert_close(read_together(unread), [one.example.read(*one[1:]) for one in unread])
