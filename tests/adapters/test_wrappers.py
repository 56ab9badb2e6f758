"""A bridge's wrappers step aside where nothing needs them, and no result depends on that."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformer_lens.hook_points import HookPoint

import mechattr as ma
from mechattr.core.edits import Capability
from tests import tiny

pytestmark = tiny.needs_bridge
close = functools.partial(assert_close, atol=2e-4, rtol=2e-4)


def wrapped(model):
    return model.without(Capability.UNWRAPPED)


def tilted(x, hook):
    return x * torch.linspace(0.5, 1.5, x.shape[-1]) if x.is_floating_point() else x


def outcome(model, example):
    try:
        return model.score(example), model.gradients(example, "embed")
    except ma.MechattrError as error:  # The point needs a switch.
        return str(error)


@pytest.mark.parametrize("family", tiny.DECODERS + tiny.MORE_DECODERS)
@settings(max_examples=8)
@given(data=st.data())
def test_edits_at_any_points_do_what_they_do_among_the_wrappers(family, data):
    model = tiny.model(family)
    assert "plain modules" in model.shortcuts.available
    names = sorted(name for name in model.layout.points if name.startswith("blocks."))
    sites = [name for name in names if not ma.Site(name).is_raw]
    chosen = data.draw(st.lists(st.sampled_from(sites) | st.sampled_from(names), max_size=3))
    view, example = model.under([(name, tilted) for name in chosen]), tiny.example(model)
    found, expected = outcome(view, example), outcome(wrapped(view), example)
    if isinstance(expected, str):
        assert found == expected
    else:
        close(found, expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_only_the_hooked_block_calls_its_points(family, monkeypatch):
    model, called = tiny.model(family), []
    example, view = tiny.example(model), model.under(ma.ablate(ma.Site("z", 1, 0)))
    view.score(example)
    monkeypatch.setattr(HookPoint, "forward", lambda point, x: called.append(point) or x)
    view.score(example)
    assert set(called) & set(model.hooked.blocks[1].modules())
    assert not set(called) & set(model.hooked.blocks[0].modules())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", ["z", "attn_out", "resid_mid", "post", "pattern"])
def test_in_half_precision_an_edit_that_changes_nothing_has_no_effect(family, kind):
    model = tiny.model(family, torch.bfloat16)
    same = model.under(ma.Site(kind).edit(lambda x: x, pointwise=True))
    assert same.score(tiny.example(model)) == model.score(tiny.example(model))


def test_the_users_view_is_whole_inside_a_hook_and_after_an_error(llama):
    before, seen = list(llama.original.modules()), []

    def look(x):
        seen.append(llama.hooked.blocks[0].attn.W_O.shape)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llama.under(ma.Site("z", 1).edit(look)).score(tiny.example(llama))
    assert seen == [(tiny.HEADS, 8, tiny.WIDTH)]
    assert list(llama.original.modules()) == before


class Doubling(HookPoint):
    def forward(self, x):
        return 2 * x


def new_queries(hooked):
    layer = hooked.blocks[0].attn.q.original_component
    layer.weight = torch.nn.Parameter(-layer.weight.detach())


CHANGES = {
    "weights in place": lambda hooked: hooked.blocks[0].attn.q.weight.data.neg_(),
    "new weights": new_queries,
    "a new point": lambda hooked: setattr(hooked.blocks[0].mlp, "hook_out", Doubling()),
    "a patched point": lambda hooked: setattr(hooked.blocks[0].mlp.hook_out, "forward", torch.neg),
    "processed weights": lambda hooked: hooked.enable_compatibility_mode(disable_warnings=True),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
@pytest.mark.parametrize("change", CHANGES)
def test_what_the_user_changes_after_the_trial_is_followed(family, change):
    model, ids = tiny.wrap(tiny.plain(family), family), torch.arange(10, 18)[None]
    before = model.logits(ids)
    CHANGES[change](model.hooked)
    with torch.no_grad():
        expected = model.hooked(ids)
    assert not torch.allclose(before, expected, atol=1e-2)
    close(model.logits(ids), expected)
    close(ma.Model(model.hooked).logits(ids), expected)


def test_a_hook_that_is_added_during_a_pass_is_noticed():
    model = tiny.wrap(tiny.plain("llama"), "llama")
    example = tiny.example(model)
    model.score(example)
    adding = ma.Site("z", 0).edit(
        lambda x: model.hooked.add_hook("hook_embed", tilted), pointwise=True
    )
    model.under(adding).score(example)
    assert model.has_user_hooks()
