import itertools

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import planted, tiny

OTHER = {"counterfactual": "a good movie", "spans": {"noun": "film"}}


@pytest.mark.parametrize(
    ("site", "axes"),
    [
        (ma.Site("z"), None),
        (ma.Site("resid_pre", layers=[2, 0]), None),
        (ma.Site("v", layers=1), ["head", "pos"]),
        (ma.Site("pattern", heads=[3], positions="noun"), ["layer"]),
    ],
    ids=repr,
)
def test_each_cell_equals_making_that_patch(family, site, axes):
    model = tiny.model(family)
    example = tiny.example(model, "a dull film", **OTHER)
    grid = ma.activation_patching(model, example, site, axes)
    cells = grid.top(grid.scores.numel())
    made = torch.stack(
        [model.score(example) - model.under(ma.patch(cell)).score(example) for cell in cells]
    )
    assert_close(grid.scores.flatten().sort(descending=True).values, made, atol=5e-5, rtol=1e-4)
    assert made.abs().max() > 1e-3


@pytest.mark.parametrize(
    "kind", ["embed", "z", "k", "attn_scores", "pattern", "resid_post", "post"]
)
def test_attribution_patching_is_the_first_order_of_activation_patching(family, kind):
    model = tiny.model(family, torch.float64)
    example = tiny.example(model, "a dull film", counterfactual="a good film")
    clean = model.embed(example)[:3]

    def nearly_clean(x, hook):
        x[:, :3] = clean + 0.001 * (x[:, :3] - clean)

    near = model.under(("hook_embed", nearly_clean))
    exact, linear = (
        f(near, example, kind, ["layer"]).scores
        for f in (ma.activation_patching, ma.attribution_patching)
    )
    assert_close(linear, exact, atol=0.1 * float(exact.abs().max()), rtol=0)
    assert exact.abs().max() > 1e-6


def test_a_grid_over_examples_is_their_mean(llama):
    pairs = [("a dull film", "a good movie"), ("The sky is blue", "The grass is green")]
    examples = [llama.example(prompt, " B", counterfactual=other) for prompt, other in pairs]
    for sweep in (ma.activation_patching, ma.attribution_patching):
        assert_close(
            sweep(llama, examples, "z").scores,
            sum(sweep(llama, e, "z").scores for e in examples) / 2,
        )
        with pytest.raises(ma.MechattrError, match="same positions"):
            sweep(llama, examples, "resid_pre")
        with pytest.raises(ma.MechattrError, match="no counterfactual"):
            sweep(llama, llama.example("Hi"), "z")


@pytest.mark.filterwarnings("ignore:.*completeness gap")
@pytest.mark.parametrize(
    "method",
    [
        ma.InputXGradient(),
        ma.IntegratedGradients(steps=4),
        ma.DeepLIFT(),
        ma.AttnLRP(),
        ma.Saliency(),
    ],
    ids=repr,
)
def test_a_gradient_method_works_at_any_site(family, method):
    model = tiny.model(family)
    example = model.example("a dull film")
    at_embed = method.grid(model, example, "embed").scores
    assert_close(at_embed, method(model, example).scores, atol=1e-5, rtol=1e-4)
    for kind, heads in itertools.product(["z", "pattern", "attn_scores"], [None, [2]]):
        grid = method.grid(model, example, ma.Site(kind, heads=heads))
        assert grid.scores.shape == (3, 1 if heads else 4, len(example.tokens))


def test_input_x_gradient_at_a_head_matches_finite_differences(family):
    model = tiny.model(family, torch.float64)
    example = tiny.example(model)
    for kind in ("z", "resid_mid") if family != "pythia" else ("z",):
        grid = ma.InputXGradient().grid(model, example, ma.Site(kind, layers=1))
        up, down = (
            model.under(grid.top(1)[0].edit(lambda x, s=s: x * s)).score(example)
            for s in (1.003, 0.997)
        )
        assert float(grid.scores.max()) == pytest.approx(
            float(up - down) / 0.006, rel=1e-2, abs=1e-3
        )


def test_the_top_site_is_the_planted_head_and_ablating_it_removes_the_answer():
    model, example, _ = planted.case("gpt2")
    example = model.example(
        example, counterfactual=planted.TEXT.replace("good", "dull"), readout="probability"
    )
    for sweep in (ma.activation_patching, ma.attribution_patching):
        top = sweep(model, example, "z").top(1)
        assert top == [ma.Site("z", layers=0, heads=1, positions="prompt")]
    assert model.under(ma.ablate(top)).score(example) < 0.01 < 0.5 < model.score(example)
