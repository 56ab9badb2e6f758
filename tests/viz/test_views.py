"""Views, as data and as pages in a real browser."""

import re

import pytest
import torch
from torch.testing import assert_close

import mechattr as ma
from mechattr.bias.layers import LayerChoice
from mechattr.core.edges import in_words
from mechattr.lenses.patchscope import Reading, Readings
from mechattr.viz.caption import one_line
from tests import tiny
from tests.circuits import slow
from tests.viz.helpers import MARKUP


@pytest.fixture
def marked_up(gpt2):
    example = gpt2.example(MARKUP, " <i>好")
    return ma.Attribution(example, ma.InputXGradient()(gpt2, example).scores, method="<u>mine")


@pytest.mark.browser
def test_text_is_literal_and_follows_the_chosen_target(open_page, marked_up):
    page = open_page(ma.viz.tokens(marked_up))
    assert page.locator(".text").text_content() == MARKUP + " <i>好"
    assert page.locator("header b").text_content() == "<u>mine"
    assert "好" in page.locator(".text span").all_text_contents()
    first = page.locator(".text span").first
    assert first.get_attribute("title") == f"a: {marked_up.scores[0, 0]:.3g}"
    page.get_by_role("button", name="好").click()
    assert float(first.get_attribute("title")[2:]) == pytest.approx(
        float(marked_up.scores[-3:, 0].sum()), rel=1e-2
    )
    assert page.locator(".chosen").all_text_contents() == ["好"]


@pytest.mark.browser
def test_figures_show_markup_literally_in_ticks_and_on_hover(open_page, gpt2, marked_up):
    pooled = marked_up.by({"<b>bold</b>": "a <b>"})
    scores = ma.evaluate(gpt2, [pooled], [ma.Deletion()])
    layers = ma.GradELLM().by_layer(gpt2, marked_up.example)
    page = open_page(ma.viz.heatmap(pooled) + ma.viz.curves(scores) + ma.viz.grid(layers))
    ticks = page.locator(".xtick text").all_text_contents()
    assert ticks[:2] == ["<b>bold</b>", "& <!-- c </script> &amp…"]
    assert {"你", "好", "<"} <= set(ticks)
    assert page.locator(".gtitle").first.text_content() == "<u>mine"
    page.locator(".nsewdrag").first.hover(position={"x": 20, "y": 20}, force=True)
    assert "input <b>bold</b>" in page.locator(".hovertext").text_content()


@pytest.mark.browser
def test_methods_stand_side_by_side_with_their_scores_in_a_notebook_frame(open_page, bert):
    example = bert.example("a dull film")
    attributions = [ma.Saliency()(bert, example), ma.Occlusion(units=ma.words)(bert, example)]
    scores = ma.evaluate(bert, attributions, [ma.Deletion(), ma.Insertion()])
    view = ma.viz.compare(attributions, scores, special=False)
    frame = open_page(view._repr_html_()).frame_locator("iframe")
    assert frame.locator(".text").all_text_contents() == ["[CLS]a dull film[SEP]"] * 2
    assert frame.locator(".text span").first.get_attribute("title") == "[CLS]: not scored"
    assert frame.locator("td").all_text_contents() == [
        f"{s.value:.3f}" for row in scores for s in row
    ]
    assert frame.locator("th").nth(1).text_content().startswith("Deletion ↓ answer left as")


def test_figures_hold_the_scores_on_a_scale_centred_on_zero(llama):
    example = llama.example("a dull film", " is good")
    attribution = ma.InputXGradient()(llama, example)
    [cells] = ma.viz.heatmap(attribution, special=False).figures[0].data
    assert_close(torch.tensor(cells.z).nan_to_num(0), attribution.scores[:, 1:-1])
    assert cells.zmax == -cells.zmin == attribution.scores[:, 1:].abs().max()
    heads = ma.GradELLM().by_head(llama, example)
    for columns, summed in {"head": "pos", "pos": "head"}.items():
        [cells] = ma.viz.grid(heads, columns=columns, special=True).figures[0].data
        assert_close(torch.tensor(cells.z), heads.sum("target", summed).scores[:, :5])
    score = ma.PiSoftNC.small()(llama, attribution)
    [line] = ma.viz.curves(score).figures[0].data
    assert (line.x, list(line.y)) == ((0.1, 0.3, 0.5, 0.7, 0.9), score.curve.tolist())


def test_a_comparison_shows_an_unscored_template_once(llama):
    attribution = ma.Random()(llama, llama.example([{"role": "user", "content": "Hi"}], "Yes"))
    for special, times in [(False, 1), (True, 2)]:
        page = ma.viz.compare([attribution, attribution.by(ma.words)], special=special).to_html()
        texts = "".join(re.findall(r'<div class="text[ "].*?</div>', page, re.DOTALL))
        assert (re.sub("<.*?>", "", texts).count("assistant"), texts.count(">Hi<")) == (times, 2)


def test_show_opens_a_file_outside_a_notebook(monkeypatch, marked_up):
    opened = []
    monkeypatch.setattr("webbrowser.open", lambda address: opened.append(address) or True)
    ma.viz.tokens(marked_up).show()
    assert [address.startswith("file://") for address in opened] == [True]


def test_what_cannot_be_drawn_says_why(llama, marked_up, tmp_path):
    other = ma.Random()(llama, tiny.example(llama))
    for attempt, message in [
        (lambda: ma.viz.tokens(marked_up.scores), "draws an Attribution"),
        (lambda: ma.viz.tokens(other, target=3), "no target 3"),
        (lambda: ma.viz.compare([marked_up, other]), "of one example"),
        (lambda: ma.viz.grid(other), "draws a Grid"),
        (lambda: ma.viz.curves(ma.SoftNC(draws=1)(llama, other)), "has a curve"),
        (lambda: ma.viz.tokens(other).write_html(tmp_path / "no" / "a.html"), "no folder"),
    ]:
        with pytest.raises(ma.MechattrError, match=message):
            attempt()


@pytest.mark.browser
def test_a_runs_report_shows_its_figures_and_markup_literally(open_page, gpt2, tmp_path):
    rows = [MARKUP, "a dull film", {"id": "<img src=x>", "text": ""}]
    metrics = [ma.PiSoftNC.small(), ma.PiSoftNC.small(ma.fixed), ma.Deletion(), ma.Sufficiency()]
    task = ma.Task(max_tokens=1)
    run = ma.run(
        gpt2,
        rows,
        methods={"<u>mine": ma.Saliency()},
        metrics=metrics,
        task=task,
        out=tmp_path / "run",
    )
    page, first = open_page(run.report()), run.summary().iloc[0]
    cells = page.locator("td").all_text_contents()
    assert cells[0] == f"{first['mean']:.3f} [{first['low']:.3f}, {first['high']:.3f}]"
    assert "<img src=x>" in cells
    assert page.locator(".legendtext").all_text_contents() == [
        "<u>mine",
        "<u>mine, shuffled",
        "<u>mine",
    ]
    page.locator("summary").first.click()
    assert page.locator(".method .text").first.inner_text().startswith(MARKUP)


@pytest.mark.browser
def test_a_graph_shows_what_the_chosen_sentence_rests_on(open_page, gpt2):
    example = gpt2.example("a <b> & <!-- c\n</script> 你好。", "Yes. <i>Hi. Note")
    graph = ma.cage(gpt2, example, ma.Random())
    page = open_page(ma.viz.graph(graph, prune=0))
    assert page.locator(".words").all_text_contents() == graph.labels
    for row, edges in [(graph.answer, int(graph.direct.count_nonzero())), (0, graph.n_prompt)]:
        total = torch.cat([graph.total[row], graph.flow[row]])
        pairs = torch.stack([graph.direct[row], total], dim=1)[: graph.n_prompt + row]
        shown = [float(text) for text in page.locator(".bar span").all_text_contents() if text]
        assert shown == pytest.approx(pairs.flatten().tolist(), abs=1e-3)
        assert page.locator("svg path").count() == edges
        page.get_by_role("button", name="Yes.").click()
    assert open_page(ma.viz.graph(graph, prune=1)).locator("svg path").count() == 1


@pytest.mark.browser
@pytest.mark.parametrize("repeats", [1, 20])
def test_arcs_join_the_players_of_each_interaction(open_page, repeats):
    names = [word * repeats for word in MARKUP.split()]
    page = open_page(ma.viz.arcs(ma.Spectrum(names, {(1,): 1.0, (1, 5): -1.0, (0, 2): 0.5})))
    spans = page.locator(".players span")
    assert spans.all_text_contents() == names
    assert spans.nth(1).get_attribute("title") == f"{names[1]}: -2"
    assert page.locator("td").all_text_contents() == ["-4", "mixed", "+2", "synergy"]
    arc = page.locator("svg path").last.bounding_box()
    ends = [spans.nth(player).bounding_box() for player in (1, 5)]
    axis, size = ("x", "width") if repeats == 1 else ("y", "height")
    middles = [end[axis] + end[size] / 2 for end in ends]
    assert arc[axis] + arc[size] / 2 == pytest.approx(sum(middles) / 2, abs=8)


@pytest.mark.browser
def test_heads_are_linked_on_their_map(open_page, llama):
    game = ma.head_game(llama, tiny.example(llama), layers=[0, 2])
    spectrum = ma.ProxySPEX(budget=256)(game)
    view = ma.viz.heads(spectrum, k=1)
    cells, _, link = view.figures[0].data
    assert_close(torch.tensor(cells.z).flatten(), spectrum.shapley().scores.float())
    ends = [int(4 * y + x) for x, y in zip(link.x[::2], link.y[::2], strict=True)]
    assert tuple(ends) == spectrum.strongest()[0].players
    page = open_page(view + ma.viz.fits({"<b>mine": [spectrum, (10, 0.5)]}))
    assert page.locator(".legendtext").all_text_contents() == ["<b>mine"]


@pytest.mark.browser
def test_lenses_and_readings_are_grids_of_literal_text(open_page, gpt2):
    lens = ma.logit_lens(gpt2, "<b> &", layers=[0, 2])
    page = open_page(ma.viz.lens(lens))
    assert "".join(page.locator("tr").first.locator("th").all_text_contents()) == "layer<b>␣&"
    assert page.locator("td").last.get_attribute("title").split("\n")[0] == (
        f"{one_line(lens.words[1][-1][0])} {lens.probabilities[1, -1, 0]:.3f}"
    )
    texts = {(a, b): f"{MARKUP} {a}{b}" for a in (0, 2) for b in (0, 1)}
    sweep = Readings({at: Reading(t, "", *at, ()) for at, t in texts.items()}, MARKUP, MARKUP)
    choice = LayerChoice(1, *torch.tensor([[0.0, 1]] * 3))
    page = open_page(ma.viz.readings(sweep, answer="21") + ma.viz.layer_choice(choice))
    assert page.locator("td").all_text_contents() == list(texts.values())
    assert page.locator("h1").text_content().endswith(MARKUP)
    assert page.locator(".finding").first.text_content() == "1 of the 4 readings hold “21”."
    assert page.locator("td[style]").all_text_contents() == [texts[2, 1]]
    assert "chosen: 1" in page.locator(".annotation-text").all_text_contents()


def test_attention_panels_hold_each_heads_pattern(llama):
    example = llama.example("The sky 好 is", " blue")
    view = llama.under(ma.steer(ma.Site("resid_pre", 0), torch.ones(tiny.WIDTH)))
    heads = [ma.Site("z", 2, [3, 0]), ma.Site("q", 1, 1, positions=-1)]
    figure = ma.viz.attention(view, example, heads).figures[0]
    assert [title.text for title in figure.layout.annotations] == [
        "head 2.3",
        "head 2.0",
        "head 1.1",
    ]
    assert "好" in figure.layout.xaxis.ticktext
    weights = torch.tensor(figure.data[0].z)
    assert_close(weights.nansum(dim=1), torch.ones(len(weights)))
    pattern = view.record(example, ma.Site("pattern"))["blocks.1.attn.hook_pattern"][0, 1]
    assert_close(torch.tensor(figure.data[2].z)[0, :3], pattern[example.n_prompt - 1, :3])
    with pytest.raises(ma.MechattrError, match="names no query heads"):
        ma.viz.attention(llama, example, "mlp_out")


@pytest.mark.browser
def test_a_circuit_is_drawn_by_layers_above_its_curve(open_page, llama):
    examples = slow.examples(llama)
    circuit = ma.EAP()(llama, examples).top(60)
    found = ma.faithfulness(llama, circuit, examples, curve=True)
    views = ma.viz.circuit(circuit, most=60) + ma.viz.faithfulness(found)
    views += ma.viz.attention(llama, MARKUP, ma.Site("z", 0))
    page = open_page(views + ma.viz.grid(ma.direct_effects(llama, examples)))
    titles = page.locator(".circuit path title").all_text_contents()
    assert {title.partition(":")[0] for title in titles} == {
        " → ".join(map(in_words, edge)) for edge in slow.edges_of(circuit)
    }
    heights = [
        page.locator(".circuit").get_by_text(n, exact=True).bounding_box()["y"]
        for n in ("logits", "input")
    ]
    assert heights == sorted(heights)
    assert page.get_by_text("found on 3 of these pairs").count() == 1
    assert page.locator(".scatterlayer .trace").count() == 3
    assert "biases" in page.locator(".xtick").all_text_contents()
    assert "Its 5 strongest edges" in ma.viz.circuit(circuit, most=5).to_html()


@pytest.mark.browser
def test_a_neuron_graph_is_pruned_and_a_click_lists_a_neurons_edges(open_page, gpt2):
    graph = ma.neuron_graph(gpt2, gpt2.example("The sky is", " blue"), 30)
    page, counts = open_page(ma.viz.neurons(graph)), []
    for step, keep in (("3", 0.5), ("8", 1.0)):
        page.locator("input").fill(step)
        drawn = page.locator("circle:not(.pruned)").evaluate_all(
            "all => all.map(c => +c.dataset.node)"
        )
        assert set(drawn) == {
            n for n in graph.frame(keep).source if graph.nodes.kind[n] == "neuron"
        }
        counts.append(len(drawn))
    assert counts[0] < counts[1]
    node, edges = graph.nodes.loc[drawn[0]], graph.frame()
    page.locator(f'[data-node="{drawn[0]}"]').click()
    assert f"{node['name']} at" in (panel := page.locator(".panel").text_content())
    assert f"It promotes: {node.promotes[0].strip()}" in panel
    for side, table in zip(
        ("destination", "source"), page.locator(".panel table").all(), strict=True
    ):
        strongest = max(edges.flow[edges[side] == drawn[0]], key=abs)
        assert table.locator("td").first.text_content() == f"{strongest:+.3g}"


@pytest.mark.browser
def test_a_circuits_figure_has_names_groups_and_spans_and_no_edge_under_a_box(open_page, gpt2):
    spans = {"colour": range(3, 4)}
    pair = gpt2.example(
        "The sky is blue and", " green", counterfactual="The sky is hot and", spans=spans
    )
    circuit = ma.EAP()(gpt2, pair).top(80)
    head = circuit.heads[0]
    page = open_page(ma.viz.circuit(circuit, names={head: "mover"}, groups={"Early": [head]}))
    texts = page.locator(".circuit text").all_text_contents()
    assert {
        f"{head.layers[0]}.{head.heads[0]} mover",
        "Early",
        "colour",
        "against the answer",
    } <= set(texts)
    assert page.locator('.circuit rect[fill="#fbd9a5"]').count() == 2
    assert page.evaluate(
        """() => [...document.querySelectorAll(".circuit path")].every((path) => {
          const boxes = [...document.querySelectorAll(".circuit rect[rx]")].map((r) => r.getBBox());
          return [...Array(200).keys()].every((n) => {
            const { x, y } = path.getPointAtLength((path.getTotalLength() * n) / 200);
            const across = boxes.filter((b) => x > b.x && x < b.x + b.width);
            return !across.some((b) => y > b.y + 1 && y < b.y + b.height - 1);
          });
        })"""
    )
    page.locator(".circuit").press("ArrowRight")
    strongest = circuit.frame().sort_values("score", key=abs).iloc[-1]
    told = f"{in_words(strongest.source)} → {in_words(strongest.destination)}"
    assert page.locator("output").text_content().startswith(told)
    assert page.get_by_role("rowheader", name=told, exact=True).count() == 1
    with pytest.raises(ma.MechattrError, match="head"):
        ma.viz.circuit(circuit, names={"9.9": "mover"})
