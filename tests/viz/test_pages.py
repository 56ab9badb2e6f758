"""Every view stands alone, fits a phone, answers to the keyboard, prints, and exports."""

import functools
import re
import struct
import sys
import warnings
from xml.etree import ElementTree

import pytest
import torch

import mechattr as ma
from mechattr.bias.layers import LayerChoice
from mechattr.core.results import Subject
from mechattr.viz.caption import plain_name
from mechattr.viz.sheet import tint
from tests import tiny
from tests.contract import JUDGES, METRICS
from tests.viz.helpers import MARKUP

DRAWN = "arcs circuit citations compare feature graph lens neurons readings tokens".split()
SVG = "{http://www.w3.org/2000/svg}"


@functools.cache
def views():
    """Of a long text with markup and other scripts, on an edited model."""
    with warnings.catch_warnings(action="ignore"):
        model = tiny.wrap(tiny.plain("gpt2", max_position_embeddings=1024), "gpt2")
        model.hooked.cfg.source = "<u>tiny"
        model = model.under(ma.ablate(ma.Site("z", 0, 1)))
        sentence = f"{MARKUP} <img src=x> Grüße, Привет, مرحبا بالعالم. "
        example = model.example(sentence * 6 + "x" * 150, " <i>好. Yes. <u>Hi")
        attribution = ma.InputXGradient()(model, example)
        words, subject = attribution.by(ma.words).labels, Subject(model.origin(), example)
        samples = ma.Samples(words, torch.ones(1, len(words)), [0.0], subject=subject)
        spectrum = ma.Spectrum(
            words, {(0, 90): 1.0, (3, 4): -2.0, (5,): 1.0, (20, 50): 0.5}, 0.9, samples
        )
        heads = ma.ProxySPEX()(ma.head_game(model, example, layers=2, positions=-1))
        sweep = ma.patchscope_sweep(model, sentence, prompt=sentence + "{x} is")
        pair = model.example(MARKUP + " cat", " <u>", counterfactual=MARKUP + " dog")
        circuit = ma.EAP()(model, pair).top(40)
        documents = {MARKUP: sentence * 2, "long": "x" * 150}
        cited = ma.cite(
            model, MARKUP, documents, f"{MARKUP} 好. Yes.", regenerate=True, max_tokens=2
        )
        return {
            "attention": ma.viz.attention(model, example, ma.Site("z", 1, 0)),
            "circuit": ma.viz.circuit(circuit),
            "citations": ma.viz.citations(cited),
            "faithfulness": ma.viz.faithfulness(ma.faithfulness(model, circuit, [pair] * 2)),
            "tokens": ma.viz.tokens(attribution),
            "compare": ma.viz.compare([attribution, attribution.shuffled()]),
            "heatmap": ma.viz.heatmap(attribution),
            "grid": ma.viz.grid(ma.GradELLM().by_layer(model, example)),
            "curves": ma.viz.curves(
                [
                    kind(points=2, stride=99)(model, attribution)
                    for kind in (ma.Deletion, ma.Insertion)
                ]
            ),
            "graph": ma.viz.graph(ma.Graph(attribution.by(ma.sentences))),
            "arcs": ma.viz.arcs(spectrum),
            "heads": ma.viz.heads(heads),
            "feature": ma.viz.feature(ma.profile(model, [example], ma.Site("post", 0, features=1))),
            "fits": ma.viz.fits({sentence: [spectrum, (100, 0.9)]}),
            "lens": ma.viz.lens(ma.logit_lens(model, example)),
            "neurons": ma.viz.neurons(ma.neuron_graph(model, pair, 20)),
            "readings": ma.viz.readings(sweep, answer="<b>"),
            "layer_choice": ma.viz.layer_choice(LayerChoice(1, *torch.eye(3), subject)),
        }


def text_of(file):
    return " ".join("".join(one.itertext()) for one in ElementTree.parse(file).iter(f"{SVG}text"))


def test_every_view_is_here():
    assert sorted(views()) == sorted(ma.viz.__all__)
    for view in views().values():
        for figure in view.figures:
            for cells in figure.select_traces({"type": "heatmap"}):
                # Attention has no sign, and its panels share one scale.
                assert cells.coloraxis or cells.zmin == -cells.zmax


@pytest.mark.parametrize("name", ma.viz.__all__)
def test_a_view_says_what_it_shows(name):
    caption = views()[name].sections[0].caption
    assert "?" in caption.title
    assert caption.facts["Model"] == "<u>tiny"
    assert caption.facts["Edits"] == "zero ablation at Site('z', layers=[0], heads=[1])"
    assert caption.reading.endswith(".")
    assert caption.finding.endswith(".")
    if name not in (
        "attention",
        "citations",
        "feature",
        "lens",
        "readings",
    ):  # They have no target.
        assert "<" in caption.facts["Target"]
        assert "log-odds" in caption.facts["Readout"]


@pytest.mark.parametrize("name", DRAWN)
def test_a_drawn_view_exports_with_no_browser(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    view, file = views()[name], tmp_path / "a.SVG"
    view.write_image(file)
    assert "Model: <u>tiny." in text_of(file)
    view.write_image(file, caption=False)
    assert "Model:" not in text_of(file)
    root = ElementTree.parse(file).getroot()
    assert {one.tag.removeprefix(SVG) for one in root.iter()} <= {
        *("svg", "rect", "circle", "line", "text", "path", "title")
    }
    for text in root.iter(f"{SVG}text"):
        assert float(text.get("x")) <= float(root.get("width"))
        assert text.get("textLength") is None
        assert float(text.get("y")) <= float(root.get("height"))


def test_a_png_and_a_pdf_need_no_browser_either(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    for name in ("a.svg", "a.png", "a.pdf"):
        views()["tokens"].write_image(tmp_path / name)
    drawn = ElementTree.parse(tmp_path / "a.svg").getroot()
    pixels = struct.unpack(">II", (tmp_path / "a.png").read_bytes()[16:24])
    assert pixels == (2 * int(drawn.get("width")), 2 * int(drawn.get("height")))
    assert b"/Font" in (tmp_path / "a.pdf").read_bytes()  # Its text is text.


def test_a_picture_holds_the_chosen_targets_colours(gpt2, tmp_path):
    example = gpt2.example("The sky\x00", " is blue")
    scores = torch.tensor([[1.0, 0, 0, 0, 0], [-4, 2, 0, 1, 0]])
    view = ma.viz.tokens(ma.Attribution(example, scores), target=1)
    view.write_image(tmp_path / "a.svg", caption=False)
    shapes = ElementTree.parse(tmp_path / "a.svg").iter(f"{SVG}rect")
    fills = [shape.get("fill") for shape in shapes if shape.get("height") == "21"]
    assert fills == [tint(-1, 1), tint(0.5, 1), tint(0.25, 1)] == ["#4095c5", "#f6cc9f", "#fae6cf"]
    assert view.sections[0].caption.finding == (
        "For “blue”, custom gives the most to “sky” (2) and “is” (1), and counts “The” (-4) the "
        "most against it."
    )


@pytest.mark.filterwarnings("ignore:.*much the same scores")
def test_an_explanation_exports_with_its_verdict(llama, tmp_path):
    found = ma.explain(llama, "The sky is", " blue", metrics=[ma.SoftNS(draws=2)])
    found.write_image(tmp_path / "a.svg")
    control = f"{found.controls[0].value:.3f}"
    assert re.search(f"shuffled {control} –.*Verdict", text_of(tmp_path / "a.svg"))


def test_what_cannot_be_exported_says_why(tmp_path, monkeypatch):
    with pytest.raises(ma.MechattrError, match="Name it .svg, .png or .pdf"):
        views()["tokens"].write_image(tmp_path / "a.jpg")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(ma.MechattrError, match=r"mechattr\[images\]"):
        views()["heatmap"].write_image(tmp_path / "a.svg")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(ma.MechattrError, match=r"mechattr\[images\]"):
        views()["tokens"].write_image(tmp_path / "a.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.browser
@pytest.mark.parametrize(
    ("name", "start"), [("a.svg", b"<svg"), ("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")]
)
def test_charts_export_through_plotly(name, start, tmp_path, chromium):
    views()["heads"].write_image(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)
    if name == "a.svg":
        assert re.search("Which heads.*Shapley values and.*Together", text_of(tmp_path / name))


def test_metrics_have_plain_names_and_warnings_have_the_pages_labels(gpt2):
    assert all(plain_name(type(metric).__name__) for metric in METRICS + JUDGES)
    example = gpt2.example("A cat. A dog.", " Yes. Hi.", readout="logit")
    graph = ma.Graph(ma.Attribution(example, -example.visible.float()).by(ma.sentences))
    first, *_ = ma.viz.graph(graph).sections[0].caption.warnings
    assert re.search("the lines g0 and g1 have no positive score.*; explain readout=", first)
    scores = ma.PiSoftNC.small()(gpt2, ma.Uniform()(gpt2, example))
    caption = ma.viz.curves(scores).sections[0].caption
    assert "π is the share of the text" in caption.reading
    assert caption.warnings[0].startswith("PiSoftNC of Uniform: constant scores. Try another")


def test_a_class_and_each_methods_own_edits_are_named(bert):
    example = bert.example("a dull film", "negative")
    spectrum = ma.ProxySPEX()(ma.token_game(bert, example))
    assert ma.viz.arcs(spectrum).title.endswith("for the class “negative”?")
    edited = bert.under(ma.ablate(ma.Site("z", 0)))
    page = ma.viz.compare([ma.Saliency()(one, example) for one in (bert, edited)]).to_html()
    assert re.search("Saliency · Edits: none.*Saliency · Edits: zero", page, re.DOTALL)


@pytest.mark.browser
def test_the_table_follows_the_chosen_target(open_page, llama):
    attribution = ma.Saliency()(llama, tiny.example(llama))
    ((score,),) = scores = ma.evaluate(llama, [attribution], [ma.Deletion(stride=2)])
    page = open_page(ma.viz.compare([attribution], scores))
    figures = [f"{score.steps[0]:.3f}", "–", f"{score.steps[2]:.3f}", f"{score.value:.3f}"]
    for button, figure in zip(page.locator(".targets button").all(), figures, strict=True):
        button.press("Enter")
        assert page.locator("td").text_content() == figure
    assert page.locator(".finding").text_content().startswith("For all targets together")


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 390])
def test_every_view_fits_and_gives_values_to_the_keyboard(open_page, width):
    first, *others = views().values()
    page = open_page(sum(others, first), width)
    assert page.locator("section :is(img, u)").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for panel in page.locator(".nsewdrag").all():
        assert panel.bounding_box()["width"] > 200
    assert set(
        page.locator(".modebar-btn").evaluate_all("all => all.map(b => b.dataset.title)")
    ) == {*("Zoom", "Pan", "Reset axes")}
    for name, section in zip(views(), page.locator("section").all(), strict=True):
        if name not in ("citations", "graph", "faithfulness", "neurons"):  # They write theirs out.
            section.locator("[data-inspect]").first.press("ArrowRight")
            assert re.search(r"\d|not scored", section.locator("output").text_content()) or (
                name == "readings"
            )


@pytest.mark.browser
def test_a_tap_shows_a_score_and_print_keeps_the_colours(open_page):
    page = open_page(views()["tokens"], 390)
    word = page.locator(".text span").nth(2)
    word.tap()
    assert page.locator("output").text_content() == word.get_attribute("title")
    page.keyboard.press("ArrowLeft")
    assert (
        page.locator(".inspected").text_content()
        == page.locator(".text span").nth(1).text_content()
    )
    page.emulate_media(media="print")
    assert not page.locator(".save").is_visible()
    assert word.evaluate("word => getComputedStyle(word).printColorAdjust") == "exact"
    # Without backgrounds, the colours would be missing from the one and not from the other.
    assert len(page.pdf(print_background=False)) == pytest.approx(
        len(page.pdf(print_background=True)), rel=0.02
    )


@pytest.mark.browser
@pytest.mark.parametrize("name", ["tokens", "graph", "circuit", "curves"])
def test_the_button_saves_what_is_on_the_screen(open_page, name):
    page = open_page(views()["lens"] + views()[name])
    if name == "tokens":
        page.get_by_role("button", name="Yes").click()
    with page.expect_download() as download:
        page.locator(".save").last.press("Enter")
    words = "".join(text_of(download.value.path()).split())
    assert "".join(page.locator(".finding").last.text_content().split()) in words
    assert "Model:<u>tiny" in words
    paths = list(ElementTree.parse(download.value.path()).iter(f"{SVG}path"))
    assert bool(paths) == (name != "tokens")


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 390])
def test_a_report_names_its_data_fits_and_numbers_its_axes(open_page, llama, tmp_path, width):
    (tmp_path / "films.txt").write_text("a dull film\na good movie\n")
    methods, metrics = (
        [ma.GradELLM.recommended(), ma.Random()],
        [ma.PiSoftNC.small(), ma.Deletion()],
    )
    run = ma.run(
        llama, tmp_path / "films.txt", methods=methods, metrics=metrics, out=tmp_path / "r"
    )
    page = open_page(run.report(), width)
    assert "films.txt (2 rows)" in page.locator(".facts").first.text_content()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert min(panel.bounding_box()["width"] for panel in page.locator(".nsewdrag").all()) > 200
    assert page.locator(".chart").last.locator(".xtick").count() == 4
