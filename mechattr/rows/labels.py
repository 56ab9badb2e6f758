"""From a data set's label to a model's class."""

import re
from collections.abc import Sequence
from typing import Any

from mechattr.support.errors import MechattrError, unknown

_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0+")
_UNNAMED_CLASS = re.compile(r"LABEL_\d+")


class ClassName(str):
    """A label that has a number and a name, as in a Hugging Face `ClassLabel`."""

    number: int
    names: tuple[str, ...]

    @classmethod
    def of(cls, number: int, names: Sequence[str]) -> "ClassName":
        made = cls(names[number])
        made.number, made.names = number, tuple(names)
        return made


def as_label(text: str) -> str:
    """pandas writes the whole numbers of a column that has a gap as 1.0."""
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole and not isinstance(text, ClassName) else text


def class_index(classes: Sequence[str], label: Any) -> int:
    """By its name, in any letter case, or else by its number."""
    if isinstance(label, ClassName):
        return _of_data_set(classes, label)
    label = label.item() if hasattr(label, "item") else label
    text = str(int(label) if isinstance(label, bool) else label).strip()
    for spelling in (str(label), as_label(text)):
        if (index := _named(classes, spelling)) is not None:
            return index
    if as_label(text).isdecimal() and int(as_label(text)) < len(classes):
        return int(as_label(text))
    raise unknown("class", label, classes)


def _named(classes: Sequence[str], name: str) -> int | None:
    if name in classes:
        return list(classes).index(name)
    folded = [one.casefold() for one in classes]
    return folded.index(name.casefold()) if name.casefold() in folded else None


def _of_data_set(classes: Sequence[str], label: ClassName) -> int:
    """A model may number the same names otherwise, so numbers count only if it has no names."""
    found = [_named(classes, name) for name in label.names]
    if None not in found:
        return int(found[label.number] or 0)
    has_names = not all(map(_UNNAMED_CLASS.fullmatch, classes))
    if len(found) != len(classes) or has_names:
        raise MechattrError(
            f"The data's classes are {', '.join(label.names)}, and the model's are "
            f"{', '.join(classes)}. Map the labels to the model's names."
        )
    return label.number
