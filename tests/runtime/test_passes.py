import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.support.batches import slices
from tests import tiny
from tests.runtime.helpers import widths_at


def test_masked_passes_are_batched_skip_the_template_and_unembed_one_position(llama):
    example = llama.example([{"role": "user", "content": "one two three"}], " four")
    attribution, metric = ma.Random()(llama, example), ma.PiSoftNC.small()
    start, n = int(example.user_text.nonzero()[0]), example.n_prompt
    fed = widths_at(llama, "blocks.0.hook_resid_post", lambda: metric(llama, attribution))
    assert fed == [(2, n), (1, start), (20, n - start)]
    read = widths_at(llama, "unembed.hook_out", lambda: metric(llama, attribution))
    assert read == [(2, 1), (1, 0), (20, 1)]


def test_each_occlusion_starts_at_its_token_and_equals_plain_passes(decoder):
    weights, model = tiny.pair(decoder)
    example, pairs = tiny.example(model), ma.Model(model.hooked, batch_size=2)
    found = []
    fed = widths_at(
        model,
        "blocks.0.hook_resid_post",
        lambda: found.append(ma.Occlusion(baseline="zero")(pairs, example).scores),
    )
    n, first = len(example.tokens) - 1, int(example.special[0])
    assert [width for _, width in fed[1:5]] == [n - first - 2 * batch for batch in range(4)]
    kept = ~torch.eye(n + 2, n + 1, dtype=torch.bool)
    values = tiny.plain_values(
        weights, example, tiny.plain_embeddings(weights, example) * kept[..., None]
    )
    assert_close(found[0][:, first:], (values[-1] - values[first:-1]).T, atol=1e-4, rtol=0)


def test_the_last_mlp_runs_only_where_it_is_read_unless_a_hook_needs_it(family):
    weights, model = tiny.pair(family)
    example = tiny.example(model)
    expected = tiny.plain_values(weights, example, tiny.plain_embeddings(weights, example)[None])
    edited = model.under(ma.Site("post", layers=2).edit(lambda x: x, pointwise=True))
    for view, trimmed in [(model, True), (edited, False)]:
        assert_close(view.score(example), expected.sum(), atol=1e-4, rtol=0)
        ((_, width),) = widths_at(model, "blocks.2.mlp.hook_post", lambda v=view: v.score(example))
        assert width == (len(example.targets) if trimmed else model.stop(example))
    assert not any("forward" in vars(module) for module in model.adapter.modules)


def test_batches_shrink_to_the_memory_budget(llama):
    example = tiny.example(llama)
    tight = ma.Model(llama.hooked, memory=100_000)
    sizes = [
        b
        for b, _ in widths_at(
            llama, "blocks.0.hook_resid_post", lambda: ma.Occlusion()(tight, example)
        )
    ]
    assert 1 < max(sizes) < len(example.tokens) - 2


def test_a_batch_halves_when_memory_runs_out():
    def batches(room):
        done = []
        for attempt in slices(10, 8, ""):
            with attempt as rows:
                if rows.stop - rows.start > room:
                    raise torch.OutOfMemoryError
                done.append(list(range(10))[rows])
        return done

    assert batches(3) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    with pytest.raises(ma.MechattrError, match="does not fit in memory"):
        batches(0)


def test_a_hook_that_teacher_forcing_cannot_reproduce_is_refused(llama):
    def steer_the_last(x, hook):
        x[:, -1] += 1
        return x

    with llama.hooked.hooks(fwd_hooks=[("blocks.1.hook_resid_post", steer_the_last)]):
        example = llama.generate("The sky is", max_tokens=3)
        for attempt in (lambda: ma.GradELLM()(llama, example), lambda: llama.score(example)):
            with pytest.raises(ma.MechattrError, match="teacher forcing does not reproduce"):
                attempt()


def test_a_hook_that_needs_the_whole_sequence_gets_it(llama):
    example, name = tiny.example(llama), "blocks.0.hook_mlp_out"
    cache = llama.record(example.tokens.flip(0), name)

    def from_cache(x, hook):
        x[:] = cache[hook.name]
        return x

    ours, theirs = llama.under(ma.patch(ma.Site(name), cache)), llama.under((name, from_cache))
    attribution = ma.GradELLM()(ours, example)
    assert_close(ma.GradELLM()(theirs, example).scores, attribution.scores, atol=1e-4, rtol=1e-4)
    metric = ma.SoftNC(draws=2)
    assert metric(theirs, attribution).value == pytest.approx(
        metric(ours, attribution).value, abs=1e-4
    )


def test_a_model_in_training_mode_is_run_without_dropout_and_left_training():
    model = tiny.wrap(tiny.plain("bert"), "bert")
    expected = model.logits("a dull film")
    model.hooked.train()
    assert model.logits("a dull film").equal(expected)
    assert all(module.training for module in model.hooked.modules())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_work_in_a_script_that_turned_them_off(mode):
    model = tiny.wrap(tiny.plain("llama").requires_grad_(False), "llama")
    model.hooked.requires_grad_(False)
    for method in (
        ma.GradELLM(),
        ma.InputXGradient(),
        ma.DeepLIFT(),
        ma.AttnLRP(),
        ma.IntegratedGradients(steps=200),
    ):
        expected = method(tiny.model("llama"), tiny.example(model)).scores
        with mode():
            assert_close(method(model, tiny.example(model)).scores, expected)


def test_edits_follow_the_activations_dtype():
    model = tiny.model("llama", torch.bfloat16)
    example, site = tiny.example(model), ma.Site("resid_post", layers=0)
    cache = tiny.model("llama", torch.float64).record(example, site)
    edited = model.under(ma.patch(site, cache) + ma.steer(site, torch.ones(tiny.WIDTH).double()))
    found = edited.record(example, site)["resid_post", 0]
    assert_close(found, cache["resid_post", 0].bfloat16() + 1)


def test_overflow_in_float16_is_an_error():
    model = tiny.model("gpt2", torch.float16)
    example = model.example("Snow is", " cold", readout="logit")
    assert ma.GradELLM()(model, example).scores.dtype == torch.float32
    overflowing = model.under(ma.Site("z", layers=0).edit(lambda x: x * 1e6, pointwise=True))
    for method in (ma.GradELLM(), ma.Saliency(), ma.Attention(), ma.Occlusion()):
        with pytest.raises(ma.MechattrError, match="float16"):
            method(overflowing, example)


def test_a_long_input_is_reduced_layer_by_layer():
    model = tiny.wrap(
        tiny.plain("llama", num_hidden_layers=12, max_position_embeddings=1024), "llama"
    )
    example = model.example(list(range(10, 310)) * 3, list(range(10, 30)))
    one_pattern = 4 * tiny.HEADS * 920**2
    for method in (ma.GradELLM(), ma.Attention()):
        assert ma.Cost(runs=1)(model, method, example).details["peak_bytes"] < 6 * one_pattern
