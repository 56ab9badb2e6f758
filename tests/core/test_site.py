import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

Z = "blocks.1.attn.hook_z"


def with_hook(model, tokens, name, fn):
    with model.hooked.hooks(fwd_hooks=[(name, fn)]), torch.no_grad():
        return model.hooked(tokens[None]).reshape(model.logits(tokens).shape)


@pytest.mark.parametrize(
    ("kind", "index"), [("z", (0, [[0], [2]], [1, 3])), ("pattern", (0, [[1], [3]], [0, 2]))]
)
def test_a_site_is_the_slice_that_a_transformer_lens_hook_would_index(family, kind, index):
    model = tiny.model(family)
    tokens = tiny.example(model).tokens

    def double(x, hook):
        x = x.clone()
        x[index[0], torch.tensor(index[1]), torch.tensor(index[2])] *= 2
        return x

    edit = ma.Site(kind, layers=[1], heads=[1, 3], positions=[0, 2]).edit(lambda x: 2 * x)
    expected = with_hook(model, tokens, f"blocks.1.attn.hook_{kind}", double)
    assert_close(model.under(edit).logits(tokens), expected)
    assert not expected.allclose(model.logits(tokens))


def test_a_raw_hook_name_is_a_site(llama):
    assert ma.Site(Z, heads=2) == ma.Site("z", layers=[1], heads=[2])
    tokens, name = tiny.example(llama).tokens, "blocks.0.ln2.hook_normalized"
    assert llama.record(tokens, name)[name].shape == (1, len(tokens), tiny.WIDTH)
    logits = llama.under(ma.ablate(ma.Site("unembed.hook_in", positions=[1]))).logits(tokens)
    assert not logits[1].any()
    assert_close(logits[2:], llama.logits(tokens)[2:])


def test_edits_apply_left_to_right_and_compose_with_plain_hooks(llama):
    site, tokens = ma.Site("z", layers=1), tiny.example(llama).tokens
    add, double = site.edit(lambda x: x + 1), (Z, lambda x, hook: x * 2)
    before = llama.record(tokens, site)[Z]
    assert_close(llama.under(add + double).record(tokens, site)[Z], (before + 1) * 2)
    assert_close(llama.under(double + add).record(tokens, site)[Z], before * 2 + 1)
    assert_close(llama.under([double]).under(add, add).record(tokens, site)[Z], before * 2 + 2)
    assert llama.record(tokens, site)[Z].equal(before)


def test_a_plain_hook_sees_its_classic_name_and_may_write_in_place(llama):
    example, seen = tiny.example(llama), set()

    def silence(x, hook):
        seen.add((hook.name, hook.layer()))
        x[0, :, 2] = 0

    by_site = llama.under(ma.ablate(ma.Site("z", layers=1, heads=2)))
    for method in (ma.GradELLM(), ma.InputXGradient(), ma.Occlusion()):
        scores = method(llama.under((lambda name: name == Z, silence)), example).scores
        assert_close(scores, method(by_site, example).scores, atol=1e-4, rtol=1e-4)
    at_site = llama.under(ma.Site("z", layers=1).edit(silence))
    assert_close(ma.Occlusion()(at_site, example).scores, scores)
    assert seen == {(Z, 1)}


@pytest.mark.parametrize("position", [0, -1])
def test_positions_count_real_tokens_in_each_row(family, position):
    model = tiny.model(family).under(ma.ablate(ma.Site("resid_pre", layers=1, positions=position)))
    examples = [tiny.example(tiny.model(family), text) for text in ("a", "a b c")]
    alone = torch.stack([model.score(example) for example in examples])
    assert_close(model.score(examples), alone, atol=1e-5, rtol=1e-4)
    assert not alone.isclose(tiny.model(family).score(examples)).any()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: ma.Site("residual_post"), "Did you mean 'resid_post'.*Available: embed"),
        (lambda m: ma.Site("z", layers=[]), "matches nothing"),
        (lambda m: ma.Site("z", heads=[0.5]), "whole numbers"),
        (lambda m: ma.Site("resid_post", heads=[0]), "has no heads"),
        (lambda m: ma.Site(Z, layers=[0]), "already names its layer"),
        (lambda m: m.under(ma.ablate(ma.Site("z", layers=[3]))), "no layer 3.*0 to 2"),
        (lambda m: m.under(ma.ablate(ma.Site("z", heads=[4]))), "no head 4.*0 to 3"),
        (lambda m: m.under(ma.ablate(ma.Site("v", heads=[2]))), "h // 2.*0 to 1"),
        (
            lambda m: m.under(ma.ablate("blocks.0.hook_nothing")),
            "Unknown hook name.*hook_resid_pre",
        ),
        (lambda m: m.under((lambda name: False, print)), "matches nothing"),
        (lambda m: m.under("z"), "not an intervention"),
        (lambda m: m.under(ma.ablate(ma.Site("z", positions=[7]))).logits([9, 9]), "has 2 tokens"),
        (
            lambda m: m.under(ma.ablate(ma.Site("z", positions="s"))).generate("Hi"),
            "Unknown span 's'",
        ),
        (
            lambda m: m.under(ma.ablate(ma.Site("result"))).logits([9]),
            "did not run.*use_attn_result",
        ),
        (lambda m: m.under(ma.Site("z").edit(lambda x: x[..., :3])).logits([9]), "does not fit"),
        (lambda m: m.under(ma.Site("z").edit(lambda x: x / 0)).logits([9]), "NaN or infinite"),
        (
            lambda m: m.under(ma.ablate(ma.Site("z", positions="target"))).score(m.example("Hi")),
            "cannot act",
        ),
        (lambda m: m.record([9]), "Say what to record"),
    ],
)
def test_a_site_that_cannot_act_says_what_exists(llama, attempt, message):
    with pytest.raises(ma.MechattrError, match=message):
        attempt(llama)
