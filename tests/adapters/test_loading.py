"""A model is loaded as it is, or refused with the real cause."""

import copy
import json
import subprocess

import peft
import pytest
import torch
import transformers
from tokenizers import processors
from torch.testing import assert_close

import mechattr as ma
from mechattr.adapters.converting import hook_up
from tests import tiny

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
    for attempt in (lambda: ma.Model(bridge), lambda: tiny.wrap(weights, "phi3")):
        with pytest.raises(ma.MechattrError, match="merge"):
            attempt()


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
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "Encoder-decoders"),
        (
            {"model_type": "deberta-v2", "architectures": ["XForSequenceClassification"]},
            "deberta-v2",
        ),
        (
            {"model_type": "modernbert", "architectures": ["XForSequenceClassification"]},
            "modernbert",
        ),
    ],
)
def test_a_failure_names_its_cause(tmp_path, changes, message):
    file = tiny.saved(tiny.pair("gpt2")[0], "gpt2", tmp_path) / "config.json"
    kept = {} if "architectures" in changes else json.loads(file.read_text())
    file.write_text(json.dumps(kept | changes))
    with pytest.raises(ma.MechattrError, match=message):
        ma.load(tmp_path)


def test_an_adapters_folder_says_what_it_is(tmp_path):
    with torch.random.fork_rng():
        adapted = peft.get_peft_model(
            tiny.plain("llama"), peft.LoraConfig(target_modules=["q_proj"])
        )
    adapted.save_pretrained(tmp_path)
    with pytest.raises(ma.MechattrError, match="PEFT adapter"):
        ma.load(tmp_path)
