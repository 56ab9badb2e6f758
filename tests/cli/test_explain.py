import html
import io
import shlex
import subprocess
import sys

import pytest
import transformers
from torch.testing import assert_close

import mechattr as ma
from mechattr.cli.main import main
from tests import tiny


@pytest.fixture
def explain(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(arguments, model="llama"):
        status = main(["explain", "--model", str(folders / model), *shlex.split(arguments)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.filterwarnings("ignore:.*much the same scores")
def test_the_main_job_prints_and_writes_what_the_library_computes(explain, llama, tmp_path):
    status, out, _ = explain("'The sky is' --out a.html --out a.json")
    expected = ma.explain(llama, "The sky is")
    assert status == 0
    assert_close(ma.Attribution.load("a.json").scores, expected.attribution.scores)
    page = html.unescape((tmp_path / "a.html").read_text(encoding="utf-8"))
    assert all(line in out and line in page for line in repr(expected).splitlines())
    assert "=" not in out


def test_metrics_that_are_added_get_a_table(explain, llama, tmp_path):
    _, out, _ = explain("'The sky is' --target ' blue' --metrics deletion --out a.html")
    expected = ma.explain(llama, "The sky is", " blue", metrics=[ma.Deletion()])
    for name, row in (("GradLRP", expected.scores), ("GradLRP, shuffled", expected.controls)):
        assert " ".join([name, *(f"{s.value:.3f}" for s in row)]) in " ".join(out.split())
        page = (tmp_path / "a.html").read_text(encoding="utf-8")
        assert f"<td>{row[0].steps[0]:.3f}</td>" in page


def test_no_other_librarys_bar_is_shown_and_it_is_left_as_it_was(explain, monkeypatch):
    bars = []

    def bar(items=None, *_, **options):
        bars.append(options.get("disable", False))
        return transformers.utils.logging.EmptyTqdm(items)

    monkeypatch.setattr("transformers.utils.logging.tqdm_lib.tqdm", bar)
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    assert explain("Hi --metrics")[0] == 0
    transformers.utils.logging.tqdm([])
    assert set(bars[:-1]) == {True}
    assert not bars[-1]


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--method grad-ellm --readout logit", ma.GradELLM()),
        ("--layers 2 --readout logit", ma.GradLRP(2)),
        ("--depth 1 --readout logit", ma.GradLRP(depth=1)),
        ("--method saliency --readout mine:seventh", ma.Saliency(readout=lambda x: x[:, 7])),
    ],
)
def test_flags_choose_the_method_and_the_readout(explain, llama, tmp_path, flags, method):
    (tmp_path / "mine.py").write_text("def seventh(logits): return logits[:, 7]")
    assert explain(f"'The sky is' {flags} --out a.json --metrics")[0] == 0
    expected = method(llama, llama.generate("The sky is", max_tokens=4, readout="logit"))
    assert_close(ma.Attribution.load("a.json").scores, expected.scores)


@pytest.mark.parametrize(("foil", "length"), [(" cat", 1), (" a good movie", 3)])
def test_the_models_own_answer_is_as_long_as_the_foil(explain, llama, foil, length):
    assert explain(f"'The sky is' --foil '{foil}' --metrics --out a.json")[0] == 0
    found = ma.explain(llama, "The sky is", foil=foil, metrics=[]).attribution
    assert len(found.example.targets) == len(ma.Attribution.load("a.json").rows) == length


def test_with_a_foil_the_metrics_judge_the_contrast(explain):
    command = "'The sky is' --target ' blue' --foil ' cat' --metrics deletion"
    assert "ignores the foil" not in explain(command)[1]
    assert "Deletion: it ignores the foil" in explain(f"{command} --follow prediction")[1]


def test_tokens_are_coloured_on_a_terminal_and_control_characters_stay_text(explain, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "COLORTERM": "truecolor", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _ = explain("'[bold]a \x1b[2J' --target ' B' --metrics")
    assert "48;2;236;154;64m" in out
    assert "\x1b[2J" not in out


def test_several_methods_take_shared_and_own_settings(explain):
    status, out, _ = explain(
        "'a dull film' --method occlusion kernel-shap grad-ellm.published --units words --target 2 "
        "--kernel-shap.baseline zero --loosen false --metrics deletion cost --runs 1 --out a.json",
        "bert",
    )
    assert status == 0
    assert 'Answer: "positive"' in out
    assert "Cost ↓" in out
    assert [
        ma.Attribution.load(f"a.{n}.json").method
        for n in ("occlusion", "kernel-shap", "grad-ellm.published")
    ] == [
        "Occlusion(units=words)",
        "KernelSHAP(units=words, baseline='zero')",
        "GradELLM(loosen=False, gradient_at='after', kv_map='tile')",
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        "--method saliency 'Name a fruit.' --chat --metrics",
        "--chat --method saliency 'Name a fruit.' --norm true --metrics",
        "--norm true 'Name a fruit.' --chat --method saliency --metrics",
    ],
)
def test_the_prompt_may_stand_anywhere(explain, arguments):
    assert explain(f"{arguments} --out a.json")[0] == 0
    assert "user\nName a fruit.<|end|>" in ma.Attribution.load("a.json").example.text


def test_the_users_own_method(explain, tmp_path):
    source = (
        "import mechattr as ma\ndef by_id(m, e): return ma.Attribution(e, e.tokens * e.visible)"
    )
    (tmp_path / "my_method.py").write_text(source)
    status, out, _ = explain(
        "'a dull film' --method my_method:by_id --metrics soft-nc --routing fixed"
    )
    assert status == 0
    assert "my_method:by_id, shuffled" in out
    assert "SoftNC with routing fixed" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("''", "prompt is empty"),
        ("'" + " cat" * 99 + "'", "100 tokens, but the model's context holds 64"),
        ("Hi --model ./nowhere/at/all", "Cannot load the model"),
        ("Hi --method gradelm", "Did you mean 'grad-ellm'"),
        ("Hi --method saliency.published", "Available: inseq"),
        ("Hi --method nowhere:Mine", "Cannot import nowhere:Mine"),
        ("Hi --metrics truth", "Unknown metric 'truth'"),
        ("Hi --layers many", "cannot take layers='many'"),
        ("Hi --out no/a.html", "no folder"),
        ("Hi --out a.pdf", ".html or .json"),
    ],
)
def test_a_users_error_is_one_short_message(explain, arguments, message):
    status, out, err = explain(arguments)
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("mechattr: error: ")
    assert message in err


@pytest.mark.parametrize(
    "arguments", [["--help"], ["explain", "--help"], ["explain", "Hi", "--out", "no/a.html"]]
)
def test_help_and_early_errors_do_not_import_torch(arguments):
    code = (
        "import atexit, sys; from mechattr.cli.main import main;"
        f"atexit.register(lambda: print('torch' in sys.modules)); main({arguments!r})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("False\n")


@pytest.mark.slow
def test_explaining_imports_no_library_that_only_other_commands_need(folders, tmp_path):
    arguments = ["explain", "The sky is", "--model", str(folders / "llama"), "--out", "a.html"]
    code = (
        f"import sys; from mechattr.cli.main import main; main({arguments!r});"
        "print({'sklearn', 'scipy.stats', 'lightgbm', 'matplotlib'} & sys.modules.keys())"
    )
    out = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path)
    assert "Verdict" in out
    assert not tiny.IS_BRIDGE or out.endswith("set()\n")


def test_help_lists_a_methods_settings(explain, capsys):
    with pytest.raises(SystemExit):
        explain("--method integrated-gradients --help")
    assert "--integrated-gradients.steps" in capsys.readouterr().out


def test_a_pipe_that_takes_only_ascii_gets_escapes(explain, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    assert explain("Grüße --target ' B' --metrics deletion")[0] == 0
    assert rb"Gr\xfc\xdfe" in pipe.buffer.getvalue()
