"""What users catch and filter."""

import difflib
import warnings
from collections.abc import Iterable


class MechattrError(Exception):
    """Something that the caller can put right. The message names the cause and the way out."""

    def __str__(self) -> str:
        return inert(super().__str__())


class MechattrWarning(UserWarning):
    """A result was returned, but something about it should be known before it is trusted."""


class QuestionWarning(MechattrWarning):
    """About how a question is put. No result stores it as a flag, so a run passes it on."""


def warn(message: str, category: type[MechattrWarning] = MechattrWarning) -> None:
    warnings.warn(inert(message), category, stacklevel=3)


def unknown(what: str, name: object, known: Iterable[str]) -> MechattrError:
    """The error for a name that does not exist, listing the ones that do."""
    names = list(known)
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return MechattrError(f"Unknown {what} {name!r}.{hint} Available: {', '.join(names) or 'none'}.")


def printable(text: str) -> str:
    """With half of a character, which no file or terminal can hold, written as its escape."""
    return text.encode(errors="backslashreplace").decode()


def inert(text: str) -> str:
    """Control characters in a user's text must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
