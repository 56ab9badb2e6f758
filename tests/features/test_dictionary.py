import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import mechattr as ma
from tests import tiny
from tests.features.planted import (
    LAYER,
    STREAM,
    Planted,
    llama_gradient,
    llama_run,
    pair,
)

PLANTED = Planted.random()
LOOSE = {"atol": 2e-5, "rtol": 1e-4}


def strongest(x, count=3):
    return PLANTED.encode(x).sum(dim=0).topk(count).indices.tolist()


def with_features(change):
    """The textbook edit: the error is taken first, and added back."""

    def edit(x):
        features = PLANTED.encode(x)
        error = x - PLANTED.decode(features)
        return PLANTED.decode(change(features.clone())) + error

    return edit


def test_reading_and_gradients(llama):
    example, sae = pair(llama), PLANTED.at()
    x, gradient = llama_gradient(example)
    features = PLANTED.encode(x)
    assert 0.05 < (features > 0).float().mean() < 0.6
    assert_close(llama.read(example, sae.features())[0], features, **LOOSE)
    assert_close(llama.read(example, sae.error())[0], x - PLANTED.decode(features), **LOOSE)
    assert_close(llama.read(example, sae.features([7, 2], positions=3))[0, 0], features[3, [7, 2]])
    assert_close(llama.gradients(example, sae.features())[0], gradient @ PLANTED.W_dec.T, **LOOSE)
    assert_close(llama.gradients(example, sae.error())[0], gradient, **LOOSE)


def test_with_no_change_the_model_and_its_gradients_are_the_same(family):
    model, sae = tiny.model(family), PLANTED.at()
    example = tiny.example(model)
    same = model.under([s.edit(lambda x: x, pointwise=True) for s in (sae.features(), sae.error())])
    assert same.logits(example).equal(model.logits(example))
    assert_close(same.gradients(example, "embed"), model.gradients(example, "embed"), **LOOSE)


def test_edits_keep_the_error_from_before_them(llama):
    example, sae = pair(llama), PLANTED.at()
    a, b, c = strongest(llama_run(example)[1])
    theirs = PLANTED.encode(llama_run(example.swapped())[1])

    def change(features):
        features[:, [a, b]] = 0
        features[3, b] += 2
        features[:-1, c] = theirs[:-1, c]
        return features

    edits = [
        ma.ablate([sae.features(a), sae.features(b)]),
        ma.steer(sae.features(b, positions=3), 2),
        ma.patch(sae.features(c), source="plain"),
    ]
    wanted = llama_run(example, with_features(change))[0]
    assert_close(llama.under(edits).score(example), wanted, **LOOSE)
    beside = ma.steer(STREAM, torch.ones(tiny.WIDTH))
    assert_close(llama.sweep(example, [beside, edits, beside + edits[0]])[1], wanted, **LOOSE)


def test_an_edit_of_the_site_between_two_of_features_is_encoded(llama):
    example, sae, shift = pair(llama), PLANTED.at(), torch.linspace(-2, 2, tiny.WIDTH)
    a, b, _ = strongest(llama_run(example)[1])
    first, second = (
        with_features(lambda x, i=i: x.index_fill(1, torch.tensor(i), 0)) for i in (a, b)
    )
    edits = ma.ablate(sae.features(a)) + ma.steer(STREAM, shift) + ma.ablate(sae.features(b))
    wanted = llama_run(example, lambda x: second(first(x) + shift))[0]
    assert_close(llama.under(edits).score(example), wanted, **LOOSE)


def test_the_error_is_a_node_of_its_own(llama):
    example, sae = pair(llama), PLANTED.at()
    kept = strongest(llama_run(example)[1])
    alone = torch.isin(torch.arange(40), torch.tensor(kept))
    cases = [
        (ma.ablate(sae.error()), lambda x: PLANTED.decode(PLANTED.encode(x))),
        (ma.ablate([sae.error(), sae.features()]), lambda x: PLANTED.b_dec.expand_as(x)),
        (
            ma.ablate(ma.all_but([sae.features(i) for i in kept])),
            with_features(lambda a: a * alone),
        ),
    ]
    for edit, fn in cases:
        assert_close(llama.under(edit).score(example), llama_run(example, fn)[0], **LOOSE)
    both = llama.under(ma.patch([sae.features(), sae.error()]))
    assert_close(both.score(example), llama.under(ma.patch(STREAM)).score(example), **LOOSE)


def test_a_mean_of_features_is_not_the_features_of_the_mean(llama):
    example, sae, donor = pair(llama), PLANTED.at(), llama.example("a dull film , good", " is")
    chosen = strongest(llama_run(example)[1])
    means = PLANTED.encode(llama_run(donor)[1]).mean(dim=0)

    def change(features):
        features[:, chosen] = means[chosen]
        return features

    edit = ma.ablate([sae.features(i) for i in chosen], ma.mean(llama, [donor], by_position=False))
    assert_close(llama.under(edit).score(example), llama_run(example, with_features(change))[0])


def test_gradients_under_an_edit_are_those_of_the_edited_model(llama):
    example, sae = pair(llama), PLANTED.at()
    chosen = torch.tensor(strongest(llama_run(example)[1]))
    live = llama_run(example)[1].requires_grad_()
    edit = with_features(lambda features: features.index_fill(1, chosen, 0))
    (expected,) = torch.autograd.grad(llama_run(example, lambda _: edit(live))[0], live)
    found = llama.under(ma.ablate(sae.features(chosen))).gradients(example, STREAM)
    assert_close(found[0], expected, **LOOSE)


@pytest.mark.parametrize("heads", [None, [3, 1]])
def test_heads_lie_side_by_side(llama, heads):
    example = pair(llama)
    columns = torch.arange(32).view(4, 8)[heads or slice(None)].flatten()
    planted = Planted.random(len(columns))
    sae = planted.at(ma.Site("z", LAYER, heads))

    def edit(x):
        x[:, columns] -= planted.encode(x[:, columns]) @ planted.W_dec
        return x

    wanted, x = llama_run(example, edit, "heads")
    assert_close(llama.read(example, sae.features())[0], planted.encode(x[:, columns]), **LOOSE)
    assert_close(llama.under(ma.ablate(sae.features())).score(example), wanted, **LOOSE)


def test_attribution_patching_is_the_closed_form_and_adds_up(llama):
    sae = PLANTED.at()
    examples = [pair(llama), pair(llama, "a dull film , a good", "a good movie , a dull")]
    grid = ma.attribution_patching(llama, examples, sae.features())
    assert list(grid.axes) == ["layer", "feature"]
    for each, example in zip(grid.each, examples, strict=True):
        (x, gradient), other = llama_gradient(example), llama_run(example.swapped())[1]
        expected = ((PLANTED.encode(x) - PLANTED.encode(other)) * (gradient @ PLANTED.W_dec.T)).sum(
            0
        )
        assert_close(each[0], expected[grid.axes["feature"]], **LOOSE)
        assert_close(each.sum(), expected.sum(), **LOOSE)
    error, whole = (
        ma.attribution_patching(llama, examples, s, "layer") for s in (sae.error(), STREAM)
    )
    assert error.each.abs().min() > 1e-3
    assert_close(grid.sum("feature").each + error.each, whole.each, **LOOSE)


@pytest.mark.parametrize("restore", [False, True])
def test_exact_patching_visits_the_active_features(llama, restore):
    sae, spans = PLANTED.at(), {"spans": {"start": range(1, 3), "end": range(3, 6)}}
    edited = llama.under(ma.steer(STREAM, torch.linspace(-1, 1, tiny.WIDTH)))
    examples = [
        pair(llama, **spans),
        pair(llama, "a dull film , a good", "a good movie , a dull", **spans),
    ]
    options = {"axes": ["span", "feature"], "restore": restore}
    grid = ma.activation_patching(edited, examples, sae.features(), **options)
    every = ma.activation_patching(edited, examples, sae.features(range(40)), **options)
    assert len(grid.axes["feature"]) < 40
    assert_close(grid.each, every.each[..., grid.axes["feature"]], **LOOSE)
    assert_close(grid.each.abs().sum(), every.each.abs().sum(), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore:.*completeness")
@pytest.mark.parametrize(
    "method", [ma.InputXGradient(), ma.IntegratedGradients(steps=4), ma.DeepLIFT(), ma.AttnLRP()]
)
def test_features_and_error_make_up_a_gradient_methods_grid(llama, method):
    example, sae = pair(llama), PLANTED.at()
    features, error, whole = (
        method.grid(llama, example, s) for s in (sae.features(), sae.error(), STREAM)
    )
    assert_close(features.sum("feature").scores + error.scores, whole.scores, **LOOSE)
    if method == ma.InputXGradient():
        x, gradient = llama_gradient(example)
        expected = PLANTED.encode(x) * (gradient @ PLANTED.W_dec.T)
        assert_close(features.scores[0], expected[:, features.axes["feature"]], **LOOSE)
        rest = x - PLANTED.encode(x) @ PLANTED.W_dec
        assert_close(error.scores[0], (rest * gradient).sum(dim=1), **LOOSE)


def test_a_planted_feature_is_found_and_confirmed(gpt2):
    """One row of an orthonormal dictionary is the answer's own unembedding."""
    example = gpt2.example("The sky is", " blue", readout="log_odds")
    last = ma.Site("resid_post", layers=-1, positions=-1)
    answer = tiny.pair("gpt2")[0].lm_head.weight[example.targets[0]].detach()
    others = torch.randn(32, 31, generator=torch.Generator().manual_seed(0))
    rows = torch.linalg.qr(torch.cat([answer[:, None], others], dim=1))[0].T
    rows = torch.cat([rows, -rows]) * (rows[0] @ answer).sign()
    sae = ma.Dictionary(last, lambda x: (x @ rows.T).relu(), lambda a: a @ rows)
    model = gpt2.under(ma.clamp(sae.features(0), 8) + ma.ablate(sae.features(32)))
    drops = model.score(example) - model.sweep(
        example, [ma.ablate(sae.features(i)) for i in range(64)]
    )
    assert drops.argmax() == 0
    assert ma.attribution_patching(
        model,
        gpt2.example("The sky is", " blue", readout="log_odds", counterfactual="The cat is"),
        sae.features(),
        source="plain",
    ).top(1)[0].features == (0,)
    assert ma.logit_lens(gpt2, sae.features(0)).words[0][0][0] == " blue"


class Largest(TorchDispatchMode):
    """The most numbers in any dense tensor that is made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.slow
def test_memory_follows_the_active_features(llama):
    wide = Planted.random(count=65_536)
    wide.b_enc.fill_(-1)

    def encode(x):
        top = wide.encode(x).topk(4)
        return x.new_zeros(len(x), 65_536).scatter(1, top.indices, top.values)

    sae = ma.Dictionary(STREAM, encode, wide.decode, may_fit_poorly=True)
    ids = torch.randint(7, 200, (12, 2, 40), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [llama.example(own, [9], counterfactual=other) for own, other in ids]
    llama.read(examples[0], sae.features(0))
    with Largest() as largest:
        found = llama.read(examples, sae.features(), sparse=True)
        grid = ma.attribution_patching(llama, examples[:3], sae.features())
        llama.under(ma.ablate(grid.top(2))).score(examples)
    assert largest.size <= 2**23 < found.numel() / 3
    assert len(found.values()) <= 4 * 12 * 41
    assert len(grid.axes["feature"]) <= 4 * 3 * 80
    assert_close(found[2].to_dense(), llama.read(examples[2], sae.features()))
    with pytest.raises(ma.MechattrError, match="sparse=True"):
        llama.read(examples * 10, sae.features())


def test_sparse_reads_pad_like_dense_ones(llama):
    texts, site = ["The sky is blue", "a dull"], PLANTED.at().features()
    assert (
        llama.read(texts, site, pad=True, sparse=True)
        .to_dense()
        .equal(llama.read(texts, site, pad=True))
    )
    assert llama.read(texts[0], site, sparse=True).to_dense().equal(llama.read(texts[0], site))


def exact(site=STREAM, **options):
    """It rebuilds a centred vector exactly, and is thrown by any other."""
    rows = torch.cat([torch.eye(32), -torch.eye(32)])

    def encode(x):
        return (x @ rows.T + 9 * x.mean(dim=1, keepdim=True)).relu()

    return ma.Dictionary(site, encode, lambda a: a @ rows, **options)


def test_the_fit_is_the_textbook_one(llama):
    texts = ["The sky is blue and the grass", "a dull film , a good movie"]
    x = torch.cat([llama_run(llama.example(text, " is"))[1][1:-1] for text in texts])
    error = (x - PLANTED.decode(PLANTED.encode(x))).square().sum()
    with pytest.warns(ma.MechattrWarning, match="poorly"):
        fit = PLANTED.at().check(llama, texts)
    assert fit.variance_explained == pytest.approx(
        float(1 - error / (x - x.mean(0)).square().sum())
    )
    assert fit.active == pytest.approx(float((PLANTED.encode(x) > 0).sum() / len(x)))
    assert fit.frame()["tokens"].tolist() == [len(x)]


@pytest.mark.parametrize(
    "use",
    [
        lambda model, example, sae: model.read(example, sae.features()),
        lambda model, example, sae: model.under(ma.ablate(sae.error())).score(example),
        lambda model, example, sae: model.score(example.reading(sae.features(1))),
        lambda model, example, sae: ma.attribution_patching(model, example, sae.features()),
        lambda model, example, sae: ma.profile(model, [example], sae.features(1)),
    ],
)
def test_a_wrong_convention_is_refused_with_the_remedy(use):
    weights = tiny.plain("gpt2")
    weights.transformer.wpe.weight.data += 2  # LayerNorm hides this from the model itself.
    model = tiny.wrap(weights, "gpt2")
    example, raw = pair(model), exact()
    for _ in range(2):
        with pytest.raises(ma.MechattrError, match="poorly.*centre=True it has 100%"):
            use(model, example, raw)
    use(model, example, exact(centre=True))


def test_centring_leaves_the_mean_to_the_error(gpt2):
    example, sae = pair(gpt2), exact(centre=True)
    x = gpt2.read(example, STREAM)
    assert_close(gpt2.read(example, sae.error()), x.mean(-1, keepdim=True).expand_as(x), **LOOSE)
    assert_close(gpt2.under(ma.ablate(sae.error())).score(example), gpt2.score(example), **LOOSE)


def test_half_precision_and_inference_mode():
    model, sae = tiny.model("llama", torch.bfloat16), PLANTED.at()
    example = pair(model)
    with torch.inference_mode():
        found = model.gradients(example, sae.features()), model.read(example, sae.features())
        grid = ma.attribution_patching(model, example, sae.features())
    assert [x.dtype for x in found] == [torch.float32] * 2
    assert model.under(ma.ablate(grid.top(3))).score(example) != model.score(example)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PLANTED.at(ma.Site("resid_post")), "one layer"),
        (lambda: PLANTED.at(ma.Site("pattern", 1)), "fixed width"),
        (lambda: PLANTED.at(ma.Site("post", 1)).features(), "48 entries here"),
        (lambda: PLANTED.at().features(40), "features 0 to 39"),
        (lambda: ma.Dictionary(STREAM, PLANTED, None), "two functions"),
        (lambda: ma.Dictionary(STREAM, lambda x: (x, x), abs).features(), "gave a tuple"),
        (lambda: ma.Dictionary(STREAM, abs, lambda a: a[:, :5]).features(), "transcoder"),
        (lambda: ma.all_but(PLANTED.at().error()), "a dictionary's features"),
        (lambda: PLANTED.at(), "Expected a Site"),
    ],
)
def test_refusals(llama, make, message):
    with pytest.raises(ma.MechattrError, match=message):
        llama.read("The sky", make())
