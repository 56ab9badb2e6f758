import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.features.planted import LAYER, llama_gradient, llama_run, pair

NEURONS = [17, 3, 40]
SITE = ma.Site("post", layers=LAYER, features=NEURONS)


def test_the_layout_knows_every_width(family):
    model = tiny.model(family)
    for kind in ("embed", "q", "k", "v", "z", "pre", "post", "mlp_out", "resid_post"):
        assert model.read("The sky", kind).shape[-1] == ma.Site(kind).width(model.layout)


def test_reading_and_gradients_equal_transformers(llama):
    example = pair(llama)
    x, gradient = llama_gradient(example, "neurons")
    assert_close(llama.read(example, SITE)[0], x[:, NEURONS])
    assert_close(llama.gradients(example, SITE)[0], gradient[:, NEURONS], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["zero", "steer", "clamp", "patch", "mean", "resample", "edit"])
def test_every_edit_equals_one_in_transformers(llama, kind):
    example, donor = pair(llama), llama.example("A good movie is a dull film", " is")
    site = ma.Site("post", layers=LAYER, positions=[2, 4], features=NEURONS)
    cells = torch.tensor([2, 4])[:, None], NEURONS
    own, theirs, drawn = (
        llama_run(one, at="neurons")[1][cells] for one in (example, example.swapped(), donor)
    )
    edit, expected = {
        "zero": lambda: (ma.ablate(site), 0.0),
        "steer": lambda: (ma.steer(site, [1.0, 2, 3]), own + torch.tensor([1.0, 2, 3])),
        "clamp": lambda: (ma.clamp(site, 4), 4.0),
        "patch": lambda: (ma.patch(site), theirs),
        "mean": lambda: (ma.ablate(site, ma.mean(llama, [donor])), drawn),
        "resample": lambda: (ma.ablate(site, ma.resample(llama, [donor])), drawn),
        "edit": lambda: (site.edit(lambda x: -x), -own),
    }[kind]()

    def put(x):
        x[cells] = expected
        return x

    wanted = llama_run(example, put, "neurons")[0]
    assert (wanted - llama.score(example)).abs() > 1e-4
    assert_close(llama.under(edit).score(example), wanted)
    assert_close(llama.sweep([example, example], [edit, ma.ablate(SITE)])[1, 0], wanted)


@given(
    heads=st.lists(st.integers(0, 3), min_size=1, unique=True),
    features=st.lists(st.integers(-8, 7), min_size=1, max_size=3),
    positions=st.lists(st.integers(0, 6), min_size=1, max_size=3),
    others=st.booleans(),
)
def test_an_ablation_zeroes_its_cells_and_no_others(heads, features, positions, others):
    llama = tiny.model("llama")
    examples = llama.examples(
        [{"prompt": [5, 9, 3, 7, 8, 11, 12, 13][:n], "target": [4]} for n in (7, 8)]
    )
    site, whole = ma.Site("z", 0, heads, positions, features), ma.Site("z", 0)
    clean = llama.read(examples, whole, pad=True)
    is_named = torch.zeros_like(clean, dtype=torch.bool)
    for position in positions:
        for head in heads:
            is_named[:, 0, position, head, features] = True
    edited = llama.under(ma.ablate(ma.all_but(site) if others else site))
    assert_close(edited.read(examples, whole, pad=True), clean.where(is_named == others, 0))


@pytest.mark.parametrize("rank", ["grid", "patching"])
def test_a_layers_neurons_are_ranked_in_one_backward_pass(llama, rank):
    example, layer = pair(llama), ma.Site("post", layers=LAYER)
    x, gradient = llama_gradient(example, "neurons")
    llama.gradients(example, SITE)
    before = llama.usage.backward
    if rank == "grid":
        grid = ma.InputXGradient().grid(llama, example, layer, axes=["feature"])
    else:
        grid = ma.attribution_patching(llama, example, layer, axes=["feature"])
        x = x - llama_run(example.swapped(), at="neurons")[1]
    assert llama.usage.backward - before <= 1
    expected = (x * gradient).sum(dim=0)
    assert_close(grid.scores, expected, atol=1e-5, rtol=1e-4)
    (best,) = grid.top(1)
    assert (best.layers, best.features) == ((LAYER,), (int(expected.argmax()),))


@pytest.mark.parametrize("method", [ma.InputXGradient(), ma.DeepLIFT(), ma.AttnLRP(), ma.GIM()])
def test_features_add_up_to_the_grid_without_them(gpt2, method):
    example, site = tiny.example(gpt2), ma.Site("z", heads=[2, 0], positions=[1, 3, 9])
    split = method.grid(gpt2, example, site, axes=["layer", "head", "pos", "feature"])
    assert_close(split.sum("feature").scores, method.grid(gpt2, example, site).scores)
    some = method.grid(gpt2, example, site.narrowed(features=[5, 1]))
    assert_close(some.scores, split.scores[..., [5, 1]])


def test_a_sweep_of_features_equals_patching_each(llama):
    examples = [pair(llama), pair(llama, "a dull film , a good", "a good movie , a dull")]
    site = ma.Site("z", layers=[0, 1], heads=[3, 1], positions=[2, 4], features=[6, 0])
    grid = ma.activation_patching(llama, examples, site, ["layer", "head", "pos", "feature"])
    each = grid.top(16)
    drops = llama.score(examples)[:, None] - llama.sweep(examples, map(ma.patch, each))
    assert_close(drops.mean(dim=0), grid.scores.flatten().sort(descending=True).values)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m, e: ma.Site("pattern", features=1), "not one of features"),
        (lambda m, e: m.read(e, ma.Site("post", features=48)), "features 0 to 47"),
        (lambda m, e: m.under(ma.ablate(ma.Site("z", features=[True, False]))), "2 entries for 8"),
        (lambda m, e: ma.steer(ma.Site("post"), 3.0), "name features"),
        (lambda m, e: m.under(ma.clamp(SITE, [1.0, 2.0])).score(e), r"needs \[3\]"),
        (lambda m, e: ma.path_patching(m, e, ma.Site("z", features=1)), "cannot tell neurons"),
        (lambda m, e: ma.path_patching(m, e, "z", ma.Site("q", 2, features=1)), "cannot tell"),
        (lambda m, e: ma.path_patching(m, e, "z", axes=["feature"]), "Unknown axis"),
        (lambda m, e: ma.direct_effects(m, e, ma.Site("z", features=1)), "cannot tell neurons"),
        (lambda m, e: ma.Saliency().grid(m, e, "pattern", axes=["feature"]), "Unknown axis"),
    ],
)
def test_refusals(llama, make, message):
    with pytest.raises(ma.MechattrError, match=message):
        make(llama, pair(llama))


def test_experts_have_no_neurons():
    model = tiny.model("mixtral")
    with pytest.raises(ma.MechattrError, match="mixtures of experts"):
        model.under(ma.ablate(ma.Site("post", 0, features=1)))
