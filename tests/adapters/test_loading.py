"""A model is loaded as it is, or refused with the real cause."""

import copy
import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from tokenizers import processors
from torch.testing import assert_close

import mechattr as ma
from mechattr.adapters import loading
from mechattr.adapters.converting import differ, hook_up
from mechattr.support.batches import attempts
from tests import contract, tiny

IDS = torch.arange(7, 31)


def same_logits(model, weights, ids=IDS):
    assert_close(model.logits(ids), weights(ids[None]).logits[0], atol=1e-4, rtol=1e-4)


@tiny.needs_bridge
def test_a_multimodal_model_gives_its_text_tower_and_installs_nothing(tmp_path, monkeypatch):
    def forbidden(*args, **kwargs):
        pytest.fail(f"A process was started: {args}")

    monkeypatch.setattr(subprocess, "Popen", forbidden)
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=tiny.config("gemma3").to_dict(),
        vision_config=vision | {"num_attention_heads": 1, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    with torch.random.fork_rng():
        weights = transformers.Gemma3ForConditionalGeneration(config).eval()
    model = ma.load(tiny.saved(weights, "gemma3", tmp_path))
    same_logits(model, weights)
    assert not any("vision" in name for name, _ in model.hooked.named_parameters())
    assert ma.check(model).passed


def test_the_tokenizer_that_was_loaded_is_the_one_that_is_used(tmp_path, monkeypatch):
    """By its name alone, a tokenizer would come from the main revision."""
    weights, own = tiny.plain("gpt2"), copy.deepcopy(tiny.tokenizer_of("gpt2"))
    own.name_or_path = own.init_kwargs["name_or_path"] = "someone/model"
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", pytest.fail)
    model = ma.Model(hook_up(weights, own))
    assert model.example("The sky", [5]).tokens[:-1].tolist() == own("The sky")["input_ids"]
    assert model.hooked.to_tokens("The sky", prepend_bos=True)[0, 0] == own.bos_token_id
    assert "add_bos_token" not in own.init_kwargs


def test_two_markers_before_a_text_are_kept():
    own = copy.deepcopy(tiny.tokenizer_of("gpt2"))
    own.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<mask> <|turn|> $A", special_tokens=[("<mask>", 4), ("<|turn|>", 5)]
    )
    example = ma.Model(hook_up(tiny.plain("gpt2"), own)).example("The sky", [9])
    assert example.tokens[:-1].tolist() == own("The sky")["input_ids"]
    assert example.special[:3].tolist() == [True, True, False]


@tiny.needs_bridge
@pytest.mark.parametrize("module", ["gate_up_proj", "qkv_proj", "down_proj"])
def test_an_adapter_is_applied_or_refused(module):
    from transformer_lens.model_bridge import TransformerBridge

    with torch.random.fork_rng():
        config = peft.LoraConfig(target_modules=[module], init_lora_weights=False)
        weights = peft.get_peft_model(tiny.plain("phi3"), config).base_model.model.eval()
    own = copy.deepcopy(tiny.tokenizer_of("phi3"))
    bridge = TransformerBridge.boot_transformers(
        "x", hf_model=copy.deepcopy(weights), tokenizer=own
    )
    if module == "down_proj":
        same_logits(ma.Model(bridge), weights)
        return
    with pytest.raises(ma.MechattrError, match="peft model itself to ma.load"):
        ma.Model(bridge)


def test_windows_and_several_stop_tokens_are_as_in_transformers():
    windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    weights = tiny.plain("qwen2", **windows)
    same_logits(tiny.wrap(weights, "qwen2"), weights)
    second = tiny.wrap(weights, "qwen2").generate(IDS, 4).targets[1]
    weights.generation_config.eos_token_id = [2, second]
    theirs = weights.generate(IDS[None], max_new_tokens=4, do_sample=False)[0]
    assert tiny.wrap(weights, "qwen2").generate(IDS, 4).tokens.equal(theirs)
    assert len(theirs) <= len(IDS) + 2


def test_rotary_scaling_is_kept_or_refused():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    longrope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    yarn = {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 64,
    }
    long = tiny.plain("phi3", rope_parameters=longrope, original_max_position_embeddings=12)
    extended = tiny.plain("qwen2", rope_parameters=yarn)
    if not tiny.IS_BRIDGE:
        with pytest.raises(ma.MechattrError, match="no longrope rotary scaling"):
            tiny.wrap(long, "phi3")
        return
    model = tiny.wrap(long, "phi3")
    examples = [model.example(IDS[:n], [9], readout="logit") for n in (5, 20)]
    expected = [long(example.tokens[None]).logits[0, -2, 9] for example in examples]
    assert_close(model.score(examples), torch.stack(expected), atol=1e-4, rtol=1e-4)
    same_logits(tiny.wrap(extended, "qwen2"), extended, torch.arange(7, 135))


def test_what_breaks_our_assumptions_is_caught():
    with pytest.raises(ma.MechattrError, match="tokenizer has .* embeddings for 20"):
        tiny.wrap(tiny.plain("llama", vocab_size=20), "llama")
    if tiny.IS_BRIDGE:
        with pytest.raises(ma.MechattrError, match="see later ones|changes the logits"):
            tiny.wrap(tiny.plain("gemma3", use_bidirectional_attention=True), "gemma3")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Novel"}},
            "trust_remote_code=True",
        ),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "package that is missing"),
        ({"model_type": "pegasus", "architectures": ["PegasusModel"]}, "T5, BART or Marian"),
        ({"model_type": "bart", "architectures": ["XForSequenceClassification"]}, "writes text"),
        ({"model_type": "albert", "architectures": ["XForSequenceClassification"]}, "DeBERTa-v3"),
    ],
)
def test_a_failure_names_its_cause(tmp_path, changes, message):
    file = tiny.saved(tiny.pair("gpt2")[0], "gpt2", tmp_path) / "config.json"
    kept = {} if "architectures" in changes else json.loads(file.read_text())
    file.write_text(json.dumps(kept | changes))
    with pytest.raises(ma.MechattrError, match=message):
        ma.load(tmp_path)


def saved_adapter(weights, family, folder, **settings):
    base = tiny.saved(weights, family, folder / "base")
    with torch.random.fork_rng():
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **settings)
        adapted = peft.get_peft_model(weights, config).eval()
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    return adapted, folder / "adapter"


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_an_adapters_folder_gives_pefts_logits(tmp_path, name):
    adapted, folder = saved_adapter(tiny.plain(name), name, tmp_path)
    adapted.save_pretrained(folder)
    model = ma.load(folder)
    inputs = {"decoder_input_ids": torch.tensor([[1]])} if name == "t5" else {}
    expected = adapted(input_ids=IDS[None], **inputs).logits[0, -1]
    assert_close(model.logits(IDS)[-1], expected, atol=1e-4, rtol=1e-4)
    assert model.origin()["name"] == "adapter"
    assert ma.check(model).passed


@tiny.needs_bridge
def test_an_adapter_may_bring_a_head_and_tokens_of_its_own(tmp_path):
    base = tiny.saved(tiny.plain("llama"), "llama", tmp_path / "base")
    words = copy.deepcopy(tiny.tokenizer_of("llama"))
    words.add_tokens(["zebra"])
    with torch.random.fork_rng():
        weights = transformers.AutoModelForSequenceClassification.from_pretrained(
            base, num_labels=5
        )
        weights.resize_token_embeddings(len(words), mean_resizing=False)
        config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
        adapted = peft.get_peft_model(weights, config).eval()
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    words.save_pretrained(tmp_path / "adapter")
    expected = adapted(**words("a zebra", return_tensors="pt")).logits
    assert_close(ma.load(tmp_path / "adapter").logits("a zebra"), expected, atol=1e-4, rtol=1e-4)


def test_an_adapter_that_cannot_be_loaded_says_why(tmp_path, monkeypatch):
    adapted, folder = saved_adapter(tiny.plain("llama"), "llama", tmp_path)

    def refused(message):
        with pytest.raises(ma.MechattrError, match=message):
            ma.load(folder)

    adapted.save_pretrained(folder, safe_serialization=False)
    refused("nothing is unpickled")
    adapted.save_pretrained(folder)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        refused("pip install peft")
    for changes in ({"intermediate_size": 40}, {"num_hidden_layers": 4}, {"num_hidden_layers": 2}):
        tiny.saved(tiny.plain("llama", **changes), "llama", tmp_path / "base")
        refused("does not fit")
    (tmp_path / "base").rename(tmp_path / "moved")
    refused("Cannot load the model .*base")


def test_a_token_with_no_embedding_is_named(tmp_path):
    words = copy.deepcopy(tiny.tokenizer_of("llama"))
    words.add_tokens(["zebra"])
    model = ma.load(tiny.saved(tiny.pair("llama")[0], "llama", tmp_path), tokenizer=words)
    for prompt, target in (("a zebra", " is"), ("a dull", "zebra")):
        with pytest.raises(ma.MechattrError, match="the token 'zebra', but the model has no"):
            model.example(prompt, target)


@tiny.needs_bridge
def test_embeddings_that_are_narrower_than_the_stream():
    model = tiny.wrap(tiny.plain("opt", word_embed_proj_dim=16, do_layer_norm_before=False), "opt")
    example = tiny.example(model)
    for thing in (*contract.METRICS[:5], ma.IntegratedGradients(steps=64), ma.DeepLIFT()):
        found = thing(
            model, example if thing not in contract.METRICS else ma.Random()(model, example)
        )
        assert not found.flags


def test_half_precision_logits_are_compared_without_what_they_share():
    rng = torch.Generator().manual_seed(0)
    one, other = (3 * torch.randn(2, 12, 500, generator=rng) for _ in range(2))
    assert differ(one - 100, other - 100, torch.bfloat16)
    assert differ(one + 0.1 * other, one, torch.bfloat16)
    assert not differ((one - 100 + 0.01 * other).bfloat16(), (one - 100).bfloat16(), torch.bfloat16)


def test_another_kind_of_device_is_compared_with_the_cpu(monkeypatch):
    weights, words = tiny.plain("llama"), tiny.tokenizer_of("llama")
    monkeypatch.setattr(torch.Tensor, "to", lambda x, *_, **__: x)
    assert loading._moved(weights, words, torch.device("mps")) is weights
    monkeypatch.setattr(weights, "to", lambda _: tiny.plain("llama", rms_norm_eps=0.1))
    with pytest.raises(ma.MechattrError, match="other logits than on the CPU"):
        loading._moved(weights, words, torch.device("mps"))


def test_apples_lack_of_memory_halves_a_batch():
    done = []
    for attempt in attempts([range(8)], "rows"):
        with attempt as rows:
            if len(rows) > 2:
                raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")
            done.append(list(rows))
    assert done == [[0, 1], [2, 3], [4, 5], [6, 7]]
