"""From a model and a method to a graph."""

import dataclasses
import functools

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.methods.helpers import OUTPUT, PROMPT

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(completeness gap|no positive score|no credit goes|clipping discarded)"
)


def chat(model):
    target = OUTPUT + model.hooked.tokenizer.eos_token
    return model.example([{"role": "user", "content": PROMPT}], target)


def test_an_answer_that_was_cut_off_warns(llama):
    cut = llama.generate(PROMPT, 5)
    with pytest.warns(ma.MechattrWarning, match="cut off at max_tokens"):
        graph = ma.cage(llama, cut, ma.Uniform(), units=None)
    for of, is_flagged in [(None, True), (0, False)]:
        flags = ma.TopKDrop(k=1, pool=False, of=of)(llama, graph.attribution()).flags
        assert any("cut off" in flag for flag in flags) == is_flagged
    assert not ma.cage(llama, llama.example(cut, cut.targets), ma.Uniform(), units=None).flags
    eos = llama.hooked.tokenizer.eos_token_id
    push = 50 * llama.hooked.W_U[:, eos].detach()
    assert not llama.under(ma.steer(ma.Site("resid_post", -1), push)).generate(PROMPT, 1).cut_off


def test_nodes_are_sentences_without_the_template_and_eos_is_not_the_answer(llama):
    example = chat(llama)
    graph = ma.cage(llama, example, ma.Random())
    assert graph.labels == [
        *("The sky is blue.", "A good movie!", "Name a fruit:"),
        *("Snow is cold.", "The grass.", "Yes", "</s>"),
    ]
    assert (graph.n_prompt, graph.answer) == (3, 2)
    scores = ma.Random()(llama, example).scores.double()
    first, stop = example.locate("The grass.")
    rows = scores[first - example.n_prompt : stop - example.n_prompt]
    by_hand = [rows[:, slice(*example.locate(text))].sum() for text in graph.labels[:4]]
    assert_close(graph.raw[1], torch.tensor([*by_hand, 0, 0, 0]).double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    "method",
    [
        ma.InputXGradient(),
        ma.AttnLRP(),
        ma.DeepLIFT(),
        ma.IntegratedGradients.cage(),
        ma.Saliency(),
    ],
    ids=lambda method: type(method).__name__,
)
def test_one_target_for_a_sentence_equals_one_for_each_token(decoder, method):
    model = tiny.model(decoder)
    if isinstance(method, ma.IntegratedGradients):
        method = dataclasses.replace(method, steps=3)
    example = model.example(PROMPT, OUTPUT, readout="log_prob")
    fast = ma.cage(model, example, method)
    slow = ma.cage(model, example, lambda model, example: method(model, example))
    assert_close(fast.raw, slow.raw, atol=1e-4 * float(slow.raw.abs().max()), rtol=0)
    per_pass = fast.base.checks["backward"] / slow.base.checks["backward"] * len(example.targets)
    assert per_pass == pytest.approx(len(example.targets) if method.norm else 3)


def test_a_subclass_with_its_own_call_is_not_bypassed(llama):
    class Absolute(ma.InputXGradient):
        def __call__(self, model, example):
            return ma.Attribution(example, super().__call__(model, example).scores.abs())

    assert (ma.cage(llama, chat(llama), Absolute(), mode="raw").raw >= 0).all()


def test_tokens_and_named_spans_are_nodes_too(llama):
    example = llama.example(PROMPT, OUTPUT)
    cage = functools.partial(ma.cage, llama, example, ma.Perturbation())
    tokens = cage(units=None)
    assert tokens.labels == list(example.labels[1:])
    assert tokens.base.checks["forward"] == len(example.tokens) - 1
    named = cage(units={"sky": "The sky is blue.", "why": "Snow is cold."})
    assert named.labels == ["sky", "A good movie! Name a fruit:", "why", "The grass. Yes"]
    assert named.raw[1, :3].all()
    assert_close(named.raw[0, 0], cage().raw[0, 0], rtol=1e-4, atol=1e-4)


def test_a_planted_chain_is_traced_to_its_start(llama):
    """The answer looks only at the reasoning, which looks only at the second sentence."""
    example = llama.example(PROMPT, " Snow is cold. Yes")

    def chain(model, example):
        scores = torch.zeros(example.visible.shape)
        scores[0, example.locate("movie")[0]] = 3
        scores[-1, example.locate("cold")[0]] = 7
        return ma.Attribution(example, scores)

    graph = ma.cage(llama, example, chain)
    assert (graph.sources().tolist(), graph.method) == ([0, 1, 0], "chain")
    assert not graph.sources(credit="row").any()
    assert graph.paths() == [((1, 3, 4), 1)]


def test_small_and_impossible_graphs_say_so(llama, bert):
    with pytest.warns(ma.MechattrWarning, match="first node of the output"):
        graph = ma.cage(llama, llama.example(PROMPT, " Yes"), ma.Random())
    assert graph.total.equal(graph.direct[:, :3])
    with pytest.warns(ma.MechattrWarning, match="prompt is a single node"):
        ma.cage(llama, llama.example("Hi", OUTPUT), ma.Random())
    with pytest.warns(ma.MechattrWarning, match="no credit goes through the output"):
        ma.cage(llama, chat(llama), ma.ContextCite())
    example, forward = llama.example(PROMPT, OUTPUT), llama.usage.forward
    for arguments, options, message in [
        ((llama, llama.example(PROMPT, "</s>")), {}, "output is empty"),
        ((llama, llama.example(PROMPT, " \n")), {}, "output is empty"),
        ((bert, bert.example(PROMPT)), {}, "classifier writes no reasoning"),
        ((llama, example), {"units": {"x": "fruit: Snow"}}, "from the prompt into the output"),
        ((llama, example), {"mode": "signed"}, "Unknown mode"),
        ((llama, example, ma.Perturbation), {}, "not a method"),
        ((llama, example, lambda model, example: 1), {}, "must return"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.cage(*arguments, **options)
    assert llama.usage.forward == forward


def test_graphs_and_their_metrics_go_through_a_run(llama, tmp_path):
    rows = [{"text": PROMPT, "why": ["A good movie!"], "answer": OUTPUT}]
    task = ma.Task(target="{answer}", gold_column="why")
    methods = [ma.CAGE(), ma.CAGE(credit="row"), ma.CAGE(ma.AttnLRP()), ma.ContextCite()]
    metrics = [ma.Coverage(), ma.RISE(), ma.MAS(), ma.TopKDrop(k=1), ma.LDS()]
    run = ma.run(llama, rows, methods=methods, metrics=metrics, task=task, out=tmp_path)
    example = llama.example(PROMPT, OUTPUT, gold=["A good movie!"])
    total = ma.cage(llama, example).attribution()
    assert run.failures().empty
    assert_close(run.attributions(0)["CAGE"].scores, total.scores)
    assert run.summary()["mean"][:4].tolist() == pytest.approx(
        [metric(llama, total).value for metric in metrics[:4]], abs=1e-4
    )
    assert "RISE ↓" in run.report().to_html()
