"""`read`, `gradients`, `sweep` and `score`, against plain `transformers` and plain loops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.runtime.helpers import close, examples_of, widths_at


def test_read_gives_the_plain_models_hidden_states(family):
    weights, model = tiny.pair(family)
    examples = examples_of(model)
    found = model.read(examples, ma.Site("resid_post", layers=[1, 0], positions="pair"))
    assert found.shape == (3, 2, 2, tiny.WIDTH)
    for example, own in zip(examples, found, strict=True):
        states = weights(example.tokens[None], output_hidden_states=True).hidden_states
        close(own, torch.cat([states[2], states[1]])[:, slice(*example.spans["pair"])])


def test_read_has_a_head_axis_and_pads_only_if_asked(llama):
    examples = examples_of(llama)
    site = ma.Site("pattern", layers=2, heads=[3, 1])
    with pytest.raises(ma.MechattrError, match="positions in one example.*pad=True"):
        llama.read(examples, site)
    for example, own in zip(examples, llama.read(examples, site, pad=True), strict=True):
        n = len(example.tokens)
        close(
            own[0, :n, :, :n], llama.record(example, site)["pattern", 2][0, [3, 1]].transpose(0, 1)
        )
        assert not own[0, n:].any()
    assert llama.read("The sky is", ma.Site("z", positions=-1)).shape == (3, 1, tiny.HEADS, 8)


def test_gradients_at_the_embeddings_are_autograds(family):
    weights, model = tiny.pair(family)
    examples = examples_of(model)
    for example, own in zip(examples, model.gradients(examples, "embed", pad=True), strict=True):
        x = tiny.plain_embeddings(weights, example).requires_grad_()
        (expected,) = torch.autograd.grad(tiny.plain_values(weights, example, x[None]).sum(), x)
        close(own[0, : len(x)], expected)


def test_gradients_at_a_head_match_finite_differences():
    model = tiny.model("gpt2", torch.float64)
    examples, site = examples_of(model), ma.Site("z", layers=1, heads=2, positions=-1)
    step = 1e-4 * torch.linspace(-1, 1, 8, dtype=torch.float64)
    up, down = model.sweep(examples, [ma.steer(site, step), ma.steer(site, -step)]).T
    assert_close(model.gradients(examples, site).flatten(1) @ step, (up - down) / 2)


KINDS = ["resid_pre", "q", "k", "v", "pattern", "z", "attn_out", "resid_mid", "post", "resid_post"]


@st.composite
def edits(draw):
    kind = draw(st.sampled_from(KINDS))
    heads = draw(st.sampled_from([None, 1, [1, 0]])) if ma.Site(kind).has_heads else None
    layers = draw(st.sampled_from([None, 0, 1, 2, [2, 1]]))
    site = ma.Site(kind, layers, heads, draw(st.sampled_from([None, -1, [1, -1], "pair"])))
    halved = site.edit(lambda x: x / 2, pointwise=draw(st.booleans()))
    return draw(st.sampled_from([ma.ablate(site), ma.patch(site), halved]))


@pytest.mark.parametrize("name", ["gpt2", "llama", "gemma2", "bert"])
@settings(max_examples=12)
@given(own=st.lists(edits(), max_size=1), swept=st.lists(edits(), min_size=1, max_size=6))
@pytest.mark.slow
def test_a_sweep_equals_whole_passes_one_at_a_time(name, own, swept):
    model = tiny.model(name)
    examples = examples_of(model)
    found = model.under(own).sweep(examples, swept)
    with model.hooked.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        assert not model.shortcuts.available
        expected = [[model.under(own, edit).score(e) for edit in swept] for e in examples]
    close(found, torch.tensor(expected))


def test_a_variant_starts_at_its_first_layer_and_position(decoder):
    model = tiny.model(decoder)
    examples = examples_of(model)[::2]
    heads = [ma.ablate(ma.Site("z", 2, head, positions=-1)) for head in range(tiny.HEADS)]
    below, at = (
        widths_at(model, f"blocks.{layer}.attn.hook_z", lambda: model.sweep(examples[0], heads))
        for layer in (1, 2)
    )
    assert below == [(1, model.stop(examples[0]))]
    assert at == [*below, (tiny.HEADS, len(examples[0].targets))]


def test_a_steering_vector_is_trained_through_a_view(llama):
    examples = [example.reading("log_prob") for example in examples_of(llama)]
    site, vector = ma.Site("resid_post", 1, positions=-1), torch.zeros(32, requires_grad=True)
    steered = llama.under(ma.steer(site, vector))
    steered.score(examples, grad=True).sum().backward()
    close(vector.grad, llama.gradients(examples, site).sum(dim=(0, 1, 2)))
    optimiser = torch.optim.Adam([vector], lr=0.1, maximize=True)
    for _ in range(10):
        optimiser.step()
        optimiser.zero_grad()
        steered.score(examples, grad=True).sum().backward()
    assert steered.score(examples).sum() > llama.score(examples).sum() + 1
    assert all(weight.grad is None for weight in llama.hooked.parameters())


def test_a_mask_in_a_function_gets_its_gradient(llama):
    examples, site = examples_of(llama), ma.Site("z", layers=1)
    mask = torch.ones(tiny.HEADS, 1, requires_grad=True)
    llama.under(site.edit(lambda z: z * mask, pointwise=True)).score(
        examples, grad=True
    ).sum().backward()
    product = llama.read(examples, site, pad=True) * llama.gradients(examples, site, pad=True)
    close(mask.grad[:, 0], product.sum(dim=(0, 1, 2, 4)))


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m, e: m.score(e, grad=True), "No tensor in this view's edits requires"),
        (lambda m, e: m.sweep(e, ma.ablate("z")), "Give a list of edits"),
        (lambda m, e: m.sweep(e, [ma.Site("z")]), "is not an intervention"),
        (lambda m, e: m.sweep(e, [ma.ablate(ma.Site("z", 9))]), "no layer 9"),
        (lambda m, e: m.sweep(["The sky"], [ma.ablate("z")]), "Expected an example with a target"),
        (lambda m, e: m.read([], "z"), "at least one example"),
        (lambda m, e: m.read(e, ma.Site("z", positions="none")), "Unknown span"),
        (lambda m, e: m.gradients(e[0].reading("kl"), "z"), "no gradient at the clean run"),
        (lambda m, e: ma.attribute(m, ma.Saliency, e), "is not a method"),
        (lambda m, e: ma.attribute(m, lambda model, example: 1, e), "must return ma.Attribution"),
        (lambda m, e: ma.patch("z", source="both"), "Unknown source"),
    ],
)
def test_bad_input_names_its_cause(llama, attempt, message):
    with pytest.raises(ma.MechattrError, match=message):
        attempt(llama, examples_of(llama))


@pytest.mark.parametrize("source", ["plain", "edited"])
def test_a_patching_sweep_means_what_the_patch_means(llama, source):
    steered = llama.under(ma.steer(ma.Site("resid_post", 0), torch.linspace(-1, 1, 32)))
    example = llama.example("The sky is", " blue", counterfactual="The sky is")
    patches = [ma.patch(ma.Site("z", 1, head), source=source) for head in range(tiny.HEADS)]
    effects = steered.score(example) - steered.sweep(example, patches)
    close(
        ma.activation_patching(steered, example, ma.Site("z", 1), source=source).scores[0], effects
    )
    # The same prompt under the same edits changes nothing. Without them, it undoes the steering.
    assert (effects.abs().max() > 0.01) == (source == "plain")
    linear = ma.attribution_patching(steered, example, ma.Site("z", 1), source=source).scores
    assert (linear.abs().max() > 0.01) == (source == "plain")


def test_a_result_records_a_digest_of_its_edits_values(llama):
    def digest(scale):
        view = llama.under(ma.steer(ma.Site("resid_post", 0), scale * torch.ones(32)))
        return ma.Uniform()(view, tiny.example(llama)).origin["edits"][0]["digest"]

    assert digest(1) == digest(1) != digest(2)


def test_a_loop_over_batches_sees_every_example_once_and_halves_what_does_not_fit(llama):
    examples, found = examples_of(llama), {}
    for batch in ma.Model(llama.hooked, batch_size=4).batches(examples):
        with batch as rows:
            if len(rows) > 2:
                raise torch.OutOfMemoryError
            cache = llama.record([examples[row] for row in rows], "resid_post")
            assert not found.keys() & set(rows)
            found.update(zip(rows, cache["blocks.1.hook_resid_post"], strict=True))
    for row, example in enumerate(examples):
        alone = llama.read(example, ma.Site("resid_post", 1))[0]
        close(found[row][: len(alone)], alone)
