"""From the palette of Okabe and Ito, which stays distinct under colour blindness."""

NEGATIVE, POSITIVE = (0, 114, 178), (230, 120, 0)
LINES = ("#E67800", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#000000", "#D55E00", "#999999")
INK, GREY, RULE, ALARM = "#1c1c1c", "#555555", "#dddddd", "#8a1c00"


def tint(score: float, limit: float, most: float = 0.75) -> str:
    """White at 0. At the `limit` it is still light enough to read black on."""
    strength = most * min(1, abs(score) / limit) if limit else 0
    hue = NEGATIVE if score < 0 else POSITIVE
    return "#" + "".join(f"{round(255 + (channel - 255) * strength):02x}" for channel in hue)


def swatches(signed: bool = True) -> list[str]:
    """A legend's steps."""
    return [tint(step, 5) for step in range(-5 if signed else 0, 6)]
