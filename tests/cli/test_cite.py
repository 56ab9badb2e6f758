"""`mechattr cite`, and the files that its documents come from."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest

import mechattr as ma
from mechattr.cli.main import main
from mechattr.data import documents
from tests import tiny
from tests.citations.helpers import DOCUMENTS, QUESTION, roomy


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    for name, text in DOCUMENTS.items():
        Path("notes", f"{name}.txt").write_text(text)


def read(*paths, **options):
    return documents.read_documents(list(map(Path, paths)), **{"encoding": "utf-8"} | options)


def test_the_command_gives_what_python_gives_and_never_cites_its_own_page(tmp_path, capsys):
    weights, model = roomy("llama")
    folder = tiny.saved(weights, "llama", tmp_path / "model")
    command = f"cite '{QUESTION}' --documents {tmp_path}/notes --model {folder} --max-tokens 6"
    for _ in range(2):
        assert main(shlex.split(f"{command} --out notes/c.html --out notes/c.json")) == 0
    named = {f"{name}.txt": text for name, text in DOCUMENTS.items()}
    expected = ma.cite(model, QUESTION, dict(sorted(named.items())), max_tokens=6)
    found = ma.Citations.load("notes/c.json")
    pd.testing.assert_frame_equal(found.frame(tested=True), expected.frame(tested=True))
    assert expected.finding in capsys.readouterr().out
    assert str(tmp_path) not in Path("notes/c.html").read_text() + Path("notes/c.json").read_text()


def test_names_hold_as_much_of_a_path_as_tells_them_apart():
    Path("notes/more").mkdir()
    Path("notes/more/sky.txt").write_bytes("\ufeffHi.\r\nYes.".encode())
    Path("notes/.DS_Store").write_bytes(b"\0\1")
    found = read("notes", "notes/sky.txt")
    assert list(found) == ["more/sky.txt", "sky.txt", "snow.txt"]
    assert found["more/sky.txt"] == "Hi.\nYes."


@pytest.mark.filterwarnings("ignore:.*the header is on line 3")
@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "title,text\nsky,One.\nsky,Two.\n", {}),
        ("a.CSV", "My notes\n\nTitle;Text\nsky;One.\n\nsky;Two.\n", {}),
        ("a.tsv", "id\tbody\nsky\tOne.\nsky\tTwo.\n", {"column": "body"}),
        ("a.json", json.dumps([{"name": "sky", "text": t} for t in ("One.", "Two.")]), {}),
    ],
)
def test_each_row_of_a_data_file_is_a_document(name, content, options):
    Path(name).write_text(content)
    assert read(name, **options) == {"sky": "One.", "sky (2)": "Two."}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", b"%PDF-1.4", "a.pdf is not plain text"),
        ("a.bin", b"\0\1", "a.bin is not plain text"),
        ("a.txt", "é".encode("cp1252"), "--encoding cp1252"),
        ("a.txt", b" \n", "a.txt is empty"),
        ("a.csv", b"text\n", "no rows"),
        ("a.csv", b"title,text\nsky,\n", "Row 1 of .*a.csv: The column 'text' is empty"),
        ("a.jsonl", b'{"body": "One."}\n', "Give --column, of body"),
        ("a.txt", b"A cat.\n" * 40, "over 200 characters"),
    ],
)
def test_a_file_that_cannot_be_cited_is_named_and_not_skipped(name, content, message, monkeypatch):
    monkeypatch.setattr(documents, "MOST_CHARACTERS", 200)
    Path("notes", name).write_bytes(content)
    with pytest.raises(ma.MechattrError, match=message):
        read("notes")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--documents notes", "Give the question"),
        ("Why?", "Give the question"),
        ("Why? --documents gone.txt", "Cannot read gone.txt"),
        ("Why? --documents rows.json --out rows.json", "is the input"),
        ("Why? --documents notes --method nope", "Unknown method"),
    ],
)
def test_it_refuses_before_it_loads_a_model(arguments, message, capsys):
    Path("rows.json").write_text('["One."]')
    assert main(shlex.split(f"cite {arguments} --model no/such")) == 1
    assert message in capsys.readouterr().err
