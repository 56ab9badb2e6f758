"""Shortcuts are probed on each model, and one that fails its probe is not taken."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

CAUSAL_ONLY = {"unembedding", "prefix", "one backward pass"}
UNFUSED = set() if tiny.IS_BRIDGE else {"fused attention"}


def test_every_family_has_every_shortcut_that_can_apply(family):
    missing = tiny.model(family).shortcuts.missing
    if family in tiny.CLASSIFIERS:
        assert set(missing) == CAUSAL_ONLY | {"fused attention"}
    else:
        assert set(missing) == UNFUSED


def test_a_view_says_what_costs_it_its_shortcuts(llama):
    assert set(llama.under(ma.ablate("z")).shortcuts.missing) == UNFUSED
    unknown = llama.under(ma.Site("z").edit(lambda z: z))
    leave_it_whole = {"plain modules", "fused attention", "checkpoints"}
    assert set(unknown.shortcuts.available) == leave_it_whole - UNFUSED
    assert "prefix: no, as an edit may look across positions" in repr(unknown.shortcuts)
    with llama.hooked.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        assert "hooks were added" in llama.shortcuts.missing["padding"]


def test_a_model_that_mixes_positions_outside_attention_loses_those_that_would_be_wrong():
    model = tiny.wrap(tiny.plain("llama"), "llama")
    point = model.adapter.points["blocks.1.hook_mlp_out"]
    # Causal, like a convolution, and not a hook.
    point.forward = lambda x: x + x.cumsum(dim=1)
    assert {"prefix", "one backward pass"} <= set(model.shortcuts.missing)
    assert "differed from the plain pass" in model.shortcuts.missing["prefix"]
    assert {"padding", "layers"} <= set(model.shortcuts.available)
    example = tiny.example(model)
    fast = [method(model, example).scores for method in (ma.Occlusion(), ma.GradELLM())]
    plain = model.under(ma.Site("z").edit(lambda z: z))
    assert_close(
        fast,
        [method(plain, example).scores for method in (ma.Occlusion(), ma.GradELLM())],
        atol=1e-4,
        rtol=1e-4,
    )


@tiny.needs_bridge
def test_a_rotary_embedding_that_depends_on_the_length_is_read_from_the_config():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model = tiny.wrap(tiny.plain("llama", rope_parameters=rope), "llama")
    if model.adapter.config is None:
        pytest.skip("TransformerLens 3.9 does not keep the config")
    assert "rotary" in model.shortcuts.missing["padding"]


@pytest.mark.parametrize("name", ["bloom", "mixtral"])
def test_a_family_that_is_not_listed_gets_shortcuts_and_the_plain_models_numbers(name):
    weights = tiny.plain(name)
    model = tiny.wrap(weights, name)
    assert {"padding", "unembedding"} <= set(model.shortcuts.available)
    example = tiny.example(model)
    n, first = len(example.tokens), int(example.special[0])
    kept = ~torch.eye(n + 1, n, dtype=torch.bool)
    values = tiny.plain_values(
        weights, example, tiny.plain_embeddings(weights, example) * kept[..., None]
    )
    found = ma.Occlusion(baseline="zero")(model, example).scores
    assert_close(found[:, first:], (values[-1] - values[first:-1]).T, atol=1e-4, rtol=0)


def test_probes_are_not_counted_as_a_methods_passes():
    model = tiny.wrap(tiny.plain("gpt2"), "gpt2")
    assert ma.GradELLM()(model, tiny.example(model)).checks == {"forward": 1, "backward": 1}
