"""Grids as data."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.circuits import slow

FIXTURE = Path(__file__).parents[1] / "fixtures" / "grid-v1.json"


def test_a_sweep_keeps_each_examples_values_in_their_order(gpt2):
    examples = slow.examples(gpt2)
    for sweep in (ma.activation_patching, ma.attribution_patching, ma.path_patching):
        grid = sweep(gpt2, examples, "z")
        alone = torch.stack([sweep(gpt2, example, "z").scores for example in examples])
        assert_close(grid.each, alone, atol=1e-5, rtol=0)
        assert_close(grid.sum("head").at(layer=1).each, alone[:, 1].sum(dim=1), atol=1e-5, rtol=0)
        assert_close(grid.scores, grid.each.mean(dim=0))


def test_frames_extremes_and_differences(gpt2):
    examples = slow.examples(gpt2)
    exact, quick = (
        f(gpt2, examples, "z") for f in (ma.activation_patching, ma.attribution_patching)
    )
    frame = exact.frame()
    assert list(frame) == ["layer", "head", "score", "low", "high"]
    lowest = frame.nsmallest(3, "score").itertuples()
    assert exact.bottom(3) == [ma.Site("z", row.layer, row.head, "prompt") for row in lowest]
    long = exact.frame(by_example=True)
    assert long.groupby(["layer", "head"]).score.mean().tolist() == pytest.approx(
        frame.score.tolist()
    )
    assert long.prompt.unique().tolist() == [example.prompt for example in examples]
    assert_close((exact - quick).each, exact.each - quick.each)
    unpaired = exact - ma.activation_patching(gpt2, examples[:2], "z")
    with pytest.raises(ma.MechattrError, match="only grids of the same examples"):
        unpaired.interval()
    with pytest.raises(ma.MechattrError, match="differ in their axes"):
        exact - exact.at(layer=0)
    by_token = ma.activation_patching(gpt2, examples[0], "resid_pre").frame()
    assert by_token.token[:7].tolist() == list(examples[0].labels[:7])


def test_intervals_agree_with_scipy():
    each = torch.randn(200, 3, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 2, 5])
    grid = ma.Grid(
        each.mean(0), {"layer": range(3)}, ma.Site("mlp_out"), None, "", each, ("",) * 200
    )
    expected = scipy.stats.bootstrap([each.numpy()], np.mean, method="percentile", random_state=0)
    for ours, theirs in zip(grid.interval(), expected.confidence_interval, strict=True):
        assert (abs(ours.numpy() - theirs) < 0.3 * expected.standard_error).all()


def test_every_kind_of_grid_is_stored_whole(gpt2, tmp_path):
    examples, file = slow.examples(gpt2), tmp_path / "grid.json"
    spanned = gpt2.example(
        [40, 41], [60], foil=[61], counterfactual=[42, 41], spans={"a": range(1)}
    )
    heads = ma.activation_patching(gpt2.under(ma.ablate(ma.Site("z", 0, 0))), examples, "z")
    for grid in (
        heads,
        heads.at(layer=1, head=2),
        ma.direct_effects(gpt2, examples),
        ma.attribution_patching(gpt2, spanned, "mlp_out", ["layer", "span"]),
        ma.GradELLM().by_head(gpt2, tiny.example(gpt2)),
    ):
        grid.save(file)
        again = ma.Grid.load(file)
        assert again.frame().equals(grid.frame())
        assert again.top(1) == grid.top(1)
        assert (again.origin, again.prompts, again.method) == (
            grid.origin,
            grid.prompts,
            grid.method,
        )
        assert again.example.tokens.equal(grid.example.tokens)
    good = json.loads(file.read_text())
    for change, message in [({"version": 3}, "Upgrade mechattr"), ({"scores": [1]}, "do not fill")]:
        file.write_text(json.dumps(good | change))
        with pytest.raises(ma.MechattrError, match=message):
            ma.Grid.load(file)


def test_the_stored_grid_of_version_1_opens(tmp_path):
    grid = ma.Grid.load(FIXTURE)
    assert grid.top(1) == [ma.Site("z", 1, 1)]
    assert grid.each.shape == (2, 12)
    grid.save(tmp_path / "again.json")
    assert ma.Grid.load(tmp_path / "again.json").frame().equals(grid.frame())
    assert grid.scores.flatten().tolist() == pytest.approx(
        json.loads(FIXTURE.read_bytes())["scores"]
    )
