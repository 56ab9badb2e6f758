import copy

import pytest

import mechattr as ma
from mechattr.cli.main import main
from tests import tiny

CHAT = [{"role": "user", "content": "Name a fruit."}]
TEMPLATE = (
    "Note {{ strftime_now('%d %b %Y') }}\n"
    + tiny.CHAT
    + "{% if enable_thinking is false %}Yes{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made, own = tmp_path_factory.mktemp("chat"), copy.deepcopy(tiny.tokenizer_of("llama"))
    own.chat_template = TEMPLATE
    tiny.pair("llama")[0].save_pretrained(made)
    own.save_pretrained(made)
    return made


def test_options_reach_the_template_and_the_date_is_fixed(folder):
    plain = ma.load(folder)
    assert plain.example(CHAT).prompt.startswith("Note 26 Jul 2024\n")
    assert plain.example(CHAT).prompt.endswith("assistant\n")
    options = {"enable_thinking": False, "today": "2030-01-02"}
    example = ma.Model(plain.hooked, chat_options=options).generate(CHAT, 1)
    assert example.prompt.startswith("Note 02 Jan 2030\n")
    assert example.prompt.endswith("assistant\nYes")
    assert (
        "".join(t for t, own in zip(example.labels, example.user_text, strict=True) if own)
        == "Name a fruit."
    )
    for options, message in (({"enable_thinkin": 0}, "no option"), ({"today": "soon"}, "a date")):
        with pytest.raises(ma.MechattrError, match=message):
            ma.Model(plain.hooked, chat_options=options)


def test_a_run_stores_its_options_and_resumes_with_no_others(folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.csv").write_text("text\nHi\n")
    command = f"run data.csv --model {folder} --chat --max-tokens 1 --out r --method random"
    run = [*command.split(), "--metrics"]
    option = ["--chat-option", "enable_thinking=False"]
    assert main([*run, *option]) == main([*run, *option]) == 0
    assert ma.Run("r").attributions(0)["Random"].example.prompt.endswith("Yes")
    assert main(run) == 1
    assert "'enable_thinking': False, 'today': '2024-07-26'" in capsys.readouterr().err


def test_text_that_was_templated_by_hand_has_the_same_template(llama):
    chat = llama.example(CHAT)
    by_hand = llama.example(
        llama.hooked.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)
    )
    assert by_hand.tokens.equal(chat.tokens)
    assert by_hand.user_text.equal(chat.user_text)
    assert llama.example("user\nassistant\n").user_text[1:-1].all()
