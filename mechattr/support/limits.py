"""Settings so large that they are refused before anything is allocated."""

from mechattr.support.errors import MechattrError

MOST_CELLS = 2**28
"""Of masks by players. Fits hold them in float64, so this is 2 GiB."""
FEATURES_AT_ONCE = 2**23
"""Positions times features, in one call of a dictionary's encoder."""


def require_few_masks(count: int, players: int, setting: str) -> None:
    if count * players > MOST_CELLS:
        raise MechattrError(
            f"{count} masks of {players} players are more than the {MOST_CELLS} entries that can "
            f"be held. Lower `{setting}` to give {MOST_CELLS // players} masks or fewer, or group "
            "the players."
        )
