"""One neuron, direction or feature: where it is strongest, and the tokens that it promotes."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mechattr.core.units import characters, text_of
from mechattr.features.profile import Hit, Profile
from mechattr.viz.caption import Caption, facts
from mechattr.viz.colours import GREY, tint
from mechattr.viz.page import View
from mechattr.viz.readable import listed, one_line, quoted, require
from mechattr.viz.sheet import Piece, Sheet

_BEFORE, _AFTER = 24, 8
"""Tokens shown on each side of the peak."""
_Valued = list[tuple[Piece, str]]
"""A text's pieces, each with its value unless it is not counted."""


def feature(profile: Profile) -> View:
    """From `ma.profile`: its strongest texts, coloured by its value, and what it promotes."""
    require(profile, Profile, "Give what ma.profile gives.")
    site, hits = profile.site, (*profile.strongest, *profile.weakest)
    # A direction's 0 means nothing, as the stream has a large mean of its own.
    middle = profile.mean if site.basis and site.basis.role == "direction" else 0.0
    limit = max((abs(hit.value - middle) for hit in hits), default=0.0) or 1.0
    plain = site.plain()
    where = f"{plain.kind}{''.join(f', layer {layer}' for layer in plain.layers or ())}"
    about = f"Its mean is {profile.mean:.3g} over"
    if not middle:
        about = f"It is above 0 at {profile.share_active:.2%} of"
    caption = Caption(
        f"What does {site.label} respond to?",
        facts(profile.subject) | {"Site": where},
        "Each text is coloured by the value at each token, with its peak underlined and given at "
        "the left. A text's first token and special tokens are left out, and grey.",
        f"{_finding(profile)} {about} the {profile.tokens:,} tokens scanned.",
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
    return View.of(caption, "feature.html", content, functools.partial(_draw, **content))


def _finding(profile: Profile) -> str:
    if not profile.strongest:
        return "It is active in none of these texts."
    peaks = list(dict.fromkeys(quoted(hit.token) for hit in profile.strongest))[:3]
    promoted = [quoted(word) for word, _ in profile.promoted[:3]]
    effect = f", and promotes {listed(promoted)}" if promoted else ""
    return f"It peaks at {listed(peaks)}{effect}."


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


def _draw(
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
