"""A circuit as a value: finding a known one, testing it, storing it, explaining it."""

import copy
import dataclasses
import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.support.settings import describe
from tests import contract, tiny
from tests.circuits import induction, slow
from tests.circuits.helpers import CLOSE, some

FIXTURES = Path(__file__).parents[1] / "fixtures"
KNOWN = {("input", "a0.h0<v>"), ("a0.h0", "a1.h1<k>"), ("a1.h1", "logits")}


@pytest.mark.parametrize("method", [ma.EAPIG(steps=20), ma.EdgePatching()])
def test_the_induction_circuit_is_found_among_decoys(method):
    model = induction.model()
    examples = induction.examples(model, 16)
    circuit = method(model, examples[:8]).top(3)
    assert set(slow.edges_of(circuit)) == KNOWN
    found = ma.faithfulness(model, circuit, examples[8:])
    assert found.value == pytest.approx(1, abs=0.05)
    assert abs(found.random.value) < 0.05
    assert (found.seen, ma.faithfulness(model, circuit, examples).seen) == (0, 8)


def test_the_induction_circuit_by_hand():
    model = induction.model()
    examples = induction.examples(model)
    assert ma.direct_effects(model, examples, "z").top(1) == [ma.Site("z", 1, 1)]
    to_key = ma.path_patching(model, examples, "z", ma.Site("k", 1, 1))
    assert to_key.top(1) == [ma.Site("z", 0, 0)]
    assert ma.path_patching(model, examples, "z", ma.Site("q", 1, 1)).scores.abs().max() < 0.1


def test_a_game_shows_the_heads_that_stand_in_for_each_other():
    model = induction.model(twin=True)
    pairs = induction.examples(model)
    # The twins saturate this readout, so that either is enough.
    examples = [example.without_foil().reading("probability") for example in pairs]
    every = ma.Circuit.of(model)
    game = ma.circuit_game(model, every, examples, ma.Site("z", 1))
    assert game.players == ["1.0", "1.1", "1.2", "1.3"]
    without = every.without([("a1.h1", "logits"), ("a1.h1", "m1")])
    expected = [model.under(circuit).score(examples).mean() for circuit in (every, without)]
    assert_close(game.scalar([[1, 1, 1, 1], [1, 0, 1, 1]]).float(), torch.stack(expected))
    (pair,) = ma.ProxySPEX(budget=16)(game).strongest(order=2, k=1)
    assert set(pair.names) == {"1.1", "1.2"}


@pytest.mark.slow
def test_faithfulness_and_its_curve_by_brute_force():
    _, model = slow.of("pythia")
    examples = slow.examples(model)
    scores = ma.EAP()(model, examples)

    def ratio(circuit):
        corrupted = model.score([example.swapped() for example in examples]).mean()
        own = model.under(circuit).score(examples).mean()
        return float((own - corrupted) / (model.score(examples).mean() - corrupted))

    found = ma.faithfulness(model, scores.top(60), examples, curve=True)
    assert found.value == float(found) == pytest.approx(ratio(scores.top(60)), abs=1e-4)
    assert found.low - 1e-9 < found.value < found.high
    shares = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
    signed, absolute = (
        np.array([ratio(scores.top(int(share * len(scores)), signed=s)) for share in shares])
        for s in (True, False)
    )
    assert found.cpr == pytest.approx(np.trapezoid(signed, shares), abs=1e-4)
    assert found.cmd == pytest.approx(np.trapezoid(abs(1 - absolute), shares), abs=1e-4)
    assert len(scores.top(60).random(1)) == found.n_edges == len(scores.top(60))
    ends = [ma.faithfulness(model, scores.top(n), examples) for n in (0, len(scores))]
    assert [x for end in ends for x in (end.value, end.random.value)] == pytest.approx(
        [0, 0, 1, 1], abs=1e-4
    )


def test_what_cannot_be_tested_says_why(gpt2):
    every, examples = ma.Circuit.of(gpt2), slow.examples(gpt2)
    same = gpt2.example([40, 41], [60], foil=[61], counterfactual=[40, 41])
    with pytest.raises(ma.MechattrError, match="its own counterfactual"):
        ma.faithfulness(gpt2, every, same)
    with pytest.raises(ma.MechattrError, match="nothing to recover"):
        ma.faithfulness(gpt2, every, [examples[0], examples[0].swapped()])
    with pytest.raises(ma.MechattrError, match="needs a score for every edge"):
        ma.faithfulness(gpt2, every, examples, curve=True)
    with pytest.raises(ma.MechattrError, match="scores.top"):
        ma.faithfulness(gpt2, ma.EAP()(gpt2, examples), examples)
    with pytest.warns(ma.MechattrWarning, match="within noise"):
        ma.faithfulness(gpt2, every, [examples[0], examples[0].swapped()] * 8 + examples[:1])


@pytest.mark.filterwarnings("ignore:.*(completeness gap|no probe stopped|no edit changed)")
@pytest.mark.parametrize("thing", contract.METHODS + contract.METRICS, ids=describe)
def test_any_method_and_metric_runs_on_a_circuit(thing, llama):
    """With every edge it gives the model's result; with fewer, what it gives with no shortcut."""
    asked = tiny.example(llama, counterfactual="The cat is cold and the grass", gold=["blue"])
    example = dataclasses.replace(llama.generate(asked, max_tokens=2), cut_off=False)
    every = ma.Circuit.of(llama)

    def outcome(model):
        return contract.outcome(thing, model, example)

    plain, circuit = outcome(llama), some(every, 0.9)
    close = {"atol": 1e-3 * float(plain.abs().max()) + 1e-6, "rtol": 0}
    assert_close(outcome(llama.under(every)), plain, **close)
    found = outcome(llama.under(circuit))
    assert_close(outcome(llama.under(circuit, ma.Site("embed").edit(lambda x: x))), found, **close)
    is_blind = isinstance(thing, contract.NEVER_RUN_THE_MODEL)
    assert is_blind or not torch.allclose(found, plain, atol=1e-6)


def test_a_circuit_generates_what_teacher_forcing_gives(llama):
    view = llama.under(some(ma.Circuit.of(llama), 0.5))
    examples = slow.examples(llama)
    for found in view.generate([examples[0], examples[0], examples[1]], max_tokens=4):
        assert view.logits(found)[found.read_positions].argmax(-1).tolist() == list(found.targets)
    nothing = llama.under(ma.Circuit.of(llama, []))
    expected = llama.generate(examples[0].counterfactual, max_tokens=4)
    assert nothing.generate(examples[0], max_tokens=4).targets == expected.targets


def test_half_precision_is_close(gpt2):
    half = tiny.model("gpt2", torch.bfloat16)
    scores = [ma.EAPIG()(model, slow.examples(model)).scores for model in (gpt2, half)]
    assert torch.corrcoef(torch.stack(scores))[0, 1] > 0.98
    circuit = some(ma.Circuit.of(gpt2), 0.5)
    found = [model.under(circuit).score(slow.examples(model)) for model in (gpt2, half)]
    assert_close(*found, atol=0.2, rtol=0)


def test_a_circuit_is_stored_whole(llama, tmp_path):
    examples, file = slow.examples(llama), tmp_path / "circuit.json"
    scores = ma.EAP()(llama.under(ma.ablate(ma.Site("z", 0, 0))), examples)
    few = ma.EdgePatching(edges=["input->logits", "m0->m1"])(llama, examples)
    soft = scores.top(9).with_mask(torch.linspace(0, 1, len(scores)))
    for circuit in (scores.top(40), few.top(2), soft, ma.Circuit.of(llama, [])):
        circuit.save(file)
        for again in (ma.Circuit.load(file), copy.deepcopy(circuit)):
            assert again.frame().equals(circuit.frame())
            assert llama.under(again).score(examples).equal(llama.under(circuit).score(examples))
            if circuit.scores is not None:
                assert again.scores.frame().equals(circuit.scores.frame())
                assert again.scores.origin == circuit.scores.origin
    scores.top(40).save(file)
    good = json.loads(file.read_text())
    for change, message in [
        ({"version": 3}, "Upgrade mechattr"),
        ({"edges": {"m2->m0": 1}}, "damaged"),
        ({"graph": good["graph"] | {"n_layers": 10**9}}, "damaged"),
        ({"scores": good["scores"] | {"values": [1]}}, "damaged"),
    ]:
        file.write_text(json.dumps(good | change))
        with pytest.raises(ma.MechattrError, match=message):
            ma.Circuit.load(file)


def test_the_stored_circuit_of_version_1_opens(tmp_path):
    circuit = ma.Circuit.load(FIXTURES / "circuit-v1.json")
    assert set(slow.edges_of(circuit)) == KNOWN
    assert (circuit.scores.method, len(circuit.scores)) == ("EAPIG(steps=20)", 110)
    circuit.save(tmp_path / "again.json")
    before = json.loads((FIXTURES / "circuit-v1.json").read_text())
    moved = before | {"version": 2, "scores": before["scores"] | {"parts": {}}}
    assert json.loads((tmp_path / "again.json").read_text()) == moved


def test_mibs_format_gives_each_query_its_keys(llama, tmp_path):
    scores = ma.EAP()(llama, slow.examples(llama))
    mask = scores.graph.chosen(["input->a0.h1<k>", "a0.h3->logits"])
    scores.top(0).with_mask(mask).write_mib(tmp_path / "mib.json")
    found = json.loads((tmp_path / "mib.json").read_text())
    assert found["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False}
    assert len(found["edges"]) == len(ma.Circuit.of(tiny.model("gpt2")))
    kept = {name: edge["score"] for name, edge in found["edges"].items() if edge["in_graph"]}
    half = scores["input->a0.h1<k>"] / 2
    assert kept == pytest.approx(
        {"input->a0.h2<k>": half, "input->a0.h3<k>": half, "a0.h3->logits": scores["a0.h3->logits"]}
    )
    nodes = {name for name, node in found["nodes"].items() if node["in_graph"]}
    assert nodes == {"input", "a0.h2", "a0.h3", "logits"}
    with pytest.raises(ma.MechattrError, match="soft mask"):
        scores.top(0).with_mask(mask / 2).write_mib(tmp_path / "mib.json")


@pytest.mark.peer
@pytest.mark.parametrize("family", ["gpt2", "pythia"])
def test_restoring_eap_equals_transformer_lens(family):
    """It takes the gradient on the corrupted run, and refuses grouped queries."""
    if version("transformer-lens").startswith("3."):
        pytest.skip("TransformerLens scores edges from version 4 on")
    peer = pytest.importorskip("transformer_lens.tools.analysis.attribution_patching")
    model = tiny.wrap(tiny.plain(family), family)
    (prompt, other, (target,), (foil,)), example = slow.PAIRS[0], slow.examples(model)[0]
    ours = ma.EAP(restore=True)(model, example)
    found = peer.attribution_patch(
        model.hooked.eval(),
        torch.tensor([prompt]),
        torch.tensor([other]),
        lambda logits: (logits[..., -1, target] - logits[..., -1, foil]).sum(),
        peer.EdgeAttributionConfig(granularity="edge"),
    )

    def name(node):
        head, mlp = f"a{node.layer}.h{node.head}", f"m{node.layer}"
        names = {"embed": "input", "attn_head_out": head, "mlp_out": mlp, "mlp_in": mlp}
        return (names | {"logits": "logits"}).get(node.kind, f"{head}<{node.kind[0]}>")

    theirs = dict.fromkeys(slow.edges_of(ma.Circuit.of(model)), 0.0)
    for (source, destination), score in found.edge_scores.items():
        theirs[name(source), name(destination)] += score
    assert_close(ours.scores, torch.tensor(list(theirs.values())), **CLOSE)


def test_a_small_file_cannot_ask_for_a_huge_graph(gpt2, tmp_path):
    ma.Circuit.of(gpt2, []).save(file := tmp_path / "a.json")
    content = json.loads(file.read_bytes())
    content["graph"] |= {"n_layers": 128, "n_heads": 128, "n_kv_heads": 128}
    file.write_text(json.dumps(content))
    with pytest.raises(ma.MechattrError, match="too many heads"):
        ma.Circuit.load(file)
