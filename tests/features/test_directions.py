import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.features.planted import LAYER, STREAM, llama_gradient, llama_run, pair

VECTOR = torch.linspace(-3, 5, tiny.WIDTH)
UNIT = VECTOR / VECTOR.norm()
WORDS = "sky grass cat dog film movie food news Snow fruit hot cold".split()
BLUE, GREEN = ([f"The {word} is {colour}" for word in WORDS] for colour in ("blue", "green"))


def test_reading_and_gradients_are_projections(llama):
    example, direction = pair(llama), ma.Direction(STREAM, VECTOR.numpy())
    x, gradient = llama_gradient(example)
    assert_close(llama.read(example, direction)[0, :, 0], x @ UNIT)
    assert_close(llama.gradients(example, direction)[0, :, 0], gradient @ UNIT)
    grid = ma.InputXGradient().grid(llama, example, direction)
    assert_close(grid.scores[0], (x @ UNIT) * (gradient @ UNIT))
    assert direction.vector.equal(VECTOR)


@pytest.mark.parametrize("at", ["stream", "heads"])
def test_projecting_out_clamping_steering_and_patching(llama, at):
    example = pair(llama)
    direction = ma.Direction(STREAM if at == "stream" else ma.Site("z", LAYER), VECTOR)
    own, theirs = (llama_run(one, at=at)[1] @ UNIT for one in (example, example.swapped()))
    cases = [
        (ma.ablate(direction), 0 * own),
        (ma.clamp(direction, 2.5), 0 * own + 2.5),
        (ma.steer(direction, -2), own - 2),
        (ma.patch(direction), theirs),
        (
            ma.ablate(direction, ma.mean(llama, [example], by_position=False)),
            own.mean().expand_as(own),
        ),
    ]
    for edit, held in cases:
        wanted, _ = llama_run(example, lambda x, held=held: x + (held - own)[:, None] * UNIT, at)
        assert_close(llama.under(edit).score(example), wanted)


def test_it_is_removed_from_every_layer(family):
    model = tiny.model(family)
    everywhere = ma.Direction(STREAM, VECTOR).at("resid_post")
    assert model.read("The sky is", everywhere).abs().min() > 1e-3
    assert model.under(ma.ablate(everywhere)).read("The sky is", everywhere).abs().max() < 1e-5


def test_a_difference_of_means(llama):
    def mean(texts, positions):
        states = (llama_run(llama.example(text, " is"))[1][:-1][positions] for text in texts)
        return torch.stack([own.mean(dim=0) for own in states]).mean(dim=0)

    texts, others = [*BLUE[:2], "a dull film , a good movie"], GREEN[:2]
    for site, positions in ((STREAM, slice(1, None)), (STREAM.narrowed(positions=-1), [-1])):
        found = ma.Direction.from_means(llama, texts, others, site)
        assert_close(found.vector, mean(texts, positions) - mean(others, positions))
        assert found.positions == site.positions


def test_a_probe_finds_a_planted_direction(llama):
    """Only the last token's embedding tells the two apart."""
    site, labels = ma.Site("resid_pre", 0), ["blue"] * 12 + ["green"] * 12
    probe = ma.probe(llama, BLUE + GREEN, np.array(labels), site)
    assert (probe.accuracy, probe.chance, probe.labels) == (1, 0.5, ("blue", "green"))
    assert probe.control < 0.7
    along = torch.stack([llama.read(text, probe.direction)[0, 1:].mean() for text in BLUE + GREEN])
    assert (along > probe.threshold).tolist() == [label == "green" for label in labels]
    planted = (llama.embed(" green")[-1] - llama.embed(" blue")[-1]).cpu()
    assert torch.cosine_similarity(probe.direction.vector, planted, dim=0) > 0.6
    assert probe.frame()["accuracy"].tolist() == [1]


def test_a_probe_of_noise_warns_though_its_texts_repeat(llama):
    texts, labels = BLUE * 4, [0, 1, 1, 0, 1, 0] * 8
    with pytest.warns(ma.MechattrWarning, match="cannot be told from chance"):
        assert ma.probe(llama, texts, labels, STREAM).accuracy < 0.8


def test_the_lens_of_a_vector_is_the_models_own_unembedding(llama):
    weights = tiny.pair("llama")[0]
    expected = weights.lm_head(weights.model.norm(VECTOR)).detach()
    lens = ma.logit_lens(llama, VECTOR, k=3)
    assert_close(lens.logits(lens.layers[0])[0], expected)
    assert lens.ids[0, 0].equal(expected.topk(3).indices)
    assert "vector" in ma.viz.lens(lens).to_html()


def test_the_lens_of_what_a_site_writes(gpt2):
    weights = tiny.pair("gpt2")[0].transformer
    block, one_head = weights.h[LAYER], torch.linspace(-1, 2, 8)
    cases = [
        (ma.Direction(STREAM, VECTOR), VECTOR),
        (ma.Site("post", LAYER, features=7), block.mlp.c_proj.weight[7]),
        (ma.Site("pre", LAYER, features=7), block.mlp.c_proj.weight[7]),
        (ma.Site("z", LAYER, 2, features=3), block.attn.c_proj.weight[19]),
        (
            ma.Direction(ma.Site("z", LAYER, 2), one_head),
            one_head @ block.attn.c_proj.weight[16:24],
        ),
    ]
    for site, vector in cases:
        normed = (vector - vector.mean()) / vector.std(correction=0)
        expected = (weights.wte.weight @ (normed * weights.ln_f.weight)).detach()
        found = ma.logit_lens(gpt2, site).logits(LAYER)[0]
        assert_close(found, expected - expected.mean(), atol=1e-3, rtol=1e-3)


def test_a_patchscope_of_a_direction_is_one_of_its_vector(llama):
    prompt, direction = "The {x} is", ma.Direction(STREAM, VECTOR)
    lengths = llama.read("The x is", "resid_post")[:, -2].norm(dim=-1)
    sweep = ma.patchscope_sweep(llama, direction, prompt=prompt, max_tokens=3)
    assert list(sweep.cells) == [(LAYER, 0), (LAYER, 1)]
    for layer in (1, 0):
        expected = ma.patchscope(
            llama, lengths[layer] * UNIT, None, prompt, layer=layer, max_tokens=3
        )
        assert sweep.cells[LAYER, layer].text == expected.text
    assert_close(ma.patchscope(llama, direction, prompt=prompt).logits, expected.logits)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda m: ma.Direction(STREAM, 0 * VECTOR), "all zeros"),
        (lambda m: ma.Direction(STREAM, "up"), "a site and a vector"),
        (lambda m: m.read("The", ma.Direction(STREAM, VECTOR).at("post")), "its site has 48"),
        (lambda m: ma.Direction.from_means(m, BLUE, GREEN, "resid_post"), "one layer"),
        (lambda m: ma.Direction.from_means(m, BLUE, BLUE[::-1], STREAM), "but for rounding"),
        (
            lambda m: ma.Direction.from_means(
                m, BLUE[:1], [BLUE[0] + " cat"], STREAM.narrowed(positions=1)
            ),
            "but for rounding",
        ),
        (lambda m: ma.Direction(STREAM, torch.ones(2, 32)), "one vector"),
        (lambda m: ma.Direction.from_means(m, "blue", GREEN, STREAM), "list of texts"),
        (lambda m: ma.Direction.from_means(m, [[9]], GREEN, STREAM), "only its first token"),
        (lambda m: ma.probe(m, BLUE, [0] * 12, STREAM), "same label"),
        (lambda m: ma.probe(m, BLUE, [0, 1], STREAM), "one label for each"),
        (lambda m: ma.probe(m, BLUE, [0] * 9 + [1] * 3, STREAM), "5 different texts"),
        (lambda m: ma.logit_lens(m, VECTOR[:5]), r"must be \[32\]"),
        (lambda m: ma.logit_lens(m, ma.Site("post", 1)), "more than one number"),
        (lambda m: ma.logit_lens(m, ma.Site("q", 1, 0, features=0)), "not written"),
        (lambda m: ma.patchscope(m, "The sky"), "Give the `layer`"),
    ],
)
def test_refusals(llama, ask, message):
    with pytest.raises(ma.MechattrError, match=message):
        ask(llama)
