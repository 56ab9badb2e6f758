"""The identities of edge scores and circuits, on every decoder family."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from mechattr.core.edges import EdgeGraph
from tests import tiny
from tests.circuits import slow
from tests.circuits.helpers import CLOSE, some


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ((12, 12, 12, 768, False), (157, 445, 32_491)),
        ((6, 12, 12, 768, False), (79, 223, 7_588)),
        ((6, 8, 8, 512, True), (55, 151, 3_580)),
    ],
)
def test_the_size_of_the_graph(shape, counts):
    graph = EdgeGraph(*shape)
    layers, heads, _, _, parallel = shape
    below = [1 + layer * (heads + 1) for layer in range(layers + 1)]
    formula = sum(3 * heads * s + s + (0 if parallel else heads) for s in below[:-1]) + below[-1]
    assert (len(graph.sources), len(graph.destinations), len(graph.ends)) == counts
    assert len(graph.ends) == formula


def test_a_circuit_equals_a_copy_of_the_stream_for_each_head(decoder):
    reference, model = slow.of(decoder)
    examples, every = slow.examples(model), ma.Circuit.of(model)
    soft = torch.rand(len(every), generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    for circuit in (some(every, 0.03), every.with_mask(soft)):
        mask = dict(zip(slow.edges_of(every), circuit.mask.double(), strict=True))
        with torch.no_grad():
            expected = [reference.score(pair, lambda *e, m=mask: m[e]) for pair in slow.PAIRS]
        assert_close(model.under(circuit).score(examples), torch.stack(expected), **CLOSE)
    assert_close(model.under(every).score(examples), model.score(examples), **CLOSE)
    corrupted = model.score([example.counterfactual for example in examples])
    assert_close(model.under(ma.Circuit.of(model, [])).score(examples), corrupted, **CLOSE)


def test_eap_is_the_slope_in_the_mask(decoder):
    reference, model = slow.of(decoder)
    examples, every = slow.examples(model), ma.Circuit.of(model)
    scores = ma.EAP()(model, examples)
    expected = sum(reference.slopes(pair, slow.edges_of(every), 1.0) for pair in slow.PAIRS) / 3
    assert_close(scores.scores, expected, **CLOSE)
    mask = torch.ones(len(every), dtype=torch.float64, requires_grad=True)
    model.under(every.with_mask(mask)).score(examples, grad=True).mean().backward()
    assert_close(mask.grad, expected, **CLOSE)
    if decoder != "gemma2":  # Whose post-norm lets one head's patch rescale the others.
        example = examples[1]
        out_edges = ma.EAP()(model, example).frame().groupby("source").score.sum()
        heads = ma.attribution_patching(model, example, "z").frame()
        own = [out_edges[f"a{row.layer}.h{row.head}"] for row in heads.itertuples()]
        assert own == pytest.approx(heads.score.tolist(), abs=2e-5)


def test_eap_ig_averages_the_gradient_along_the_inputs(decoder):
    reference, model = slow.of(decoder)
    examples, edges = slow.examples(model), slow.edges_of(ma.Circuit.of(model))
    slopes = [reference.slopes(pair, edges, at) for pair in slow.PAIRS for at in (0.25, 0.75)]
    assert_close(ma.EAPIG(steps=2)(model, examples).scores, sum(slopes) / 6, **CLOSE)
    frame = ma.EAPIG(steps=40)(model, examples).frame()
    gap = model.score(examples) - model.score([example.swapped() for example in examples])
    assert frame.score[frame.source == "input"].sum() == pytest.approx(float(gap.mean()), rel=0.02)


def test_the_rules_of_eap_ig_and_restoring():
    _, model = slow.of("llama")
    examples = slow.examples(model)
    at_clean, at_corrupted = (ma.EAP(restore=r)(model, examples).scores for r in (False, True))
    assert_close(ma.EAPIG(1, "right")(model, examples).scores, at_clean)
    assert_close(ma.EAPIG(1, "left")(model, examples).scores, at_corrupted, **CLOSE)
    assert_close(ma.EAPIG(1, "left", restore=True)(model, examples).scores, at_corrupted, **CLOSE)
    assert not torch.allclose(at_clean, at_corrupted, atol=1e-2)


def test_edge_patching_drops_one_edge_at_a_time(decoder):
    reference, model = slow.of(decoder)
    examples = slow.examples(model)
    scores = ma.EdgePatching()(model, examples)
    edges = [*slow.edges_of(ma.Circuit.of(model))[::29], ("a0.h1", "m1"), ("m2", "logits")]
    for edge in edges:
        expected = sum(reference.drop(pair, {edge}) for pair in slow.PAIRS) / 3
        assert scores[edge] == pytest.approx(float(expected), abs=2e-5)
    few = ma.EdgePatching(edges=edges)(model, examples)
    assert len(few) == len(few.frame()) == len(set(edges))
    assert [few[edge] for edge in edges] == pytest.approx(
        [scores[edge] for edge in edges], abs=2e-5
    )
    with pytest.raises(ma.MechattrError, match="not among the edges"):
        few["input->a0.h1<q>"]


def test_dropping_a_source_whole_patches_its_node(decoder):
    _, model = slow.of(decoder)
    examples, every = slow.examples(model)[:2], ma.Circuit.of(model)
    nodes = {"m0": ma.Site("mlp_out", 0), "a1.h2": ma.Site("z", 1, 2)}
    for name in ["m0"] if decoder == "gemma2" else nodes:
        circuit = every.without(edge for edge in slow.edges_of(every) if edge[0] == name)
        patched = model.under(ma.patch(nodes[name])).score(examples)
        assert_close(model.under(circuit).score(examples), patched, **CLOSE)


@pytest.mark.parametrize("method", [ma.EAP(), ma.EAPIG(2), ma.EdgePatching()])
def test_identical_prompts_are_refused(method, gpt2):
    example = gpt2.example([40, 41, 42], [60], foil=[61], counterfactual=[40, 41, 42])
    with pytest.raises(ma.MechattrError, match="its own counterfactual"):
        method(gpt2, [*slow.examples(gpt2), example])


@settings(max_examples=12)
@given(st.sampled_from(["gpt2", "pythia", "llama"]), st.floats(0.05, 0.4), st.integers(0, 99))
def test_pruning_changes_no_score(family, share, seed):
    _, model = slow.of(family)
    circuit, examples = some(ma.Circuit.of(model), share, seed), slow.examples(model)
    pruned = circuit.with_mask(circuit.graph.pruned(circuit.mask))
    assert len(pruned) <= len(circuit)
    assert_close(model.under(pruned).score(examples), model.under(circuit).score(examples), **CLOSE)


def test_pruning_keeps_exactly_the_edges_on_a_path(llama):
    # Key-value head 1 is read by query heads 2 and 3.
    path = ["input->a0.h1<k>", "a0.h3->m1", "m1->logits"]
    loose = ["input->a0.h0<k>", "a1.h0->logits", "m0->m2", "input->m0"]
    circuit = ma.Circuit.of(llama, path + loose)
    assert circuit.graph.pruned(circuit.mask).equal(ma.Circuit.of(llama, path).mask)


def test_top_and_greedy(gpt2):
    scores = ma.EAP()(gpt2, slow.examples(gpt2))
    by_name = {"input->m0": 1.0, "m0->logits": -3.0, "m1->m2": 9.0, "input->logits": 2.0}
    values = sum(scores.graph.chosen([name]) * score for name, score in by_name.items())
    scores = dataclasses.replace(scores, scores=values)
    assert slow.edges_of(scores.top(3)) == [("input", "logits")]
    assert len(scores.top(4)) == len(scores.greedy(3)) == 3
    assert slow.edges_of(scores.top(3, signed=True)) == [("input", "logits")]
    assert scores.frame().iloc[0].tolist() == ["m1", "m2", 9]
    with pytest.raises(ma.MechattrError, match="Cannot keep 0.1 of"):
        scores.top(0.1)


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_under_the_users_edits(family):
    _, plain = slow.of(family)
    vector = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    edits = ma.ablate(ma.Site("z", 0, 1)) + ma.ablate(ma.Site("q", 1, 2))
    edits += ma.steer([ma.Site("resid_mid", 0), ma.Site("resid_pre", 2, positions=-1)], vector)
    model, examples, every = plain.under(edits), slow.examples(plain), ma.Circuit.of(plain)
    corrupted = model.score([example.counterfactual for example in examples])
    assert_close(model.under(some(every, 0)).score(examples), corrupted, **CLOSE)
    mask = torch.ones(len(every), dtype=torch.float64, requires_grad=True)
    model.under(every.with_mask(mask)).score(examples, grad=True).mean().backward()
    scores = ma.EAP()(model, examples)
    assert_close(scores.scores, mask.grad, **CLOSE)
    assert scores["a0.h1->logits"] == scores["m0->a1.h2<q>"] == 0
    edges = ["input->m0", "m0->a2.h1<v>", "a1.h0->logits"]
    exact = ma.EdgePatching(edges=edges)(model, examples)
    drops = model.score(examples)[:, None] - model.sweep(
        examples, [every.without([e]) for e in edges]
    )
    assert [exact[edge] for edge in edges] == pytest.approx(drops.mean(0).tolist(), abs=2e-5)


@pytest.mark.parametrize("kind", ["attn_out", "resid_mid"])
def test_an_edit_that_cuts_edges_is_refused(kind, gpt2):
    model, examples = gpt2.under(ma.ablate(ma.Site(kind, 1))), slow.examples(gpt2)
    calls = [
        ma.EAP(),
        ma.path_patching,
        ma.direct_effects,
        lambda m, e: m.under(ma.Circuit.of(m)).score(e),
    ]
    for call in calls:
        with pytest.raises(ma.MechattrError, match="cuts the edges"):
            call(model, examples)


@pytest.mark.slow
def test_batches_and_hooks_change_nothing(gpt2):
    examples, circuit = slow.examples(gpt2), some(ma.Circuit.of(gpt2), 0.5)
    hooked = gpt2.under(("blocks.1.hook_resid_post", lambda x, hook: x))
    for other in (ma.Model(gpt2.hooked, batch_size=1), hooked):
        for call in (
            lambda m: ma.EAPIG(9)(m, examples).scores,
            lambda m: ma.path_patching(m, examples, "z", ["m1", "logits"]).each,
            lambda m: torch.tensor(ma.faithfulness(m, circuit, examples).frame().circuit.tolist()),
        ):
            assert_close(call(other), call(gpt2), **CLOSE)


def test_unequal_pairs_are_refused_unless_spans_align_them():
    _, model = slow.of("gpt2")
    prompt, other = [40, 41, 42, 43, 44], [40, 50, 51, 52, 53, 43, 44]
    ask = {"target": [60, 61], "counterfactual": other, "readout": "log_prob"}
    loose, nothing = model.example(prompt, **ask), ma.Circuit.of(model, [])
    for call in (
        ma.EAP(),
        ma.EdgePatching(),
        ma.path_patching,
        lambda m, e: m.under(nothing).score(e),
    ):
        with pytest.raises(ma.MechattrError, match="has 5 tokens, but its counterfactual .* has 7"):
            call(model, loose)
    with pytest.raises(ma.MechattrError, match="no span covers the difference"):
        ma.EAP()(model, model.example(prompt, **ask, spans={"last": range(4, 5)}))
    short = model.example(prompt, **ask, spans={"name": range(1, 3)})
    for example in (short, short.swapped()):
        assert_close(model.under(nothing).score(example), model.score(example.counterfactual))
        every = ma.Circuit.of(model)
        mask = torch.ones(len(every), dtype=torch.float64, requires_grad=True)
        model.under(every.with_mask(mask)).score(example, grad=True).backward()
        assert_close(ma.EAP()(model, example).scores, mask.grad)
        exact = ma.EdgePatching(edges=["m0->m1"])(model, example)["m0->m1"]
        dropped = model.under(every.without(["m0->m1"])).score(example)
        assert exact == pytest.approx(float(model.score(example) - dropped))


def test_kl_needs_a_path(gpt2):
    example = gpt2.example([40, 41, 42], [60], counterfactual=[43, 41, 42], readout="kl")
    with pytest.raises(ma.MechattrError, match="no gradient at the clean run"):
        ma.EAP()(gpt2, example)
    gap = -gpt2.under(ma.Circuit.of(gpt2, [])).score(example)
    for restore in (False, True):
        frame = ma.EAPIG(40, restore=restore)(gpt2, example).frame()
        assert frame.score[frame.source == "input"].sum() == pytest.approx(float(gap), rel=0.02)


def test_a_mask_can_be_trained(gpt2):
    examples, every = slow.examples(gpt2), ma.Circuit.of(gpt2)
    mask = torch.zeros(len(every), requires_grad=True)
    view, optimiser = gpt2.under(every.with_mask(mask)), torch.optim.Adam([mask], lr=0.1)
    view.score(examples, grad=True).mean().backward()
    assert mask.grad.any()  # Though no edge is kept yet.
    mask.data += 0.5
    before = view.score(examples).mean()
    for _ in range(5):
        optimiser.zero_grad()
        (-view.score(examples, grad=True).mean()).backward()
        optimiser.step()
    assert view.score(examples).mean() > before + 0.1


def test_what_has_no_edges_is_refused(bert, gpt2, llama):
    with pytest.raises(ma.MechattrError, match="found in a causal decoder"):
        ma.EAP()(bert, bert.example("a dull film", counterfactual="a good film"))
    every, examples = ma.Circuit.of(gpt2), slow.examples(gpt2)
    with pytest.raises(ma.MechattrError, match="model of another shape"):
        llama.under(every)
    with pytest.raises(ma.MechattrError, match="runs a circuit already"):
        ma.EAP()(gpt2.under(every), examples)
    with pytest.raises(ma.MechattrError, match="one circuit at a time"):
        gpt2.under(every, every).score(examples)
    for call in (ma.EAP(), lambda m, e: m.under(every).score(e)):
        with pytest.raises(ma.MechattrError, match="has no counterfactual"):
            call(gpt2, gpt2.example([40, 41], [60], foil=[61]))
    for name, message in {"m1->m0": "does not come first", "a9.h9->logits": "no edge of"}.items():
        with pytest.raises(ma.MechattrError, match=message):
            ma.Circuit.of(gpt2, [name])
