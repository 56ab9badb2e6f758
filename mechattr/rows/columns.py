"""The names of columns, and which of them a caller needs."""

from collections.abc import Iterable
from dataclasses import dataclass

from mechattr.support.errors import MechattrError

TEXT_COLUMNS = ("text", "prompt", "sentence", "review")
CHAT_COLUMN = "messages"


def column_key(name: object) -> str:
    """Columns match whatever their letter case and spacing."""
    return "_".join(str(name).casefold().split())


def usual_column(names: Iterable[str]) -> str:
    """The one that holds the prompt, where the user has named none."""
    names = list(names)
    found = [name for name in TEXT_COLUMNS if name in names]
    if not found and CHAT_COLUMN in names:
        return CHAT_COLUMN
    if len(found) != 1:
        raise MechattrError(
            f"Which column is the text? Name one of {', '.join(names)} as the text column."
        )
    return found[0]


@dataclass(frozen=True)
class Wanted:
    """What tells a table's header from a title above it."""

    names: tuple[str, ...] = ()
    usual_text: bool = True
    """Whether one of the usual columns of text is needed as well."""

    def __str__(self) -> str:
        usual = [f"one of {', '.join(TEXT_COLUMNS)} (or name the text column)"] * self.usual_text
        return " and ".join([*usual, *map(repr, dict.fromkeys(self.names))])

    def is_header(self, cells: Iterable[object]) -> bool:
        names = set(map(column_key, cells))
        has_text = not self.usual_text or names.intersection([*TEXT_COLUMNS, CHAT_COLUMN])
        return bool(has_text) and names.issuperset(self.names)
