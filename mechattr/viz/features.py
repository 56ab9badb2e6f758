"""One neuron, direction or feature: where it is strongest, and the tokens that it promotes."""

from collections.abc import Sequence
from html import escape

from mechattr.core.units import characters, text_of
from mechattr.features.profile import Hit, Profile
from mechattr.support.errors import MechattrError
from mechattr.viz.page import View
from mechattr.viz.readable import one_line

_BEFORE, _AFTER = 24, 8
"""Tokens shown on each side of the peak."""


def feature(profile: Profile) -> View:
    """From `ma.profile`: its strongest texts, coloured by its value, and what it promotes."""
    if not isinstance(profile, Profile):
        raise MechattrError(
            f"This view draws what ma.profile gives, not a {type(profile).__name__}."
        )
    site, hits = profile.site, (*profile.strongest, *profile.weakest)
    # A direction's 0 means nothing, as the stream has a large mean of its own.
    middle = profile.mean if site.basis and site.basis.role == "direction" else 0.0
    limit = max((abs(hit.value - middle) for hit in hits), default=0.0) or 1.0
    plain = site.plain()
    where = f"{plain.kind}{''.join(f', layer {layer}' for layer in plain.layers or ())}"
    title = f"{site.label} ({where}{f' of {profile.model}' if profile.model else ''})"
    about = f"Its mean is {profile.mean:.3g}"
    if not middle:
        about = f"It is above 0 at {profile.share_active:.2%}"
    legend = f"{middle - limit:.3g}<i></i>{middle + limit:.3g}"
    if not profile.weakest:
        legend = f"0<i></i>{limit:.3g}"
    parts = [
        f'<h1>{escape(title)}</h1><div class="note">{about} {"over" if middle else "of"} the '
        f"{profile.tokens:,} tokens scanned. Each text's first token and special tokens are left "
        "out, and grey. The peak is underlined. Its value at a token: "
        f'<span class="legend{"" if profile.weakest else " rising"}">{legend}</span></div>',
        _tokens("Promotes", profile.promoted),
        _tokens("Suppresses", profile.suppressed),
        _texts("Strongest examples", profile.strongest, middle, limit)
        or "<h2>It is active in none of these texts</h2>",
        _texts("Lowest examples", profile.weakest, middle, limit),
    ]
    return View(title, (f'<section class="feature">{"".join(parts)}</section>',))


def _tokens(heading: str, tokens: Sequence[tuple[str, float]]) -> str:
    chips = "".join(
        f"<li><bdi>{escape(one_line(token))}</bdi> <small>{logit:+.1f}</small></li>"
        for token, logit in tokens
    )
    return chips and f'<h2>{heading}, by the logit lens</h2><ul class="chips">{chips}</ul>'


def _texts(heading: str, hits: Sequence[Hit], middle: float, limit: float) -> str:
    rows = "".join(
        f'<div class="hit"><b>{hit.value:.3g}</b>'
        f'<div class="text" dir="auto">{_coloured(hit, middle, limit)}</div></div>'
        for hit in hits
    )
    return rows and f"<h2>{heading}</h2>{rows}"


def _coloured(hit: Hit, middle: float, limit: float) -> str:
    """The byte pieces of a character are one, with the value that is furthest from `middle`."""
    runs = [run for run in characters(hit.example).runs if run[0] < len(hit.values)]
    shown = [run for run in runs if -_BEFORE <= run[0] - hit.position <= _AFTER]
    spans = []
    for first, stop in shown:
        text = escape(text_of(hit.example, (first, stop)).replace("\n", "↵"))
        if not hit.counted[first:stop].any():
            spans.append(f'<span class="unseen">{text}</span>')
            continue
        values = hit.values[first:stop][hit.counted[first:stop]].tolist()
        value = max(values, key=lambda value: abs(value - middle))
        side = "negative" if value < middle else "positive"
        colour = f"rgb(var(--{side}) / {0.75 * min(1, abs(value - middle) / limit):.2f})"
        peak = ' class="chosen"' if first <= hit.position < stop else ""
        spans.append(f'<span{peak} title="{value:.3g}" style="background: {colour}">{text}</span>')
    return "… " * (shown[0] != runs[0]) + "".join(spans) + " …" * (shown[-1] != runs[-1])
