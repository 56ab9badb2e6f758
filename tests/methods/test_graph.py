"""The graph's algebra, against worked figures and a list of every path."""

import json
import math
import warnings
from pathlib import Path

import networkx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mechattr as ma
from tests import tiny

WORKED = [[1, 0, 0, 0, 0], [0, 0.5, 0.5, 0, 0], [0, 0.2, 0, 0.8, 0]]


def graph_of(rows, mode="normalised"):
    """A node for each token, after a BOS with a large score."""
    scores = torch.as_tensor(rows, dtype=torch.float64)
    outputs, nodes = scores.shape
    words = [" one", " two", " three", " four", " five", " six", " cat", " dog"]
    model = tiny.model("llama")
    example = model.example(
        "".join(words[: nodes - outputs]), "".join(words[-outputs:]), readout="logit"
    )
    scores = torch.nn.functional.pad(scores, (1, 0), value=100) * example.visible
    return ma.Graph(ma.Attribution(example, scores), mode)


def near(ours, expected):
    assert_close(ours, torch.as_tensor(expected, dtype=torch.float64))


def test_the_worked_example():
    graph = graph_of(WORKED)
    assert graph.labels == [" one", " two", " six", " cat", " dog"]
    near(graph.direct, WORKED)
    near(graph.total[2], [0.4, 0.6])
    near(graph.flow[2], [0.4, 0.8, 0])
    near(graph.sources(), [0.4, 0.6])
    near(graph.sources([1, "dog"]), [0.9, 1.1])
    near(graph.sources(credit="row"), [0, 0.2])
    near(graph.sources([0, 1], "all-rows"), [1, 0.7])
    near(graph.attribution().scores[2], [0, 0.4, 0.6, 0, 0, 0])
    assert dict(graph.paths()) == {(0, 2, 3, 4): 0.4, (1, 3, 4): 0.4, (1, 4): 0.2}
    assert graph.flags == ()


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 999), st.data())
def test_totals_flow_and_paths_equal_an_enumeration(n, outputs, seed, data):
    raw = torch.randn(outputs, n + outputs, generator=torch.Generator().manual_seed(seed))
    mode = data.draw(st.sampled_from(["normalised", "clipped", "raw"]))
    graph = graph_of(raw, mode)
    for g, row in enumerate(raw.tolist()):
        seen = [x if mode == "raw" else max(x, 0) for x in row[: n + g]]
        scale = sum(seen) or 1 if mode == "normalised" else 1
        near(graph.direct[g], [x / scale for x in seen] + [0] * (outputs - g))
    network = graph.to_networkx()

    def paths(source, g):
        found = networkx.all_simple_paths(network, source, n + g) if source != n + g else []
        edges = networkx.utils.pairwise
        return [(tuple(p), math.prod(network.edges[e]["weight"] for e in edges(p))) for p in found]

    sums = [[sum(w for _, w in paths(s, g)) for s in range(n + outputs)] for g in range(outputs)]
    near(torch.cat([graph.total, graph.flow], dim=1), sums)
    every = sorted((p for s in range(n) for p in paths(s, outputs - 1)), key=lambda p: -abs(p[1]))
    k = data.draw(st.integers(1, 6))
    assert [path.weight for path in graph.paths(k=k)] == pytest.approx([w for _, w in every[:k]])
    assert {path.nodes for path in graph.paths(k=99)} == {nodes for nodes, _ in every}
    rescaled = raw.double() * torch.arange(2, 2 + outputs)[:, None]
    near(graph.with_mode("normalised").total, graph_of(rescaled).total)


@given(st.integers(0, 999))
def test_without_dead_rows_nothing_is_lost(seed):
    graph = graph_of(torch.rand(4, 7, generator=torch.Generator().manual_seed(seed)) + 0.01)
    near(graph.lost, [0] * 4)
    near(graph.total[0], graph.direct[0, :3])


def test_a_row_with_no_positive_score_loses_what_rests_on_it():
    graph = graph_of([[-1, 0, 0, 0], [3, 0, 1, 0]])
    near(graph.lost, [1, 0.25])
    assert "rows [0] have no positive score" in graph.flags[0]
    assert graph.attribution().flags == graph.flags


def test_bad_choices_say_why():
    graph = graph_of(WORKED)
    for attempt, message in [
        (lambda: graph.sources(3), "no part 3. They are 0 to 2"),
        (lambda: graph.sources("one"), "occurs 0 times in the output"),
        (lambda: graph.sources([]), "at least one"),
        (lambda: graph.sources(credit="rows"), "Did you mean 'row'"),
        (lambda: graph.paths(k=0), "at least 1"),
        (lambda: graph.with_mode("normalized"), "Did you mean 'normalised'"),
        (lambda: ma.Graph(graph.total), "made from an Attribution"),
        (lambda: graph_of([[1e200] * 4] * 3, "raw"), "overflow"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()


def test_a_graph_saves_and_loads(tmp_path):
    graph = graph_of(torch.randn(3, 6, generator=torch.Generator().manual_seed(0)), "clipped")
    graph.save(file := tmp_path / "graph.json")
    with warnings.catch_warnings(action="error"):
        again = ma.Graph.load(file)
    assert (again.labels, again.mode, again.flags) == (graph.labels, "clipped", graph.flags)
    assert again.total.equal(graph.total)
    assert again.raw.equal(graph.raw)
    with pytest.raises(
        ma.MechattrError, match="not a saved attribution .its format is mechattr.gr"
    ):
        ma.Attribution.load(file)
    content = json.loads(file.read_bytes())
    for change, message in [
        ({"version": 4}, "version 4, newer"),
        ({"mode": None}, "damaged"),
        ({"base": []}, "damaged"),
    ]:
        file.write_text(json.dumps(content | change))
        with pytest.raises(ma.MechattrError, match=message):
            ma.Graph.load(file)


def test_version_2_opens_whole():
    graph = ma.Graph.load(Path(__file__).parents[1] / "fixtures" / "graph-v2.json")
    assert (graph.n_prompt, graph.example.cut_off, graph.base.origin["name"]) == (8, True, "tiny")
    assert graph.sources().tolist() == pytest.approx([1 / 8] * 8)


def test_a_row_that_clipping_all_but_discards_is_named_with_a_remedy():
    rows = [[-3.2, -11, 0, 0, 0], [-20, 0.11, -44, 0, 0], [1, -1, 2, 0.5, 0]]
    dead, sliver = graph_of(rows).flags[:2]
    assert "rows [0] have no positive score, so they were discarded" in dead
    assert "discarded over 90% of the score of rows [1]" in sliver
    assert all("readout='log_odds'" in flag for flag in (dead, sliver))
    assert not any("discarded" in flag for flag in graph_of(rows, "raw").flags)


def test_version_1_opens_whole():
    graph = ma.Graph.load(Path(__file__).parents[1] / "fixtures" / "graph-v1.json")
    assert (graph.n_prompt, graph.example.output) == (2, " six cat dog")
    near(graph.direct, WORKED)
