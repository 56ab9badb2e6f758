"""Vector drawing with no browser. A sheet is filled from the top down.

The colours are from the palette of Okabe and Ito, which stays distinct under colour blindness.
"""

import itertools
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import regex

WIDTH, MARGIN = 760, 12
_WIDEST_CELL, _WIDEST_HEADING = 230, 140
FONTS = "Helvetica, Arial, Liberation Sans, sans-serif"
"""The first three have the same widths, in thousandths of the size."""
_WIDTHS = {
    191: "'",
    222: "ijl‘’",
    260: "|",
    278: " !,./:;I[\\]ft·",
    333: "()-`r{}“”",
    355: '"',
    389: "*",
    500: "Jcksvxyz^",
    556: "#$0123456789?L_abdeghnopqu–",
    584: "+<=>~×−",
    611: "FTZ",
    667: "&ABEKPSVXY",
    722: "CDHNRUw",
    778: "GOQ",
    833: "Mm",
    889: "%",
    944: "W",
    1000: "@…→—",
}
_EMS = {character: width / 1000 for width, some in _WIDTHS.items() for character in some}
_NOT_IN_XML = regex.compile(r"[\p{Cc}\p{Cs}\ufffe\uffff]")


NEGATIVE, POSITIVE = (0, 114, 178), (230, 120, 0)
LINES = ("#E67800", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#D55E00", "#999999")
INK, GREY, RULE, ALARM = "#1c1c1c", "#555555", "#dddddd", "#8a1c00"


class Piece(NamedTuple):
    text: str
    fill: str | None = None
    ink: str = INK
    underlined: bool = False


class Box(NamedTuple):
    x: float
    y: float
    width: float
    height: float


def in_xml(text: str) -> str:
    return _NOT_IN_XML.sub("�", text)


def width_of(text: str, size: float, bold: bool = False) -> float:
    """Its width in Helvetica, and a guess for other scripts."""

    def ems(character: str) -> float:
        if unicodedata.combining(character):
            return 0
        is_wide = unicodedata.east_asian_width(character) in "WF"
        return 1 if is_wide else _EMS.get(character, 0.62)

    return size * sum(map(ems, unicodedata.normalize("NFD", text))) * (1.08 if bold else 1)


def wrapped(text: str, size: float, room: float, bold: bool = False) -> list[str]:
    lines = [""]
    for word in _breakable(text, size, room):
        if word == "\n":
            lines.append("")
        elif width_of((lines[-1] + word).rstrip(), size, bold) > room and lines[-1]:
            lines.append(word.lstrip(" "))
        else:
            lines[-1] += word
    return lines


def _breakable(text: str, size: float, room: float) -> Iterator[str]:
    """Words with the spaces before them, and line breaks. A word past the room is cut up."""
    for word in regex.findall(r"\n|[^\S\n]*\S+|[^\S\n]+", text):
        yield from [word] if width_of(word, size, bold=True) < room else regex.findall(r"\X", word)


class Sheet:
    def __init__(self, has_notes: bool = False) -> None:
        self.has_notes = has_notes
        self.width, self.y = 0.0, 0.0
        """How far it is filled. The picture is cropped to that."""
        self.root = ElementTree.Element("svg", {"font-family": FONTS})

    def add(self, tag: str, **attributes: object) -> ElementTree.Element:
        """`stroke_width=2` stands for `stroke-width="2"`."""
        spelled = {
            name.replace("_", "-"): f"{value:.5g}" if isinstance(value, float) else str(value)
            for name, value in attributes.items()
        }
        return ElementTree.SubElement(self.root, tag, spelled)

    def box(self, box: Box, fill: str, **more: object) -> None:
        self.add("rect", **box._asdict(), fill=fill, **more)
        self.width = max(self.width, box.x + box.width)

    def text(
        self,
        x: float,
        middle: float,
        text: str,
        size: float,
        ink: str = INK,
        bold: bool = False,
        centred: bool = False,
    ) -> None:
        """One line that begins at `x`, or is `centred` there."""
        x += width_of(text[: len(text) - len(text.lstrip())], size)
        if shown := " ".join(text.split()):
            shown = in_xml(shown)
            look = {"font_size": size, "fill": ink} | ({"font_weight": "bold"} if bold else {})
            look |= {"text_anchor": "middle"} if centred else {}
            self.add("text", x=x, y=middle + 0.35 * size, **look).text = shown
            self.width = max(self.width, x + width_of(shown, size, bold) / (1 + centred))

    def key(
        self, lines: Sequence[tuple[str, str, str]], grounds: Mapping[str, str] | None = None
    ) -> None:
        """A legend of lines, each a name, a colour and its dashes, and then of named grounds."""
        x = 0.0
        for name, colour, dashes in [*lines, *((*one, "") for one in (grounds or {}).items())]:
            if x and x + 28 + width_of(name, 11) > WIDTH:
                x, self.y = 0, self.y + 18
            if dashes:
                look = {"stroke": colour, "stroke_width": 3, "stroke_dasharray": dashes}
                self.add("line", x1=x, x2=x + 22, y1=self.y + 9, y2=self.y + 9, **look)
            else:
                self.box(Box(x, self.y + 3, 22, 12), colour, stroke="#444444", rx=3)
            self.text(x + 28, self.y + 9, name, 11)
            x += 44 + 1.15 * width_of(name, 11)  # A font without Helvetica's widths is wider.
        self.y += 18

    def paragraph(self, text: str, size: float = 12, ink: str = INK, bold: bool = False) -> None:
        for line in wrapped(text, size, WIDTH, bold) if text else ():
            self.text(0, self.y + 0.7 * size, line, size, ink, bold)
            self.y += 1.4 * size
        self.y += 4 * bool(text)

    def note(self, text: str) -> None:
        """Help, which a bare figure leaves out."""
        if self.has_notes:
            self.paragraph(text, 11, GREY)

    def flow(
        self, pieces: Iterable[Piece], left: float = 0, leading: float = 26, gap: float = 0
    ) -> list[Box]:
        """Running text on coloured grounds. It gives the place where each piece begins."""
        size, x, boxes = 15, left, []
        for piece in pieces:
            own: list[Box] = []
            for word in _breakable(piece.text.replace("\t", " "), size, WIDTH - left):
                shown = "↵" if word == "\n" else word
                width = width_of(shown, size)
                if x + width > WIDTH:
                    x, self.y = left, self.y + leading
                own.append(box := Box(x, self.y + leading - 23, width, 21))
                if piece.fill:
                    self.box(box, piece.fill)
                if piece.underlined:
                    self.box(Box(x, box.y + 20, width, 2), INK)
                self.text(x, box.y + 10.5, shown, size, piece.ink)
                x = WIDTH if word == "\n" else x + width
            boxes.append(own[0] if own else Box(x, self.y, 0, 0))
            x += gap
        self.y += leading + 4
        return boxes

    def scale(self, name: str, low: str, high: str, signed: bool = True) -> None:
        """A heading, and then a legend."""
        steps, middle = swatches(signed), self.y + 9
        legend = width_of(low + high, 11) + 10 + 10 * len(steps)
        left = min(WIDTH - legend, width_of(name, 13, bold=True) + 20)
        start = left + width_of(low, 11) + 5
        self.text(left, middle, low, 11, GREY)
        for index, fill in enumerate(steps):
            self.box(Box(start + 10 * index, middle - 5, 10, 10), fill)
        self.text(start + 10 * len(steps) + 5, middle, high, 11, GREY)
        for line in wrapped(name, 13, left - 10, bold=True):
            self.text(0, self.y + 9, line, 13, bold=True)
            self.y += 18

    def table(
        self, lines: Sequence[Sequence[str]], fills: Sequence[Sequence[str | None]] = ()
    ) -> None:
        """The first line and the first column are headings. The sheet widens to hold it."""
        cells = [
            [wrapped(text, 12, _WIDEST_CELL if row else _WIDEST_HEADING) for text in line]
            for row, line in enumerate(lines)
        ]
        widths = [
            14 + max(width_of(part, 12, bold=True) for cell in column for part in cell)
            for column in zip(*cells, strict=True)
        ]
        *lefts, right = itertools.accumulate(widths, initial=0.0)
        for row, line in enumerate(cells):
            height = 6 + 16 * max(map(len, line))
            for column, (cell, x) in enumerate(zip(line, lefts, strict=True)):
                if fills and (fill := fills[row][column]):
                    self.box(Box(x, self.y, widths[column], height), fill)
                for index, part in enumerate(cell):
                    self.text(x + 4, self.y + 11 + 16 * index, part, 12, bold=not (row and column))
            self.y += height
            self.box(Box(0, self.y - 1, right, 1), RULE)
        self.y += 8

    def embed(self, svg: bytes, width: float, height: float) -> None:
        inner = ElementTree.fromstring(svg)
        for element in inner.iter():
            element.tag = element.tag.rpartition("}")[2]  # The root names the namespace, once.
            element.attrib = {name.rpartition("}")[2]: text for name, text in element.items()}
        inner.attrib |= {"width": str(width), "height": str(height)}
        self.add("g", transform=f"translate(0 {self.y:.0f})").append(inner)
        self.width, self.y = max(self.width, width), self.y + height

    @property
    def size(self) -> tuple[int, int]:
        return round(self.width) + 2 * MARGIN, round(self.y) + 2 * MARGIN

    def svg(self) -> str:
        width, height = self.size
        whole = ElementTree.Element("svg", self.root.attrib, xmlns="http://www.w3.org/2000/svg")
        size = {"width": str(width), "height": str(height)}
        whole.attrib |= size | {"viewBox": f"{-MARGIN} {-MARGIN} {width} {height}"}
        ElementTree.SubElement(whole, "rect", size, x=str(-MARGIN), y=str(-MARGIN), fill="white")
        whole.extend(self.root)
        return ElementTree.tostring(whole, encoding="unicode")


def tint(score: float, limit: float, most: float = 0.75) -> str:
    """White at 0. At the `limit` it is still light enough to read black on."""
    strength = most * min(1, abs(score) / limit) if limit else 0
    hue = NEGATIVE if score < 0 else POSITIVE
    return "#" + "".join(f"{round(255 + (channel - 255) * strength):02x}" for channel in hue)


def swatches(signed: bool = True) -> list[str]:
    """A legend's steps."""
    return [tint(step, 5) for step in range(-5 if signed else 0, 6)]
