"""A model in memory shares its weights, stays as it was, and is followed when it changes."""

import copy

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

pytestmark = [tiny.needs_bridge, pytest.mark.filterwarnings("ignore:fan_in_fan_out")]
IDS = torch.arange(7, 21)
EVERY_FAMILY = (*tiny.FAMILIES, *tiny.MORE_DECODERS, *tiny.MORE_CLASSIFIERS)


def borrowed(weights, family):
    return ma.load(weights, tokenizer=tiny.tokenizer_of(family))


def with_lora(weights, **settings):
    settings = {"target_modules": "all-linear", "init_lora_weights": False} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return peft.get_peft_model(weights, peft.LoraConfig(lora_dropout=0.5, **settings))


def own_logits(weights):
    modes = {module: module.training for module in weights.modules()}
    with torch.no_grad():
        logits = weights.eval()(input_ids=IDS[None]).logits
    for module, mode in modes.items():
        module.training = mode
    return logits.reshape(-1, logits.shape[-1])


def agree(model, weights):
    assert_close(model.logits(IDS), own_logits(weights), atol=2e-4, rtol=1e-4)


def state(weights):
    """All that a user could notice of a model, short of running it."""
    modules = {
        name: (id(one), type(one), one.training, sorted(vars(one)), len(one._forward_hooks))
        for name, one in weights.named_modules()
    }
    tensors = [(n, x.data_ptr(), x.dtype) for n, x in weights.state_dict().items()]
    trained = [(weight.requires_grad, weight.grad) for weight in weights.parameters()]
    return modules, tensors, trained, weights.config.to_dict(), weights.config._attn_implementation


def train(weights):
    optimiser = torch.optim.SGD([one for one in weights.parameters() if one.requires_grad], lr=0.05)
    with torch.random.fork_rng():
        weights(input_ids=IDS[None]).logits.square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()


@pytest.mark.parametrize("adapted", [False, True], ids=["whole", "lora"])
@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_it_stays_as_it_was_and_training_is_followed(name, adapted):
    weights = tiny.plain(name)
    if adapted and name in ("mixtral", "qwen3_moe"):
        weights = with_lora(weights, target_modules=["q_proj", "o_proj"])
    elif adapted:
        weights = with_lora(weights)
    weights.train()
    own_logits(weights)  # peft and transformers note a few things at the first call.
    before, words = state(weights), copy.deepcopy(tiny.tokenizer_of(name).init_kwargs)
    model = borrowed(weights, name)
    agree(model, weights)
    first = ma.InputXGradient()(model, tiny.example(model)).scores
    assert state(weights) == before
    assert tiny.tokenizer_of(name).init_kwargs == words
    assert set(map(id, model.weights)) <= set(map(id, weights.parameters()))
    train(weights)
    agree(model, weights)
    fresh = borrowed(copy.deepcopy(weights), name)
    second, expected = (ma.InputXGradient()(m, tiny.example(m)).scores for m in (model, fresh))
    assert_close(second, expected)
    assert (second - first).norm() > 1e-4 * first.norm()


@pytest.mark.parametrize("name", ["gpt2", "llama", "pythia", "phi3", "bert"])
@pytest.mark.slow
def test_an_adapter_passes_the_check_and_equals_its_merged_model(name):
    weights = with_lora(tiny.plain(name)).train()
    model = borrowed(weights, name)
    merged = tiny.wrap(copy.deepcopy(weights).merge_and_unload(), name)
    assert model.shortcuts.available == merged.shortcuts.available
    found = ma.check(model)
    assert found.passed, found
    if name != "bert":
        pair = {"counterfactual": "The dog is blue and the grass"}
        scores = (ma.EAPIG(steps=2)(m, [tiny.example(m, **pair)]).scores for m in (model, merged))
        assert_close(*scores, atol=1e-3, rtol=1e-3)
    assert weights.training


def test_attributions_of_two_models_subtract_and_name_them(tmp_path):
    weights = with_lora(tiny.plain("llama"))
    model = borrowed(weights, "llama")
    example = tiny.example(model)
    tuned = ma.AttnLRP()(model, example)
    with weights.disable_adapter():
        base = ma.AttnLRP()(model, example)
    assert_close(base.scores, ma.AttnLRP()(tiny.model("llama"), example).scores)
    (tuned - base).save(tmp_path / "change.json")
    change = ma.Attribution.load(tmp_path / "change.json")
    assert change.scores.equal(tuned.scores - base.scores)
    names = "LlamaForCausalLM with the adapter 'default'", "LlamaForCausalLM in memory"
    for view in (ma.viz.tokens(change.by(ma.words)), ma.viz.compare([tuned, base])):
        assert all(name in view.sections[0].caption.finding for name in names)
    assert (base - base).origin["name"] == f"{names[1]} (first) less {names[1]} (second)"
    for other in (base.by(ma.sentences), ma.AttnLRP()(model, example.reading("log_prob"))):
        with pytest.raises(ma.MechattrError, match="Only attributions of one example"):
            tuned - other


def test_every_kind_of_change_is_followed_or_refused():
    weights = with_lora(tiny.plain("gpt2"))
    weights.add_adapter("other", weights.peft_config["default"])
    model = borrowed(weights, "gpt2")
    block = weights.get_base_model().transformer.h[1]
    with weights.disable_adapter():
        agree(model, tiny.plain("gpt2"))
    changes = [
        lambda: block.attn.c_attn.base_layer.weight.data.mul_(2),
        lambda: setattr(block.ln_1, "weight", torch.nn.Parameter(3 * block.ln_1.weight.detach())),
        lambda: weights.set_adapter("other"),
        weights.merge_adapter,
        weights.double,
        lambda: weights(IDS[None], output_hidden_states=True),
    ]
    for number, change in enumerate(changes):
        change()
        assert model.logits(IDS).allclose(own_logits(weights), atol=1e-3), number
    weights.merge_and_unload()
    with pytest.raises(ma.MechattrError, match="Call ma.load on it again"):
        model.logits(IDS)


def test_its_own_hooks_count_and_later_ones_are_refused():
    weights = tiny.plain("llama")
    weights.model.layers[1].mlp.down_proj.register_forward_hook(lambda _, __, x: 2 * x)
    model = borrowed(weights, "llama")
    agree(model, weights)
    weights.model.norm.register_forward_hook(lambda _, __, x: 2 * x)
    with pytest.raises(ma.MechattrError, match="hooks have changed"):
        model.logits(IDS)


def test_fused_attention_and_a_wrapper_are_kept_for_the_user():
    weights = tiny.plain("llama")
    weights.set_attn_implementation("sdpa")
    before = weights.generate(IDS[None], max_new_tokens=4, do_sample=False)
    model = borrowed(torch.nn.DataParallel(weights), "llama")
    assert model.generate(IDS, 4).tokens.equal(before[0])
    assert model.read([IDS], "pattern").sum(dim=-1).allclose(torch.ones(()))
    assert weights.config._attn_implementation == "sdpa"
    assert weights.generate(IDS[None], max_new_tokens=4, do_sample=False).equal(before)


def test_what_cannot_be_borrowed_says_why():
    weights, tokenizer = tiny.plain("llama"), tiny.tokenizer_of("llama")
    packed = copy.deepcopy(weights)
    layer = packed.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for message, model, options in [
        ("tokenizer=tokenizer", weights, {"tokenizer": None}),
        ("`tokenizer` is a str", weights, {"tokenizer": "gpt2"}),
        ("leave out `dtype`", weights, {"dtype": "bfloat16"}),
        ("LlamaModel gives no logits", weights.model, {}),
        ("not a Linear", torch.nn.Linear(1, 1), {}),
        ("ma.Model\\(hooked\\)", tiny.model("llama").hooked, {}),
        ("quantised", packed, {}),
        ("virtual tokens", peft.get_peft_model(copy.deepcopy(weights), virtual), {}),
        ("is a BertForMaskedLM", transformers.BertForMaskedLM(tiny.config("bert")), {}),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.load(model, **{"tokenizer": tokenizer} | options)
