"""On every family: our logits and activations are those of plain `transformers`, and edits act."""

import peft
import pytest
import torch
import transformer_lens
from torch.testing import assert_close

import mechattr as ma
from tests import captum_peer, tiny

KINDS = "embed resid_pre q k v attn_scores pattern z attn_out resid_mid pre post mlp_out resid_post"
IS_BRIDGE = "HookedTransformer" not in transformer_lens.__all__


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_logits_equal_plain_transformers(family):
    weights, model = tiny.pair(family)
    tokens = tiny.example(model).tokens
    close(
        model.logits(tokens), weights(tokens[None]).logits.view(-1, model.logits(tokens).shape[-1])
    )


def test_load_gives_the_generation_that_is_installed(decoder):
    expected = "TransformerBridge" if IS_BRIDGE else "HookedTransformer"
    assert type(tiny.model(decoder).hooked).__name__ == expected


def first_block_projections(weights, tokens):
    """q, k, v and the input of W_O, from the Hugging Face modules' own inputs and outputs."""
    names = {
        "q": ("q_proj", "q_lin", "self.query"),
        "k": ("k_proj", "k_lin", "self.key"),
        "v": ("v_proj", "v_lin", "self.value"),
        "qkv": ("c_attn", "query_key_value"),
        "z": ("attn.c_proj", "o_proj", "out_lin", "attention.dense", "attention.output.dense"),
    }
    found, handles = {}, []
    for kind, endings in names.items():
        for name, module in weights.named_modules():
            if ".0." in name and name.endswith(endings):

                def keep(_, inputs, output, kind=kind):
                    found[kind] = inputs[0] if kind == "z" else output

                handles.append(module.register_forward_hook(keep))
    weights(tokens[None])
    for handle in handles:
        handle.remove()
    if "qkv" in found:
        fused = found.pop("qkv")
        if weights.config.model_type == "gpt_neox":
            fused = fused.unflatten(-1, (tiny.HEADS, -1))
        found |= {kind: x.flatten(2) for kind, x in zip("qkv", fused.chunk(3, -1), strict=True)}
    return found


def test_recorded_values_are_the_modules_own(family):
    weights, model = tiny.pair(family)
    tokens = tiny.example(model).tokens
    cache = model.record(tokens, ["embed", "q", "k", "v", "z", "pattern", "resid_pre"])
    assert isinstance(cache, transformer_lens.ActivationCache)
    theirs = weights(tokens[None], output_attentions=True, output_hidden_states=True)
    for layer in range(tiny.LAYERS):
        close(cache["pattern", layer], theirs.attentions[layer])
        close(cache["resid_pre", layer], theirs.hidden_states[layer])
    projections = first_block_projections(weights, tokens)
    assert set(projections) == set("qkvz")
    for kind, value in projections.items():
        close(cache[kind, 0].flatten(2), value)
    close(cache["hook_embed"][0], weights.get_input_embeddings()(tokens))
    close(cache["hook_embed"][0], model.embed(tokens))


@pytest.mark.parametrize("kind", KINDS.split())
def test_an_edit_at_each_site_moves_the_logits_and_a_self_patch_does_not(family, kind):
    model = tiny.model(family)
    tokens = tiny.example(model).tokens
    site = ma.Site(kind) if kind == "embed" else ma.Site(kind, layers=[1])
    if (family, kind) == ("pythia", "resid_mid"):
        with pytest.raises(ma.MechattrError, match="has no 'resid_mid' site. It has: embed"):
            model.under(ma.ablate(site))
        return
    clean = model.logits(tokens)
    assert (
        model.under(site.edit(lambda x: x.roll(1, dims=-1))).logits(tokens) - clean
    ).abs().max() > 1e-3
    close(model.under(ma.patch(site, model.record(tokens, site))).logits(tokens), clean)
    assert model.logits(tokens).equal(clean)


@pytest.mark.parametrize("kind", ["resid_pre", "resid_mid", "resid_post"])
def test_zeroing_the_residual_stream_erases_the_input(family, kind):
    if (family, kind) != ("pythia", "resid_mid"):
        erased = tiny.model(family).under(ma.ablate(ma.Site(kind, layers=[1])))
        close(erased.logits([10, 11, 12]), erased.logits([20, 21, 22]))


def test_greedy_generation_equals_plain_transformers(decoder):
    weights, model = tiny.pair(decoder)
    example = model.generate("The sky is blue", max_tokens=8)
    prompt = example.tokens[None, : example.n_prompt]
    theirs = weights.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=8, do_sample=False
    )
    assert example.tokens.tolist() == theirs[0].tolist()


def test_padded_scores_equal_each_example_alone(family):
    weights, model = tiny.pair(family)
    examples = [
        tiny.example(model, text) for text in ("Hi", "one two three four five six", "a cat")
    ]
    alone = [
        tiny.plain_values(weights, e, tiny.plain_embeddings(weights, e)[None]).sum()
        for e in examples
    ]
    before = model.usage.forward
    close(model.score(examples), torch.stack(alone))
    assert model.usage.forward - before == 3


def test_load_opens_a_folder(family, tmp_path):
    weights, model = tiny.pair(family)
    weights.save_pretrained(tmp_path)
    tiny.tokenizer_of(family).save_pretrained(tmp_path)
    state = torch.get_rng_state()
    loaded = ma.load(tmp_path, device="cpu")
    assert torch.get_rng_state().equal(state)
    tokens = tiny.example(model).tokens
    close(loaded.logits(tokens), model.logits(tokens))


def test_attention_that_a_bridge_reports_too_late_can_be_edited_all_the_same():
    model = tiny.model("opt")
    example = tiny.example(model)
    without = [
        model.under(ma.ablate(ma.Site(kind, 1, 2))).score(example) for kind in ("pattern", "z")
    ]
    close(*without)
    assert (without[0] - model.score(example)).abs() > 1e-3
    close(model.read(example, "attn_scores").softmax(dim=-1), model.read(example, "pattern"))


@pytest.mark.skipif(IS_BRIDGE, reason="4.x has no HookedTransformer")
def test_a_users_folded_model_without_a_tokenizer():
    cfg = {"n_layers": 2, "d_model": 16, "n_ctx": 16, "d_head": 4, "d_vocab": 30, "act_fn": "gelu"}
    hooked = transformer_lens.HookedTransformer(
        transformer_lens.HookedTransformerConfig(**cfg, seed=0)
    )
    tokens = torch.tensor([3, 4, 5, 6, 7])
    example = ma.Model(hooked).example(tokens[:3], target=tokens[3:], readout="log_prob")
    before = [
        method(ma.Model(hooked), example).scores
        for method in (ma.Attention(), ma.GradELLM(loosen=False))
    ]
    hooked.process_weights_()
    model = ma.Model(hooked)
    close(model.logits(tokens), hooked(tokens)[0])
    close(ma.Attention()(model, example).scores, before[0])
    assert ma.GradELLM()(model, example).scores.shape == before[1].shape
    with pytest.raises(ma.MechattrError, match="no tokenizer"):
        model.generate("text")


@pytest.mark.skipif(not IS_BRIDGE, reason="these are traps of the bridge")
def test_embeddings_are_taken_before_their_norm():
    weights, model = tiny.pair("bloom")
    assert captum_peer.largest_difference("Saliency", weights, model, tiny.example(model)) < 1e-4


def test_an_unmerged_adapter_is_refused_not_dropped():
    adapter = peft.LoraConfig(
        target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True
    )
    adapted, tokens = peft.get_peft_model(tiny.plain("gpt2"), adapter), torch.arange(10, 15)
    expected = adapted(tokens[None]).logits[0]
    with pytest.raises(ma.MechattrError, match="LoRA|changes the logits|cannot run"):
        tiny.wrap(adapted.get_base_model(), "gpt2")
    assert_close(
        tiny.wrap(adapted.merge_and_unload(), "gpt2").logits(tokens), expected, atol=1e-4, rtol=1e-4
    )


def test_a_classifier_has_the_usual_transformer_lens_methods(classifier):
    model = tiny.model(classifier)
    tokens = tiny.example(model).tokens
    logits, cache = model.hooked.run_with_cache(tokens[None])
    close(logits, model.logits(tokens))
    close(cache["blocks.1.attn.hook_z"], model.record(tokens, "z")["z", 1])


@pytest.mark.skipif(not IS_BRIDGE, reason="a HookedTransformer has no fused attention")
@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_hooks_act_on_a_model_loaded_with_fused_attention(name):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    weights, eager = tiny.plain(name), tiny.model(name)
    weights.set_attn_implementation("sdpa")
    fused = ma.Model(
        build_bridge_from_module(weights, type(weights).__name__, hf_config=weights.config)
    )
    example = tiny.example(eager)
    for method in (ma.ValueZeroing(), ma.GradELLM(), ma.Attention()):
        close(method(fused, example).scores, method(eager, example).scores)
