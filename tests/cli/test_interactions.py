import shlex

import pytest

import mechattr as ma
from mechattr.cli.main import main


@pytest.fixture
def mechattr(tmp_path, monkeypatch, capsys, folders):
    monkeypatch.chdir(tmp_path)
    start = f"interactions --model {folders / 'bert'} "
    return lambda arguments: (main(shlex.split(start + arguments)), *capsys.readouterr())


def test_it_names_the_strongest_pair_and_keeps_its_masks(mechattr, bert, tmp_path):
    command = "'a dull film !' --baseline unk --top 1 --samples a.json --out a.html"
    status, out, _ = mechattr(command)
    game = ma.token_game(bert, bert.example("a dull film !"), ma.words, baseline="unk")
    (pair,) = ma.ProxySPEX()(game).strongest(k=1)
    assert status == 0
    assert "Exact, from 16 calls" in out
    assert [*" + ".join(pair.names).split(), f"{pair.score:+.3g}"] in [
        line.split()[:4] for line in out.splitlines()
    ]
    assert (tmp_path / "a.html").exists()
    assert mechattr(command)[1] == out
    assert "other players" in mechattr("'good food' --samples a.json")[2]
    assert len(ma.Samples.load("a.json")) == 16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("''", "Try: mechattr interactions"),
        ("Hi --order 1", "at least 2"),
        ("Hi --out a.json", "End it in .html"),
        ("'one two three four five six' --budget 5", "too small"),
    ],
)
def test_errors_name_the_cause(mechattr, arguments, message):
    status, _, err = mechattr(arguments)
    assert status == 1
    assert message in err
