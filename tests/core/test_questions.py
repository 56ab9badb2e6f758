"""Questions that are put badly, and the warnings that say so."""

import warnings

import pytest

import mechattr as ma
from tests import tiny


def said(call, about):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(warning.message) for warning in caught if about in str(warning.message)]


@pytest.mark.parametrize("family", ["gpt2", "mistral"])
def test_a_space_that_splits_the_target_warns(family, tmp_path):
    model, about = tiny.model(family), "ends in a space"
    assert said(lambda: model.example("The capital is ", "Paris"), about)
    assert not said(lambda: model.example("The capital is", " Paris"), about)
    assert not said(lambda: model.example("The capital is ", "7"), about)  # Never joined here.
    assert said(lambda: model.generate("a dull ", 1), about)
    task = ma.Task(template="{text} is ", target="Paris")

    def run():
        ma.run(
            model, ["a cat", "a dog"], methods=[ma.Uniform()], metrics=[], task=task, out=tmp_path
        )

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
            run = ma.run(llama, ["a cat"] * 3, methods=[ma.Uniform()], metrics=[], **options)
        return [run.attributions(row)["Uniform"].example.output for row in range(3)]

    assert len(set(outputs("whole", 3))) == 3
    assert outputs("resumed", 1, 3) == outputs("whole", 3)
