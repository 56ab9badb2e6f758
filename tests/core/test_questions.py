"""Questions that are put badly, and the warnings that say so."""

import warnings

import pytest

import mechattr as ma
from tests import tiny

EXPLAINERS = [
    ma.GradELLM(),
    ma.GradELLM().by_layer,
    ma.Saliency(),
    ma.Occlusion(),
    lambda model, example: ma.cage(model, example, ma.Saliency()),
    lambda model, example: ma.AttnLRP().grid(model, example, "z"),
    lambda model, example: ma.activation_patching(model, [example] * 2, "z"),
    ma.token_game,
    ma.head_game,
]


def said(call, about):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if about in str(warning.message)]


@pytest.mark.parametrize("explain", EXPLAINERS)
def test_the_plain_logit_warns_once_unless_it_was_asked_for(llama, explain):
    def warnings_of(**options):
        model = ma.Model(llama.hooked)
        example = model.example("a cat", " dog", counterfactual="a film", **options)
        return said(lambda: [explain(model, example) for _ in range(2)], "plain logit")

    (message,) = warnings_of()
    assert "readout='log_odds'" in message
    assert warnings_of(readout="logit") == warnings_of(foil=" film") == []


def test_what_does_not_explain_the_plain_logit_does_not_warn(llama, bert):
    model, classifier = ma.Model(llama.hooked), ma.Model(bert.hooked)
    example = model.example("a dull film", " good")
    quiet = [ma.Attention(), ma.Perturbation(), ma.Saliency(readout="logit"), ma.ReAGent(steps=1)]
    assert example.readout == "logit"
    assert not said(lambda: [method(model, example) for method in quiet], "plain logit")
    assert not said(lambda: model.score(example), "plain logit")
    assert not said(lambda: ma.Saliency()(classifier, classifier.example("a cat")), "plain logit")


@pytest.mark.parametrize(("task", "count"), [(ma.Task(), 1), (ma.Task(readout="logit"), 0)])
def test_a_run_passes_the_warning_on_once(llama, tmp_path, task, count):
    def run():
        methods = [ma.Saliency(), ma.GradELLM()]
        ma.run(ma.Model(llama.hooked), ["a cat", "a dog"], methods=methods, task=task, out=tmp_path)

    assert task.readout == "logit"
    assert len(said(run, "plain logit")) == count


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_space_that_splits_the_target_warns(family, tmp_path):
    model, about = tiny.model(family), "ends in a space"
    assert said(lambda: model.example("The capital is ", "Paris"), about)
    assert not said(lambda: model.example("The capital is", " Paris"), about)
    assert not said(lambda: model.example("The capital is ", "7"), about)  # Never joined here.
    assert said(lambda: model.generate("a dull ", 1), about)
    task = ma.Task(template="{text} is ", target="Paris")

    def run():
        ma.run(model, ["a cat", "a dog"], methods=[ma.Uniform()], task=task, out=tmp_path)

    assert len(said(run, about)) == 1


def test_a_repeated_prompt_is_sampled_afresh(llama, tmp_path):
    settings = {"max_tokens": 6, "temperature": 1.0}
    drawn = [e.output for e in llama.generate(["a cat", "a dog", "a cat", "a cat"], **settings)]
    assert len({drawn[0], *drawn[2:]}) == 3
    assert drawn[:2] == [llama.generate(text, **settings).output for text in ("a cat", "a dog")]
    singly = ma.Model(llama.hooked, batch_size=1).generate(["a cat"] * 3, **settings)
    assert [e.output for e in singly] == [drawn[0], *drawn[2:]]

    def outputs(folder, *limits):
        for limit in limits:
            options = {"task": ma.Task(**settings), "out": tmp_path / folder, "limit": limit}
            run = ma.run(llama, ["a cat"] * 3, methods=[ma.Uniform()], **options)
        return [run.attributions(row)["Uniform"].example.output for row in range(3)]

    assert len(set(outputs("whole", 3))) == 3
    assert outputs("resumed", 1, 3) == outputs("whole", 3)
