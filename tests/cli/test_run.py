import shlex

import pandas as pd
import pytest

import mechattr as ma
from mechattr.cli.main import main


@pytest.fixture
def mechattr(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text(
        "Words;label\na dull film;0\n;1\ngood food , a good movie;2\nYes;1\n"
    )
    return lambda arguments: (main(shlex.split(arguments)), *capsys.readouterr())


def test_run_then_report(mechattr, folders, tmp_path):
    status, out, _ = mechattr(
        f"run data.csv --model {folders / 'bert'} --methods saliency random --metrics deletion "
        "--points 2 --text-column words --target {label} --limit 3 --out results"
    )
    summary = ma.Run("results").summary()
    assert status == 0
    assert (
        summary[["metric", "n", "failed"]].to_numpy().tolist() == [["Deletion(points=2)", 2, 1]] * 2
    )
    assert f"{summary['mean'][0]:.3f}" in out
    assert "first in row 1: The column 'words' is empty." in out
    assert mechattr("report results --out a.csv --out a.html")[1].startswith(out)
    assert pd.read_csv("a.csv")["mean"].tolist() == pytest.approx(summary["mean"].tolist())
    assert "good food" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_a_run_in_which_every_row_fails_leaves_the_folder_to_the_next(mechattr, folders):
    command = (
        f"run data.csv --model {folders / 'llama'} --text-column words --methods saliency "
        "--metrics deletion --out results"
    )
    status, _, err = mechattr(f"{command} --max-tokens 5000")
    assert status == 1
    assert "Nothing succeeded. Row 0:" in err
    assert mechattr(f"{command} --max-tokens 2")[0] == 0
    assert ma.Run("results").summary()["n"].tolist() == [3]


def test_a_dry_run_shows_the_first_row_and_writes_nothing(mechattr, folders, tmp_path):
    (tmp_path / "data.csv").write_text("text\nGrüße\nhot\n", encoding="cp1252")
    command = f"run data.csv --model {folders / 'llama'} --methods saliency --dry-run"
    assert "--encoding cp1252" in mechattr(command)[2]
    for flags in ("", "--out results"):
        status, out, _ = mechattr(f"{command} --encoding cp1252 {flags}")
        assert status == 0
        assert "Data: data.csv, 2 rows." in out
        assert "Grüße" in out
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run data.csv", "Give the data and a folder"),
        ("run lost.csv --out results", "Cannot read lost.csv"),
        ("run data.csv --out results", "no header with one of text"),
        ("run data.csv --text-column words --out data.csv", "Cannot write to data.csv"),
        ("report .", "not a run folder"),
        ("report . --out a.pdf", ".html or .csv"),
    ],
)
def test_errors_come_before_the_model_is_loaded(mechattr, arguments, message):
    status, _, err = mechattr(arguments + " --model ./none" * arguments.startswith("run"))
    assert status == 1
    assert message in err
