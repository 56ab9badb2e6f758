"""What earlier releases stored keeps the meaning that their defaults gave it."""

import dataclasses
import shutil
from pathlib import Path

import pytest

import mechattr as ma
from mechattr.core import earlier_defaults
from mechattr.support.settings import describe, spelled_out

FIXTURES = Path(__file__).parents[1] / "fixtures"
OLD_PERTURBATION = "Perturbation(units=sentences, baseline='eos', length_weighted=False)"
RUNS = sorted(file.parent for file in FIXTURES.rglob("run.json"))


@pytest.mark.parametrize(
    ("name", "is_encoder", "meant"),
    [
        ("Occlusion", False, ma.Occlusion(baseline="mean")),
        ("Occlusion(units=words), shuffled", True, ma.Occlusion(units=ma.words, baseline="mask")),
        ("Occlusion(units=<lambda>)", False, ma.Occlusion(units=lambda _: [], baseline="mean")),
        ("IntegratedGradients", True, ma.IntegratedGradients(steps=50, baseline="pad")),
        ("Deletion(points=2)", False, ma.Deletion(baseline="zero", points=2, follow="prediction")),
        ("MAS(baseline='neutral')", False, ma.MAS(follow="prediction")),
        ("PiSoftNC", False, ma.PiSoftNC(follow="prediction")),
        ("CAGE(credit='row')", False, ma.CAGE(ma.Perturbation(baseline="eos"), credit="row")),
        ("CAGE(CLP, raw)", False, ma.CLP(baseline="eos")),
        ("GradELLM(layers=2)", False, ma.GradELLM(layers=2)),
        ("Rollout", False, ma.Rollout()),
    ],
)
def test_a_name_is_spelled_out_as_the_method_that_it_stood_for(name, is_encoder, meant):
    assert earlier_defaults.settings_of(name, is_encoder) == spelled_out(meant).replace(
        ", clip_by=None",
        "",  # No stored name could have it.
    )


@pytest.mark.parametrize("name", ["mine", "my method", "", "((", "__import__('os').abort()"])
def test_a_users_own_name_has_no_settings(name):
    assert earlier_defaults.settings_of(name, False) is None


def test_a_graph_and_a_grid_say_which_default_made_them(tmp_path):
    graph = ma.Graph.load(FIXTURES / "graph-v2-defaults.json")
    grid = ma.Grid.load(FIXTURES / "grid-v1-defaults.json")
    assert (graph.method, graph.base.settings) == ("Perturbation", OLD_PERTURBATION)
    assert grid.settings == spelled_out(ma.DeepLIFT(baseline="mean"))
    graph.save(tmp_path / "a.json")
    assert ma.Graph.load(tmp_path / "a.json").base.settings == OLD_PERTURBATION
    for view, settings in [
        (ma.viz.graph(graph), OLD_PERTURBATION),
        (ma.viz.grid(grid), grid.settings),
    ]:
        facts = view.sections[0].caption.facts
        assert (facts["Settings"], facts["Model"]) == (settings, "tiny")


@pytest.mark.filterwarnings("ignore:The graph of")
def test_the_settings_that_a_migration_gives_compute_the_stored_scores(llama):
    stored = ma.Graph.load(FIXTURES / "graph-v2-defaults.json")
    assert ma.cage(llama, stored.example, ma.Perturbation(baseline="eos")).raw.allclose(
        stored.raw, atol=1e-3
    )
    assert not ma.cage(llama, stored.example).raw.allclose(stored.raw, atol=1e-3)


def test_todays_versions_open_whole(llama):
    attribution = ma.Attribution.load(FIXTURES / "attribution-v3.json")
    assert attribution.settings == "Occlusion(units=None, baseline='neutral', readout=None)"
    assert (attribution.target_labels, len(attribution.example.whole_foil)) == (
        [" blue vs one two"],
        2,
    )
    assert ma.Occlusion()(llama, attribution.example).scores.allclose(attribution.scores, atol=1e-3)
    assert "'neutral'" in ma.Graph.load(FIXTURES / "graph-v3.json").base.settings
    assert "'neutral'" in ma.Grid.load(FIXTURES / "grid-v2.json").settings
    assert "'neutral'" in ma.Run(FIXTURES / "run-v3").settings["method Perturbation"]


def test_a_foil_that_was_read_after_the_target_opens_and_is_not_run(llama):
    stored = ma.Attribution.load(FIXTURES / "attribution-v1-foil.json")
    assert "two vs dog" in ma.viz.tokens(stored).to_html()
    for run in (llama.score, lambda example: ma.Deletion()(llama, stored)):
        with pytest.raises(ma.MechattrError, match="Make it again"):
            run(stored.example)


@pytest.mark.parametrize("folder", RUNS, ids=lambda folder: folder.name)
def test_every_stored_run_reports_whole(folder):
    run = ma.Run(folder)
    assert run.summary()["n"].sum() == (~run.frame()["shuffled"]).sum() > 0
    assert "damaged" not in " ".join(run.failures()["reason"])
    assert "/home/" not in run.report().to_html()


def test_an_earlier_run_keeps_its_settings_and_is_not_added_to(llama, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-v2-defaults", tmp_path / "run")
    before = {file: file.read_bytes() for file in folder.rglob("*.json")}
    with pytest.raises(ma.MechattrError, match="earlier release.*run into a new folder"):
        ma.run(
            llama, ["A cat."], methods=ma.Perturbation(), task=ma.Task(target=" cat"), out=folder
        )
    assert before == {file: file.read_bytes() for file in folder.rglob("*.json")}
    run = ma.Run(folder)
    assert run.settings["method Perturbation"] == run.attributions(0)["Perturbation"].settings
    assert run.settings["method Perturbation"] == OLD_PERTURBATION
    assert "baseline='zero'" in run.settings["metric Deletion(points=2)"]
    assert "steps=50, baseline=&#39;mean&#39;" in run.report().to_html()


def test_a_default_that_changes_is_another_method(llama, tmp_path, monkeypatch):
    settings = {"task": ma.Task(target=" cat"), "metrics": [], "out": tmp_path}
    ma.run(llama, ["A cat."], methods=ma.Occlusion(), **settings)
    (baseline,) = (one for one in dataclasses.fields(ma.Occlusion) if one.name == "baseline")
    monkeypatch.setattr(baseline, "default", "zero")
    assert describe(ma.Occlusion(baseline="zero")) == "Occlusion"
    with pytest.raises(ma.MechattrError, match="differ in: baseline"):
        ma.run(llama, ["A cat.", "A dog."], methods=ma.Occlusion(baseline="zero"), **settings)
