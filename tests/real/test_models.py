import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import mechattr as ma
from tests.real.conftest import CHAT, GPT2, SST2, T5, example, pair, require

pytestmark = pytest.mark.real
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", [GPT2, CHAT, SST2])
def test_ids_and_logits_equal_plain_transformers(name):
    (weights, model), made = pair(name), example(name)
    ours = model.logits(made.tokens)
    assert_close(ours, weights(made.tokens[None]).logits.view_as(ours), atol=1e-3, rtol=1e-4)
    ids = transformers.AutoTokenizer.from_pretrained(name)(made.prompt)["input_ids"]
    assert made.tokens[: made.n_prompt].tolist() == ids


def test_a_chat_model_end_to_end():
    weights, model = pair(CHAT)
    messages = [{"role": "user", "content": "Name a fruit."}]
    made = model.generate(messages, max_tokens=4)
    inputs = model.hooked.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert made.tokens.equal(weights.generate(**inputs, max_new_tokens=4, do_sample=False)[0])
    fast = ma.GradELLM()(model, made)
    slow = ma.GradELLM()(model.under(ma.Site("embed").edit(lambda x: x)), made)
    assert_close(fast.scores, slow.scores, atol=1e-3 * float(slow.scores.max()), rtol=0)
    assert fast.by(ma.words).labels[1:5] == ["Name", "a", "fruit", "."]
    ends = ma.PiSoftNS(grid=(1e-9, 1), draws=1, stride=3, routing=ma.fixed)(model, fast)
    assert ends.curve.tolist() == pytest.approx([0, 1], abs=1e-2)


def test_real_tokenizers_on_the_hard_cases():
    gpt2, bert = pair(GPT2)[1], pair(SST2)[1]
    with pytest.warns(ma.MechattrWarning, match="ends in a space"):
        assert gpt2.example("The capital is ", "Paris now").target_labels == ("Paris", " now")
    long_foil = gpt2.example("A", " cat", foil=" hippopotamus")
    assert long_foil.target_labels == (" cat vs hippopotamus",)
    for model in (gpt2, bert):
        made = model.example("unbelievable\nnews , Grüße 你好")
        pooled = ma.Random()(model, made).by(ma.words)
        assert " ".join(pooled.labels).count("unbelievable news , Grüße 你 好") == 1
    assert bert.example("a dull film").output == "NEGATIVE"


def test_the_experiment_finds_that_its_head_matters(monkeypatch):
    pair(GPT2)
    monkeypatch.setattr(sys, "argv", ["patch_one_head.py"])
    examples = Path(__file__).parents[2] / "experiments" / "examples"
    found = runpy.run_path(str(examples / "patch_one_head.py"))
    clean, patched = (
        found["views"][name].score(found["examples"]) for name in ("clean", "patched")
    )
    assert len({len(made.tokens) for made in found["examples"]}) == 3
    assert torch.all(patched < clean)


def test_a_translation_is_explained_as_in_inseq_and_by_its_source_word():
    require(T5)
    model, stored = ma.load(T5), json.loads((FIXTURES / "inseq-flan-t5-small.json").read_text())
    made = model.example(stored["source"], stored["answer"], readout="logit")
    methods = {"saliency": ma.Saliency(), "input_x_gradient": ma.InputXGradient()}
    for name, method in (methods | {"attention": ma.Attention()}).items():
        theirs = torch.tensor(stored[name])
        ours = method(model, made).scores[:, : made.n_prompt]
        assert_close(ours, theirs, atol=1e-3 * float(theirs.abs().max()), rtol=0)
    words = ma.explain(model, stored["source"], metrics=[]).attribution.by(ma.words)
    scores = words.scores * words.columns.any(words.example.user_text)
    top = dict(zip(words.target_labels, scores.argmax(dim=1).tolist(), strict=True))
    assert words.labels[top["Haus"]] == "house"
