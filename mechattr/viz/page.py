"""A view: sections that become one offline page, a picture, or a notebook's output."""

import functools
import sys
import tempfile
import webbrowser
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2
import plotly

from mechattr.core.results import in_notebook
from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike, check_writable, write_bytes, write_text
from mechattr.viz.caption import Caption
from mechattr.viz.sheet import ALARM, GREY, NEGATIVE, POSITIVE, WIDTH, Sheet, swatches

# A list of its own, since one of plotly's buttons uploads the chart.
_CONTROLS = {"displaylogo": False, "modeBarButtons": [["zoom2d", "pan2d", "resetScale2d"]]}
_HINTS = {
    "arcs.html": "Click or tap a part of the text for its value.",
    "cells.html": "Click or tap a cell for all that it holds.",
    "chart": "Point at the chart, or tap it, for its values.",
    "circuit.html": "Click or tap an edge for its score.",
    "citations.html": "Click or tap a claim to go to its passages.",
    "feature.html": "Click or tap a token for its value.",
    "graph.html": "Click or tap a line of the output to trace it.",
    "neurons.html": "Click or tap a neuron for its inputs, its outputs and what it promotes.",
    "text.html": "Click or tap a word for its score.",
}
_INSTALL = "Install it: pip install 'mechattr[images]'. Or open the page, and use its button."


@dataclass(frozen=True)
class Section:
    caption: Caption
    template: str = ""
    content: Mapping[str, Any] = field(default_factory=dict)
    """What the template is filled with. It is escaped there."""
    draw: Callable[[Sheet], None] | None = None
    figures: tuple[Any, ...] = ()
    """plotly's, above the content."""
    folded: str = ""
    """If it starts out closed, the line that stands for it. Pictures leave it out."""


@dataclass(frozen=True, repr=False)
class View:
    """What every function of `ma.viz` returns. Views join with `+`, from the top down."""

    sections: tuple[Section, ...]

    @classmethod
    def of(cls, *fields: Any, **named: Any) -> "View":
        return cls((Section(*fields, **named),))

    @classmethod
    def with_table(cls, caption: Caption, lines: Sequence[Sequence[str]], *figures: Any) -> "View":
        if not lines:
            return cls.of(caption, figures=figures)
        draw = functools.partial(Sheet.table, lines=lines)
        return cls.of(caption, "table.html", {"lines": lines}, draw, figures)

    def __add__(self, other: "View") -> "View":
        return View(self.sections + other.sections)

    def __repr__(self) -> str:
        return f"View({self.title!r})"

    @property
    def title(self) -> str:
        return self.sections[0].caption.title

    @property
    def figures(self) -> list[Any]:
        """The plotly figures, to restyle."""
        return [figure for section in self.sections for figure in section.figures]

    def to_html(self) -> str:
        return _page(list(without_repeats(self.sections)))

    def write_html(self, path: PathLike) -> None:
        write_text(path, self.to_html())

    def write_image(self, path: PathLike, *, caption: bool = False) -> None:
        """Save the drawing as .svg, .png or .pdf. `caption` adds the title, finding and help.

        A chart, a PNG or a PDF needs the extra `mechattr[images]`.
        """
        _write_picture(self.sections, path, caption)

    def show(self) -> None:
        """In the notebook if there is one, and otherwise in the browser."""
        if in_notebook():
            self._ipython_display_()
            return
        page = Path(tempfile.mkdtemp(prefix="mechattr-"), "view.html")
        self.write_html(page)
        if not webbrowser.open(page.as_uri()):
            print(f"No browser was found. The page is at {page}", file=sys.stderr)

    def _repr_html_(self) -> str:
        return render("frame.html", page=self.to_html())

    def _ipython_display_(self) -> None:
        """Charts go to the notebook's own plotly, so that it holds no copy of plotly.js."""
        if not in_notebook():
            print(repr(self))
            return
        from IPython.display import display

        waiting: list[Section] = []
        sections = list(without_repeats(self.sections))
        for section in sections:
            waiting.append(replace(section, figures=()))
            if section.figures or section is sections[-1]:
                html = render("frame.html", page=_page(waiting))
                display({"text/html": html, "text/plain": repr(self)}, raw=True)
                waiting = []
            for figure in section.figures:
                display(figure._repr_mimebundle_(config=_CONTROLS), raw=True)


def _page(sections: Sequence[Section]) -> str:
    has_charts = any(section.figures for section in sections)
    return render(
        "page.html",
        sections=sections,
        hints=_HINTS,
        plotly=plotly.offline.get_plotlyjs() if has_charts else "",
        chart=lambda one: one.to_html(full_html=False, include_plotlyjs=False, config=_CONTROLS),
    )


def without_repeats(sections: Sequence[Section]) -> Iterator[Section]:
    """A fact is said again only where it changes, and a warning only once."""
    known: dict[str, str] = {}
    warned: set[str] = set()
    for section in sections:
        caption = section.caption
        new = {name: text for name, text in caption.facts.items() if known.get(name) != text}
        warnings = [one for one in dict.fromkeys(caption.warnings) if one not in warned]
        if not section.folded:
            known |= new
            warned |= set(warnings)
        yield replace(section, caption=replace(caption, facts=new, warnings=warnings))


def render(template: str, **content: Any) -> str:
    return _templates().get_template(template).render(content)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("mechattr.viz"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(swatches=swatches, NEGATIVE=NEGATIVE, POSITIVE=POSITIVE, ALARM=ALARM)
    return templates


def _write_picture(sections: Sequence[Section], path: PathLike, caption: bool) -> None:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("svg", "png", "pdf"):
        raise MechattrError(f"Cannot tell the format of {path}. Name it .svg, .png or .pdf.")
    check_writable(path)
    sheet = Sheet(has_notes=caption)
    drawn = [
        one for one in sections if one.draw or one.figures or (caption and one.caption.finding)
    ]
    for section in without_repeats([one for one in drawn if not one.folded]):
        sheet.y += 16 * bool(sheet.y)
        if caption:
            _draw_caption(sheet, section.caption)
        for figure in section.figures:
            width = max(WIDTH, (figure.layout.meta or {}).get("least_width", 0))
            width, height = figure.layout.width or width, figure.layout.height or 450
            sheet.embed(_chart_as_svg(figure, width, height, caption), width, height)
        if section.draw:
            section.draw(sheet)
    svg = sheet.svg()
    write_bytes(path, svg.encode() if kind == "svg" else _converted(svg, kind))


def _draw_caption(sheet: Sheet, caption: Caption) -> None:
    sheet.paragraph(caption.title, 17, bold=True)
    sheet.paragraph(caption.finding, 13)
    facts = (f"{name}: {text}." for name, text in caption.facts.items())
    sheet.paragraph(" ".join(facts), 11, GREY)
    for warning in caption.warnings:
        sheet.paragraph(f"Warning. {warning}", 12, ALARM, bold=True)
    sheet.note(caption.reading)


def _converted(svg: str, kind: str) -> bytes:
    try:
        import vl_convert
    except ImportError:
        raise MechattrError(f"PNG and PDF need a converter. {_INSTALL}") from None
    return vl_convert.svg_to_png(svg, scale=2) if kind == "png" else vl_convert.svg_to_pdf(svg)


def _chart_as_svg(figure: Any, width: int, height: int, has_title: bool) -> bytes:
    try:
        from mechattr.viz.plots import chart_as_svg
    except ImportError:
        raise MechattrError(f"A picture of a chart needs matplotlib. {_INSTALL}") from None
    return chart_as_svg(figure, width, height, has_title)
