"""Every view stands alone, fits a phone, answers to the keyboard, prints, and exports."""

import copy
import functools
import itertools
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
from mechattr.explanations.verdict import _interval
from mechattr.metrics.base import Gain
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
def test_a_drawn_view_exports_with_no_browser(name, tmp_path):
    view, file = views()[name], tmp_path / "a.SVG"
    view.write_image(file, caption=True)
    assert "Model: <u>tiny." in text_of(file)
    view.write_image(file)
    assert "Model:" not in text_of(file)
    root = ElementTree.parse(file).getroot()
    assert {one.tag.removeprefix(SVG) for one in root.iter()} <= {
        *("svg", "rect", "circle", "line", "text", "path", "title")
    }
    for text in root.iter(f"{SVG}text"):
        assert float(text.get("x")) <= float(root.get("width"))
        assert text.get("textLength") is None
        assert float(text.get("y")) <= float(root.get("height"))


def test_a_png_and_a_pdf_need_no_browser_either(tmp_path):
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
    assert re.search(
        f"shuffled {control} –.*(rests on|Undecided|hardly)", text_of(tmp_path / "a.svg")
    )


def test_what_cannot_be_exported_says_why(tmp_path, monkeypatch):
    with pytest.raises(ma.MechattrError, match="Name it .svg, .png or .pdf"):
        views()["tokens"].write_image(tmp_path / "a.jpg")
    monkeypatch.setitem(sys.modules, "mechattr.viz.plots", None)
    with pytest.raises(ma.MechattrError, match=r"mechattr\[images\]"):
        views()["heatmap"].write_image(tmp_path / "a.svg")
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    with pytest.raises(ma.MechattrError, match=r"mechattr\[images\]"):
        views()["tokens"].write_image(tmp_path / "a.png")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(ma.viz.__all__) - {*DRAWN, "faithfulness"}))
def test_a_chart_exports_as_vectors_with_no_browser_and_no_title(name, tmp_path):
    view, file = views()[name], tmp_path / "a.svg"
    if name == "attention":  # The long text's takes long.
        view = ma.viz.attention(tiny.model("gpt2"), MARKUP, ma.Site("z", 1, [0, 1]))
    view.write_image(file)
    assert not list(ElementTree.parse(file).iter(f"{SVG}image"))
    assert len(list(ElementTree.parse(file).iter(f"{SVG}path"))) > 5
    assert view.title not in text_of(file)
    assert "Shapley values and" not in text_of(file)
    if name == "heads":
        view.write_image(file, caption=True)
        assert re.search("Which heads.*Shapley values and.*Together", text_of(file))
        view.write_image(tmp_path / "a.pdf")
        assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_metrics_have_plain_names_and_warnings_have_the_pages_labels(gpt2):
    assert all(plain_name(type(metric).__name__) for metric in METRICS + JUDGES)
    example = gpt2.example("A cat. A dog.", " Yes. Hi.", readout="logit")
    graph = ma.Graph(ma.Attribution(example, -example.visible.float()).by(ma.sentences))
    first, *_ = ma.viz.graph(graph).sections[0].caption.warnings
    assert re.search("the lines “Yes.” and “Hi.” have no positive score.*; explain readout=", first)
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
    assert "".join(page.locator(".finding").last.text_content().split()) not in words
    assert "Model:" not in words
    assert {"tokens": "Grüße", "graph": "direct", "circuit": "logits", "curves": "Deletion"}[
        name
    ] in words
    title = re.findall("[a-z]+", views()[name].title.lower())
    assert download.value.suggested_filename.startswith("-".join(title[:4]))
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


def test_a_finding_is_one_sentence_and_opens_its_page():
    for name, view in views().items():
        finding = view.sections[0].caption.finding
        assert not re.search(r"\. [A-Z]", re.sub("“.*?”", "", finding)), name
        assert re.search(r'</h1>\s*<p class="finding">', view.to_html()), name


def test_a_page_with_no_chart_is_small(llama):
    pages = [views()[name].to_html() for name in DRAWN]
    pages.append(ma.explain(llama, "The sky is", " blue and green", metrics=[]).view().to_html())
    assert max(map(len, pages)) < 500_000


def test_findings_name_whole_words_and_unsigned_scores_claim_no_direction(gpt2):
    example = gpt2.example("The Eiffel sky", " is")
    assert len(example.tokens) > 5
    scores = torch.ones(1, len(example.tokens)) * example.visible
    for view in (ma.viz.tokens, ma.viz.heatmap):
        unsigned = view(ma.Attribution(example, scores)).sections[0].caption
        assert "“Eiffel”" in unsigned.finding
        assert "size only" in unsigned.reading
        scores[0, 1] = -1
        assert "pushes towards" in view(ma.Attribution(example, scores)).sections[0].caption.reading
        scores[0, 1] = 1


def test_attention_names_the_sink_the_next_word_and_which_copy(gpt2):
    def to_the_start(pattern):
        pattern[..., :] = 0
        pattern[..., 0], pattern[..., 2] = 0.75, 0.25

    head = ma.Site("pattern", 0, 0, positions=-1)
    view = ma.viz.attention(gpt2.under(head.edit(to_the_start)), "The sky is blue sky", head)
    finding = view.sections[0].caption.finding
    assert finding.startswith(
        "From “sky” (2 of 2), head 0.0 attends most to the first token, where"
    )
    assert re.search(r"0\.75, and then to “.*” .*with 0\.25\.$", finding)


def test_a_graph_names_the_output_line_and_one_with_no_paths_has_one_column(llama, tmp_path):
    example = llama.example("A cat. A dog. Snow is cold.", " Yes. Hi.")
    units = ma.Uniform()(llama, example).by(ma.sentences)
    scores = units.visible.float()
    scores[-1, -2] = 9
    graph = ma.Graph(ma.Attribution(example, scores, columns=units.columns, rows=units.rows))
    finding = ma.viz.graph(graph).sections[0].caption.finding
    assert re.match(
        "Of the prompt, “Hi.” rests most on .*; of the earlier output, on “Yes.”", finding
    )
    cited = ma.ContextCite(context="A cat. A dog.", ablations=8, alpha=1e-4)(llama, example)
    view = ma.viz.graph(ma.Graph(cited))
    caption = view.sections[0].caption
    assert not any("direct credit" in warning for warning in caption.warnings)
    assert caption.facts["Method"].startswith("ContextCite")
    view.write_image(tmp_path / "a.svg")
    assert re.search("^credit Prompt .* Snow is cold. – Output", text_of(tmp_path / "a.svg"))


@functools.cache
def long_attribution(targets):
    model = tiny.wrap(tiny.plain("llama", max_position_embeddings=9000), "llama")
    example = model.example("The sky is blue . " * 1600, " The grass is green ." * (targets // 5))
    scores = torch.randn(example.visible.shape, generator=torch.Generator().manual_seed(0))
    return ma.Attribution(example, scores * example.visible)


def test_many_scores_are_pooled_or_refused():
    attribution = long_attribution(50)
    for view in (ma.viz.tokens(attribution), ma.viz.heatmap(attribution.by(ma.sentences))):
        assert len(view.to_html()) < 8e6
    assert "Pooled" in ma.viz.tokens(attribution).sections[0].caption.facts
    with pytest.raises(ma.MechattrError, match="Even by sentence"):
        ma.viz.heatmap(long_attribution(500))


@pytest.mark.browser
def test_8000_tokens_and_a_warning_fit_a_phone(open_page):
    attribution = copy.copy(long_attribution(5))
    assert attribution.example.n_prompt >= 8000
    attribution.flags = ("the completeness gap is 40%",)
    page = open_page(ma.viz.tokens(attribution), 390)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator(".warning").bounding_box()["y"] < 500
    word = page.locator(".text span").nth(7000)
    word.tap()
    assert page.locator("output").text_content() == word.get_attribute("title")
    assert 0 < page.locator("output").bounding_box()["y"] < 800


@pytest.mark.browser
def test_a_circuit_says_whether_it_passed_and_whether_the_pairs_are_enough(open_page, gpt2):
    words = "one two three four five six".split()
    pairs = [
        gpt2.example(f"The {a} is", " blue", counterfactual=f"The {b} is", readout="logit")
        for a, b in itertools.permutations(words, 2)
    ]
    pairs = [
        pair if gpt2.score(pair) > gpt2.score(pair.swapped()) else pair.swapped() for pair in pairs
    ]
    for circuit, count, said in [
        (ma.Circuit.of(gpt2), 30, r"does what the model does.* 30 pairs\.$"),
        (ma.Circuit.of(gpt2, []), 8, "fails.* too few to be sure"),
    ]:
        found = ma.faithfulness(gpt2, circuit, pairs[:count])
        page = open_page(ma.viz.faithfulness(found))
        assert re.search(said, page.locator(".finding").text_content())
        assert "Counterfactual" in page.locator(".facts").text_content()


@pytest.mark.browser
def test_a_phone_scrolls_past_a_chart_and_is_told_of_hidden_columns(open_page):
    page = open_page(views()["curves"] + views()["lens"], 390)
    assert page.evaluate("document.querySelector('.js-plotly-plot').layout.dragmode") is False
    page.locator(".cells.wider").wait_for()


@pytest.mark.browser
def test_a_saved_graph_is_the_same_from_anywhere(open_page):
    page, pictures = open_page(views()["graph"], 390), []
    for offset in (0, 100_000):
        page.evaluate(f"scrollTo(0, {offset})")
        with page.expect_download() as download:
            page.evaluate("document.querySelector('.save').click()")
        pictures.append(re.sub(r"\.\d+", "", download.value.path().read_text(encoding="utf-8")))
    assert pictures[0] == pictures[1]


@pytest.mark.filterwarnings("ignore::mechattr.support.errors.MechattrWarning")
def test_a_report_on_few_rows_cautions_and_explains_its_columns(bert, tmp_path):
    texts = [f"a {word} film" for word in "one two three four five six hot cold".split()]
    run = ma.run(
        bert, texts, methods=[ma.AttnLRP(), ma.Random()], metrics=[ma.Deletion()], out=tmp_path
    )
    caption = run.report().sections[0].caption
    assert caption.finding.endswith("on 8 rows, which are too few to be sure.")
    assert all(f"“{column}”" in caption.reading for column in ("retained", "undefined"))
    assert "temperature" not in caption.facts["Settings"]


def test_a_gain_that_never_varies_has_no_interval():
    assert _interval(Gain(0.3, 0.3, 0.3)) == "+0.300 in every draw"
    assert _interval(Gain(0.3, 0.1, 0.5)) == "+0.300 [+0.100, +0.500]"
