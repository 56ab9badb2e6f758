"""Neuron graphs: their sums, their edges against plain `transformers`, and their files."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from tests import tiny
from tests.features.planted import OTHER, PROMPT, hooked

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPARSE = ("mixtral", "qwen3_moe")
DENSE = [
    *tiny.DECODERS,
    *(one for one in tiny.MORE_DECODERS if one not in SPARSE and tiny.IS_BRIDGE),
]
WITHOUT_BIASES = {"llama", "mistral", "qwen3", "gemma2", "gemma3", "phi3", "olmo2", "granite"}


def contrast(model, **options):
    return model.example(PROMPT, " is", foil=" green", **options)


@pytest.mark.parametrize("family", DENSE)
def test_the_three_identities(family):
    model = tiny.model(family)
    example = contrast(model)
    graph = ma.neuron_graph(model, example, 30)
    nodes, edges, close = graph.nodes, graph.frame(), {"abs": 2e-4, "rel": 1e-3}
    is_bias = (nodes.kind == "error") & (nodes.layer < 0)
    # With no biases there is no node that could make up a difference.
    assert not (family in WITHOUT_BIASES and is_bias.any())
    inputs = nodes.score[(nodes.kind == "embedding") | is_bias].sum()
    assert inputs == pytest.approx(float(model.score(example)), **close)
    for node, total in edges.groupby("destination").weight.sum().items():
        if nodes.kind[node] == "neuron":
            assert total == pytest.approx(float(model.read(example, graph.site(node))), **close)
    flows = edges.groupby("source").flow.sum().reindex(nodes.index, fill_value=0)
    assert (flows + nodes.through_dropped)[:-1].tolist() == pytest.approx(
        nodes.score[:-1].tolist(), **close
    )


@pytest.mark.parametrize("family", [one for one in DENSE if one not in WITHOUT_BIASES])
def test_the_biases_node_goes_with_the_biases(family):
    weights = tiny.plain(family)
    for name, weight in weights.named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()
    model = tiny.wrap(weights, family)
    nodes = ma.neuron_graph(model, contrast(model), 10).nodes
    assert (nodes.layer[nodes.kind == "error"] >= 0).all()


def test_edges_equal_those_of_a_model_made_linear_by_hand():
    weights, model = tiny.pair("llama", torch.float64)
    example = contrast(model)
    graph, ids = ma.neuron_graph(model, example, 12), example.tokens[None, : example.n_prompt]
    patterns = [one[0].detach() for one in weights(ids, output_attentions=True).attentions]

    def normed(norm, x):
        return (
            norm.weight * x * (x.square().mean(-1, True) + norm.variance_epsilon).rsqrt().detach()
        )

    x = weights.model.embed_tokens(ids[0]).detach().requires_grad_()
    sources, ends = {-1: x}, {}
    for layer, (block, pattern) in enumerate(zip(weights.model.layers, patterns, strict=True)):
        values = block.self_attn.v_proj(normed(block.input_layernorm, x)).view(len(x), 2, -1)
        z = torch.einsum("hqk,khd->qhd", pattern, values.repeat_interleave(2, dim=1))
        x = x + block.self_attn.o_proj(z.flatten(1))
        inner = normed(block.post_attention_layernorm, x)
        gate, up = block.mlp.gate_proj(inner), block.mlp.up_proj(inner)
        gate = gate * gate.sigmoid().detach()
        ends[layer] = (gate * up.detach() + gate.detach() * up) / 2
        sources[layer] = ends[layer].detach().requires_grad_()
        x = x + block.mlp.down_proj(sources[layer])
    logits = weights.lm_head(normed(weights.model.norm, x))[-1]
    score = logits[example.targets[0]] - logits[model.example(PROMPT, " green").targets[0]]
    nodes, edges = graph.nodes, graph.frame()
    edges = edges[nodes.kind[edges.source].to_numpy() != "error"]
    assert len(edges) > 60
    for source, destination, weight, _ in edges.itertuples(index=False):
        a, b = nodes.loc[source], nodes.loc[destination]
        end = score if b.kind == "logit" else ends[b.layer][b.position, b["index"]]
        (slope,) = torch.autograd.grad(end, sources[a.layer], retain_graph=True)
        each = (slope * sources[a.layer].detach())[a.position]
        expected = each.sum() if a.kind == "embedding" else each[a["index"]]
        assert weight == pytest.approx(float(expected), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("counterfactual", [None, OTHER])
def test_its_test_is_a_real_intervention(counterfactual):
    weights, model = tiny.pair("llama")
    example = model.example(PROMPT, " is", counterfactual=counterfactual, readout="logit")
    graph = ma.neuron_graph(model, example, 15)
    kept = graph.nodes[graph.nodes.kind == "neuron"]
    theirs = model.read(example.swapped() if counterfactual else example, "post") * bool(
        counterfactual
    )

    def removing(layer):
        def change(x):
            own, x = kept[kept.layer == layer], x.clone()
            cells = own.position.tolist(), own["index"].tolist()
            x[0][cells] = theirs[layer][cells]
            return x

        return hooked(weights.model.layers[layer].mlp.down_proj, change, before=True)

    with removing(0), removing(1), removing(2), torch.no_grad():
        logit = weights(example.tokens[None, :-1]).logits[0, -1, example.targets[0]]
    assert graph.test.without_all == pytest.approx(float(logit), abs=1e-4)
    assert graph.test.how == ("patched" if counterfactual else "zeroed")
    assert graph.test.without_those_for < min(graph.test.score, *graph.test.without_random)


def test_influence_is_the_sum_over_paths_and_pruning_leaves_no_orphan(gpt2):
    graph = ma.neuron_graph(gpt2, contrast(gpt2), 40)
    edges, count = graph.frame(), len(graph.nodes)
    steps = torch.zeros(count, count, dtype=torch.float64)
    steps[edges.destination.tolist(), edges.source.tolist()] = torch.tensor(
        edges.weight.abs().tolist()
    ).double()
    steps = torch.nn.functional.normalize(steps, p=1, dim=1)
    influence = torch.linalg.inv(torch.eye(count) - steps)[-1, :-1]
    before = ((influence[None] > influence[:, None]) * influence).sum(dim=1) / influence.sum()
    assert graph.nodes.influence[:-1].tolist() == pytest.approx(before.tolist(), abs=1e-4)
    sizes = []
    for keep in (0.5, 0.8, 1):
        kept = graph.frame(keep)
        neurons = set(graph.nodes.index[graph.nodes.kind == "neuron"])
        assert neurons & set(kept.source) == neurons & set(kept.destination)
        sizes.append(len(kept))
    assert sizes[0] < sizes[1] < sizes[2] < len(edges)


def test_it_is_stored_whole_and_version_1_opens(gpt2, tmp_path):
    graph, file = ma.neuron_graph(gpt2, contrast(gpt2), 6), tmp_path / "graph.json"
    graph.save(file)
    for again in map(ma.NeuronGraph.load, (file, FIXTURES / "neuron-graph-v1.json")):
        assert again.nodes.name.equals(graph.nodes.name)
        assert_close(
            torch.tensor(again.frame().to_numpy()),
            torch.tensor(graph.frame().to_numpy()),
            atol=1e-4,
            rtol=1e-3,
        )
        assert again.test.score == pytest.approx(graph.test.score, abs=1e-4)
    good = json.loads(file.read_text())
    file.write_text(json.dumps(good | {"weights": good["weights"][1:]}))
    with pytest.raises(ma.MechattrError, match="do not fit"):
        ma.NeuronGraph.load(file)


def test_the_export_has_what_neuronpedias_schema_requires(gpt2, tmp_path):
    graph = ma.neuron_graph(gpt2, contrast(gpt2), 40)
    graph.write_neuronpedia(tmp_path / "g.json")
    found = json.loads((tmp_path / "g.json").read_text())
    kinds = {"slug": str, "scan": str, "prompt_tokens": list, "prompt": str}
    assert {name: type(found["metadata"][name]) for name in kinds} == kinds
    assert set(found["qParams"]) == {"pinnedIds", "supernodes", "linkType", "clickedId", "sg_pos"}
    kinds = dict.fromkeys(["node_id", "layer", "feature_type", "jsNodeId", "clerp"], str)
    kinds |= {"feature": int, "ctx_idx": int}
    for node in found["nodes"]:
        assert {name: type(node[name]) for name in kinds} == kinds
    ids = [node["node_id"] for node in found["nodes"]]
    assert len(set(ids)) == len(ids)
    assert {link[end] for link in found["links"] for end in ("source", "target")} <= set(ids)
    assert [link["weight"] for link in found["links"]] == graph.frame(0.8).weight.tolist()


def test_refusals(gpt2, bert):
    for model, example, nodes, message in [
        (bert, bert.example("a dull film"), 5, "causal language model"),
        (gpt2, contrast(gpt2), 0, "from 1 up"),
        (gpt2, contrast(gpt2, counterfactual="The sky"), 5, "as many tokens"),
        (gpt2, gpt2.example(PROMPT, " is", foil=" green film"), 5, "first token"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            ma.neuron_graph(model, example, nodes)


@tiny.needs_bridge
@pytest.mark.parametrize("family", SPARSE)
def test_experts_have_no_graph(family):
    with pytest.raises(ma.MechattrError, match="no neurons"):
        ma.neuron_graph(tiny.model(family), contrast(tiny.model(family)))
