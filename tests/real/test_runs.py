"""Runs on pretrained models. The fixture's folders are of version 1, but for `version-2`."""

import functools
import shutil
from pathlib import Path

import pandas as pd
import pytest

import mechattr as ma
from tests.real.conftest import SST2, pair
from tests.runs.test_course import correct

DISTILGPT2 = "distilbert/distilgpt2"
pytestmark = pytest.mark.real


@pytest.fixture
def resume(tmp_path, monkeypatch):
    fixtures = Path(__file__).parents[1] / "fixtures"
    monkeypatch.chdir(shutil.copytree(fixtures / "runs-distilgpt2", tmp_path / "runs"))

    def resume(file, target=" {answer}", methods=None):
        settings = {"methods": methods or [ma.Saliency()], "metrics": [ma.Deletion()]}
        task = ma.Task(target=target)
        return ma.run(pair(DISTILGPT2)[1], file, task=task, out=Path(file).stem, **settings)

    return resume


def texts(run):
    return [run.attributions(row)["Saliency"].example.text for row in run.frame()["row"].unique()]


def test_version_1_resumes_and_warns_only_of_a_users_function(resume):
    before = Path("clean/rows/000000.json").read_bytes()
    assert texts(resume("clean.csv")) == ["The sky is blue", "The grass is green"]
    assert Path("clean/rows/000000.json").read_bytes() == before

    def mine(model, example):
        return ma.Uniform()(model, example)

    with pytest.warns(ma.MechattrWarning, match="Cannot tell whether this is the method mine"):
        resume("clean.csv", methods=[mine])
    Path("clean.csv").write_text("text,answer\nThe sea is,blue\n")
    with pytest.raises(ma.MechattrError, match="the data have changed"):
        resume("clean.csv")


def test_a_cell_that_version_1_read_otherwise_keeps_its_result_and_warns(resume):
    with pytest.warns(ma.MechattrWarning, match="target was 'blue', and is ' blue'"):
        assert texts(resume("spaces.csv", "{answer}")) == ["The sky isblue", "The grass is green"]


@pytest.mark.filterwarnings("ignore:.*quotes are read as text")
def test_rows_that_version_1_joined_are_done_again_and_none_is_lost(resume):
    before = {file.name: file.read_bytes() for file in Path("quotes/rows").iterdir()}
    with pytest.warns(ma.MechattrWarning, match="Version 1 split quotes.tsv into other rows"):
        assert texts(resume("quotes.tsv")) == ["one A", '"two B', 'three" C', "four D"]
    del before["000000.json"]
    assert {file.name: file.read_bytes() for file in Path("quotes/misread").iterdir()} == before


@pytest.mark.usefixtures("resume")
def test_version_2_knows_what_made_it():
    model = pair(DISTILGPT2)[1].under(ma.ablate(ma.Site("z", layers=4, heads=0)))
    run = functools.partial(
        ma.run, model, "clean.csv", task=ma.Task(target=" {answer}"), out="version-2"
    )
    assert len(run(methods={"g": ma.Saliency()}, metrics={"m": ma.Deletion(points=2)}).frame()) == 4
    with pytest.raises(ma.MechattrError, match="not the method g"):
        run(methods={"g": ma.Occlusion()})


def test_another_head_is_refused_in_bfloat16(tmp_path):
    model = ma.load(DISTILGPT2, dtype="bfloat16", device="cpu")
    run = functools.partial(ma.run, examples=["The sky is"], methods=ma.Random(), out=tmp_path)
    run(model.under(ma.ablate(ma.Site("z", layers=4, heads=0))))
    with pytest.raises(ma.MechattrError, match=r"site of edit 0|another model"):
        run(model.under(ma.ablate(ma.Site("z", layers=2, heads=3))))


def test_labels_that_pandas_wrote_as_fractions_are_classes(tmp_path):
    good = ["warm and funny", "a great film", "i loved it", "beautifully made"]
    bad = ["dull and lifeless", "a terrible film", "i hated it", "badly made"]
    pd.DataFrame({"text": good + bad, "label": [1.0] * 4 + [0.0] * 4}).to_csv(tmp_path / "a.csv")
    assert correct(pair(SST2)[1], tmp_path / "a.csv", tmp_path / "run") == [True] * 8
