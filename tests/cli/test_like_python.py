"""A command gives what its Python call gives, and destroys nothing."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import mechattr as ma
from mechattr.cli.main import main
from tests import tiny
from tests.cli.helpers import ROWS

pytestmark = pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
PROMPT = "The sky is blue. A cat is up."


@pytest.fixture
def mechattr(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("text\na dull film\ngood food\n")
    Path("pairs.json").write_text(json.dumps(ROWS))

    def run(arguments, model="llama"):
        named = [] if arguments.startswith("report") else [f"--model={folders / model}"]
        return main([*shlex.split(arguments), *named]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("name", "method"), [("llama", ma.GradLRP()), ("bert", ma.AttnLRP())])
def test_explain(mechattr, name, method):
    model = tiny.model(name)
    assert mechattr(f"explain '{PROMPT}' --out a.json --metrics", name)[0] == 0
    found, expected = (
        ma.Attribution.load("a.json"),
        ma.explain(model, PROMPT, metrics=[]).attribution,
    )
    assert found.settings == expected.settings
    assert_close(found.scores, expected.scores)
    assert_close(method(model, expected.example).scores, expected.scores)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_run(mechattr, name):
    assert mechattr("run data.csv --out command", name)[0] == 0
    found, expected = ma.Run("command"), ma.run(tiny.model(name), "data.csv", out="python")
    assert found.settings == expected.settings
    assert_close(*(run.frame()["value"].to_numpy() for run in (found, expected)), equal_nan=True)
    assert len(found.frame()) == 2 * 3 * 2


def test_graph(mechattr, llama):
    assert mechattr(f"graph '{PROMPT}' --by words --out a.json --metrics")[0] == 0
    expected = ma.cage(llama, llama.generate(PROMPT), units=ma.words)
    assert_close(ma.Graph.load("a.json").raw, expected.raw, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_interactions(mechattr, name):
    model, text = tiny.model(name), "dullest films"
    assert mechattr(f"interactions '{text}' --samples a.json", name)[0] == 0
    found, game = ma.Samples.load("a.json"), ma.token_game(model, model.example(text))
    assert list(found.players) == list(game.players) == text.split()
    assert_close(found.values, game.scalar(found.masks))


def test_circuit(mechattr, llama):
    status, printed = mechattr("circuit pairs.json --method eap --edges 40 --out a.json")
    scores = ma.Circuit.load("a.json").scores
    finding = [
        one
        for one in llama.examples("pairs.json")
        if ma.EAP()(llama, one).found_on[0] in scores.found_on
    ]
    assert (status, "CPR" in printed) == (0, False)
    assert_close(scores.scores, ma.EAP()(llama, finding).scores, atol=1e-5, rtol=0)


def test_patchscope(mechattr, llama):
    printed = mechattr("patchscope 'a blue cat' --prompt 'The {x} is' --out a.html")[1]
    sweep = ma.patchscope_sweep(llama, "a blue cat", prompt="The {x} is")
    assert [one.layer != one.into_layer for one in sweep].count(True) == printed.count(" → ") == 4


@pytest.mark.slow
def test_no_file_holds_a_local_path(mechattr, folders, tmp_path):
    for command in (
        "explain 'a cat' --out a.html --out a.json",
        f"graph '{PROMPT}' --target ' Yes. Hi.' --out g.html --out g.json",
        "circuit pairs.json --method eap --edges 40 --out c.html --out c.json",
        f"run {tmp_path / 'data.csv'} --out run",
        "report run --out r.html --out r.csv",
    ):
        assert mechattr(command)[0] == mechattr(command)[0] == 0  # It may replace its own files.
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert folders.parent.name not in file.read_text(encoding="utf-8"), file
    assert ma.Attribution.load("a.json").origin["name"] == "llama"


@pytest.mark.parametrize(
    "command",
    [
        "circuit pairs.json --out pairs.json",
        "circuit pairs.json --mib pairs.json",
        "circuit pairs.json --mib new.json --out new.json",
        "report run --out data.csv",
        "report run --out mine.html",
        "explain 'a cat' --out run/run.json",
        "explain 'a cat' --out graph.json",
        "explain 'a cat' --method saliency random --out b.json",
        "graph 'a cat' --out run/rows/000000.json",
        "interactions 'a cat' --samples pairs.json",
        "patchscope 'a cat' --out mine.html",
    ],
)
def test_another_kind_of_file_is_never_replaced(mechattr, tmp_path, command):
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copytree(fixtures / "run-v3", "run")
    shutil.copy(fixtures / "graph-v3.json", "graph.json")
    Path("mine.html").write_text("<!doctype html><p>Mine")
    Path("b.random.json").write_text("{}")
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    status, printed = mechattr(command, model="none")
    assert (status, "Cannot load" in printed) == (1, False)
    assert before == {file: file.read_bytes() for file in tmp_path.rglob("*.*")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: {k: v for k, v in row.items() if k != "foil"}, "only one has a foil"),
        (lambda row: row | {"counterfactual": row["prompt"]}, "its own counterfactual"),
        (lambda row: row | {"target": "4"}, "with no space"),
    ],
)
def test_one_bad_pair_is_refused_before_anything_is_written(mechattr, change, message):
    Path("pairs.json").write_text(json.dumps([*ROWS[:-1], change(ROWS[-1])]))
    assert message in mechattr("circuit pairs.json --out c.json")[1]
    assert not Path("c.json").exists()
