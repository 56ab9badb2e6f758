"""Every result is a labelled table, and shows as its view in a notebook."""

import pytest

import mechattr as ma
from mechattr.viz.page import View
from tests import tiny


def test_an_attribution_and_its_score(gpt2):
    example = gpt2.example("The sky", " is blue")
    attribution = ma.Attribution(example, [[1, 2, 0, 0], [3, 4, 5, 0]])
    assert attribution.frame().to_numpy().tolist() == [
        [0, " is", 0, "The", 1],
        [0, " is", 1, " sky", 2],
        [1, " blue", 0, "The", 3],
        [1, " blue", 1, " sky", 4],
        [1, " blue", 2, " is", 5],
    ]
    score = ma.Deletion()(gpt2, attribution)
    assert score.frame()["target"].tolist() == [" is", " blue"]
    assert score.frame()["value"].mean() == pytest.approx(score.value)
    assert score.frame(curve=True)["share"].tolist() == [0, 0.5, 1]
    whole = ma.Score(metric="mine", method="m", value=2.0)
    assert whole.frame()["value"].tolist() == [2.0]
    with pytest.raises(ma.MechattrError, match="no curve"):
        whole.frame(curve=True)


def test_a_graph(gpt2):
    example = gpt2.example("The sky", " is blue")
    frame = ma.Graph(ma.Attribution(example, [[1, 3, 0, 0], [2, -4, 2, 0]])).frame()
    last = frame[frame["node"] == "g1"]
    assert last["source"].tolist() == ["p0", "p1", "g0"]
    assert last["source_text"].tolist() == ["The", " sky", " is"]
    assert last[["raw", "direct", "total"]].to_numpy().tolist() == [
        [2, 0.5, 0.625],
        [-4, 0, 0.375],
        [2, 0.5, 0.5],
    ]


def test_a_spectrum():
    game = ma.Game(lambda masks: masks[:, 0] & masks[:, 1], ["not", "bad", "at"])
    frame = ma.ProxySPEX()(game).frame().set_index("names")
    assert frame["score"].to_dict() == {"not": 0.5, "bad": 0.5, "at": 0, "not + bad": 1}
    assert frame["order"].tolist() == [1, 1, 1, 2]


def test_a_lens_and_readings(gpt2):
    frame = ma.logit_lens(gpt2, "The sky", k=2).frame()
    assert len(frame) == tiny.LAYERS * 2 * 2
    (best,) = frame.query("layer == 2 and token == ' sky' and rank == 1")["probability"]
    assert best == pytest.approx(float(gpt2.logits("The sky")[-1].softmax(0).max()), abs=1e-5)
    sweep = ma.patchscope_sweep(gpt2, "a cat", prompt="The {x} is", max_tokens=2)
    by_layers = sweep.frame().set_index(["layer", "into_layer"])["text"].to_dict()
    assert by_layers == {pair: one.text for pair, one in sweep.cells.items()}


def test_a_result_shows_as_its_view_or_else_as_its_table(llama, monkeypatch):
    shown = []
    monkeypatch.setattr("mechattr.core.results.in_notebook", lambda: True)
    monkeypatch.setattr("IPython.display.display", shown.append)
    example = tiny.example(llama, counterfactual="The dog is blue and the grass")
    attribution = ma.Random()(llama, example)
    results = {
        "Which parts of the text": attribution,
        "Does the answer change": ma.Deletion()(llama, attribution),
        "Which layers and heads": ma.attribution_patching(llama, example, "z"),
        "Which parts of the prompt": ma.Graph(attribution),
        "Which parts matter": ma.Spectrum(["a", "b"], {(0,): 1.0}),
        "Which heads matter": ma.Spectrum(["0.0", "0.1"], {(0,): 1.0}),
        "What would the model say": ma.logit_lens(llama, example),
        "What does this hidden": ma.patchscope_sweep(llama, "a cat", prompt="The {x} is"),
        "Which heads and MLPs": ma.EAP()(llama, example).top(9),
    }
    for title, result in results.items():
        result._ipython_display_()
        assert isinstance(shown[-1], View)
        assert shown[-1].title.startswith(title)
    ma.Score(metric="mine", method="m", value=2.0)._ipython_display_()
    assert shown[-1]["value"].tolist() == [2]
