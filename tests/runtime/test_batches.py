"""Many examples in a pass give what each gives alone, in memory that follows the budget."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.metrics.of_methods import _LiveTensors
from mechattr.support.settings import describe
from tests import tiny
from tests.runs.helpers import nearly, stored
from tests.runtime.helpers import PROMPTS, close, examples_of, widths_at

BATCHED = [
    ma.Saliency(),
    ma.InputXGradient(),
    ma.IntegratedGradients(steps=3),
    ma.IntegratedGradients(steps=2, max_steps=8, norm=True),
    ma.DeepLIFT(),
    ma.DeepLIFT(rules="captum"),
    ma.AttnLRP(),
    ma.GIM(baseline="zero"),
    ma.GradELLM(),
    ma.GradELLM.recommended(),
    ma.GradELLM(loosen=False, clip_by=ma.words),
    ma.GradLRP(),
    ma.Attention(),
    ma.Rollout(),
]
FIRST_BLOCK = "blocks.0.attn.hook_z"

pytestmark = pytest.mark.filterwarnings("ignore:.*completeness gap")


@pytest.mark.parametrize("method", BATCHED, ids=describe)
def test_a_method_gives_each_example_what_it_gives_it_alone(family, method):
    edit = ma.patch(ma.Site("z", 1, positions="pair")) + ma.ablate(ma.Site("post", 0, positions=-1))
    model = tiny.model(family).under(edit)
    examples = examples_of(model)
    found = []
    shapes = widths_at(
        model, "blocks.2.attn.hook_z", lambda: found.extend(ma.attribute(model, method, examples))
    )
    assert max(rows for rows, _ in shapes) >= len(examples)
    for example, together in zip(examples, found, strict=True):
        alone = method(model, example)
        scale = max(1.0, float(alone.scores.abs().max()))
        assert_close(together.scores, alone.scores, atol=2e-4 * scale, rtol=0)
        assert (together.method, together.origin) == (alone.method, alone.origin)
        for key in ("backward", "steps"):
            assert together.checks.get(key) == alone.checks.get(key)


@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_metrics_share_batches_and_keep_their_scores(name):
    model = tiny.model(name)
    attributions = ma.attribute(model, ma.Random(), examples_of(model))
    soft = {"grid": (0.3, 0.7), "draws": 2, "distance": ma.hellinger}
    metrics = [ma.Deletion(), ma.Sufficiency(baseline="delete"), ma.PiSoftNC(**soft)]
    metrics.append(ma.PiSoftNS(**soft, routing=ma.fixed))
    found, expected = [], []
    shared = widths_at(
        model, FIRST_BLOCK, lambda: found.extend(ma.evaluate(model, attributions, metrics))
    )
    apart = widths_at(
        model,
        FIRST_BLOCK,
        lambda: expected.extend([m(model, a) for m in metrics] for a in attributions),
    )
    assert len(shared) < len(apart)
    for ours, theirs in zip(sum(found, []), sum(expected, []), strict=True):  # noqa: RUF017
        close(ours.curve, theirs.curve)
        assert ours.steps == pytest.approx(theirs.steps, abs=1e-4)


@pytest.mark.parametrize("patching", [ma.activation_patching, ma.attribution_patching])
def test_a_patching_sweep_is_the_mean_of_its_examples(family, patching):
    model = tiny.model(family)
    examples = examples_of(model)
    each = torch.stack([patching(model, example, "z").scores for example in examples])
    close(patching(model, examples, "z").scores, each.mean(dim=0))


def test_a_subclass_that_changes_the_call_is_called(llama):
    class Doubled(ma.Saliency):
        def __call__(self, model, example):
            return ma.Attribution(example, 2 * super().__call__(model, example).scores)

    examples = examples_of(llama)
    close(
        ma.attribute(llama, Doubled(), examples)[1].scores,
        2 * ma.Saliency()(llama, examples[1]).scores,
    )


@pytest.mark.parametrize(
    "work",
    [
        lambda model, examples: ma.attribute(model, ma.InputXGradient(), examples),
        lambda model, examples: ma.attribute(model, ma.GradELLM(), examples),
        lambda model, examples: ma.activation_patching(model, examples, ma.Site("z", 1)),
        lambda model, examples: ma.attribution_patching(model, examples, "z"),
        lambda model, examples: model.sweep(examples, [ma.patch(ma.Site("z", 2))] * 3),
    ],
)
@pytest.mark.slow
def test_memory_follows_the_budget_and_not_the_number_of_examples(llama, work):
    model, peaks = ma.Model(llama.hooked, memory=400_000), []
    assert model.shortcuts.available
    for count in (30, 120):
        prompts = [[10 + row, *range(11, 20)] for row in range(count)]
        examples = [model.example(ids, [7], counterfactual=ids[::-1]) for ids in prompts]
        with _LiveTensors() as memory:
            work(model, examples)
        peaks.append(memory.peak)
    assert peaks[1] < 1.2 * peaks[0] < 2 * 400_000


ROWS = [f"{prompt} {word}" for prompt in PROMPTS for word in ("hot", "cold", "up", "news")]
RUN = {
    "methods": [ma.InputXGradient(), ma.Random()],
    "metrics": [ma.Deletion(), ma.SoftNC(draws=2, distance=ma.hellinger)],
    "task": ma.Task(max_tokens=2, temperature=0.8),
}


@pytest.mark.parametrize("name", ["llama", "bert"])
@pytest.mark.slow
def test_a_run_in_batches_stores_what_it_stores_row_by_row(name, tmp_path):
    model = tiny.model(name)
    rows = [*ROWS[:5], "hot " * 100, *ROWS[5:]]
    counts = [
        len(
            widths_at(
                model, FIRST_BLOCK, lambda r=given, o=out: ma.run(model, r, out=tmp_path / o, **RUN)
            )
        )
        for given, out in [(rows, "batches"), (iter(rows), "alone")]
    ]
    assert stored(tmp_path / "batches") == nearly(stored(tmp_path / "alone"))
    assert ma.Run(tmp_path / "batches").failures()["row"].tolist() == [5]
    assert counts[0] < counts[1]


@pytest.mark.slow
def test_a_users_randomness_in_a_run_does_not_depend_on_the_batch(llama, tmp_path):
    def noise(model, example):
        return torch.randn(len(example.tokens), tiny.WIDTH)

    methods = [ma.DeepLIFT(baseline=noise)]
    settings = RUN | {
        "methods": methods,
        "metrics": [dataclasses.replace(ma.Deletion(), baseline=noise)],
    }
    ma.run(llama, ROWS, out=tmp_path / "batches", **settings)
    ma.run(llama, iter(ROWS), out=tmp_path / "alone", **settings)
    assert stored(tmp_path / "batches") == nearly(stored(tmp_path / "alone"))


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    share=st.sampled_from([0.2, 0.5, 0.9]),
    batch_size=st.sampled_from([None, 1, 3, 16]),
    first_target=st.integers(0, 2),
)
def test_masks_that_begin_alike_give_the_plain_models_values(
    name, seed, share, batch_size, first_target
):
    weights, model = tiny.pair(name)
    model, targets = ma.Model(model.hooked, batch_size=batch_size), slice(first_target, None)
    example = tiny.example(model)
    game = ma.token_game(model, example, baseline="zero", output=True)
    masks = torch.rand(40, len(game.players), generator=torch.Generator().manual_seed(seed)) < share
    kept = torch.ones(40, len(example.tokens), dtype=torch.bool)
    kept[:, game.columns] = masks
    expected = tiny.plain_values(
        weights, example, tiny.plain_embeddings(weights, example) * kept[..., None]
    )
    close(game.values(masks, targets), expected[:, targets])


def test_a_removal_curve_feeds_each_distinct_beginning_once(gpt2):
    model, n = ma.Model(gpt2.hooked, batch_size=1), 12
    example = model.example(list(range(10, 10 + n)), [7])
    left_to_right = ma.Attribution(example, -torch.arange(n + 1.0) * example.visible)
    fed = widths_at(model, FIRST_BLOCK, lambda: ma.Deletion()(model, left_to_right))
    # The clean pass, then its last position again, and each mask from its newest deletion on.
    assert sorted(width for _, width in fed) == sorted([n, 1, *range(1, n + 1)])
