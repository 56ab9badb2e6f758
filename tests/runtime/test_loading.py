import pytest
import torch
import transformers

import mechattr as ma
from mechattr.adapters.bridge import BridgeAdapter
from tests import tiny


def test_what_cannot_be_loaded_says_why(tmp_path):
    def refused(message, folder=tmp_path, **options):
        with pytest.raises(ma.MechattrError, match=message):
            ma.load(folder, **options)

    refused("must hold config.json")
    refused("Give a folder, or a hub name", tmp_path / "missing")
    refused("Unknown dtype.*bfloat16", dtype="half-ish")
    refused("Cannot use device", device="abacus")
    weights = tiny.plain("gpt2")
    weights.save_pretrained(tmp_path)
    refused("tokenizer")
    tiny.tokenizer_of("gpt2").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"torn")
    refused("Cannot load the model")
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights.state_dict(), tmp_path / "pytorch_model.bin")
    refused("safetensors")


def test_an_encoder_that_is_no_classifier_is_refused(tmp_path):
    transformers.AutoModelForMaskedLM.from_config(tiny.config("bert")).save_pretrained(tmp_path)
    with pytest.raises(ma.MechattrError, match="is a BertForMaskedLM. Choose"):
        ma.load(tmp_path)


def test_a_plain_transformers_model_is_pointed_to_load():
    with pytest.raises(ma.MechattrError, match="not a GPT2LMHeadModel.*ma.load"):
        ma.Model(tiny.pair("gpt2")[0])


def test_a_device_map_loads_the_same_model_and_may_not_offload(tmp_path):
    tiny.pair("llama")[0].save_pretrained(tmp_path)
    tiny.tokenizer_of("llama").save_pretrained(tmp_path)
    with pytest.raises(ma.MechattrError, match="takes the place of `device`"):
        ma.load(tmp_path, device="cpu", device_map="auto")
    if not isinstance(tiny.model("llama").adapter, BridgeAdapter):
        pytest.skip("TransformerLens 3.9 takes no device map")
    parts = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    for device_map in ("auto", parts | {"model.layers": "cpu"}):
        models = ma.load(tmp_path, device_map=device_map), tiny.model("llama")
        torch.testing.assert_close(*(ma.GradELLM()(m, tiny.example(m)).scores for m in models))
    with pytest.raises(ma.MechattrError, match="offloaded"):
        ma.load(tmp_path, device_map=parts | {"model.layers": "disk"})
    with pytest.raises(ma.MechattrError, match="device_map"):
        ma.load(tmp_path, device_map="everywhere")
