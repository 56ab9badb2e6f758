import shlex

import pytest

import mechattr as ma
from mechattr.cli.main import main
from tests.methods.helpers import OUTPUT, PROMPT

pytestmark = pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")


@pytest.fixture
def mechattr(tmp_path, monkeypatch, capsys, folders):
    monkeypatch.chdir(tmp_path)
    model = f" --model {folders / 'llama'} --target '{OUTPUT}'"
    return lambda arguments: (main(shlex.split(arguments + model)), *capsys.readouterr())


def test_it_prints_the_top_sources_and_writes_the_page(mechattr, llama, tmp_path):
    status, out, _ = mechattr(
        f"graph '{PROMPT}' --method clp --of grass --top 2 --metrics lds --out a.html --out a.json"
    )
    graph = ma.cage(llama, llama.example(PROMPT, OUTPUT), ma.CLP(baseline="neutral"))
    first, second, last = graph.sources(1).argsort(descending=True)
    assert status == 0
    assert out.index("g1: The grass.") < out.index(graph.labels[first])
    assert out.index(graph.labels[first]) < out.index(graph.labels[second])
    assert graph.labels[last] not in out
    assert f"{ma.LDS(of='grass')(llama, graph.attribution()).value:.3f}" in out
    assert ma.Graph.load("a.json").total.allclose(graph.total, atol=1e-4)
    assert "A good movie!" in (tmp_path / "a.html").read_text(encoding="utf-8")


def test_the_filler_is_not_eos_unless_that_is_asked_for(mechattr, llama):
    example = llama.example(PROMPT, OUTPUT)
    for flags, method in [
        ("", ma.GradELLM.cage()),
        ("--method perturbation", ma.Perturbation(baseline="space")),
        ("--method perturbation --baseline eos", ma.Perturbation(baseline="eos")),
        ("--method perturbation.published", ma.Perturbation.published()),
    ]:
        assert mechattr(f"graph '{PROMPT}' {flags} --out a.json")[0] == 0
        assert ma.Graph.load("a.json").raw.allclose(ma.cage(llama, example, method).raw, atol=1e-4)


def test_cage_takes_its_base_by_name(mechattr):
    status, out, _ = mechattr(
        f"explain '{PROMPT}' --method cage --base clp.published --credit row --metrics top-k-drop "
        "--context fruit: --of 0"
    )
    assert status == 0
    assert "CLP(baseline eos, length_weighted True, measure published), credit row" in out
    assert "TopKDrop with of 0, context fruit:" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("graph ''", "Try: mechattr graph"),
        ("graph Hi --method clp infill", "one method"),
        ("graph Hi --metrics cost", "judge a method"),
        ("graph Hi --of 7", "no part 7"),
    ],
)
def test_errors_name_the_cause(mechattr, arguments, message):
    status, _, err = mechattr(arguments)
    assert status == 1
    assert message in err


def test_rollouts_are_printed_and_drawn(mechattr, llama, tmp_path):
    status, out, _ = mechattr(f"graph '{PROMPT}' --rollouts 2 --out a.html --metrics")
    expected = ma.rollouts(llama, llama.example(PROMPT, OUTPUT), most=2)
    assert status == 0
    assert str(expected) in out
    assert str(expected.steps[0]) in (tmp_path / "a.html").read_text(encoding="utf-8")
