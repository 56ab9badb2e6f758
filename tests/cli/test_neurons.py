import json

import pytest

import mechattr as ma
from mechattr.cli.main import main


def test_it_gives_what_python_gives_and_replaces_only_its_own(
    folders, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    flags = "--out n.html --out n.json --neuronpedia p.json --nodes 9".split()
    command = ["neurons", "The sky", "--target= is", f"--model={folders / 'llama'}", *flags]
    assert main(command) == main(command) == 0
    model = ma.load(folders / "llama")
    graph = ma.neuron_graph(model, model.example("The sky", " is"), 9)
    assert ma.NeuronGraph.load("n.json").frame().equals(graph.frame())
    assert str(graph.test) in capsys.readouterr().out
    assert json.loads((tmp_path / "p.json").read_text())["metadata"]["prompt"] == "The sky"
    (tmp_path / "p.json").write_text('{"metadata": {}}')
    assert main(command) == 1
    assert "no Neuronpedia graph that mechattr wrote" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [[], ["a", "--nodes=0"], ["a", "--out=a.json", "--neuronpedia=a.json"]]
)
def test_bad_flags_are_refused_before_loading(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["neurons", *flags, "--model=none"]) == 1
    assert "none" not in capsys.readouterr().err
