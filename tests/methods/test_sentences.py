"""CAGE's base methods and ContextCite, against plain `transformers` on edited ids."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.methods.sentences import masked_lm_fill, weights
from tests import tiny
from tests.methods.helpers import SENTENCES, case, column, log_probs, overwritten, own

pytestmark = pytest.mark.filterwarnings("ignore:.*completeness gap")


def test_perturbation_and_clp_equal_a_pass_on_overwritten_ids(decoder):
    plain, model, example, runs = case(decoder)
    methods = [
        ma.Perturbation(baseline="eos"),
        ma.Perturbation.published(),
        ma.CLP(baseline="eos"),
        ma.CLP.published(),
    ]
    found = [method(model, example) for method in methods]
    clean = log_probs(plain, example, example.tokens)

    def sharpness(log_p):
        return own(example, log_p).exp() * (own(example, log_p)[:, None] - log_p).sum(-1)

    for run in runs[:4]:
        log_p = log_probs(plain, example, overwritten(model, example, run))
        drop, length = own(example, clean - log_p), run[1] - run[0]
        kl = torch.nn.functional.kl_div(log_p, clean, reduction="none", log_target=True).sum(-1)
        expected = [drop, length * drop, kl, length * (sharpness(clean) - sharpness(log_p))]
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(column(ours, run), theirs, atol=2e-4 * (1 + theirs.abs().max()), rtol=0)
    assert found[0].checks["forward"] <= len(SENTENCES) + 1


def test_infill_cuts_or_pads_its_filling_and_never_shows_later_output(decoder):
    plain, model, example, runs = case(decoder)
    calls, fillings = [], [" good", " one two three four five six cat dog", "", " dog"]

    def filler(before, text, after):
        calls.append((before, text, after))
        return fillings[len(calls) - 1] if len(calls) <= 4 else text

    found = ma.Infill(filler=filler, baseline="eos")(model, example)
    assert calls[:4] == [
        ("".join(SENTENCES[:i]), SENTENCES[i], "".join(SENTENCES[i + 1 : 3])) for i in range(4)
    ]
    clean = log_probs(plain, example, example.tokens)
    for run, text in list(zip(runs, fillings, strict=False))[1:]:
        ids = model.example("Hi.", text).targets if text else ()
        log_p = log_probs(plain, example, overwritten(model, example, run, ids))
        assert_close(column(found, run), own(example, clean - log_p), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*all scores are zero")
def test_a_filler_that_changes_nothing_scores_zero_and_sees_no_template(llama):
    example = llama.example([{"role": "user", "content": "A cat. A dog."}], "Yes. Hi")
    calls = []
    found = ma.Infill(filler=lambda *texts: calls.append(texts) or texts[1])(llama, example)
    assert found.scores.abs().max() < 1e-5
    assert calls[:3] == [
        ("", "A cat.", " A dog."),
        ("A cat.", " A dog.", ""),
        ("A cat. A dog.", "Yes.", ""),
    ]
    with pytest.raises(ma.MechattrError, match="must return text"):
        ma.Infill(filler=lambda *_: [1])(llama, example)


def test_a_masked_model_fills_every_token_at_once_within_its_context(tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = tiny.config("bert", initializer_range=0.5)
        filler = transformers.AutoModelForMaskedLM.from_config(config).eval()
    words = tiny.tokenizer_of("bert")
    filler.save_pretrained(tmp_path)
    words.save_pretrained(tmp_path)

    def expected(left, right):
        ids = words(f"{left} [MASK] [MASK] {right}", return_tensors="pt")["input_ids"]
        logits = filler(ids).logits[ids == words.mask_token_id]
        return " " + words.decode(logits[:, 5:].argmax(-1) + 5) + "\n"

    name = str(tmp_path)
    assert masked_lm_fill(name, "a dull", " good film\n", "one") == expected("a dull", "one")
    long = masked_lm_fill(name, "dog " * 99 + "cat " * 57, " good film\n", "one")
    assert long == expected("cat " * 57, "one")
    with pytest.raises(ma.MechattrError, match="sentence has 70 tokens"):
        masked_lm_fill(name, "", "cat " * 70, "")


def test_cages_ig_is_the_trapezoid_rule_from_eos_everywhere_and_converges():
    plain, model = tiny.pair("llama", torch.float64)
    example = model.example([{"role": "user", "content": "a dull film"}], "Yes B")
    e = tiny.plain_embeddings(plain, example)
    b = plain.get_input_embeddings().weight[model.hooked.tokenizer.eos_token_id].detach()
    alphas = torch.linspace(0, 1, 20, dtype=torch.float64)
    path = (b + alphas[:, None, None] * (e - b)).requires_grad_()
    lp = plain(inputs_embeds=path).logits[:, -2].log_softmax(-1)[:, example.targets[-1]]
    (slopes,) = torch.autograd.grad(lp.sum(), path)
    method = ma.IntegratedGradients.cage()
    expected = (torch.trapezoid(slopes, alphas, dim=0) * (e - b)).sum(-1)
    assert_close(method(model, example).scores[-1], expected, atol=1e-5, rtol=0)
    fine = dataclasses.replace(method, steps=400)(model, example).scores[-1]
    assert float(fine.sum()) == pytest.approx(float((lp[-1] - lp[0]).detach()), abs=2e-3)


@pytest.mark.parametrize("queries", ["all", "predicting"])
def test_attention_x_ig_equals_a_pass_for_each_prefix(decoder, queries):
    plain, model = tiny.pair(decoder)
    example = tiny.example(model)
    ig = dataclasses.replace(ma.IntegratedGradients.cage(), steps=2)(model, example).scores
    ours = ma.AttentionXIG(steps=2, baseline="eos", queries=queries)(model, example).scores
    for target, read in enumerate(example.read_positions):
        found = plain(example.tokens[None, : read + 1], output_attentions=True).attentions
        pattern = torch.cat(found).mean(dim=(0, 1)).detach()
        attention = pattern.mean(dim=0) if queries == "all" else pattern[-1]
        assert_close(
            ours[target, : read + 1], attention * ig[target, : read + 1], atol=1e-4, rtol=0
        )


@given(st.integers(0, 999), st.integers(1, 5))
def test_context_cite_recovers_sparse_linear_log_odds(seed, length):
    rng = torch.Generator().manual_seed(seed)
    masks = torch.rand(64, 8, generator=rng) < 0.5
    masks[:, 7] = True
    true = torch.randn(8, generator=rng).double() * torch.tensor([3, 0, 1, 0, 0, 2, 0, 0])
    total = torch.nn.functional.logsigmoid(masks.double() @ true - 1)
    spread = total[:, None].expand(-1, length) / length
    assert_close(weights(masks, spread, 1e-7), true, atol=2e-3, rtol=0)
    assert not weights(masks, torch.zeros(64, length).double(), 0.01).any()


def test_context_cite_deletes_the_context_alone_and_refits_without_the_model(tmp_path):
    plain, model, example, runs = case("llama")
    method = ma.ContextCite(context="blue. A good")
    found = method(model, example)
    masks = torch.tensor(found.checks["masks"]).bool()
    assert (masks.shape, found.checks["forward"]) == ((64, 2), 4)
    table = []
    for mask in masks:
        gone = [at for run, kept in zip(runs, mask, strict=False) if not kept for at in range(*run)]
        ids = torch.from_numpy(np.delete(example.tokens.numpy(), gone))
        table.append(own(example, log_probs(plain, example, ids)).double())
    table = torch.stack(table)
    assert_close(torch.tensor(found.checks["log_probs"]).double(), table, atol=1e-4, rtol=0)
    assert not found.scores[:, 3:].any()
    found.save(tmp_path / "a.json")
    again = method.refit(ma.Attribution.load(tmp_path / "a.json"), {"claim": "is cold"})
    first, stop = (at - example.n_prompt for at in example.locate("is cold"))
    row = again.scores[again.target_labels.index("claim"), 1:3]
    assert_close(row, weights(masks, table[:, first:stop], 0.01).float(), atol=1e-3, rtol=0)
    named = model.example(example.prompt, example.output, spans={"context": "blue. A good"})
    assert ma.ContextCite()(model, named).scores.equal(found.scores)
    with pytest.raises(ma.MechattrError, match="not in the user's text"):
        ma.ContextCite(context="Snow")(model, example)
    with pytest.raises(ma.MechattrError, match="from ContextCite"):
        method.refit(ma.Random()(model, example), ma.words)
