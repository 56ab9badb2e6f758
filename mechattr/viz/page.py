"""One offline page."""

import html
import sys
import tempfile
import webbrowser
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import plotly.offline

from mechattr.support.files import PathLike, write_text

# From the palette of Okabe and Ito, which stays distinct under colour blindness.
NEGATIVE, POSITIVE = (0, 114, 178), (230, 120, 0)


@dataclass(frozen=True, repr=False)
class View:
    """Pieces of HTML and plotly figures, top to bottom."""

    title: str
    parts: tuple[Any, ...]

    def __add__(self, other: "View") -> "View":
        return View(self.title, self.parts + other.parts)

    def __repr__(self) -> str:
        return f"View({self.title!r})"

    @property
    def figures(self) -> list[Any]:
        """The plotly figures, to restyle or export."""
        return [part for part in self.parts if not isinstance(part, str)]

    def to_html(self) -> str:
        library = f"<script>{plotly.offline.get_plotlyjs()}</script>" if self.figures else ""
        body = "".join(
            part
            if isinstance(part, str)
            else part.to_html(
                full_html=False, include_plotlyjs=False, config={"displaylogo": False}
            )
            for part in self.parts
        )
        negative, positive = (" ".join(map(str, rgb)) for rgb in (NEGATIVE, POSITIVE))
        return (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            f'<link rel="icon" href="data:,"><title>{html.escape(self.title)}</title>'
            f"<style>:root {{ --negative: {negative}; --positive: {positive} }}"
            f"{_asset('page.css')}</style>"
            f"{library}</head><body>{body}"
            f"<script>{_asset('page.js')}{_asset('graph.js')}{_asset('arcs.js')}</script>"
            "</body></html>"
        )

    def write_html(self, path: PathLike) -> None:
        write_text(path, self.to_html())

    def show(self) -> None:
        """In the notebook if there is one, and otherwise in the browser."""
        ipython = sys.modules.get("IPython")
        if ipython and hasattr(ipython.get_ipython(), "kernel"):
            from IPython.display import display

            display(self)
            return
        page = Path(tempfile.mkdtemp(prefix="mechattr-"), "view.html")
        self.write_html(page)
        if not webbrowser.open(page.as_uri()):
            print(f"No browser was found. The page is at {page}", file=sys.stderr)

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and scripts apart from the notebook's.
        fit = "this.style.height = this.contentDocument.documentElement.offsetHeight + 20 + 'px'"
        return (
            f'<iframe style="width: 100%; height: 420px; border: 0" onload="{fit}" '
            f'srcdoc="{html.escape(self.to_html())}"></iframe>'
        )


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")
