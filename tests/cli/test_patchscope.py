import shlex

import pytest

import mechattr as ma
from mechattr.cli.main import main
from mechattr.cli.terminal import inert
from mechattr.viz.caption import one_line


@pytest.fixture
def mechattr(tmp_path, monkeypatch, capsys, folders):
    monkeypatch.chdir(tmp_path)
    start = f"patchscope --model {folders / 'llama'} "
    return lambda arguments: (main(shlex.split(start + arguments)), *capsys.readouterr())


def test_it_prints_each_layer_unpatched_patched_and_with_balor(mechattr, llama, tmp_path):
    status, out, _ = mechattr(
        "'a blue cat !' --word cat --prompt 'The {x} is' --alpha 3 --into-layer same --out a.html"
    )
    rows = {line.split()[0]: line for line in out.splitlines() if line.strip()}
    assert (status, "2" in rows, (tmp_path / "a.html").exists()) == (0, False, True)
    for layer in (0, 1):
        plain, balor = (
            ma.patchscope(llama, "a blue cat", None, "The {x} is", layer=layer, decode=d)
            for d in (None, ma.BALOR(3))
        )
        texts = [inert(one_line(text, 200)) for text in (plain.unpatched, plain.text, balor.text)]
        assert rows[str(layer)].split()[1:] == " ".join(texts).split()


def test_it_prints_and_draws_the_probabilities_of_answers(mechattr, llama, tmp_path):
    status, out, _ = mechattr(
        "'a blue cat' --prompt 'The {x} is' --answers blue green --bare 'a cat' --alpha 3 "
        "--into-layer 0 --out a.html"
    )
    rows = {line.split()[0]: line.split() for line in out.splitlines() if line.strip()}
    settings = {"prompt": "The {x} is", "layer": 1, "into_layer": 0, "answers": ["blue", "green"]}
    plain = ma.patchscope(llama, "a blue cat", **settings)
    balor = ma.patchscope(
        llama, "a blue cat", decode=ma.BALOR(3, contrast="patched"), plain="a cat", **settings
    )
    shares = [f"{p:.2f}" for p in (*plain.answers.values(), *balor.answers.values())]
    assert (status, rows["1"][3:]) == (0, shares)
    assert rows["no"][2:] == [f"{p:.2f}" for p in plain.unpatched_answers.values()]
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert all(f">{share}</td>" in page for share in shares)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("''", "Try: mechattr patchscope"),
        ("Hi --prompt 'x is'", "no placeholder"),
        ("Hi --prompt '{x} is' --word cat", "not in the text"),
        ("Hi --prompt '{x} is' --layer 9", "no layer 9"),
        ("Hi --prompt '{x} is' --answers blue", "two or more answers"),
    ],
)
def test_errors_name_the_cause(mechattr, arguments, message):
    status, _, err = mechattr(arguments)
    assert status == 1
    assert message in err
