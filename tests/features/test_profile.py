import gc
import itertools
import weakref
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.features import profile as scanning
from tests import tiny
from tests.features.planted import LAYER, STREAM, Planted, llama_run, pair

PLANTED = Planted.random()
SAE = PLANTED.at()
WORDS = "sky grass cat dog film".split()
TEXTS = [f"The {a} is {b}" + " now" * len(a) for a, b in itertools.product(WORDS, repeat=2)]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_strongest_texts_are_those_of_reading_each(llama, monkeypatch):
    monkeypatch.setattr(scanning, "_TOKENS_AT_ONCE", 50)
    examples = [llama.example(text, " is") for text in TEXTS]
    streams = [llama_run(example)[1][1:-1] for example in examples]
    busiest = int(PLANTED.encode(torch.cat(streams)).count_nonzero(dim=0).argmax())
    sites = {
        SAE.features(busiest, positions=2): [PLANTED.encode(x)[:, busiest] for x in streams],
        STREAM.narrowed(features=9): [x[:, 9] for x in streams],
        STREAM.narrowed(features=4): [x[:, 4] for x in streams],
        ma.Direction(STREAM, torch.ones(32)): [x.sum(dim=1) / 32**0.5 for x in streams],
    }
    profiles = ma.profile(llama, iter(TEXTS), list(sites), k=4)
    for found, each in zip(profiles, sites.values(), strict=True):
        for hits, sign in ((found.strongest, 1), (found.weakest, -1))[: 2 - found.site.is_sparse]:
            peaks = torch.stack([(sign * values).max() for values in each]).topk(4).values
            assert_close(torch.tensor([sign * hit.value for hit in hits]), peaks)
            for hit in hits:
                assert hit.example.text == TEXTS[hit.number]
                assert_close(hit.values[1:], each[hit.number], atol=1e-4, rtol=1e-4)
        assert found.share_active == pytest.approx(float((torch.cat(each) > 0).float().mean()))
        assert found.mean == pytest.approx(float(torch.cat(each).mean()), abs=1e-4)
        assert [token for token, _ in found.promoted] == ma.logit_lens(
            llama, found.site, k=4
        ).words[0][0]
    assert profiles[0].frame()["end"].tolist() == ["strongest"] * 4


def test_a_scan_keeps_only_the_best(llama, monkeypatch):
    monkeypatch.setattr(scanning, "_TOKENS_AT_ONCE", 100)
    made, alive = weakref.WeakSet(), []

    def stream():
        for number, ids in enumerate(itertools.product(range(10, 30), repeat=2)):
            made.add(example := llama.example([0, *ids, 9], [9]))
            if number == 399:
                gc.collect()
                alive.append(len(made))
            yield example

    assert ma.profile(llama, stream(), STREAM.narrowed(features=1), k=3).tokens == 400 * 4
    assert alive[0] <= 2 * 20 + 6


def test_long_and_blank_texts_are_read_whole(family):
    model, long = tiny.model(family), "The sky is blue . " * 40 + "The cat"
    found = ma.profile(model, ["", long, " "], ma.Site("post", 0, features=3), k=9)
    assert {hit.number for hit in found.strongest} == {1}
    assert sorted("".join(hit.example.text for hit in found.strongest)) == sorted(long)
    assert bool(found.promoted) == (family in tiny.DECODERS)


def test_the_view_escapes_text_and_says_when_nothing_fires(llama):
    page = ma.viz.feature(ma.profile(llama, ["a <b>é</b>"], STREAM.narrowed(features=1))).to_html()
    assert "&lt;" in page
    assert "é</span>" in page
    assert "Lowest examples" in page
    dead = ma.Dictionary(STREAM, lambda x: 0 * x, lambda a: a, name="<i>", may_fit_poorly=True)
    page = ma.viz.feature(ma.profile(llama, TEXTS[:2], dead.features(3))).to_html()
    assert "active in none" in page
    assert "<h1>What does &lt;i&gt;.f3" in page


def test_a_game_of_features_equals_ablating_them(llama):
    examples = [pair(llama), pair(llama, "a dull film , good", "a good film , dull")]
    fill = ma.mean(llama, examples, by_position=False)
    sites = [
        SAE.features([4, 1, 30]),
        SAE.error(positions=2),
        ma.Site("z", 0, 1),
        ma.Site("z", 2, features=[5, 6]),
    ]
    masks = torch.rand(6, 7, generator=torch.Generator().manual_seed(0)) < 0.5
    for own in (None, fill):
        game = ma.feature_game(llama, examples, sites, own)
        edits = [ma.ablate(game.sites((~mask).nonzero()[:, 0].tolist()), own) for mask in masks]
        assert_close(game(masks)[:, 0].float(), llama.sweep(examples, edits).mean(dim=0))
    assert game.players[2:5] == ["resid_post1.f30", "resid_post1.error at [2]", "a0.h1"]
    active = PLANTED.encode(llama_run(examples[0])[1]).any(dim=0).nonzero()[:, 0].tolist()
    players = ma.feature_game(llama, examples[0], SAE.features()).players
    assert players == [f"resid_post1.f{feature}" for feature in active]


def test_proxyspex_finds_two_features_that_act_together(llama):
    """A planted neuron is the product of two coordinates, and is the readout."""
    product = ma.Dictionary(
        STREAM, lambda x: x[:, [2]] * x[:, [5]], lambda a: a.expand(-1, 32), may_fit_poorly=True
    )
    example = llama.example("The sky is", " blue", readout=product.features(0))
    spectrum = ma.ProxySPEX(budget=200)(
        ma.feature_game(llama, example, STREAM.narrowed(features=range(7)))
    )
    (together,) = spectrum.strongest(order=2, k=1)
    assert together.players == (2, 5)
    assert together.score == pytest.approx(float(llama.score(example)), rel=0.05)


def test_features_that_misfire_at_the_first_position_leave_it_out():
    weights = tiny.plain("gpt2")
    weights.transformer.wpe.weight.data[0, 3] += 1000
    model, rows = tiny.wrap(weights, "gpt2"), torch.cat([torch.eye(32), -torch.eye(32)])
    sae = ma.Dictionary(STREAM, lambda x: (x @ rows.T).clamp(0, 50), lambda a: a @ rows)
    example = pair(model)
    every, later = sae.features(), sae.features(positions="after_first")
    for score in (ma.InputXGradient().grid, ma.attribution_patching):
        axes = ["pos", "feature"]
        assert (
            score(model, example, every, axes)
            .frame()
            .equals(score(model, example, later, axes).frame())
        )
    ablated = [
        ma.ablate(site) for site in (every, later, sae.features(positions=range(example.n_prompt)))
    ]
    usual, without_first, named = model.sweep(example, ablated)
    assert usual == without_first != named
    assert (
        ma.feature_game(model, example, every).players
        == ma.feature_game(model, example, later).players
    )


def test_a_grid_of_features_is_stored_drawn_and_framed(llama, tmp_path):
    grid = ma.attribution_patching(llama, [pair(llama)] * 2, SAE.features(), ["pos", "feature"])
    grid.save(tmp_path / "grid.json")
    loaded = ma.Grid.load(tmp_path / "grid.json")
    assert loaded.frame().equals(grid.frame())
    assert repr(loaded.top(2)) == repr(grid.top(2))
    with pytest.raises(ma.MechattrError, match="sae.features"):
        llama.under(ma.ablate(loaded.top(1)))
    (figure,) = ma.viz.grid(loaded).figures
    largest = grid.axes["feature"][grid.scores.abs().sum(dim=0).argmax()]
    assert figure.layout.yaxis.ticktext[0] == str(largest)


def test_the_stored_grid_of_features_opens_whole(tmp_path):
    grid = ma.Grid.load(FIXTURES / "grid-v1-features.json")
    assert list(grid.axes) == ["layer", "feature"]
    assert grid.top(1)[0].label.startswith("resid_post1.f")
    grid.save(tmp_path / "again.json")
    assert ma.Grid.load(tmp_path / "again.json").frame().equals(grid.frame())


def test_edits_record_which_direction_they_used(llama):
    def digest(site):
        return llama.under(ma.ablate(site)).origin()["edits"][0]["digest"]

    one, same, other = (ma.Direction(STREAM, torch.arange(32.0) + n) for n in (0, 0, 1))
    assert digest(one) == digest(same) != digest(other)
    assert digest(SAE.features(1)) is None


@pytest.mark.parametrize(
    ("texts", "site", "message"),
    [
        (TEXTS, ma.Site("post", LAYER), "more than one number"),
        (TEXTS, ma.Site("post", features=1), "more than one number"),
        ("The sky", SAE.features(1), "list of texts"),
        ([""], SAE.features(1), "nothing to scan"),
        (["The sky", None], SAE.features(1), "Text 1"),
    ],
)
def test_refusals(llama, texts, site, message):
    with pytest.raises(ma.MechattrError, match=message):
        ma.profile(llama, texts, site)
