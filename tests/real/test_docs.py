"""The examples in the README and the manual run as they are written."""

import functools
import os
import re
import runpy
import shlex
import shutil
import sysconfig
from pathlib import Path

import nbclient
import nbformat
import plotly.offline
import pytest

import mechattr as ma
from mechattr.adapters.loading import load_hooked
from mechattr.cli.main import main
from tests.real.conftest import CHAT, READER, require

ROOT = Path(__file__).parents[2]
TEXTS = {
    page.name: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
COMMANDS = [
    found
    for text in TEXTS.values()
    for found in re.findall(
        r'mechattr ((?:explain|graph|interactions|neurons|patchscope) ".*)', text
    )
]
# What the text of a page says that its examples find.
FINDINGS = {
    "mechanisms.md": [
        r"The graph holds.*features=\[1318\]",
        r"layers=\[7\], heads=\[4\]",
        r"subject: attention 0\.0.*\nnext words: attention 0\.[3-6]",
        r"Faithfulness\((0\.[7-9]|1\.[0-2]).* with 1 direction.*random circuits 0\.0",
        r"1318 .*moves [23]\d%.*\n.*1318 .*moves [5-9]\d%",
    ],
    "models.md": [r"tensor\(8\.5[89]"],
    "fine-tuning.md": [r"Layer 2 carries it", r"tensor\(\[-8\.7.* (tensor\(.*\)).*\n\1"],
    "citations.md": [r"rests on one passage.*\n.*vault, characters 18 to 48"],
    "ioi.md": [
        r"\[9\], heads=\[9\].*\[9\], heads=\[6\].*\[10\], heads=\[7\].*\[11\], heads=\[10\]",
        r"\[8\], heads=\[10\].*\[7\], heads=\[9\].*\[8\], heads=\[6\]",
        r" 5 +5 .*\n.* 6 +9 .*\n.* 3 +0 ",
        r"\('9.9', '10.2'\) -",
    ],
}

pytestmark = pytest.mark.real
loaded_once = functools.lru_cache(maxsize=3)(load_hooked)


@pytest.fixture(autouse=True)
def _shared_weights(monkeypatch):
    def load(name, tokenizer, options):
        is_on_the_hub = isinstance(name, str) and not Path(name).exists()
        return (loaded_once if is_on_the_hub else load_hooked)(name, tokenizer, options)

    monkeypatch.setattr("mechattr.runtime.model.load_hooked", load)


@pytest.mark.parametrize("page", [name for name, text in TEXTS.items() if "```python" in text])
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "docs" / "blimp.jsonl", tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert printed or len(list(tmp_path.iterdir())) > 1
    for found in FINDINGS.get(page, ()):
        assert re.search(found, printed), found


def test_the_circuit_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ask = "The capital of {} is the city of"
    places = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
    rows = [f"{ask.format(a)},{ask.format('Germany')}, {b}, Berlin" for a, b in places.items()]
    Path("pairs.csv").write_text("\n".join(["prompt,counterfactual,target,foil", *rows]))
    (command,) = re.findall(r"^mechattr (.*)", TEXTS["circuits.md"], re.MULTILINE)
    assert main(shlex.split(command)) == 0
    assert "CPR" in capsys.readouterr().out
    assert len(ma.Circuit.load("circuit.json")) < 32_491 / 4


def test_the_cite_command(tmp_path, monkeypatch, capsys):
    require(READER)
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    Path("notes/sky.txt").write_text("The sky is blue. It rained on Monday.")
    Path("notes/vault.txt").write_text("The vault is old. The code of the vault is 4417.")
    (command,) = re.findall(r"^mechattr (cite .*)", TEXTS["citations.md"], re.MULTILINE)
    assert main(shlex.split(command)) == 0
    assert 'vault.txt, characters 18 to 48: "The code of' in capsys.readouterr().out
    assert "<mark" in Path("cited.html").read_text(encoding="utf-8")


def test_the_check_command(capsys):
    (command,) = re.findall(r"^mechattr (.*)", TEXTS["families.md"], re.MULTILINE)
    assert main(shlex.split(command)) == 0
    assert "Nothing differs" in capsys.readouterr().out


def test_the_run_and_its_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("reviews.csv").write_text("review\na dull film\nwarm and funny\n")
    commands = re.findall(r"^mechattr (.*)", TEXTS["runs.md"], re.MULTILINE)
    assert [main(shlex.split(command)) for command in commands] == [0, 0]
    assert "Failed" not in capsys.readouterr().out
    assert Path("report.html").exists()


@pytest.mark.filterwarnings("default::mechattr.support.errors.MechattrWarning")
@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, tmp_path, monkeypatch, capsys):
    for name in (CHAT, READER):
        if name in command:
            require(name)
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(command)) == 0
    headings = {"interactions": "not + bad", "patchscope": "BALOR", "explain": "Verdict"}
    heading = (headings | {"neurons": "The graph holds"}).get(command.split()[0], "shuffled")
    assert heading in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == re.findall(r"--out (\S+)", command)


@pytest.mark.parametrize(("color", "found"), [("purple", [0.32, 0.81]), ("green", [0.18, 0.10])])
def test_the_patchscope_command_reads_the_stated_color(color, found, tmp_path, monkeypatch, capsys):
    require(READER)
    monkeypatch.chdir(tmp_path)
    (command,) = re.findall(r"^mechattr (.*)", TEXTS["patchscopes.md"], re.MULTILINE)
    assert main(shlex.split(command.replace("a purple", f"a {color}"))) == 0
    shares = re.findall(r"0\.\d\d", capsys.readouterr().out)
    assert [float(shares[-4]), float(shares[-2])] == pytest.approx(found, abs=0.015)


def test_the_api_reference_is_up_to_date_and_complete():
    assert runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]() == TEXTS["api.md"]
    for module in (ma, ma.viz, ma.bias):
        things = (getattr(module, name) for name in module.__all__)
        assert all(thing.__doc__ for thing in things)


def test_the_api_reference_gives_a_class_its_own_definition_alone():
    (clp,) = re.findall(r"### ma.CLP\n(.*?)###", TEXTS["api.md"], re.DOTALL)
    assert ma.Perturbation.__doc__.splitlines()[0] not in clp
    assert "[ma.Perturbation](#maperturbation)" in clp


def test_the_tutorial_runs_in_jupyter_with_no_copy_of_plotly(tmp_path):
    notebook = nbformat.read(ROOT / "docs" / "tutorial.ipynb", 4)
    notebook.cells += [nbformat.v4.new_code_cell("heads") for _ in range(10)]
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [one for cell in notebook.cells for one in cell.get("outputs", ())]
    shown = [one.data for one in outputs if "data" in one]
    assert sum("application/vnd.plotly.v1+json" in one for one in shown) == 13
    assert "Which layers and heads matter" in shown[-2]["text/html"]
    assert len(nbformat.writes(notebook)) < len(plotly.offline.get_plotlyjs()) / 4
    assert not any(re.search("(Mechattr|Question)Warning", one.get("text", "")) for one in outputs)
    assert (tmp_path / "french.svg").exists()


def test_links_lead_to_pages_and_headings():
    for page, text in TEXTS.items():
        for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            assert (ROOT / ("" if page == "README.md" else "docs") / (file or page)).exists()
            titles = re.findall(r"^#+ (.*)", TEXTS.get(Path(file or page).name, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not heading or heading in slugs


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("name_movers", r"9\.9 \+\S+ \(a published name mover.*\(a published backup"),
        ("new_intervention", r"GradELLM\S+ .*, with no sink, PiSoftNS: 0\.\d+"),
        ("new_method", r"normed_attention +0\.\d+"),
        (
            "fact_features",
            r"ablation \+[23]\.\d+\n.*at most 0\.\d+.*' Paris'.*Confirmed.*Brazil.*steered: French",
        ),
        ("sentiment_direction", r"model 5\.\d+, without the direction 2\..*random one 5\."),
    ],
)
def test_worked_scripts(script, found, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.syspath_prepend(ROOT / "experiments" / "examples")
    file = ROOT / "experiments" / "examples" / f"{script}.py"
    runpy.run_path(str(file), run_name="__main__")
    assert re.search(found, capfd.readouterr().out, re.DOTALL)
    assert Path(f"{script}.html").exists()
    assert len(file.read_text(encoding="utf-8").splitlines()) < 60
