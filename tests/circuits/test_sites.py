"""Faithfulness of heads, neurons and subspaces; edges by span; and what MIB reads."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.circuits import slow
from tests.features.planted import OTHER, PROMPT, hooked

FIXTURES = Path(__file__).parents[1] / "fixtures"
AXES = torch.linalg.qr(torch.randn(32, 3, generator=torch.Generator().manual_seed(0))).Q.T


def by_hand(example, modules, kept):
    """Each module's input is the counterfactual's, but for `kept(layer, own less theirs)`."""
    weights, theirs = tiny.pair("llama")[0], {}

    def run(one, change):
        with contextlib.ExitStack() as stack, torch.no_grad():
            for layer, module in modules(weights.model.layers).items():
                stack.enter_context(hooked(module, lambda x, n=layer: change(n, x), before=True))
            return float(weights(one.tokens[None, :-1]).logits[0, -1, example.targets[0]])

    run(example.swapped(), theirs.setdefault)
    return run(example, lambda n, x: theirs[n] + kept(n, x - theirs[n]))


@pytest.mark.parametrize(
    ("sites", "modules", "kept", "said"),
    [
        (
            [ma.Site("z", 1, 2), ma.Site("z", 2, 2)],
            lambda blocks: {n: one.self_attn.o_proj for n, one in enumerate(blocks)},
            lambda n, gap: gap * (torch.arange(32) // 8 == 2) * (n > 0),
            "2 heads",
        ),
        (
            [ma.Site("post", 1, features=n) for n in range(20)],
            lambda blocks: {n: one.mlp.down_proj for n, one in enumerate(blocks)},
            lambda n, gap: gap * (torch.arange(gap.shape[-1]) < 20) * (n == 1),
            "20 neurons",
        ),
        (
            ma.Subspace(ma.Site("z", 1), AXES),
            lambda blocks: {1: blocks[1].self_attn.o_proj},
            lambda n, gap: gap @ AXES.T @ AXES,
            "3 directions",
        ),
    ],
)
def test_faithfulness_of_sites_by_hand(sites, modules, kept, said, llama):
    example = llama.example(PROMPT, " is", counterfactual=OTHER, readout="logit")
    found = ma.faithfulness(llama, sites, [example])
    clean, nothing, alone = (
        by_hand(example, modules, one) for one in (lambda _, x: x, lambda _, x: 0 * x, kept)
    )
    assert found.value == pytest.approx((alone - nothing) / (clean - nothing), abs=1e-3)
    assert found.kept == said
    assert found.random.value != pytest.approx(found.value, abs=1e-4)
    assert "too few to be sure" in found.finding


def test_all_of_a_kind_is_wholly_faithful(llama):
    for kind in ("z", "post"):
        found = ma.faithfulness(llama, kind, slow.examples(llama))
        assert (found.value, found.random.value) == pytest.approx((1, 1), abs=1e-4)


def spanned(model):
    spans = {"colour": range(4, 5)}
    other = PROMPT.replace("blue", "green")
    return model.example(PROMPT, " is", counterfactual=other, readout="logit", spans=spans)


@pytest.mark.parametrize("method", [ma.EAP(), ma.EAPIG(steps=2)])
def test_edge_scores_split_by_span_add_up_to_the_whole(method, llama):
    example = spanned(llama)
    assert example.labels[4] == " blue"
    split = method(llama, example).by_span().set_index(["source", "destination"])
    plain = llama.example(
        PROMPT, " is", counterfactual=example.counterfactual.text, readout="logit"
    )
    whole = method(llama, plain)
    expected = whole.frame().set_index(["source", "destination"]).score[split.index]
    parts = split.drop(columns="score")
    assert list(parts) == ["the start", "colour", "after colour", "the last token"]
    assert parts.sum(axis=1).tolist() == pytest.approx(expected.tolist(), abs=1e-5)
    # Nothing differs before the colour, the input differs only there, and only the end is read.
    assert not parts["the start"].any()
    assert not parts.loc["input"].drop(columns="colour").any(axis=None)
    assert not parts.xs("logits", level=1).drop(columns="the last token").any(axis=None)
    with pytest.raises(ma.MechattrError, match="not split"):
        whole.by_span()


def test_spans_are_stored_and_version_2_opens(llama, tmp_path):
    circuit = ma.EAP()(llama, spanned(llama)).top(9)
    circuit.save(tmp_path / "c.json")
    for again in map(ma.Circuit.load, (tmp_path / "c.json", FIXTURES / "circuit-v2.json")):
        assert again.mask.equal(circuit.mask)
        assert_close(again.scores.parts, circuit.scores.parts, atol=1e-4, rtol=1e-3)


def test_an_exported_circuit_is_what_mib_cuts_by_score(gpt2, tmp_path):
    whole = ma.EAP()(gpt2, slow.examples(gpt2)).top(30)
    strongest = whole.frame().sort_values("score", key=abs).iloc[-1]
    circuit = whole.without([(strongest.source, strongest.destination)])
    circuit.write_mib(tmp_path / "mib.json")
    edges = json.loads((tmp_path / "mib.json").read_text())["edges"].values()
    ranked = sorted(edges, key=lambda edge: -abs(edge["score"]))
    assert all(edge["in_graph"] for edge in ranked[: len(circuit)])


def test_ungrouped_heads_have_mibs_edges_and_the_same_logits(llama, tmp_path):
    model = ma.load(tiny.saved(tiny.pair("llama")[0], "llama", tmp_path), ungroup=True)
    assert_close(model.logits(PROMPT), llama.logits(PROMPT), atol=1e-4, rtol=1e-4)
    assert (len(ma.Circuit.of(llama)), len(ma.Circuit.of(model))) == (190, 262)
    for one, is_mibs in ((llama, False), (model, True)):
        examples = slow.examples(one)
        found = ma.faithfulness(one, ma.EAP()(one, examples).top(9), examples, curve=True)
        assert (found.cpr is not None, "not MIB's" not in repr(found)) == (is_mibs, is_mibs)
