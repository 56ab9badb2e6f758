"""Views of what states and features say: a lens, readings, and one neuron or feature."""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from mechattr.core.site import NEURONS, Site
from mechattr.core.units import characters, text_of
from mechattr.features.profile import Hit, Profile
from mechattr.lenses.lens import Lens
from mechattr.lenses.patchscope import Readings
from mechattr.viz.caption import Caption, facts, listed, one_line, quoted, require
from mechattr.viz.charts import lines_figure
from mechattr.viz.page import View
from mechattr.viz.sheet import GREY, Piece, Sheet, tint

if TYPE_CHECKING:
    from mechattr.bias.layers import LayerChoice

_FEW_TOKENS = 1000
_BEFORE, _AFTER = 24, 8
"""Tokens shown on each side of the peak."""
_Valued = list[tuple[Piece, str]]
"""A text's pieces, each with its value unless it is not counted."""


class _Cell(NamedTuple):
    shown: str
    full: str
    """What pointing at it shows."""
    fill: str | None


def lens(lens: Lens) -> View:
    """Each layer's likeliest next token at each position. Pointing at one shows its rivals."""
    require(lens, Lens)

    def cell(words: list[str], shares: list[float]) -> _Cell:
        pairs = zip(words, shares, strict=True)
        rivals = "\n".join(f"{one_line(word)} {share:.3f}" for word, share in pairs)
        return _Cell(one_line(words[0], 16), rivals, tint(shares[0], 1))

    rows = [
        list(map(cell, *row)) for row in zip(lens.words, lens.probabilities.tolist(), strict=True)
    ]
    tokens = [one_line(lens.example.labels[position], 16) for position in lens.positions]
    tops = [row[-1][0] for row in lens.words]
    settled = max((row + 1 for row, top in enumerate(tops) if top != tops[-1]), default=0)
    caption = Caption(
        "What would the model say next, if it stopped at each layer?",
        facts(lens.subject) | {"Method": lens.name},
        "A column is a token of the input, and a row is a layer. Each cell has the likeliest next "
        "token when the state there is read as if it were the last.",
        f"After {quoted(tokens[-1])}, layer {lens.layers[-1]} says {quoted(tops[-1])}, with "
        f"probability {lens.probabilities[-1, -1, 0]:.2f}, and that leads from layer "
        f"{lens.layers[settled]} on.",
    )
    scale = "Probability of the token shown"
    return _grid(caption, ["layer", *tokens], lens.layers, rows, "tokens", scale)


def readings(readings: Readings, *, answer: str | None = None) -> View:
    """Source layers by target layers. Readings that hold `answer` are coloured.

    If they were read with `answers`, the probabilities of those are shown too.
    """
    require(readings, Readings)
    layers, ends = (sorted(set(axis)) for axis in zip(*readings.cells, strict=True))
    hits = {} if answer is None else readings.hits(answer)
    cells = {
        pair: _Cell(one_line(cell.text, 200), cell.text, tint(0.6, 1) if hits.get(pair) else None)
        for pair, cell in readings.cells.items()
    }
    header = ["from layer", *(f"into {end}" for end in ends)]
    if len(cells) == len(layers):
        header = ["layer → into", "reading"]
        names, rows = [f"{a} → {b}" for a, b in cells], [[cell] for cell in cells.values()]
    else:
        names, rows = list(map(str, layers)), [[cells[a, b] for b in ends] for a in layers]
    caption = Caption(
        f"What does this hidden state hold? {readings.title}",
        facts(readings.subject) | {"With no patch": quoted(readings.unpatched, 200)},
        "The state is taken from one layer and put into the other prompt at a layer of its own. "
        "Each cell is what the model then writes. One that is the same as with no patch says "
        "nothing about the state." + (f" Orange ones hold {quoted(answer or '')}." if hits else ""),
        _about_readings(readings, answer),
    )
    view = _grid(caption, header, names, rows, "phrases")
    return _answers(readings) + view if next(iter(readings)).log_probs else view


def _answers(readings: Readings) -> View:
    """Every answer by layer; for a grid of layers, the first answer."""
    listed = list(readings)
    unpatched = listed[0].unpatched_answers
    answers, first = list(unpatched), next(iter(unpatched))
    layers, ends = (sorted(set(axis)) for axis in zip(*readings.cells, strict=True))

    def cell(shares: dict[str, float], answer: str) -> _Cell:
        every = "\n".join(f"{one_line(name.strip())} {p:.3f}" for name, p in shares.items())
        return _Cell(f"{shares[answer]:.2f}", every, tint(shares[answer], 1))

    if len(listed) == len(layers):
        header = ["layer → into", *(one_line(answer.strip(), 40) for answer in answers)]
        names = ["no patch", *(f"{one.layer} → {one.into_layer}" for one in listed)]
        each = [unpatched, *(one.answers for one in listed)]
        rows = [[cell(shares, answer) for answer in answers] for shares in each]
        shown = "each answer"
    else:
        header, names = ["from layer", *(f"into {end}" for end in ends)], list(map(str, layers))
        rows = [[cell(readings[a, b].answers, first) for b in ends] for a in layers]
        shown = quoted(first.strip())
    caption = Caption(
        f"Which answer does this hidden state favour? {readings.title}",
        facts(readings.subject) | {"Answers": ", ".join(quoted(a.strip()) for a in answers)},
        "The state is taken from one layer and put into the other prompt at a layer of its own. "
        f"Each cell is the probability of {shown}, given that one of the answers is said.",
        _about_answer(readings, first),
    )
    return _grid(caption, header, names, rows, "tokens", "Probability among the answers")


def _about_answer(readings: Readings, answer: str) -> str:
    listed, name = list(readings), quoted(answer.strip())
    best = max(listed, key=lambda one: one.answers[answer])
    unpatched = f"with no patch it has {best.unpatched_answers[answer]:.2f}."
    if len(listed) == 1:
        return f"{name} has a probability of {best.answers[answer]:.2f}; {unpatched}"
    leads = sum(one.answers[answer] == max(one.answers.values()) for one in listed)
    return (
        f"{name} leads in {leads} of the {len(listed)} readings, and is likeliest from layer "
        f"{best.layer} into {best.into_layer}, at {best.answers[answer]:.2f}; {unpatched}"
    )


def _about_readings(readings: Readings, answer: str | None) -> str:
    texts = [one.text for one in readings]
    if answer is not None:
        hits = sum(readings.hits(answer).values())
        return f"{hits} of the {len(texts)} readings hold {quoted(answer)}."
    if len(texts) == 1:
        return f"The reading is {quoted(texts[0], 200)}."
    changed = collections.Counter(text for text in texts if text != readings.unpatched)
    finding = f"The patch changes {changed.total()} of the {len(texts)} readings"
    for text, count in changed.most_common(1):
        if count > 1:
            finding += f", most often to {quoted(text, 80)} ({count} times)"
    return f"{finding}."


def layer_choice(choice: "LayerChoice") -> View:
    """LD, GSA and their combined score by layer, with the chosen layer marked."""
    from mechattr.bias.layers import LayerChoice  # It brings scikit-learn, which is slow to import.

    require(choice, LayerChoice)
    curves = {"LD": choice.ld, "GSA": choice.gsa, "score": choice.score}
    figures = tuple(
        lines_figure("", {name: list(enumerate(curve.tolist()))}, "layer", name)
        .add_vline(choice.layer, line_dash="dash", annotation_text=f"chosen: {choice.layer}")
        .update_xaxes(dtick=1 + len(curve) // 12)
        .update_layout(height=230, showlegend=False, margin={"t": 20, "b": 50})
        for name, curve in curves.items()
    )
    caption = Caption(
        "Which layer's state is the best to read?",
        facts(choice.subject),
        "LD (logit difference) is how far the state favours the attribute in its context over the "
        "usual one. GSA (gradient similarity alignment) is how well what the context changed in "
        "the state would move the reading that way. The score mixes the two; higher is better.",
        f"Layer {choice.layer} has the highest score"
        + (f", patched into layer {choice.into_layer}." if choice.into_layers else "."),
    )
    return View.of(caption, figures=figures)


def _grid(
    caption: Caption,
    header: Sequence[str],
    names: Sequence[Any],
    rows: Sequence[Sequence[_Cell]],
    kind: str,
    scale: str = "",
) -> View:
    named = list(zip(map(str, names), rows, strict=True))
    content = {"header": header, "rows": named, "kind": kind, "scale": scale}
    return View.of(caption, "cells.html", content, functools.partial(_draw, header, named, scale))


def _draw(
    header: Sequence[str], rows: Sequence[tuple[str, Sequence[_Cell]]], scale: str, sheet: Sheet
) -> None:
    if scale:
        sheet.scale(scale, "0", "1", signed=False)
    lines = [[name, *(cell.shown for cell in row)] for name, row in rows]
    fills = [[None, *(cell.fill for cell in row)] for _, row in rows]
    sheet.table([header, *lines], [[None] * len(header), *fills])


def feature(profile: Profile) -> View:
    """From `ma.profile`: its strongest texts, coloured by its value, and what it promotes."""
    require(profile, Profile, "Give what ma.profile gives.")
    site, hits = profile.site, (*profile.strongest, *profile.weakest)
    # A direction's 0 means nothing, as the stream has a large mean of its own.
    middle = profile.mean if site.basis and site.basis.role == "direction" else 0.0
    limit = max((abs(hit.value - middle) for hit in hits), default=0.0) or 1.0
    plain = site.plain()
    where = f"{plain.kind}{''.join(f', layer {layer}' for layer in plain.layers or ())}"
    about, white = f"above 0 at {profile.share_active:.2%} of them", "White is 0."
    if middle:
        about = f"with a mean of {middle:.3g}"
        white = f"White is its mean, {middle:.3g}: orange is above that, and blue below."
    caption = Caption(
        f"What does {site.label} respond to?",
        facts(profile.subject) | {"Site": where, "Tokens scanned": f"{profile.tokens:,}, {about}"},
        "Each text is coloured by the value at each token, with its peak underlined and given at "
        f"the left. {white} A text's first token and special tokens are left out, and grey.",
        f"{_kind(site)} {_finding(profile)}"
        + (", but so few tokens may miss what it is for." if profile.tokens < _FEW_TOKENS else "."),
    )
    lists = {"Promotes": profile.promoted, "Suppresses": profile.suppressed}
    ends = {"Strongest examples": profile.strongest, "Lowest examples": profile.weakest}
    signed = bool(profile.weakest)
    content: dict[str, Any] = {
        "tokens": {
            f"{name}, by the logit lens": [(one_line(word), f"{x:+.1f}") for word, x in own]
            for name, own in lists.items()
            if own
        },
        "texts": {
            name: [(f"{hit.value:.3g}", _coloured(hit, middle, limit)) for hit in own]
            for name, own in ends.items()
            if own
        },
        "scale": (f"{middle - limit * signed:.3g}", f"{middle + limit:.3g}", signed),
    }
    return View.of(caption, "feature.html", content, functools.partial(_draw_feature, **content))


def _kind(site: Site) -> str:
    where = "".join(f" in layer {layer}" for layer in site.layers or ())
    if site.basis and site.basis.role == "direction":
        return f"The direction {quoted(site.basis.name)}{where}"
    index = "".join(map(str, site.features or ()))
    if site.basis:
        return f"Feature {index} of the dictionary {quoted(site.basis.name)}{where}"
    return f"{'Neuron' if site.kind in NEURONS else f'Of {site.kind}, entry'} {index}{where}"


def _finding(profile: Profile) -> str:
    if not profile.strongest:
        return "is active in none of these texts"
    peaks = list(dict.fromkeys(quoted(hit.token) for hit in profile.strongest))[:3]
    promoted = [quoted(word) for word, _ in profile.promoted[:3]]
    effect = f", and promotes {listed(promoted)}" if promoted else ""
    return f"peaks at {listed(peaks)}{effect}"


def _coloured(hit: Hit, middle: float, limit: float) -> _Valued:
    """The byte pieces of a character are one, with the value that is furthest from `middle`."""
    runs = [run for run in characters(hit.example).runs if run[0] < len(hit.values)]
    shown = [run for run in runs if -_BEFORE <= run[0] - hit.position <= _AFTER]
    pieces = [(Piece("… ", ink=GREY), "")] * (shown[0] != runs[0])
    for first, stop in shown:
        text = text_of(hit.example, (first, stop)).replace("\n", "↵")
        if not hit.counted[first:stop].any():
            pieces.append((Piece(text, ink=GREY), ""))
            continue
        values = hit.values[first:stop][hit.counted[first:stop]].tolist()
        value = max(values, key=lambda value: abs(value - middle))
        piece = Piece(text, tint(value - middle, limit), underlined=first <= hit.position < stop)
        pieces.append((piece, f"{value:.3g}"))
    return pieces + [(Piece(" …", ink=GREY), "")] * (shown[-1] != runs[-1])


def _draw_feature(
    sheet: Sheet,
    tokens: Mapping[str, Sequence[tuple[str, str]]],
    texts: Mapping[str, Sequence[tuple[str, _Valued]]],
    scale: tuple[str, str, bool],
) -> None:
    for heading, own in tokens.items():
        sheet.paragraph(heading, 13, bold=True)
        sheet.paragraph(", ".join(f"{word} {logit}" for word, logit in own))
    for heading, hits in texts.items():
        sheet.scale(heading, *scale)
        for peak, pieces in hits:
            sheet.text(0, sheet.y + 13.5, peak, 12, bold=True)
            sheet.flow((piece for piece, _ in pieces), left=52)
