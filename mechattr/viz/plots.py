"""A plotly chart as SVG, drawn again by matplotlib, since plotly's own exporter needs Chrome."""

import html
import io
import re
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from plotly.colors import unlabel_rgb

from mechattr.support.errors import MechattrError
from mechattr.viz.sheet import FONTS, GREY, RULE, in_xml

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mechattr",
    "text.parse_math": False,
    "font.sans-serif": [*FONTS.split(", ")[:-1], "DejaVu Sans"],
    "font.size": 11,
    "axes.titlesize": 12,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MARKERS = "osD+x^v<>"


def chart_as_svg(chart: Any, width: int, height: int, has_title: bool) -> bytes:
    """Panels keep their own titles, which tell them apart."""
    layout, file = chart.layout, io.BytesIO()
    names = sorted({(one.xaxis or "x")[1:] for one in chart.data}, key=lambda n: int(n or 1))
    across = len({(layout[f"xaxis{name}"].domain or [0])[0] for name in names})
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # Text stays text, in the reader's own fonts.
        figure = Figure((width / 72, height / 72), layout="constrained")
        panels = {
            name: figure.add_subplot(-(-len(names) // across), across, number)
            for number, name in enumerate(names, 1)
        }
        cells = [_draw(panels[(one.xaxis or "x")[1:]], one, layout) for one in chart.data]
        for name, panel in panels.items():
            _label(panel, "x", layout[f"xaxis{name}"])
            _label(panel, "y", layout[f"yaxis{name}"])
        _annotate(list(panels.values()), layout)
        if scale := next(filter(None, cells), None):
            bar: Any = figure.colorbar(scale, ax=list(panels.values()), aspect=25, pad=0.02)
            owner = layout.coloraxis if chart.data[0].coloraxis else chart.data[0]
            bar.set_label(_text(owner.colorbar.title.text))
            bar.solids.set(rasterized=False, edgecolor="face")
        _legend(figure, layout)
        if has_title and layout.title.text:
            figure.suptitle(_text(layout.title.text))
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(file, format="svg", metadata=unsigned)
    return file.getvalue()


def _text(marked: Any) -> str:
    lines = re.sub("</?sub>", "", str(marked or "")).split("<br>")
    return "\n".join(in_xml(html.unescape(line)) for line in lines)


def _colour(css: str | None) -> Any:
    return [part / 255 for part in unlabel_rgb(css)] if css and css.startswith("rgb") else css


def _draw(panel: Any, trace: Any, layout: Any) -> Any:
    """It gives a heat map's cells, for their scale."""
    if trace.type == "heatmap":
        shared = layout.coloraxis
        low, high, steps = (trace.zmin, trace.zmax, trace.colorscale)
        if trace.coloraxis:
            low, high, steps = shared.cmin, shared.cmax, shared.colorscale
        scale = LinearSegmentedColormap.from_list("", [(at, _colour(css)) for at, css in steps], 64)
        edges = (np.arange(size + 1) - 0.5 for size in np.shape(trace.z)[::-1])
        panel.set_facecolor(_colour(layout.plot_bgcolor) or "white")
        look = {"cmap": scale, "vmin": low, "vmax": high, "edgecolors": "face", "linewidth": 0.2}
        return panel.pcolor(*edges, np.ma.masked_invalid(trace.z), **look)
    if trace.type != "scatter":
        raise MechattrError(f"A {trace.type} trace cannot be drawn. Use plotly's own write_image.")
    line, marker, bars = trace.line, trace.marker, trace.error_y
    panel.errorbar(
        trace.x,
        trace.y,
        None if bars.array is None else np.clip([bars.arrayminus, bars.array], 0, None),
        color=_colour(line.color or marker.color),
        linewidth=line.width or 1.6,
        linestyle="none" if trace.mode == "markers" else "--" if line.dash == "dash" else "-",
        marker=_MARKERS[(marker.symbol or 0) % len(_MARKERS)],
        markevery=2 if line.shape == "spline" else None,
        label=_text(trace.name).replace("\n", "") if trace.showlegend is not False else None,
    )
    if not panel.collections or trace.error_y.array is not None:
        panel.grid(color=RULE, linewidth=0.6)
    return None


def _label(panel: Any, which: str, given: Any) -> None:
    axis = getattr(panel, f"{which}axis")
    panel.set(**{f"{which}label": _text(given.title.text)})
    if given.type == "log":
        panel.set(**{f"{which}scale": "log"})
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:,.6g}"))
        axis.set_minor_locator(ticker.NullLocator())
    elif given.ticktext is not None:
        names = [_text(one) for one in given.ticktext]
        is_slanted = which == "x" and max(map(len, names), default=0) > 2
        slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
        axis.set_ticks(given.tickvals, names, **slant)
    elif given.dtick:
        axis.set_major_locator(ticker.MultipleLocator(given.dtick))
    if given.range:
        panel.set(**{f"{which}lim": given.range})
    elif given.autorange == "reversed":
        axis.set_inverted(True)
    elif given.rangemode == "tozero":
        panel.set(**{f"{which}lim": (min(0, axis.get_view_interval()[0]), None)})


def _annotate(panels: list[Any], layout: Any) -> None:
    titles = (one.text for one in layout.annotations if one.xref == "paper")
    for panel, title in zip(panels, titles, strict=False):
        panel.set_title(_text(title))
    for shape in layout.shapes:
        look = {"color": GREY, "linewidth": 1, "linestyle": "--"}
        if "domain" in (shape.xref or ""):
            panels[0].axhline(shape.y0, **look)
        else:
            panels[0].axvline(shape.x0, **look)


def _legend(figure: Any, layout: Any) -> None:
    named = {
        name: handle
        for panel in figure.axes
        for handle, name in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if named and layout.showlegend is not False:
        columns = max(1, 90 // (6 + max(map(len, named))))
        figure.legend(named.values(), named, loc="outside lower left", ncols=columns, frameon=False)
