"""The readout against the rivals that an answer had, and where it is the default."""

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

PROMPT = " one two three good film"


def plain_lead(weights, example, embeddings):
    """[target], with the rivals of the example's own embeddings."""

    def log_probs(x):
        logits = weights(inputs_embeds=x[None]).logits[0]
        return (logits[None] if logits.ndim == 1 else logits[example.read_positions]).log_softmax(
            -1
        )

    clean, changed = log_probs(tiny.plain_embeddings(weights, example)), log_probs(embeddings)
    leads = []
    for row, target in enumerate(example.targets):
        rivals = [id_ for id_ in clean[row].argsort(descending=True).tolist() if id_ != target]
        leads.append(changed[row, target] - changed[row, rivals[:20]].mean())
    return torch.stack(leads)


def test_scores_gradients_and_occlusion_are_those_of_plain_transformers(family):
    weights, model = tiny.pair(family)
    example = tiny.example(model, PROMPT, readout="rivals")
    x = tiny.plain_embeddings(weights, example).requires_grad_()
    leads = plain_lead(weights, example, x)
    assert float(model.score(example)) == pytest.approx(leads.sum().item(), abs=1e-3)
    products = [(torch.autograd.grad(f, x, retain_graph=True)[0] * x).sum(-1) for f in leads]
    close = {"atol": 2e-3, "rtol": 1e-3}
    assert_close(
        ma.InputXGradient()(model, example).scores, torch.stack(products).detach(), **close
    )
    without = plain_lead(weights, example, x.index_fill(0, torch.tensor(2), 0))
    occluded = ma.Occlusion(baseline="zero")(model, example).scores[:, 2]
    assert_close(occluded, (leads - without).detach(), **close)


@pytest.mark.parametrize("method", [ma.IntegratedGradients, ma.DeepLIFT, ma.KernelSHAP])
def test_the_rivals_stay_fixed_along_a_path(method):
    weights, model = tiny.pair("gpt2")
    example = model.example(PROMPT, " B", readout="rivals")
    x = tiny.plain_embeddings(weights, example)
    space = model.embed(" ")[0].expand_as(x)
    rise = plain_lead(weights, example, x) - plain_lead(weights, example, space)
    assert method()(model, example).scores.sum().item() == pytest.approx(rise.item(), rel=0.05)


def test_a_foil_is_the_one_rival(llama):
    for foil in (" cat", " a good movie"):
        example = llama.example(PROMPT, " dull film", foil=foil)
        assert_close(llama.score(example.reading("rivals")), llama.score(example))


def test_a_metric_follows_it_when_told_to(llama):
    example = llama.example(PROMPT, readout="rivals")
    attribution = ma.Saliency()(llama, example)
    followed, plain = (ma.Deletion(follow=f)(llama, attribution) for f in ("readout", "example"))
    assert float(followed.curve[0]) == pytest.approx(float(llama.score(example)), abs=1e-4)
    assert float(plain.curve[0]) == pytest.approx(float(llama.log_probs(example).exp()), abs=1e-5)


@pytest.mark.parametrize("method", [ma.Occlusion, ma.KernelSHAP, ma.PartitionSHAP])
def test_methods_that_remove_words_read_it_unless_one_is_named(method, llama, bert, tmp_path):
    def used(example, model=llama, **settings):
        return method(**settings)(model, example).example.readout

    assert used(llama.example(PROMPT)) == used(llama.generate(PROMPT, 2)) == "rivals"
    assert used(llama.example(PROMPT), readout="log_odds") == "log_odds"
    assert used(llama.example(PROMPT, " B", readout="log_odds")) == "log_odds"
    assert used(llama.example(PROMPT).reading("log_odds")) == "log_odds"
    assert used(llama.example(PROMPT, " B", foil=" A")) == "logit"
    assert used(bert.example(PROMPT), bert) == "log_odds"
    ma.Saliency()(llama, llama.example(PROMPT)).save(tmp_path / "a.json")
    assert used(ma.Attribution.load(tmp_path / "a.json").example) == "log_odds"


@pytest.mark.parametrize(("named", "expected"), [(None, "rivals"), ("log_odds", "log_odds")])
def test_and_so_it_does_in_a_run(llama, tmp_path, named, expected):
    def run(rows, folder, task):
        methods = {"it": ma.Occlusion()}
        return ma.run(llama, rows, out=tmp_path / folder, task=task, methods=methods, metrics=[])

    of_text = run([PROMPT], "a", ma.Task(max_tokens=1, readout=named))
    of_example = run([llama.example(PROMPT, readout=named)], "b", ma.Task())
    for done in (of_text, of_example):
        assert done.attributions(0)["it"].example.readout == expected
    with pytest.raises(ma.MechattrError, match="other settings"):
        run([PROMPT], "a", ma.Task(max_tokens=1, readout=None if named else "log_odds"))
