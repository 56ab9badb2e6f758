"""Small edits of English text that should not change its meaning."""

import re

# Model-labelled pairs of words with no sentiment of their own.
_PAIRS = (
    ("film", "movie"),
    ("films", "movies"),
    ("story", "tale"),
    ("viewers", "audiences"),
    ("maybe", "perhaps"),
    ("though", "although"),
    ("someone", "somebody"),
    ("this", "that"),
)
_SWAPS = dict(_PAIRS) | {second: first for first, second in _PAIRS if first != "this"}


def toggle_full_stop(text: str) -> str:
    body = text.rstrip()
    return (body[:-1].rstrip() or body if body.endswith(".") else body + ".") + text[len(body) :]


def neutral_prefix(text: str) -> str:
    return f"Note: {text.lstrip()}"


def swap_neutral_word(text: str) -> str:
    return re.sub(rf"\b({'|'.join(_SWAPS)})\b", lambda found: _SWAPS[found[0]], text, count=1)


REWORDINGS = (toggle_full_stop, neutral_prefix, swap_neutral_word)
