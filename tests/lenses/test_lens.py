"""The lenses, affine maps, and how readings of the next token are scored."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.lenses.states import align
from tests import tiny
from tests.lenses.helpers import TEXTS, WORDS

TEXT = "The sky is blue and the grass"


@torch.no_grad()
def test_the_logit_lens_is_the_norm_and_the_unembedding(decoder):
    weights, model = tiny.pair(decoder)
    example, base = model.example(TEXT), weights.base_model
    lens, output = (
        ma.logit_lens(model, example, k=2),
        weights(example.tokens[None], output_hidden_states=True),
    )
    norm = next(getattr(base, n) for n in ("ln_f", "norm", "final_layer_norm") if hasattr(base, n))
    for layer in (0, 1):
        logits = weights.get_output_embeddings()(norm(output.hidden_states[layer + 1][0]))
        logits = 5 * (logits / 5).tanh() if decoder == "gemma2" else logits
        assert_close(lens.logits(layer), logits, atol=1e-4, rtol=0)
        assert_close(
            lens.probabilities[layer], logits.softmax(-1).topk(2).values, atol=1e-4, rtol=0
        )
    assert_close(lens.logits(2), output.logits[0], atol=1e-4, rtol=0)
    assert "\ufffd" not in str(lens.words)
    assert lens.ids[2, -2, 0] == example.targets[0]
    for prompt in ("a {x}", "one two three {x}"):  # It is the Patchscope into the last block.
        reading = ma.patchscope(model, TEXT, "blue", prompt, layer=0, into_layer=2, max_tokens=1)
        at = example.locate("blue")[0]
        assert_close(reading.logits, lens.logits(0)[at], atol=1e-4, rtol=0)


def test_a_planted_affine_map_is_recovered_and_stored(tmp_path):
    model, rng = tiny.model("gpt2", torch.float64), torch.Generator().manual_seed(0)
    a, b = torch.randn(33, 32, generator=rng, dtype=torch.float64).split(32)
    other = model.under(ma.Site("resid_post", 1).edit(lambda h: h @ a + b, pointwise=True))
    fitted = ma.AffineMap.fit(model, TEXTS, into=other, layers=[0, 1], ridge=1e-12)
    assert_close(fitted.weights[1, 1], torch.cat([a, b]), atol=1e-6, rtol=0)
    assert fitted.r2 == pytest.approx({(0, 0): 1, (1, 1): 1})
    fitted.save(tmp_path / "map")
    loaded = ma.AffineMap.load(tmp_path / "map")
    assert (loaded.r2, loaded.weights[1, 1].tolist()) == (fitted.r2, fitted.weights[1, 1].tolist())
    (tmp_path / "map").write_bytes(b"{}")
    for name, message in {"map": "damaged", "none": "Cannot read"}.items():
        with pytest.raises(ma.MechattrError, match=message):
            ma.AffineMap.load(tmp_path / name)


def test_version_1_opens():
    loaded = ma.AffineMap.load(Path(__file__).parents[1] / "fixtures" / "affine-map-v1.safetensors")
    assert (loaded(torch.tensor([1.0, 1]), 0, 3).tolist(), loaded.r2) == ([6, 9], {(0, 3): 0.5})


def test_the_affine_lens_is_nearer_the_model_and_its_error_is_held_out(gpt2):
    affine = ma.AffineMap.fit(gpt2, TEXTS)
    assert list(affine.r2) == [(0, 2), (1, 2), (2, 2)]
    lenses = [ma.logit_lens(gpt2, TEXT, mapping=mapping) for mapping in (None, affine)]
    plain, fitted = ((lens.logits(0) - gpt2.logits(TEXT))[1:].norm() for lens in lenses)
    assert fitted < plain
    with pytest.raises(ma.MechattrError, match="18 pairs of states for 32 dimensions"):
        ma.AffineMap.fit(gpt2, TEXTS, per_text=1)
    assert ma.AffineMap.fit(gpt2, TEXTS, per_text=2).r2[0, 2] < 0.5
    with pytest.raises(ma.MechattrError, match="does not take layer 0 into layer 0"):
        ma.patchscope(gpt2, TEXT, prompt="a {x}", layer=0, mapping=affine)


def test_a_state_crosses_to_a_model_of_another_width_depth_and_tokenizer(gpt2):
    other = tiny.wrap(tiny.plain("mistral", hidden_size=48, num_hidden_layers=6), "mistral")
    one, two = (model.example("The zebra is blue", [9]) for model in (gpt2, other))
    ends = [
        [e.offsets[at][1] for at in ats]
        for e, ats in zip((one, two), align(one, two, None, 0), strict=True)
    ]
    assert ends[0] == ends[1]
    assert {9, 12, 17} <= set(ends[0])
    mapping = ma.AffineMap.fit(gpt2, TEXTS, into=other)
    reading = ma.patchscope(gpt2, TEXT, prompt="a {x}", layer=1, into=other, mapping=mapping)
    state = gpt2.record(TEXT, "resid_post")["resid_post", 1][0, -1]
    direct = ma.patchscope(other, mapping(state, 1, 3), prompt="a {x}", layer=3)
    assert (reading.into_layer, reading.text) == (3, direct.text)
    table = ma.next_token_agreement(gpt2, TEXTS[:2], "a {x}", into=other, mapping=mapping)
    assert (len(table), table["surprisal"].min() > 0) == (6, True)


@pytest.mark.parametrize("prompt", [None, ma.Scope.token_identity()])
def test_precision_and_surprisal(decoder, prompt):
    model = tiny.model(decoder)
    table = ma.next_token_agreement(model, ["The sky", "a dull"], prompt)
    assert table.query("layer == 2")["precision"].tolist() == [1, 1]
    if decoder == "gpt2":  # With no BOS, the only position to draw is the last.
        read = ma.patchscope(
            model, "a dull", prompt=prompt or "{x}", layer=0, into_layer=0 if prompt else 2
        ).tokens[0]
        log_p = model.logits("a dull")[-1].log_softmax(0)
        expected = [1, 0, int(read == log_p.argmax()), -float(log_p[read])]
        assert table.iloc[3].tolist() == pytest.approx(expected, abs=1e-4)


def test_a_probe_reads_the_word_and_not_what_follows_it(llama):
    texts = [f"{word} {animal} is" for word in WORDS[:9] for animal in ("cat", "dog")]
    assert ma.linear_probe(llama, texts, ["cat", "dog"] * 9, ["cat", "dog"] * 9, layers=0) == {0: 1}
    before = [(0, text.index(" ")) for text in texts]
    assert ma.linear_probe(llama, texts, ["cat", "dog"] * 9, before, layers=0) == {0: 0.5}
