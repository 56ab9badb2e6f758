"""A view as an image file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mechattr.support.errors import MechattrError
from mechattr.support.files import PathLike, check_writable, write_bytes
from mechattr.viz.caption import Caption
from mechattr.viz.colours import ALARM, GREY
from mechattr.viz.section import Section, without_repeats
from mechattr.viz.sheet import WIDTH, Sheet

_INSTALL = "Install it: pip install 'mechattr[images]'. Or open the page, and use its button."


def write(sections: Sequence[Section], path: PathLike, caption: bool) -> None:
    kind = Path(path).suffix.lower().removeprefix(".")
    if kind not in ("svg", "png", "pdf"):
        raise MechattrError(f"Cannot tell the format of {path}. Name it .svg, .png or .pdf.")
    check_writable(path)
    sheet = Sheet()
    has_content = (one for one in sections if one.draw or one.figures or one.caption.finding)
    for section in without_repeats([one for one in has_content if not one.folded]):
        sheet.y += 16 * bool(sheet.y)
        if caption:
            _caption(sheet, section.caption)
        for figure in section.figures:
            width = max(WIDTH, (figure.layout.meta or {}).get("least_width", 0))
            width, height = figure.layout.width or width, figure.layout.height or 450
            sheet.embed(_chart_as_svg(figure, width, height), width, height)
        if section.draw:
            section.draw(sheet)
    svg = sheet.svg()
    write_bytes(path, svg.encode() if kind == "svg" else _converted(svg, kind))


def _caption(sheet: Sheet, caption: Caption) -> None:
    sheet.paragraph(caption.title, 17, bold=True)
    facts = (f"{name}: {text}." for name, text in caption.facts.items())
    sheet.paragraph(" ".join(facts), 11, GREY)
    for warning in caption.warnings:
        sheet.paragraph(f"Warning. {warning}", 12, ALARM, bold=True)
    sheet.paragraph(caption.finding, 13)
    sheet.paragraph(caption.reading, 11, GREY)


def _converted(svg: str, kind: str) -> bytes:
    try:
        import vl_convert
    except ImportError:
        raise MechattrError(f"PNG and PDF need a converter. {_INSTALL}") from None
    return vl_convert.svg_to_png(svg, scale=2) if kind == "png" else vl_convert.svg_to_pdf(svg)


def _chart_as_svg(figure: Any, width: int, height: int) -> bytes:
    try:
        import kaleido
    except ImportError:
        raise MechattrError(f"Charts need plotly's exporter. {_INSTALL}") from None
    options = {"format": "svg", "width": width, "height": height}
    try:
        # MathJax would come from the network, and would read "$5 or $6" as a formula.
        return kaleido.calc_fig_sync(figure.to_dict(), opts=options, kopts={"mathjax": False})
    except kaleido.errors.ChromeNotFoundError as error:
        raise MechattrError(
            "plotly's exporter needs Chrome or Chromium. Install one, or run plotly_get_chrome."
        ) from error
