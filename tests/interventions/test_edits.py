import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

ROWS = [
    {"prompt": "The sky is", "spans": {"noun": "sky"}, "counterfactual": "The grass is"},
    {
        "prompt": "one two three cat four",
        "spans": {"noun": "cat"},
        "counterfactual": "one two three dog four",
    },
    {"prompt": "a good movie", "spans": {"noun": "movie"}, "counterfactual": "a good film"},
]


def close(ours, theirs):
    assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_ablating_a_head_equals_zeroing_its_output_weights():
    weights, model = tiny.plain("llama"), tiny.model("llama")
    weights.model.layers[1].self_attn.o_proj.weight.data[:, 16:24] = 0
    tokens = tiny.example(model).tokens
    ablated = model.under(ma.ablate(ma.Site("z", layers=[1], heads=[2])))
    close(ablated.logits(tokens), weights(tokens[None]).logits[0])


@pytest.mark.parametrize("positions", [None, "noun"])
def test_mean_ablation_averages_real_tokens_only(family, positions):
    model = tiny.model(family)
    examples, site = (
        model.examples(ROWS),
        ma.Site("z", layers=[0, 2], heads=[3, 1], positions=positions),
    )
    at = [slice(*e.spans["noun"]) if positions else slice(None) for e in examples]
    cache = model.under(ma.ablate(site, ma.mean(model, examples, by_position=False))).record(
        examples[0], site
    )
    for layer in (0, 2):
        values = torch.cat(
            [model.record(e, site)["z", layer][0, run] for e, run in zip(examples, at, strict=True)]
        )
        found = cache["z", layer][0, at[0], [1, 3]]
        close(found, values.mean(dim=0)[[1, 3]].expand_as(found))


def test_resampling_takes_another_examples_value_whatever_the_batch(llama):
    examples, site = llama.examples(ROWS), ma.Site("mlp_out", layers=1, positions="noun")

    def value(model, example):
        return model.record(example, site)["mlp_out", 1][0, example.spans["noun"][0]]

    donors = set()
    for seed in range(8):
        edited = llama.under(ma.ablate(site, ma.resample(llama, examples, seed)))
        found = value(edited, examples[1])
        donors |= {i for i, e in enumerate(examples) if value(llama, e).allclose(found, atol=1e-5)}
    assert donors == {0, 2}
    close(edited.score(examples), torch.stack([edited.score(example) for example in examples]))


@pytest.mark.parametrize("kind", ["z", "k", "pattern", "attn_scores"])
def test_a_batched_counterfactual_patch_equals_a_cache_patch_per_prompt(family, kind):
    model = tiny.model(family)
    examples, site = model.examples(ROWS), ma.Site(kind, layers=[0], heads=[1], positions="noun")
    expected = [
        model.under(ma.patch(site, model.record(e.counterfactual, site))).score(e) for e in examples
    ]
    close(model.under(ma.patch(site)).score(examples), torch.stack(expected))
    assert not torch.stack(expected).allclose(model.score(examples))


def test_patching_every_embedding_turns_the_prompt_into_its_counterfactual(decoder):
    model = tiny.model(decoder)
    example = model.example("The sky is", counterfactual="The grass is")
    expected = model.generate("The grass is", max_tokens=5).targets
    for edit in (ma.patch("embed"), ma.patch("embed", model.record("The grass is", "embed"))):
        assert model.under(edit).generate(example, max_tokens=5).targets == expected


def test_a_span_is_found_where_it_has_moved_to(llama):
    example = llama.example(
        "a cat is", " B", spans={"verb": "is"}, counterfactual="a good dull dog is"
    )
    site = ma.Site("resid_post", layers=0, positions="verb")
    found = llama.under(ma.patch(site)).record(example, site)["resid_post", 0][
        0, example.n_prompt - 1
    ]
    close(found, llama.record("a good dull dog is", "resid_post")["resid_post", 0][0, -1])


def test_steering_adds_the_vector(llama):
    site, vector = ma.Site("resid_post", layers=1, positions=[1, 2]), torch.arange(32.0)
    plain, steered = (
        m.record("a good film", site)["resid_post", 1][0]
        for m in (llama, llama.under(ma.steer(site, vector)))
    )
    close(steered - plain, torch.tensor([0, 1, 1, 0])[:, None] * vector)


def test_fixed_routing_agrees_on_the_clean_input_and_ignores_queries_and_keys(family):
    model = tiny.model(family)
    example = tiny.example(model)
    fixed = model.under(ma.fixed(model, example))
    close(fixed.logits(example), model.logits(example))
    close(fixed.under(ma.ablate("q") + ma.ablate("k")).logits(example), model.logits(example))
    mask = ma.ablate(ma.Site("embed", positions=[1, 2]))
    assert (
        not fixed.under(mask).logits(example).allclose(model.under(mask).logits(example), atol=1e-3)
    )


def test_past_the_budget_fixed_routing_keeps_queries_and_keys_to_the_same_effect(family):
    model = tiny.model(family)
    example, mask = tiny.example(model), ma.ablate(ma.Site("embed", positions=[1, 2]))
    light = ma.fixed(ma.Model(model.hooked, memory=1), example)
    close(
        model.under(light + mask).logits(example),
        model.under(ma.fixed(model, example) + mask).logits(example),
    )
    assert not model.under(light + ma.ablate("q")).logits(example).allclose(model.logits(example))


def test_fixed_routing_holds_in_generation(decoder):
    model = tiny.model(decoder)
    example = model.generate("The sky is", max_tokens=4)
    frozen = model.under(ma.fixed(model, example) + ma.ablate(ma.Site("q", positions="prompt")))
    assert (
        frozen.generate("The sky is", max_tokens=7).targets
        == model.generate("The sky is", 7).targets
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: m.under(ma.patch("z", m.record("Hi", "v"))), "Unknown activation in the cache"),
        (
            lambda m: m.under(ma.patch("z", m.record("Hi", "z"))).logits("a good film"),
            "holds 2 positions.*needs 4",
        ),
        (lambda m: m.under(ma.patch("z", m.record(torch.ones(2, 3).long(), "z"))), "2 sequences"),
        (lambda m: m.under(ma.patch("z")).logits("Hi"), "no counterfactual"),
        (
            lambda m: m.under(ma.patch("z")).score(m.example("Hi", counterfactual="a cat")),
            "as many tokens",
        ),
        (lambda m: m.under(ma.steer("z", torch.ones(5))).logits("Hi"), r"is \[5\].*needs \[4, 8\]"),
        (lambda m: ma.ablate("z", "mean"), r"ma.mean\(model, examples\)"),
        (lambda m: ma.ablate("z", ma.mean), r"ma.mean\(model, examples\)"),
        (lambda m: ma.steer("z", [float("nan")]), "NaN"),
        (lambda m: ma.ablate("pattern", ma.mean(m, [m.example("Hi")])), "column for each key"),
        (lambda m: ma.ablate("z", ma.mean(m, ["Hi"])), "list of examples"),
        (
            lambda m: m.under(ma.ablate("z", ma.resample(m, [m.example("Hi")]))).logits("Hi"),
            "another prompt",
        ),
    ],
)
def test_an_edit_that_cannot_act_raises(llama, attempt, message):
    with pytest.raises(ma.MechattrError, match=message):
        attempt(llama)
