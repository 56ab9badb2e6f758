"""A view: one offline page, a picture, or a notebook's output."""

import functools
import sys
import tempfile
import webbrowser
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import plotly.offline

from mechattr.support.display import in_notebook
from mechattr.support.files import PathLike, write_text
from mechattr.viz import pictures
from mechattr.viz.caption import Caption
from mechattr.viz.section import Section, render, without_repeats
from mechattr.viz.sheet import Sheet

# A list of its own, since one of plotly's buttons uploads the chart.
_CONTROLS = {"displaylogo": False, "modeBarButtons": [["zoom2d", "pan2d", "resetScale2d"]]}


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

    def write_image(self, path: PathLike, *, caption: bool = True) -> None:
        """Save it as .svg, .png or .pdf. Without the `caption`, there is only the drawing.

        A chart, a PNG or a PDF needs the extra `mechattr[images]`. A chart also needs Chrome.
        """
        pictures.write(self.sections, path, caption)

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
        plotly=plotly.offline.get_plotlyjs() if has_charts else "",
        chart=lambda one: one.to_html(full_html=False, include_plotlyjs=False, config=_CONTROLS),
    )
