import dataclasses
import math

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.runtime.head_gradients import Rules, head_gradients
from tests import tiny
from tests.methods.helpers import with_rules_as_backward_hooks

VECTOR = torch.linspace(-1, 1, tiny.WIDTH)
EDITS = {
    "none": lambda model, example: ma.Intervention(),
    "head": lambda *_: ma.ablate(ma.Site("z", layers=[1], heads=[1])),
    "keys and values": lambda *_: (
        ma.Site("k", layers=[1, 2], heads=0).edit(torch.tanh, pointwise=True)
        + ma.Site("v", layers=2).edit(torch.sin, pointwise=True)
    ),
    "scores and pattern": lambda *_: (
        ma.Site("attn_scores", layers=1).edit(lambda x: x / 2, pointwise=True)
        + ma.Site("pattern", layers=2).edit(torch.square, pointwise=True)
    ),
    "steer": lambda *_: ma.steer(ma.Site("resid_post", layers=0, positions=[-1]), VECTOR),
    "fixed routing": ma.fixed,
}


def close(ours, theirs):
    assert_close(ours, theirs, atol=1e-5 * max(1, float(theirs.abs().max())), rtol=1e-4)


def as_published(weights, example, method):
    """A forward and a backward pass for each target, on plain `transformers` (Llama style)."""
    scores = torch.zeros(len(example.targets), len(example.tokens))
    count = method.layers or {0.25: 1, 0.5: 2, 1: 3}[method.depth]
    blocks = weights.model.layers[-count:]
    for row, t in enumerate(example.read_positions):
        seen, handles = {}, []
        for block in blocks:
            for name in "qkvo":
                module = getattr(block.self_attn, f"{name}_proj")
                handles.append(
                    module.register_forward_hook(
                        lambda m, x, y, seen=seen: seen.update({m: (x[0], y)})
                    )
                )
        output = weights(example.tokens[None, : t + 1], output_attentions=True)
        logit = output.logits[0, -1, example.targets[row]]
        for handle in handles:
            handle.remove()
        for block, pattern in zip(blocks, output.attentions[-count:], strict=True):
            attn = block.self_attn
            q, k, v = (seen[getattr(attn, f"{name}_proj")][1][0] for name in "qkv")
            at = seen[attn.o_proj][method.gradient_at == "after"]
            w = torch.autograd.grad(logit, at, retain_graph=True)[0][0, t]
            pairing = [0, 0, 1, 1] if method.kv_map == "model" else [0, 1, 0, 1]
            k, v = (x.unflatten(1, (2, -1))[:, pairing].flatten(1) for x in (k, v))
            c = torch.cosine_similarity(q[t, None], k)
            weight = (c - c.min()) / (c.max() - c.min())
            if not method.loosen:
                weight = (k @ q[t] / math.sqrt(k.shape[1])).softmax(0)
            term = weight * (v @ w)
            if method.similarity == "attention":
                by_head = (v * w).unflatten(1, (tiny.HEADS, -1)).sum(-1).T
                term = (pattern[0, :, t] ** (0.5 if method.loosen else 1) * by_head).sum(0)
            scores[row, : t + 1] += term.relu().detach()
    return scores


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "gemma2"])
@pytest.mark.parametrize(
    "method",
    [
        ma.GradELLM(),
        ma.GradELLM.published(),
        ma.GradELLM(layers=3, loosen=False),
        ma.GradELLM(layers=1, kv_map="tile"),
        ma.GradELLM(depth=1, similarity="attention"),
        ma.GradELLM(similarity="attention", loosen=False),
    ],
    ids=repr,
)
def test_every_option_equals_the_specification_on_plain_transformers(name, method):
    weights, model = tiny.pair(name)
    example = tiny.example(model)
    if name == "qwen3" and method.gradient_at == "after":
        with pytest.raises(ma.MechattrError, match="32 entries and the values 64"):
            method(model, example)
    else:
        close(method(model, example).scores, as_published(weights, example, method))


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3"])
@pytest.mark.parametrize("depth", [0.25, 1])
def test_the_recommended_setting_equals_lrps_rules_on_plain_transformers(name, depth):
    weights, model = with_rules_as_backward_hooks(tiny.plain(name)), tiny.model(name)
    example, method = (
        tiny.example(model),
        dataclasses.replace(ma.GradELLM.recommended(), depth=depth),
    )
    close(method(model, example).scores, as_published(weights, example, method))


@pytest.mark.parametrize("name", ["opt", "bloom"])
def test_the_recommended_setting_runs_on_a_family_that_is_not_listed(name):
    model = tiny.wrap(tiny.plain(name), name)
    result = ma.GradELLM.recommended()(model, tiny.example(model))
    assert result.scores.any()
    assert not result.flags


def test_the_rule_for_mlps_is_left_out_or_refused_in_a_mixture_of_experts():
    model = tiny.wrap(tiny.plain("mixtral"), "mixtral")
    with pytest.warns(ma.MechattrWarning, match="left out, as its MLPs are mixtures of experts"):
        assert ma.GradELLM.recommended()(model, tiny.example(model)).scores.any()
    with pytest.raises(ma.MechattrError, match="mixtures of experts. Use GIM"):
        ma.AttnLRP()(model, tiny.example(model))


@pytest.mark.parametrize(
    "method", [ma.GradELLM(), ma.GradELLM.recommended()], ids=["paper", "ours"]
)
@pytest.mark.parametrize("edit", EDITS)
def test_one_backward_pass_equals_a_pass_per_target(decoder, edit, method):
    method = dataclasses.replace(method, layers=3)
    model = tiny.model(decoder)
    example = model.example(
        "The sky is blue", " and the grass is green", foil=" cat", readout="log_prob"
    )
    model = model.under(EDITS[edit](model, example))
    fast = method(model, example)
    slow = method(model.under(ma.Site("embed").edit(lambda x: x)), example)
    assert (fast.checks["backward"], slow.checks["backward"]) == (1, 5)
    close(fast.scores, slow.scores)


def test_an_edit_that_mixes_positions_takes_the_plain_path():
    weights, model = tiny.plain("llama"), tiny.model("llama")
    weights.model.layers[1].register_forward_hook(lambda _, __, x: x.cumsum(dim=1))
    example = tiny.example(model)
    mixed = model.under(ma.Site("resid_post", layers=1).edit(lambda x: x.cumsum(dim=1)))
    close(ma.GradELLM()(mixed, example).scores, as_published(weights, example, ma.GradELLM()))


def test_the_gradient_at_z_matches_finite_differences(decoder):
    model = tiny.model(decoder, torch.float64)
    example = model.example("One two", " three")
    [(_, heads)] = head_gradients(model, [example], {1: "blocks.1.attn.hook_z"}, False, Rules())
    (w,) = heads.gradient
    step = 1e-3 * torch.linspace(-1, 1, w[0].numel()).view_as(w[0])
    up, down = (
        model.under(ma.steer(ma.Site("z", layers=1, positions=-1), s)).score(example)
        for s in (step, -step)
    )
    assert float((w[0] * step).sum()) == pytest.approx(float(up - down) / 2, rel=5e-3, abs=1e-6)


def test_with_the_true_pattern_the_terms_add_up_to_w_dot_z_unless_tiled(llama):
    example = llama.example("The sky is blue and", " the")
    [(_, heads)] = head_gradients(llama, [example], {2: "blocks.2.attn.hook_z"}, False, Rules())
    v, w = heads.v[0], heads.gradient[0]
    cache, t = llama.record(example.tokens[:-1], "pattern", "z"), example.n_prompt - 1

    def total(pairing):
        return float(torch.einsum("hi,hd,ihd->", cache["pattern", 2][0, :, t], w[0], v[:, pairing]))

    expected = pytest.approx(float((w[0] * cache["z", 2][0, t]).sum()), abs=1e-4)
    assert total([0, 0, 1, 1]) == expected
    assert total([0, 1, 0, 1]) != expected


def test_the_least_similar_token_gets_zero_and_later_tokens_change_nothing(gpt2):
    short, long = (
        gpt2.example("The sky is blue and", target) for target in (" cat", " cat grass is")
    )
    scores, n = ma.GradELLM(layers=1)(gpt2, short).scores[0], short.n_prompt
    cache = gpt2.record(short.tokens[:n], "q", "k")
    cosine = torch.cosine_similarity(cache["q", 2][0, -1:].flatten(1), cache["k", 2][0].flatten(1))
    assert scores.min() == 0 == scores[cosine.argmin()]
    close(ma.GradELLM(layers=1)(gpt2, long).scores[0, :n], scores[:n])


def test_heads_sum_to_layers_and_layers_to_the_scores(family):
    model = tiny.model(family)
    example, method = tiny.example(model), ma.GradELLM()
    layers, heads = method.by_layer(model, example), method.by_head(model, example)
    assert list(layers.axes["layer"]) == [1, 2]
    close(heads.sum("head").scores, layers.scores)
    close(layers.sum("layer").scores, method(model, example).scores)
    with pytest.raises(ma.MechattrError, match="does not split"):
        dataclasses.replace(method, gradient_at="after").by_head(model, example)
    with pytest.raises(ma.MechattrError, match="the model has 3"):
        ma.GradELLM(layers=4)(model, example)


def test_an_ablated_head_gets_no_credit(llama):
    ablated = llama.under(ma.ablate(ma.Site("z", layers=2, heads=1)))
    heads = ma.GradELLM().by_head(ablated, tiny.example(llama)).at(layer=2)
    assert [bool(heads.at(head=head).scores.any()) for head in range(4)] == [
        True,
        False,
        True,
        True,
    ]


def test_one_token_gives_zero_and_a_flag(gpt2):
    with pytest.warns(ma.MechattrWarning):
        attribution = ma.GradELLM()(gpt2, gpt2.example("Yes", " B"))
    assert attribution.scores.tolist() == [[0, 0]]
    assert "equally similar" in attribution.flags[0]
    assert "all scores are zero" in attribution.flags
