"""Grids of words: a lens by layer and position, and readings by source and target layer."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

from mechattr.lenses.lens import Lens
from mechattr.lenses.readings import Readings
from mechattr.support.errors import MechattrError
from mechattr.viz.page import View
from mechattr.viz.plots import lines_figure
from mechattr.viz.readable import one_line

if TYPE_CHECKING:
    from mechattr.bias.layers import LayerChoice

_Cell = tuple[str, str, float]
"""What is shown, what pointing at it shows, and its colour's strength from 0 to 1."""


def lens(lens: Lens) -> View:
    """Each layer's likeliest next token at each position. Pointing at one shows its rivals."""
    _require(lens, Lens)

    def cell(words: list[str], shares: list[float]) -> _Cell:
        listed = (
            f"{one_line(word)} {share:.3f}" for word, share in zip(words, shares, strict=True)
        )
        return one_line(words[0], 16), "\n".join(listed), shares[0]

    rows = [
        list(map(cell, *row)) for row in zip(lens.words, lens.probabilities.tolist(), strict=True)
    ]
    tokens = [one_line(lens.example.labels[position], 16) for position in lens.positions]
    note = 'Probability of the token shown: <span class="legend rising">0<i></i>1</span>'
    return _grid(lens.name, note, ["layer", *tokens], lens.layers, rows, "tokens")


def readings(readings: Readings, *, answer: str | None = None) -> View:
    """Source layers by target layers. Readings that hold `answer` are coloured."""
    _require(readings, Readings)
    layers, ends = (sorted(set(axis)) for axis in zip(*readings.cells, strict=True))
    hits = {} if answer is None else readings.hits(answer)
    cells = {
        pair: (one_line(cell.text, 200), cell.text, 0.6 * hits.get(pair, 0))
        for pair, cell in readings.cells.items()
    }
    header = ["from layer", *(f"into {end}" for end in ends)]
    if len(cells) == len(layers):
        header = ["layer → into", "reading"]
        names, rows = [f"{a} → {b}" for a, b in cells], [[cell] for cell in cells.values()]
    else:
        names, rows = list(map(str, layers)), [[cells[a, b] for b in ends] for a in layers]
    note = f"Unpatched: <b>{escape(one_line(readings.unpatched, 200))}</b>"
    note += "" if answer is None else f"<br>Orange readings hold <b>{escape(answer)}</b>."
    return _grid(readings.title, note, header, names, rows, "phrases")


def layer_choice(choice: "LayerChoice") -> View:
    """LD, GSA and their combined score by layer, with the chosen layer marked."""
    from mechattr.bias.layers import LayerChoice  # It brings scikit-learn, which is slow to import.

    _require(choice, LayerChoice)
    curves = {"LD": choice.ld, "GSA": choice.gsa, "score": choice.score}
    figures = [
        lines_figure("", {name: list(enumerate(curve.tolist()))}, "layer", name)
        .add_vline(choice.layer, line_dash="dash", annotation_text=f"chosen: {choice.layer}")
        .update_layout(height=230, showlegend=False, margin={"t": 20, "b": 50})
        for name, curve in curves.items()
    ]
    return View("Choice of layer", ("<h2>Choice of layer</h2>", *figures))


def _require(thing: object, kind: type) -> None:
    if not isinstance(thing, kind):
        raise MechattrError(f"This view draws a {kind.__name__}, not a {type(thing).__name__}.")


def _grid(
    title: str,
    note: str,
    header: Sequence[str],
    names: Sequence[Any],
    rows: Sequence[Sequence[_Cell]],
    kind: str,
) -> View:
    def cell(shown: str, full: str, strength: float) -> str:
        colour = f"background: rgb(var(--positive) / {0.75 * strength:.2f})"
        return f'<td dir="auto" title="{escape(full)}" style="{colour}">{escape(shown)}</td>'

    head = "".join(f"<th>{escape(name)}</th>" for name in header)
    body = "".join(
        f"<tr><th>{name}</th>{''.join(cell(*one) for one in row)}</tr>"
        for name, row in zip(names, rows, strict=True)
    )
    page = (
        f'<h2>{escape(title)}</h2><div class="note">{note}</div>'
        f'<div class="cells {kind}"><table><tr>{head}</tr>{body}</table></div>'
    )
    return View(one_line(title, 80), (page,))
