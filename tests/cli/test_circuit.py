import json
import re

import pandas as pd
import pytest

import mechattr as ma
from mechattr.cli.main import main
from tests.cli.helpers import ROWS


@pytest.fixture
def circuit(folders, tmp_path, capsys):
    """Runs the command, and gives its exit code and all that it printed."""

    def run(file, *flags, model="llama"):
        code = main(["circuit", str(tmp_path / file), f"--model={folders / model}", *flags])
        # The bar that shows weights loading has its speed in it.
        return code, re.sub(r".*Loading weights.*\n", "", "".join(capsys.readouterr()))

    return run


def write(tmp_path, rows):
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "pairs.jsonl"


def test_it_finds_tests_draws_and_saves(circuit, tmp_path):
    outputs = [f"--out={tmp_path / name}" for name in ("c.html", "c.json")]
    code, text = circuit(
        write(tmp_path, ROWS), "--curve", *outputs, f"--mib={tmp_path / 'mib.json'}"
    )
    assert code == 0
    assert "3 pairs find the circuit, and 3 test it" in text
    assert "CPR" in text
    found = ma.Circuit.load(tmp_path / "c.json")
    assert f"The circuit, of {len(found)} edges" in text
    assert "None of these pairs was used" in (tmp_path / "c.html").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "mib.json").read_text())["cfg"]["n_layers"] == 3


def test_every_format_keeps_the_answers_spaces(circuit, tmp_path):
    flags, frame = ["--edges=40", "--no-curve", "--method=eap"], pd.DataFrame(ROWS)
    expected = circuit(write(tmp_path, ROWS), *flags)
    frame.to_csv(tmp_path / "a.csv")
    frame.rename(columns=str.title).to_csv(tmp_path / "b.csv", sep=";", quoting=1, index=False)
    frame.to_csv(tmp_path / "c.tsv", sep="\t", index=False)
    frame.to_parquet(tmp_path / "d.parquet")
    for name in ("a.csv", "b.csv", "c.tsv", "d.parquet"):
        assert circuit(name, *flags) == expected
    lines = [", ".join(cell.strip() for cell in row) for row in [list(frame), *frame.to_numpy()]]
    (tmp_path / "e.csv").write_text("\n".join(lines))
    assert "with no space. Give --target ' {target}'" in circuit("e.csv", *flags)[1]
    assert circuit("e.csv", *flags, "--target= {target}", "--foil= {foil}") == expected


def test_unequal_pairs_are_refused_aligned_or_skipped(circuit, tmp_path):
    longer = ROWS[0] | {"prompt": "The sky is", "counterfactual": "The good good food is"}
    file, flags = write(tmp_path, [*ROWS, longer]), ["--edges=40", "--no-curve"]
    code, text = circuit(file, *flags)
    assert code == 1
    assert "Row 6: 'The sky is' has 4 tokens" in text
    assert "has 6. Give --unequal" in text
    assert "1 of 7 pairs differ in length" in circuit(file, *flags, "--unequal=skip")[1]
    code, text = circuit(file, *flags, "--unequal=align")
    assert code == 0
    assert "4 pairs find the circuit, and 3 test it" in text


def test_lists_are_sets_of_tokens(circuit, tmp_path):
    rows = [row | {"target": [" blue", " hot"], "foil": [" green", " cold"]} for row in ROWS]
    code, text = circuit(write(tmp_path, rows), "--edges=40", "--readout=probability")
    assert code == 0
    assert "The probability of" in text


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS[:3], [], "at least 4"),
        (ROWS[:1] * 6, [], "There are 1 different pairs"),
        ([{"prompt": "a"}] * 4, [], "Unknown column 'counterfactual'"),
        ([*ROWS, ROWS[0] | {"target": ""}], [], "Row 6 of"),
        (["just text"] * 4, [], "A pair needs columns"),
        (ROWS, ["--edges=99999"], "Lower --edges"),
        (ROWS, ["--steps=0"], "at least 1"),
        (ROWS, ["--out=c.png"], "End it in"),
    ],
)
def test_bad_input_names_its_cause(rows, flags, message, circuit, tmp_path):
    code, text = circuit(write(tmp_path, rows), *flags)
    assert code == 1
    assert message in text


def test_a_classifier_is_refused(circuit, tmp_path):
    assert "has no edges" in circuit(write(tmp_path, ROWS), model="bert")[1]
