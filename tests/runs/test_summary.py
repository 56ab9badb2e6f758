"""Which method a run names, and what it keeps of the question."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

import mechattr as ma
from mechattr.runs.summary import as_text

FIXTURES = Path(__file__).parents[1] / "fixtures"


def scripted(llama, folder, values, higher_is_better=True):
    """A run in which each method scores what `values` lists for it, row by row."""

    def metric(model, attribution):
        name, _, shuffled = attribution.method.partition(",")
        value = 0.0 if shuffled else values[name][int(attribution.example.id)]
        return ma.Score(metric="m", method=name, value=value, higher_is_better=higher_is_better)

    rows = [{"id": row, "text": "a cat"} for row in range(len(next(iter(values.values()))))]
    methods, task = dict.fromkeys(values, ma.Uniform()), ma.Task(target=" dog")
    return ma.run(llama, rows, methods=methods, metrics={"m": metric}, task=task, out=folder)


@pytest.mark.parametrize("sign", [1, -1])
def test_pairing_finds_a_small_lead_under_large_differences_between_rows(llama, tmp_path, sign):
    rng = np.random.default_rng(0)
    rows = 100 + 10 * rng.normal(size=60)
    values = {"last": rows - 1, "first": rows + 0.5 + rng.normal(size=60), "second": rows}
    run = scripted(llama, tmp_path, {k: sign * v for k, v in values.items()}, sign == 1)
    assert run.winners() == {"m": ["first"]}
    pairs = run.differences()
    assert pairs[["method", "other"]].to_numpy().tolist() == [
        ["first", "second"],
        ["first", "last"],
        ["second", "last"],
    ]
    expected = scipy.stats.ttest_rel(values["first"], values["second"]).confidence_interval()
    assert pairs.loc[0, ["low", "high"]].tolist() == pytest.approx(list(expected), abs=0.03)
    assert run.summary()["rank"].tolist() == [3, 1, 2]
    (table,) = as_text(run.summary())
    assert [line[0] for line in table.lines[1:]] == ["first", "second", "last"]
    assert table.conclusion == "Winner: first, which is ahead of every other method."
    assert table.conclusion in run.report().to_html()


@pytest.mark.parametrize(
    ("values", "winners", "conclusion"),
    [
        ({"a": [1, 3] * 4, "b": [3, 1.5] * 4, "c": [0] * 8}, ["b", "a"], "cannot tell b from a."),
        ({"a": [1] * 3, "b": [2] * 3}, ["b", "a"], "at least 6 rows"),
        ({"a": [-2] * 6, "b": [-1] * 6}, ["b"], "does not clearly beat its own shuffle"),
    ],
)
def test_a_tie_and_a_doubtful_lead_are_named(llama, tmp_path, values, winners, conclusion):
    run = scripted(llama, tmp_path, values)
    assert run.winners() == {"m": winners}
    assert conclusion in next(as_text(run.summary())).conclusion


def seventh(logits):
    return logits[:, 7]


def test_a_function_is_read_throughout_a_run_and_its_resuming(llama, tmp_path):
    def eighth(logits):
        return logits[:, 8]

    methods, metric = [ma.Saliency(), ma.Saliency(readout=eighth)], ma.Deletion(follow="readout")
    task = ma.Task(target=" dog", readout=seventh)
    ma.run(llama, ["a dull film"], methods=methods, metrics=[], task=task, out=tmp_path)
    run = ma.run(llama, ["a dull film"], methods=methods, metrics=[metric], task=task, out=tmp_path)
    example = llama.example("a dull film", " dog", readout=seventh)
    expected = [metric(llama, method(llama, example)).value for method in methods]
    assert run.frame().query("not shuffled")["value"].tolist() == pytest.approx(expected)
    with pytest.raises(ma.MechattrError, match="other settings.*seventh.*eighth"):
        ma.run(llama, ["a"], methods=methods, task=ma.Task(readout=eighth), out=tmp_path)


def test_version_2_opens_whole(tmp_path):
    run = ma.Run(shutil.copytree(FIXTURES / "run-v2", tmp_path / "run"))
    assert run.frame()["value"].tolist() == pytest.approx([1.2250935] * 2)
    attribution = run.attributions(0)["Uniform"]
    assert (attribution.example.readout.name, attribution.origin["name"]) == ("seventh", "tiny")
    assert run.failures()["reason"].tolist() == ["The column 'text' is empty."]


def test_methods_are_ranked_by_their_gain_over_the_shuffle(llama, tmp_path):
    def metric(model, attribution):
        raw = {"dense": 0.9, "dense, shuffled": 0.95, "sharp": 0.5, "sharp, shuffled": 0.2}
        return ma.Score(metric="m", method="", value=raw[attribution.method])

    methods = dict.fromkeys(["dense", "sharp"], ma.Uniform())
    settings = {"methods": methods, "metrics": {"m": metric}, "task": ma.Task(target=" dog")}
    assert ma.run(llama, ["a cat"] * 6, out=tmp_path / "a", **settings).winners() == {
        "m": ["sharp"]
    }
    uncontrolled = ma.run(llama, ["a cat"] * 6, out=tmp_path / "b", controls=[], **settings)
    assert uncontrolled.winners() == {"m": ["dense"]}


def test_one_extreme_row_does_not_decide(llama, tmp_path):
    rows = np.linspace(0, 1, 12)
    run = scripted(llama, tmp_path, {"lucky": [*rows[:-1], 1000], "steady": rows + 0.3})
    assert run.winners() == {"m": ["steady"]}
    assert set(run.summary()["ranked_by"]) == {"median gain"}


def test_a_method_that_doubts_its_rows_is_counted_and_cannot_win(llama, tmp_path):
    def metric(model, attribution):
        value = float(attribution.method == "coarse")
        return ma.Score(metric="m", method="", value=value)

    methods = {"coarse": ma.IntegratedGradients(steps=1), "a": ma.Saliency(), "b": ma.Uniform()}
    texts = [f"a dull{word}" for word in (" cat", " dog", " film", " movie", " sky", " food")]
    run = ma.run(llama, texts, methods=methods, metrics={"m": metric}, out=tmp_path)
    assert run.summary()["flagged"].tolist() == [6, 0, 0]
    assert run.winners() == {"m": ["a", "b"]}
    assert "Not ranked: coarse, which flagged 6 of its 6 rows" in run.report().to_html()
